"""The live cascade."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, cast

from disrouter.engines.cached import CachedModel
from disrouter.engines.memory import check_fits
from disrouter.engines.stats import RunStats
from disrouter.errors import InputError
from disrouter.hashing import digest
from disrouter.metrics.utility import Weights
from disrouter.progress import log
from disrouter.routers import Context
from disrouter.routers.agent_router import AgentRouter
from disrouter.routers.chain import Chain, Step
from disrouter.routers.factory import build_router
from disrouter.routers.fitted import FittedRouter
from disrouter.routers.mesh import Mesh
from disrouter.routers.relay import Relay
from disrouter.routers.tradeoff import Tradeoff, at_price
from disrouter.serving.answer import Answer
from disrouter.serving.config import CascadeConfig, TaskWording, unpacked
from disrouter.serving.former_tradeoff import FormerTradeoff
from disrouter.serving.member import Caller, LiveMember
from disrouter.serving.request import RouteRequest
from disrouter.serving.session import RouteSession
from disrouter.serving.source import Source
from disrouter.store import Store
from disrouter.store.adapters import open_adapter
from disrouter.store.store import Arrays
from disrouter.tasks.splits import unit_hash
from disrouter.types import Kind, Query

_MOST_RELAYS = 32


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
        self.config, self.router, self.members, self.alpha = config, router, members, config.alpha
        self.budget: float | None = None
        self.keep: float | None = None
        built, first = (
            _build_router(config, router),
            list(config.members).index(next(iter(members))),
        )
        rows = config.calibration(first if built.forward_only or not successor else 0)
        build = partial(_build_router, config, router, unpacked(config.kept.get(router)))
        self._fitted = FittedRouter(router, build, rows, rows, Context(store), config.safeguard)
        self._router = cast(AgentRouter, self._fitted.router)
        # Relays need only agree on what a cost is, so their members may come from different runs.
        scale = digest("relay", config.cost_by, config.cost_unit)[:12]
        self.fingerprint = scale if isinstance(built, Relay) else config.fingerprint(router)
        if built.agent.code_digest != config.sources.get(built.agent.name, ""):
            log.warning(
                "The code of agent.%s has changed since the run; so may its routes.", built.method
            )
        self._mix = lru_cache(64)(lambda target, value: self._tradeoff.mix(target, value))
        self._successor = None
        if successor:
            from disrouter.serving.successor import Successor

            self._successor = Successor(successor, self.fingerprint)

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
        return cls._from(source, Store(Path(store_dir)), router, member, successor)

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
        with TemporaryDirectory() as unused:  # Nothing live is stored.
            return cls._from(source, Store(Path(unused)), router, member, successor)

    @classmethod
    def _from(
        cls,
        source: Source,
        store: Store,
        router: str | None,
        member: str | None,
        successor: str | None,
    ) -> "Cascade":
        config, names = source.config, list(source.config.members)
        router = source.router(router)
        built = _build_router(config, router)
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
            if model.identity.revision != config.revisions[name]:
                raise InputError(
                    f"{own.model} has changed since the run. Restore it, or run again."
                )
            uri = config.adapters[name].get(built.method)
            adapter = open_adapter(source.adapter(uri, store))[0] if uri else None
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
        """`kind` defaults to "choice" with `choices`, to "chat" with `history`, and else to "span".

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
    ) -> RouteRequest:
        """A query with its kind, wording and weights. `aims` may set alpha, budget or keep."""
        chat = kind == "chat" or bool(turns and not (kind or task or query.choices))
        kind = kind or ("choice" if query.choices else self.config.kinds.get(task or "", "span"))
        query = replace(query, kind="span" if kind == "chat" else kind, **dict(self._wording(task)))
        return RouteRequest(
            query, *self.weights_for(aims, query.question), task, turns=turns, chat=chat
        )

    def run(self, request: RouteRequest, caller: Caller) -> Answer:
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
        if self._successor and isinstance(self._router, Relay):
            return self._relay(weights)[0].step(confidences)
        return self._router.step(question, confidences, weights)

    def weights_for(
        self, aims: Mapping[str, float | None], question: str = ""
    ) -> tuple[float, Weights]:
        """The α and weights for a question. A hash of its text picks its side of a target's mix."""
        defaults = {"budget": self.budget, "keep": self.keep}
        given, usual = ({n: v for n, v in d.items() if v is not None} for d in (aims, defaults))
        (name, value), *others = (given or usual or {"alpha": self.alpha}).items()
        if others:
            raise InputError(f"Give {name} or {others[0][0]}, not both.")
        if name == "alpha":
            return value, self._fitted.guarded(Weights.of(self.config.utility, value))
        if not 0 < value <= (1 if name == "keep" else math.inf):
            most = " and up to 1" if name == "keep" else ""
            raise InputError(f"{name} is {value}. Give a number above 0{most}.")
        mix = self._mix(name, value)
        price = mix.dearer if unit_hash(question, 0, "mix") < mix.share else mix.cheaper
        return price, at_price(self._fitted, price)

    def unreachable_target(self) -> str | None:
        """A warning, if no setting is shown to meet its budget or keep."""
        for name, value in {"budget": self.budget, "keep": self.keep}.items():
            if value is not None:
                return self._mix(name, value).warning(name, value, len(self._tradeoff.rows))
        return None

    @cached_property
    def _tradeoff(self) -> Tradeoff | FormerTradeoff:
        config = self.config
        if not set(self._router.agent.signals) <= set(config.signals):
            raise InputError(
                f"{self.router} has no calibration rows to choose by. Give alpha, or run again "
                "with budget or keep."
            )
        if config.is_former:
            return FormerTradeoff(self._fitted, config.unscored)
        return Tradeoff(
            self._fitted, config.target_confidence, config.evaluation_rows, config.unscored
        )

    def _wording(self, task: str | None) -> TaskWording:
        tasks = self.config.tasks
        if task is None:
            return next(iter(shared)) if len(shared := set(tasks.values())) == 1 else TaskWording()
        if task not in tasks:
            raise InputError(f"The run has no task {task!r}. Choose from {', '.join(tasks)}.")
        return tasks[task]


def _build_router(config: CascadeConfig, name: str, state: Arrays | None = None) -> AgentRouter:
    router = build_router(name, config.routers[name], config.agents, stored=True)
    if not isinstance(router, AgentRouter):
        raise InputError(f"{name} is no longer a cascade of agents. Restore its class.")
    router.restore(state or {})
    if isinstance(router, Mesh) and config.is_former:
        router.shortlist = len(config.members)
    return router
