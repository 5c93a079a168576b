"""Prices one request's calls by the cost model that scored the run, which is in `routers.costs`."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from disrouter.artifacts.cascade_file import CascadeConfig
from disrouter.routers import Signal
from disrouter.routers.agent_router import AgentRouter
from disrouter.routers.costs import MEASURES, ON_A_BRANCH, USAGE, branch_usage, usage_of
from disrouter.serving.bill import Bill
from disrouter.serving.member import LiveMember
from disrouter.serving.request import RouteRequest
from disrouter.types import Finish, Reply, Result, total_tokens

# In place of a member's index, where none answers in this process.
_NO_MEMBER = -1

Recorder = Callable[[Sequence[Result]], None]


class Meter:
    """The calls that one request has made in this process. Its session notes each as it ends.

    For each member that it asks, the session calls `begin_confidence` and `end_confidence`. For one
    that writes, it calls `begin_answer` and `end_answer`. It ends with `deliver`, then `add_to`.

    The cost model takes arrays of queries × members, so each array here has one row.
    """

    def __init__(
        self,
        config: CascadeConfig,
        router: AgentRouter,
        members: Mapping[str, LiveMember],
        request: RouteRequest,
    ) -> None:
        self._config = config
        self._router = router
        self._members = members
        self._request = request
        self._names = router.calibration.models
        # By member, the results of its calls for a confidence, and for an answer.
        self.confidence_results: dict[str, list[Result]] = defaultdict(list)
        self.answer_results: dict[str, list[Result]] = defaultdict(list)
        # The members whose confidence came from a branch of their answer's prompt.
        self.branched: set[str] = set()
        # The member whose answer is billed as one, and not as a part of its confidence.
        self.answerer: str | None = None

    def begin_confidence(self, name: str) -> Recorder:
        """Returns what records each call as it ends, so that an unfinished one is billed too."""
        return self.confidence_results[name].extend

    def end_confidence(self, name: str, results: list[Result]) -> None:
        """Its `results` replace the recorded ones, each now joined to its follow-up."""
        self.confidence_results[name] = results
        self.answerer = None  # The confidence's charge covers any answer that it read.

    def begin_answer(self, name: str) -> Recorder:
        """As `begin_confidence`, for an answer."""
        self.answerer = name
        return self.answer_results[name].extend

    def end_answer(self, name: str, reply: Reply) -> None:
        was_turned_away = reply.finish == Finish.REFUSED and not reply.prompt_tokens
        self.answer_results[name] = [] if was_turned_away else [reply]

    def deliver(self, name: str) -> None:
        """This member's answer is the one that the caller gets."""
        self.answerer = name

    def add_to(self, bill: Bill, with_confidences: Iterable[str]) -> None:
        """`with_confidences` are the members that gave one, which may have taken no call."""
        answerer = _NO_MEMBER
        if self.answerer and self.answer_results[self.answerer]:
            answerer = self._names.index(self.answerer)
        asked = list(with_confidences)
        asked += [name for name, results in self.confidence_results.items() if results]
        signal = self._signal()
        route = signal.routes(np.array([answerer]), self._mask(asked), "base")

        # Earlier processes have billed the confidences that the request arrived with.
        asked_before = self._mask(self._request.confidences)
        billed = signal.routes(np.array([_NO_MEMBER]), asked_before, "base")
        usual_costs = self._router.calibration.costs
        usual = route.cost(usual_costs)[0] - billed.cost(usual_costs)[0]

        answers = self._usage(self.answer_results)
        used = {name: route.used(name, answers[name])[0] for name in MEASURES.values()}
        bill.add_usage(self._config, used, usual)

    def _signal(self) -> Signal:
        """The run's terms for a confidence, with what this query's really used."""
        agent = self._router.agent
        signal_name = agent.signal_at(self._request.weights.cost)
        if signal_name in self._config.signals:
            terms = self._router.signal(self._router.calibration, signal_name)
        else:
            terms = Signal(self._zeros(), agent.charge or 0.0, includes_answer=agent.reads_answer)
        usage = self._usage(self.confidence_results) | self._usage_on_branches()
        compute = usage.pop("compute")
        # An answer can reuse a confidence's work only if their prompts are the same.
        can_reuse = self._request.is_plain_question
        sharing = self._mask(self._config.shares_its_pass.get(agent.name, []))[0]
        return replace(
            terms,
            values=self._zeros(),
            compute=compute,
            usage=usage,
            shared=sharing & can_reuse,
            prepays=terms.prepays * can_reuse,
        )

    def _usage(self, by_member: Mapping[str, Sequence[Result]]) -> dict[str, np.ndarray]:
        """The tokens, dollars and compute that these results used."""
        usage = {measure: self._zeros() for measure in (*USAGE, "compute")}
        for name, results in by_member.items():
            if not results:
                continue
            model = self._members[name].model
            read, written = total_tokens(results)
            used = usage_of(read, written, model.engine.parameters, model.member.price)
            for measure, amount in used.items():
                usage[measure][0, self._names.index(name)] = amount
        return usage

    def _usage_on_branches(self) -> dict[str, np.ndarray]:
        usage = {measure: self._zeros() for measure in ON_A_BRANCH.values()}
        for name in self.branched:
            model = self._members[name].model
            _, written = total_tokens(self.confidence_results[name])
            used = branch_usage(written, model.engine.parameters, model.member.price)
            for measure, amount in used.items():
                usage[measure][0, self._names.index(name)] = amount
        return usage

    def _mask(self, names: Iterable[str]) -> np.ndarray:
        """Whether each member is among `names`."""
        return np.isin([self._names], list(names))

    def _zeros(self) -> np.ndarray:
        return np.zeros((1, len(self._names)))
