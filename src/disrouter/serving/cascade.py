"""The live cascade."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, cast

from disrouter.credentials import refuse_shared_key
from disrouter.engines.cached import CachedModel
from disrouter.engines.memory import check_fits
from disrouter.engines.stats import RunStats
from disrouter.errors import InputError
from disrouter.hashing import digest, digest_source
from disrouter.metrics.utility import Weights
from disrouter.routers.agent_router import AgentRouter
from disrouter.routers.chain import Chain, Step
from disrouter.routers.relay import Relay
from disrouter.serving.answer import Answer
from disrouter.serving.config import CascadeConfig, unpacked
from disrouter.serving.member import Caller, LiveMember
from disrouter.serving.pacing import Pacer
from disrouter.serving.passthrough import pass_through
from disrouter.serving.request import RouteRequest
from disrouter.serving.session import RouteSession
from disrouter.serving.settings import (
    Aim,
    RouterSettings,
    build_live_router,
    fit_live_router,
    one_aim,
)
from disrouter.serving.source import Source
from disrouter.serving.wording import with_options_apart, with_passage_apart, worded
from disrouter.store import Store
from disrouter.types import Kind, Query

_MOST_RELAYS = 32
_MOST_BUDGETS = 1000


class Cascade:
    """A run's agents and router. Build one with `from_run` or `from_folder`. Threads may share it.

    `alpha`, or else `budget` or `keep` where one is set, serves a question that gives none.
    """

    def __init__(
        self,
        config: CascadeConfig,
        router: str,
        members: dict[str, LiveMember],
        store: Store,
        successor: str | None,
    ) -> None:
        self.config, self.router, self.members = config, router, members
        built, names = build_live_router(config, router), list(config.members)
        # A target is for the whole cascade, so only the process where queries enter has it.
        self.budget, self.keep = (
            (config.budget, config.keep) if names[0] in members else (None, None)
        )
        self.alpha = config.alpha
        first = names.index(next(iter(members))) if built.forward_only or not successor else 0
        self.settings = RouterSettings(config, fit_live_router(config, router, first, store))
        self._router = cast(AgentRouter, self.settings.fitted.router)
        self._is_relay = isinstance(built, Relay)
        # Relays need only agree on what a cost is, so their members may come from different runs.
        scale = digest("relay", config.cost_by, config.cost_unit)[:12]
        self.fingerprint = scale if self._is_relay else config.fingerprint(router)
        self._pacers: dict[float, Pacer] = {}
        self._successor = None
        servers = {name: member.server for name, member in config.members.items()}
        if successor:
            from disrouter.serving.successor import Successor

            after = names[(names.index(next(iter(members))) + 1) % len(names)]
            expected = None if self._is_relay else after
            self._successor = Successor(successor, self.fingerprint, expected)
            servers["the successor"] = self._successor.server
        refuse_shared_key(servers)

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

        `router` defaults to the child's own, or else to the run's first `disrouter_` router. With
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
        config, names = source.config, list(source.config.members)
        config.check_can_answer()
        router = source.router(router)
        built = build_live_router(config, router)
        _check_code(config, router, built)
        if member is not None and member not in names:
            raise InputError(f"The run has no member {member!r}. Choose from {', '.join(names)}.")
        closes_a_ring = member == names[-1] and not built.forward_only
        if bool(successor) != (member in names[:-1]) and not closes_a_ring:
            raise InputError(
                f"Give a successor exactly when member is one of: {', '.join(names[:-1])}."
            )
        pinned = {
            name: own.model_copy(update={"revision": config.revisions[name] or None})
            for name, own in config.members.items()
            if member in (None, name)
        }
        check_fits(pinned, config.engine, together=True)
        members = {}
        for name, own in pinned.items():
            model = CachedModel(name, own, config.engine, store, RunStats())
            if not model.identity.has_revision(config.revisions[name]):
                raise InputError(
                    f"{own.model} has changed since the run. Restore it, or run again."
                )
            adapter = source.open_adapter(name, built.method, store)
            # A member has an assessor if its training was skipped, or if it has no weights here.
            agent = built.agent
            takes_one = (
                agent.needs_varied_labels if model.engine.can_train else agent.learns_from_words
            )
            assessor = config.assessors.get(name) if takes_one and not adapter else None
            probes = {signal: unpacked(p) for signal, p in config.probes.get(name, {}).items()}
            members[name] = LiveMember(model, adapter, unpacked(assessor), probes)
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
        options = tuple(str(choice).strip() for choice in ([] if choices is None else choices))
        request = self.request(
            Query("", "", question.strip(), "span", (), options, context.strip()),
            kind,
            task,
            tuple((turn["role"], turn["content"]) for turn in history),
            {"alpha": alpha, "budget": budget, "keep": keep},
        )
        caller = Caller(on_text, [stop] if isinstance(stop, str) else stop)
        return self.run(replace(request, max_new_tokens=max_new_tokens), caller)

    def request(
        self,
        query: Query,
        kind: Kind | Literal["chat"] | None,
        task: str | None,
        turns: tuple[tuple[str, str], ...],
        aims: Mapping[str, float | None],
        is_raw: bool = True,
    ) -> RouteRequest:
        """A query with its kind, wording and weights. `aims` may set alpha, budget or keep.

        A raw question is as its caller typed it, and may hold its passage and options.
        """
        chat = kind == "chat" or bool(turns and not (kind or task or query.choices))
        if is_raw and not chat and kind in (None, "choice"):
            query = with_options_apart(self.config, query)
        query = worded(self.config, query, "span" if kind == "chat" or chat else kind, task)
        if is_raw and not chat:  # In a chat, the member that answers gets the message as it is.
            query = with_passage_apart(self.config, query, task)
        aim = self.aim(aims)
        # Formats 1 to 3 go on deciding as they did.
        budget = aim.value if aim.name == "budget" and not self.config.is_former else None
        setting = self.settings.weights(aim, query.question)
        return RouteRequest(query, *setting, task, turns=turns, chat=chat, budget=budget)

    def aim(self, aims: Mapping[str, float | None]) -> Aim:
        """The one that is given, or else the cascade's own."""
        own = {"budget": self.budget, "keep": self.keep}
        return one_aim(aims) or one_aim(own) or Aim("alpha", self.alpha)

    def run(self, request: RouteRequest, caller: Caller) -> Answer:
        """Routes and answers a request. One with a budget is paced on that budget's bill."""
        if request.budget is None or request.hops:
            return self._served(request, caller)
        if request.budget not in self._pacers and len(self._pacers) >= _MOST_BUDGETS:
            raise InputError(
                f"This cascade already paces {_MOST_BUDGETS} budgets. Use one of those."
            )
        dearest = self._router.calibration.costs.max()
        pacer = self._pacers.setdefault(request.budget, Pacer(request.budget, dearest))
        with pacer.query() as pressure:
            aim, question = Aim("budget", request.budget), request.query.question
            alpha, weights = self.settings.weights(aim, question, pressure)
            paced = replace(request, alpha=alpha, weights=weights, is_rationed=pressure >= 1)
            answer = self._served(paced, caller)
            pacer.pay(answer.cost)
        return answer

    def _served(self, request: RouteRequest, caller: Caller) -> Answer:
        if request.passed_through is None:
            return self._routed(request, caller)
        routed = self._routed(replace(request, route_only=True), Caller(gone=caller.gone))
        rows = self._router.calibration
        unspent = dict(zip(rows.models, rows.costs, strict=True)).get(routed.model, 0.0)
        routed = replace(routed, cost=max(routed.cost - unspent, 0.0))
        return pass_through(self.config, routed, request.passed_through)

    def _routed(self, request: RouteRequest, caller: Caller) -> Answer:
        """Routes a request here and, if it leaves this process, passes it to the successor."""
        session = RouteSession(self.config, self._router, self.members, request, caller)
        # A chain visits a process once. A mesh goes round a ring, but not for ever.
        if self._router.forward_only:
            misrouted = any(name in request.confidences for name in self.members)
        else:
            cut_off = request.hops and len(self._router.calibration.models) < len(
                self.config.members
            )
            misrouted = bool(cut_off) or request.hops > len(self.config.members) ** 2
        if misrouted:
            raise InputError(
                "The members' successors are out of order. Give each the next member and, for a "
                "mesh, give the last the first."
            )
        if answer := session.run(self._step):
            return answer
        if self._successor is None:
            raise RuntimeError("the query left this process, which has no successor")
        onward = replace(request, confidences=session.confidences, hops=request.hops + 1)
        return session.prepend_to(self._successor.ask(onward, caller))

    def promise(self, weights: Weights, hops: int = 0) -> float:
        """A relay's one number: the mean utility that the chain promises from this process on."""
        return self._relay(weights, hops)[1]

    def _relay(self, weights: Weights, hops: int = 0) -> tuple[Chain, float]:
        if not isinstance(self._router, Relay):
            raise InputError(f"{self.router} is not a relay. Serve router=disrouter_relay.")
        if hops > _MOST_RELAYS:
            raise InputError("The members' successors form a loop. Give the last member none.")
        heard = self._successor.promise(weights, hops + 1) if self._successor else None
        return self._router.promise(weights, heard)

    def _step(self, question: str, confidences: Mapping[int, float], weights: Weights) -> Step:
        if self._successor and self._is_relay:
            return self._relay(weights)[0].step(confidences)
        return self._router.step(question, confidences, weights)


def _check_code(config: CascadeConfig, name: str, router: AgentRouter) -> None:
    """Refuses a user's class that has changed, since the rule was fitted to what it gave then."""
    digests = {router.agent.name: router.agent.code_digest}
    digests[f"router.{name}"] = digest_source(type(router))
    for key, now in digests.items():
        if config.sources.get(key, now) != now:
            raise InputError(
                f"The code of {key if '.' in key else f'agent.{key}'} has changed since the run. "
                f"Restore it from code/{config.sources[key][:12]} in the run's store, or run again."
            )
