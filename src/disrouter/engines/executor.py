"""Makes the model calls that the store lacks, and stores their results batch by batch."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from disrouter.engines.base import Engine
from disrouter.engines.follow_up import follow_up_of
from disrouter.engines.keys import ModelKeys, without_follow_up
from disrouter.engines.stats import RunStats
from disrouter.store import Store
from disrouter.store.results import VETTED, Values, values_of
from disrouter.store.timings import Timing
from disrouter.support.hashing import digest
from disrouter.support.progress import log, progress
from disrouter.types import Adapter, Call, Reply, Request, Result, Verdict

# The text of a dry run's replies, and so a mark on whatever is made from one. It holds no word, so
# it is graded as no answer.
PLACEHOLDER = "\0"


class Model(Protocol):
    """The part of a `CachedModel` that an executor uses."""

    name: str
    stored_name: str
    engine: Engine
    keys: ModelKeys
    store: Store
    stats: RunStats
    keep_states: bool

    def stored(self, calls: Mapping[str, Call], adapter: Adapter | None) -> dict[str, Values]: ...

    def timing(self, kind: str, calls: Sequence[Call] = (), **measured: Any) -> Timing: ...


class CallExecutor:
    """The executor of model calls. `plan` swaps in one that only counts, and gives placeholders."""

    dry_run = False
    # For a dry run: whether the real one may make fewer calls.
    is_upper_bound = False

    def keys(self, model: Model, calls: Sequence[Call], adapter: Adapter | None) -> list[str]:
        """Each call's key. Calls with one key are made once."""
        return [model.keys.of(call, adapter) for call in calls]

    def make_calls(
        self, model: Model, stage: str, missing: Mapping[str, Call], adapter: Adapter | None
    ) -> dict[str, Values]:
        """The results of calls of one type, by key. Any that another job made meanwhile is kept."""
        stage = f"{model.name}: {stage}"
        with model.store.lock(digest(list(missing)), stage):
            held = model.store.replies.held(list(missing))
            calls = [call for key, call in missing.items() if key not in held]
            if calls:
                _run(model, stage, calls, adapter)
            return model.stored(missing, adapter)


def is_placeholder(result: Result) -> bool:
    """Whether it stands in for a call that a dry run did not make."""
    return result.prompt_tokens < 0 if isinstance(result, Verdict) else PLACEHOLDER in result.text


def prompt_text(call: Call) -> str:
    """The text that the model reads for a call."""
    return call.prompt.text + call.prompt.earlier


def _run(model: Model, stage: str, calls: Sequence[Any], adapter: Adapter | None) -> None:
    log.info("%s, %d calls", stage, len(calls))
    # A reply with its log-probabilities is also the reply without them, so it is written once.
    plain = set(map(without_follow_up, calls))
    twins = {call.plain: call for call in calls if _is_detailed(call) and call.plain in plain}
    calls = [call for call in calls if without_follow_up(call) not in twins]
    # Long prompts go first, so a count of calls would overstate the time left.
    sizes = [len(prompt_text(call)) + 200 for call in calls]
    kind = "replies" if isinstance(calls[0], Request) else "verdicts"
    run = model.engine.generate if kind == "replies" else model.engine.verdicts
    model.engine.keep_to_one_model(
        partial(model.store.reported_models.first, model.stored_name, model.keys.lasting)
    )
    # This loads the model, which is not timed.
    batches: Iterator[Mapping[int, Result]] = run(calls, adapter)
    started = time.monotonic()
    written = 0
    read: dict[str, int] = {}
    with progress(stage, sum(sizes)) as advance:
        for batch in batches:
            made: list[Any] = [(calls[index], result) for index, result in batch.items()]
            read |= {prompt_text(call): result.prompt_tokens for call, result in made}
            written += sum(getattr(result, "new_tokens", 0) for _, result in made)
            for call, result in list(made):
                if twins and call is twins.get(call.plain):
                    made.append(_text_alone(call, result))
            _store(model, made, adapter)
            advance(sum(sizes[index] for index in batch))
    measured = {"read": sum(read.values()), "written": written}
    seconds = time.monotonic() - started
    model.store.timings.add(model.timing(kind, calls, seconds=seconds, **measured))


def _store(model: Model, made: Sequence[tuple[Any, Any]], adapter: Adapter | None) -> None:
    """Stores results with their follow-ups, at once, so that no interruption parts them."""
    follow_ups: list[tuple[Any, Any]] = [
        (follow_up_of(call, result), result.continuation)
        for call, result in made
        if isinstance(result, Reply) and result.continuation
    ]
    calls, results = zip(*made, *follow_ups, strict=True)
    keys = [model.keys.of(call, adapter) for call in calls]
    # Samples that are alike have one follow-up between them.
    repeated = model.store.replies.held(keys[len(made) :]) if follow_ups else set()
    mark = {} if model.engine.in_process else {VETTED: True}
    values = {key: values_of(result) | mark for key, result in zip(keys, results, strict=True)}
    model.store.replies.put(model.stored_name, values)
    model.stats.model_calls += len(values.keys() - repeated)


def _is_detailed(call: Call) -> bool:
    """Whether it asks for a whole reply, and for more than its text."""
    return isinstance(call, Request) and call.stop_after is None and call.looks_inside


def _text_alone(request: Any, reply: Any) -> tuple[Request, Reply]:
    """A detailed request and its reply, as those for the text alone."""
    more = reply.continuation and replace(reply.continuation, logprobs=None)
    bare = replace(reply, logprobs=None, hidden_state=None, continuation=more)
    return replace(request, logprobs=False, hidden_state=False), bare
