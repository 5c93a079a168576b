"""The executor behind `plan`. It counts the work that the store lacks, and does none of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count

from disrouter.agents import Agent
from disrouter.engines.executor import PLACEHOLDER, Model, prompt_text
from disrouter.pool.adapter_training import AdapterTraining
from disrouter.pool.executor import Executor
from disrouter.pool.member import TrainedAdapter
from disrouter.store.adapters import Manifest
from disrouter.store.results import Values, values_of
from disrouter.store.timings import Timing
from disrouter.types import Adapter, Call, Finish, Reply, Request, Verdict

_REPLY = values_of(Reply(PLACEHOLDER, Finish.END, 0, 0))
# A negative count of tokens marks it.
_VERDICT = values_of(Verdict(1.0, -1))


@dataclass(frozen=True)
class MissingWork:
    """Some calls to one model, or else the training of `agent` on it."""

    model: Model
    size: Timing
    adapted: bool = False
    agent: Agent | None = None
    # Calls beyond `size.calls` that take their results from those, at no cost of their own.
    shared_calls: int = 0
    hidden_states: int = 0


class DryRun(Executor):
    """An executor that gives placeholders for missing results, so that a run's stages go on."""

    dry_run = True

    def __init__(self) -> None:
        self.missing: list[MissingWork] = []
        # Members with one model share their calls and adapters.
        self._counted: set[str] = set()
        self._guesses = count()

    def keys(self, model: Model, calls: Sequence[Call], adapter: Adapter | None) -> list[str]:
        """A call that is made from a placeholder is a guess at a real one, and is always new."""
        guessed = [PLACEHOLDER in prompt_text(call) for call in calls]
        self.is_upper_bound |= any(guessed)
        return [
            f"guess {next(self._guesses)}" if guess else model.keys.of(call, adapter)
            for call, guess in zip(calls, guessed, strict=True)
        ]

    def make_calls(
        self, model: Model, stage: str, missing: Mapping[str, Call], adapter: Adapter | None
    ) -> dict[str, Values]:
        if calls := [call for key, call in missing.items() if key not in self._counted]:
            self._counted |= missing.keys()
            requests = [call for call in calls if isinstance(call, Request)]
            size = model.timing("replies" if requests else "verdicts", calls)
            if model.engine.in_process and any(request.prompt.earlier for request in requests):
                # A follow-up goes on from its reply's KV cache, and reads next to nothing.
                size = size.model_copy(update={"characters": 0})
            states = sum(request.hidden_state for request in requests)
            shared = len(calls) - size.calls
            self.missing.append(MissingWork(model, size, bool(adapter), None, shared, states))
        return {key: _REPLY if isinstance(c, Request) else _VERDICT for key, c in missing.items()}

    def train(self, training: AdapterTraining) -> TrainedAdapter:
        member, agent, settings = training.member, training.agent, training.settings
        if training.key not in self._counted:
            self._counted.add(training.key)
            requests = list(map(member.seat.request, member.splits.train))
            size = member.model.timing(agent.name, requests)
            self.missing.append(MissingWork(member.model, size, agent=agent))
        facts = training.facts | {"labels.accuracy": None}
        manifest = Manifest(
            agent.name, "", "", settings.prompt, settings.lora.layers, facts, [], [], 0, 0
        )
        return TrainedAdapter(Adapter(training.folder, training.key), manifest)
