"""The live cascade: a run's members and router, ready for new questions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, cast

from disrouter.artifacts.cascade_file import CascadeConfig, unpacked
from disrouter.config import Member
from disrouter.engines.cached import CachedModel
from disrouter.engines.memory import check_fits
from disrouter.engines.remote.engine import ServerEngine
from disrouter.engines.stats import RunStats
from disrouter.errors import InputError
from disrouter.metrics.utility import Weights
from disrouter.routers.agent_router import AgentRouter
from disrouter.routers.chain import Chain, Step
from disrouter.routers.relay import Relay
from disrouter.serving.bill import Bill, Pacer
from disrouter.serving.live_router import Aim, LiveRouter, build_live_router, one_aim
from disrouter.serving.member import LiveMember, Queues
from disrouter.serving.passthrough import PassThrough
from disrouter.serving.request import Answer, Caller, RouteRequest, Turn
from disrouter.serving.session import RouteSession
from disrouter.serving.source import Source
from disrouter.serving.successor import Successor
from disrouter.serving.wording import with_options_apart, with_passage_apart, worded
from disrouter.store import Store
from disrouter.support.credentials import refuse_shared_key
from disrouter.support.hashing import digest, digest_code
from disrouter.types import Kind, Query

_MOST_RELAYS = 32
_MOST_BUDGETS = 1000


class Cascade:
    """A run's agents and router. Build one with `from_run` or `from_folder`. Threads may share it.

    `alpha`, or else `budget` or `keep` where one is set, serves a question that gives none.
    `members` are those in this process: all of the run's, or one that has a successor.
    """

    def __init__(
        self,
        config: CascadeConfig,
        router: str,
        members: dict[str, LiveMember],
        store: Store,
        successor: str | None,
    ) -> None:
        self.config = config
        self.router = router
        self.members = members
        self.queues = Queues()
        names = list(config.members)
        first = names.index(next(iter(members)))

        self.alpha = config.alpha
        self.budget = None
        self.keep = None
        if first == 0:  # A target is for the whole cascade, so it is held where queries enter.
            self.budget = config.budget
            self.keep = config.keep
        self._pacers: dict[float, Pacer] = {}

        # A chain needs only the members from here on. A mesh's ring of processes needs them all.
        is_a_ring = successor and not build_live_router(config, router).forward_only
        self.live_router = LiveRouter(config, router, 0 if is_a_ring else first, store)
        self._router = cast(AgentRouter, self.live_router.fitted.router)

        self.fingerprint = config.fingerprint(router)
        next_member: str | None = names[(first + 1) % len(names)]
        if isinstance(self._router, Relay):
            # Relays need only agree on what a cost is, so their members may be from other runs.
            self.fingerprint = digest("relay", config.cost_by, config.cost_unit)[:12]
            next_member = None

        servers = {name: member.server for name, member in config.members.items()}
        self._successor = None
        if successor:
            self._successor = Successor(successor, self.fingerprint, next_member)
            servers["the successor"] = self._successor.server
        refuse_shared_key(servers)
        self._pass_through = PassThrough(config, _live_servers(config, members), self.queues)

    @classmethod
    def from_run(
        cls,
        run_id: str | None = None,
        *,
        router: str | None = None,
        tracking_uri: str | None = None,
        store_dir: str | Path = "store",
        member: str | None = None,
        successor: str | None = None,
        experiment: str | None = None,
    ) -> "Cascade":
        """Loads a parent or child run; None means your latest in `experiment` that has agents.

        `router` defaults to the child's own, or else to the run's first that can run live. With
        `member`, only that agent lives here, and it passes queries to the `disrouter serve` at
        `successor`.
        """
        source = Source.of_run(run_id, tracking_uri, experiment)
        return cls.from_source(source, Path(store_dir), router, member, successor)

    @classmethod
    def from_folder(
        cls,
        path: str | Path,
        *,
        router: str | None = None,
        member: str | None = None,
        successor: str | None = None,
    ) -> "Cascade":
        """Loads what `disrouter export` wrote."""
        source = Source.of_folder(Path(path).expanduser())
        return cls.from_source(source, None, router, member, successor)

    @classmethod
    def from_source(
        cls,
        source: Source,
        store_dir: Path | None,
        router: str | None = None,
        member: str | None = None,
        successor: str | None = None,
    ) -> "Cascade":
        """A run's adapters are fetched into `store_dir`. Nothing live is stored."""
        if store_dir is None:
            with TemporaryDirectory() as unused:
                return cls.from_source(source, Path(unused), router, member, successor)
        store = Store(store_dir)
        config = source.config
        config.check_can_answer()
        router = source.router(router)
        unfitted = build_live_router(config, router)
        _check_code(config, router, unfitted)
        _check_placement(list(config.members), member, successor, unfitted)
        names = [member] if member else list(config.members)
        pinned = {name: _pinned(config, name) for name in names}
        check_fits(pinned, config.engine, together=True)
        members = {
            name: _live_member(source, name, pinned[name], unfitted, store) for name in names
        }
        return cls(config, router, members, store, successor)

    def load(self) -> None:
        """Loads every member now, and not on its first question, and checks the successor."""
        if self._successor:
            self._successor.check()
        for member in self.members.values():
            member.load()

    def ask(
        self,
        question: str,
        alpha: float | None = None,
        *,
        choices: Sequence[str] | None = None,
        context: str = "",
        kind: Kind | Literal["chat"] | None = None,
        max_new_tokens: int | None = None,
        on_text: Callable[[str], None] | None = None,
        task: str | None = None,
        budget: float | None = None,
        keep: float | None = None,
        history: Sequence[Mapping[str, str]] = (),
        stop: Sequence[str] = (),
    ) -> Answer:
        """`kind` defaults to "choice" with `choices`, and to "chat" with `history`. Otherwise it is
        the run's kind if it has only one, and else "span".

        `on_text` is given the reply so far, as it is written. `task` names the benchmark whose
        instruction and system prompt to use; by default, those that all of the run's share.
        `history` holds earlier messages, each with its `role` and `content`.
        """
        if isinstance(choices, str):
            raise InputError("Give choices as a list of options.")
        if choices is None:
            choices = ()
        if isinstance(stop, str):
            stop = [stop]
        options = tuple(str(choice).strip() for choice in choices)
        query = Query("", "", question.strip(), "span", (), options, context.strip())
        turns = tuple((turn["role"], turn["content"]) for turn in history)
        aims = {"alpha": alpha, "budget": budget, "keep": keep}
        request = self.request(query, kind, task, turns, aims)
        request = replace(request, max_new_tokens=max_new_tokens)
        return self.run(request, Caller(on_text, stop), Bill())

    def request(
        self,
        query: Query,
        kind: Kind | Literal["chat"] | None,
        task: str | None,
        turns: tuple[Turn, ...],
        aims: Mapping[str, float | None],
        is_raw: bool = True,
    ) -> RouteRequest:
        """A query with its kind, wording and weights. `aims` may set alpha, budget or keep.

        A raw question is as its caller typed it, and may hold its passage and options.
        """
        is_marked_as_a_question = kind or task or query.choices
        is_chat = kind == "chat" or bool(turns and not is_marked_as_a_question)
        if is_chat:  # The member that answers gets the message as it is.
            query = worded(self.config, query, "span", task)
        else:
            if is_raw and kind in (None, "choice"):
                query = with_options_apart(self.config, query)
            query = worded(self.config, query, cast(Kind | None, kind), task)
            if is_raw:
                query = with_passage_apart(self.config, query, task)
        aim = self.aim(aims)
        alpha, weights = self.live_router.weights(aim, query.question)
        budget = None
        if aim.name == "budget" and not self.config.is_former:  # Formats 1 to 3 are not paced.
            budget = aim.value
        return RouteRequest(
            query, alpha, weights, task, turns=turns, is_chat=is_chat, budget=budget
        )

    def aim(self, aims: Mapping[str, float | None]) -> Aim:
        """The one that is given, or else the cascade's default."""
        defaults = {"budget": self.budget, "keep": self.keep}
        return one_aim(aims) or one_aim(defaults) or Aim("alpha", self.alpha)

    def run(self, request: RouteRequest, caller: Caller, bill: Bill) -> Answer:
        """Routes and answers a request. Its calls go on `bill`, even if this raises."""
        # A query that was passed on is paced by the process where it entered.
        if request.budget is None or request.hops:
            return self._route_or_pass_through(request, caller, bill, None)
        pacer = self._pacer(request.budget)
        pressure = pacer.pressure()
        aim = Aim("budget", request.budget)
        alpha, weights = self.live_router.weights(aim, request.query.question, pressure)
        request = replace(request, alpha=alpha, weights=weights, is_rationed=pressure >= 1)
        with pacer.paying(bill):
            answer = self._route_or_pass_through(request, caller, bill, pacer)
            bill.is_answered = not request.route_only
        return answer

    def expected_shares(self, request: RouteRequest) -> dict[str, float]:
        """The share of the calibration rows that each member answers, at the request's weights."""
        if request.hops:  # Queries that were passed on are unlike those rows as a whole.
            return {}
        return self.live_router.expected_shares(request.weights)

    def expected_utility(self, weights: Weights, hops: int = 0) -> float:
        """A relay's one number: the mean utility that the chain earns from this process on."""
        _, utility = self._relay_chain(weights, hops)
        return utility

    def _pacer(self, budget: float) -> Pacer:
        is_new = budget not in self._pacers and budget != self.budget
        if is_new and len(self._pacers) >= _MOST_BUDGETS:
            raise InputError(
                f"This cascade already paces {_MOST_BUDGETS} budgets. Use one of those."
            )
        return self._pacers.setdefault(budget, Pacer(budget))

    def _route_or_pass_through(
        self, request: RouteRequest, caller: Caller, bill: Bill, pacer: Pacer | None
    ) -> Answer:
        if request.passed_through is None:
            return self._route_here_or_onward(request, caller, bill)
        routed = self._route_here_or_onward(replace(request, route_only=True), caller.quiet(), bill)
        return self._pass_through.ask(routed, request.passed_through, caller, bill, pacer)

    def _route_here_or_onward(self, request: RouteRequest, caller: Caller, bill: Bill) -> Answer:
        """Routes a request here and, if it leaves this process, passes it to the successor."""
        if self._is_misrouted(request):
            raise InputError(
                "The members' successors are out of order. Give each the next member and, for a "
                "mesh, give the last the first."
            )
        session = RouteSession(
            self.config, self._router, self.members, self.queues, request, caller, bill
        )
        answer = session.run(self._next_step)
        if answer:
            return answer
        if self._successor is None:
            raise RuntimeError("the query left this process, which has no successor")
        onward = replace(request, confidences=session.confidences, hops=request.hops + 1)
        with self.queues.place_at("the successor"):
            answer = self._successor.ask(onward, caller, bill)
        return replace(
            answer,
            path=session.path + answer.path,
            confidences=session.confidences | answer.confidences,
            cost=bill.cost,
            cost_usd=bill.cost_usd,
        )

    def _is_misrouted(self, request: RouteRequest) -> bool:
        """A chain visits a process once. A mesh goes round a whole ring, but not for ever."""
        if self._router.forward_only:
            return any(name in request.confidences for name in self.members)
        pool_size = len(self.config.members)
        is_ring_open = len(self._router.calibration.models) < pool_size
        return (is_ring_open and request.hops > 0) or request.hops > pool_size**2

    def _next_step(self, question: str, confidences: Mapping[int, float], weights: Weights) -> Step:
        names = self._router.calibration.models
        if weights.only_member in names:
            return Step(names.index(weights.only_member), answers=True)
        if self._successor and isinstance(self._router, Relay):
            chain, _ = self._relay_chain(weights)
            return chain.step(confidences)
        return self._router.step(question, confidences, weights)

    def _relay_chain(self, weights: Weights, hops: int = 0) -> tuple[Chain, float]:
        """The relay's rule here, and its expected utility.

        With no word from a successor, it goes by the later members of its own run.
        """
        if not isinstance(self._router, Relay):
            raise InputError(f"{self.router} is not a relay. Serve router=disrouter_relay.")
        if hops > _MOST_RELAYS:
            raise InputError("The members' successors form a loop. Give the last member none.")
        later_utility = None
        if self._successor:
            later_utility = self._successor.expected_utility(weights, hops + 1)
        return self._router.chain_and_utility(weights, later_utility)


def _pinned(config: CascadeConfig, name: str) -> Member:
    """The member at the revision that the run had."""
    return config.members[name].model_copy(update={"revision": config.revisions[name] or None})


def _live_member(
    source: Source, name: str, member: Member, router: AgentRouter, store: Store
) -> LiveMember:
    config = source.config
    model = CachedModel(name, member, config.engine, store, RunStats())
    if not model.identity.has_revision(config.revisions[name]):
        raise InputError(f"{member.model} has changed since the run. Restore it, or run again.")
    adapter = source.open_adapter(name, router.method, store)
    # A member has an assessor if its training was skipped, or if it has no weights here.
    if model.engine.can_train:
        takes_an_assessor = router.agent.needs_varied_labels
    else:
        takes_an_assessor = router.agent.learns_from_words
    assessor = {}
    if takes_an_assessor and not adapter:
        assessor = unpacked(config.assessors.get(name))
    probes = {signal: unpacked(probe) for signal, probe in config.probes.get(name, {}).items()}
    return LiveMember(model, adapter, assessor, probes)


def _live_servers(
    config: CascadeConfig, members: Mapping[str, LiveMember]
) -> dict[str, ServerEngine]:
    """The served members' engines. Those in other processes take only what is passed through."""
    servers = {}
    for name, member in config.members.items():
        if not member.server:
            continue
        if name in members:
            servers[name] = cast(ServerEngine, members[name].engine)
        else:
            servers[name] = ServerEngine(name, member)
        servers[name].go_live(least_tokens=config.max_new_tokens)
    return servers


def _check_placement(
    names: list[str], member: str | None, successor: str | None, router: AgentRouter
) -> None:
    if member is not None and member not in names:
        raise InputError(f"The run has no member {member!r}. Choose from {', '.join(names)}.")
    may_close_a_ring = member == names[-1] and not router.forward_only
    needs_a_successor = member in names[:-1]
    if bool(successor) != needs_a_successor and not may_close_a_ring:
        raise InputError(
            f"Give a successor exactly when member is one of: {', '.join(names[:-1])}."
        )


def _check_code(config: CascadeConfig, name: str, router: AgentRouter) -> None:
    """Refuses a user's class that has changed, since the rule was fitted to what it gave then."""
    digests = {router.agent.name: router.agent.code_digest}
    digests[f"router.{name}"] = digest_code(type(router))
    for key, now in digests.items():
        if config.sources.get(key, now) != now:
            setting = key if "." in key else f"agent.{key}"
            raise InputError(
                f"The code of {setting} has changed since the run. "
                f"Restore it from code/{config.sources[key][:12]} in the run's store, or run again."
            )
