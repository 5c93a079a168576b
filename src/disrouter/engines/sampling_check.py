"""Refuses a server that ignores `temperature`, before it labels more than a few rows."""

from collections.abc import Iterable, Sequence

from disrouter.engines.base import in_order
from disrouter.engines.cached import CachedModel
from disrouter.errors import ServerError
from disrouter.store.store import Arrays
from disrouter.support.hashing import digest
from disrouter.types import Prompt, Request

_FIRST_ROWS = 8
# No model that samples gives one reply to this each time, however sure it is of the real rows.
_OPEN_QUESTION = Prompt("Make up an odd name for a boat, and a random number of six digits.")
_TRIAL_SAMPLES = 8


def check_it_samples(model: CachedModel, requests: Sequence[Request], samples: int) -> None:
    """Raises if a server would give one reply to all of a row's samples.

    `requests` has `samples` for each row in turn. Once any row's differ, nothing more is asked.
    """
    # A temperature in `extra` is the user's own choice, and replaces that of the labels.
    server = model.member.server
    if not server or "temperature" in server.extra:
        return
    if model.executor.dry_run or samples == 1 or not requests:
        return
    by_key = {model.keys.of(request, None): request for request in requests}
    stored = model.stored(by_key, None)
    if _differ((by_key[key].prompt, values["text"]) for key, values in stored.items()):
        return
    first = requests[: _FIRST_ROWS * samples]
    replies = model.generate("labelling", first)
    pairs = zip(first, replies, strict=True)
    if _differ((request.prompt, reply.text) for request, reply in pairs):
        return

    def ask_open_question() -> Arrays:
        limit = requests[0].max_new_tokens
        trial = [
            Request(_OPEN_QUESTION, limit, temperature=1.0, sample=sample, free=True)
            for sample in range(_TRIAL_SAMPLES)
        ]
        texts = {reply.text for reply in in_order(model.engine.generate(trial))}
        # A model that is still thinking at the limit shows nothing either way.
        if len(texts) > 1 or texts == {""}:
            return {}
        # These are not samples, and would otherwise outlast the server's repair.
        model.store.replies.forget(list(by_key))
        raise ServerError(
            f"{model.name}'s server ignores `temperature`: it gives one reply to all the samples "
            "of a question, so every label would be 0 or 1. Make it sample. Or accept such labels: "
            "with labels.samples=1 or, for this member alone, with server.extra={temperature:0}."
        )

    # A success is kept, so that a sweep over stored replies needs no server.
    model.store.arrays(digest(model.keys.current, "samples"), model.name, ask_open_question)


def _differ(replies: Iterable[tuple[Prompt, str]]) -> bool:
    """Whether any prompt has two different replies."""
    distinct = set(replies)
    return len(distinct) > len({prompt for prompt, _ in distinct})
