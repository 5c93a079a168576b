"""The live cascade."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np

from disrouter.agents import Seat
from disrouter.engines.memory import check_fits
from disrouter.engines.stored import StoredModel
from disrouter.engines.work import Work
from disrouter.errors import InputError
from disrouter.evaluation.blueprint import FILE, Blueprint, Wording
from disrouter.grading import LETTERS, extract_answer
from disrouter.live.answer import Answer
from disrouter.live.member import LiveMember
from disrouter.metrics.utility import Weights
from disrouter.progress import log
from disrouter.routers import Context, Signal
from disrouter.routers.build import build_router
from disrouter.routers.self_routing import SelfRouter
from disrouter.store import Store
from disrouter.store.adapters import open_adapter
from disrouter.tracking.connection import Connection
from disrouter.tracking.jobs import read_artifact
from disrouter.tracking.registry import Registry
from disrouter.types import MOST_CHARACTERS, Kind, Query


class Cascade:
    """A run's agents and stopping rule. Build one with `from_run`. Threads may share it."""

    def __init__(
        self,
        blueprint: Blueprint,
        router: str,
        members: dict[str, LiveMember],
        store: Store,
        alpha: float,
        successor: str | None,
    ) -> None:
        self.blueprint, self.router, self.members, self.alpha = blueprint, router, members, alpha
        self._rule = _rule_of(blueprint, router)
        rows = blueprint.calibration(list(blueprint.members).index(next(iter(members))))
        self._rule.fit(rows, rows, Context(store))
        agent = self._rule.agent
        if agent.source != blueprint.sources.get(agent.name, ""):
            log.warning(
                "The code of agent.%s has changed since the run; so may its routes.", agent.name
            )
        self._successor = None
        if successor:
            from disrouter.live.successor import Successor

            self._successor = Successor(successor)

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
    ) -> "Cascade":
        """Loads a parent or child run; None means the latest run that has agents.

        `router` defaults to the child's own, or else to the run's first `disrouter_` router. With
        `member`, only that agent lives here, and it passes queries to the `disrouter serve` at
        `successor`.
        """
        connection = Connection(tracking_uri, create=False)
        text, params = read_artifact(connection, run_id, FILE)
        blueprint = Blueprint.parse(text)
        router = router or params.get("router") or next(iter(blueprint.routers))
        if router not in blueprint.routers:
            raise InputError(
                f"{router} cannot run live here. Choose from {', '.join(blueprint.routers)}."
            )
        names = list(blueprint.members)
        if member is not None and member not in names:
            raise InputError(f"The run has no member {member!r}. Choose from {', '.join(names)}.")
        if bool(successor) != (member in names[:-1]):
            raise InputError(
                f"Give a successor exactly when member is one of: {', '.join(names[:-1])}."
            )
        here = [member] if member else names
        check_fits(
            {name: blueprint.members[name] for name in here}, blueprint.engine, together=True
        )
        store, registry = Store(Path(store_dir)), Registry(connection, "")
        members, method = {}, _rule_of(blueprint, router).method
        for name in here:
            revision = blueprint.revisions[name]
            pinned = blueprint.members[name].model_copy(update={"revision": revision or None})
            model = StoredModel(name, pinned, blueprint.engine, store, Work())
            if model.identity.revision != revision:
                raise InputError(
                    f"{pinned.model} has changed since the run. Restore it, or run again."
                )
            uri = blueprint.adapters[name].get(method)
            members[name] = LiveMember(
                model, open_adapter(registry.fetch(uri, store))[0] if uri else None
            )
        return cls(
            blueprint,
            router,
            members,
            store,
            float(params.get("alpha", blueprint.alpha)),
            successor,
        )

    def load(self) -> None:
        """Loads every member now, and not on its first question."""
        for member in self.members.values():
            member.load()

    def ask(
        self,
        question: str,
        alpha: float | None = None,
        *,
        choices: Sequence[str] | None = None,
        context: str = "",
        kind: Kind | None = None,
        max_new_tokens: int | None = None,
        on_text: Callable[[str], None] | None = None,
        task: str | None = None,
    ) -> Answer:
        """`kind` defaults to "choice" with `choices`, else "span". `alpha` defaults to the run's.

        `on_text` is given the reply so far, as it is written. `task` names the benchmark whose
        instruction and system prompt to use; by default, those that all of the run's share.
        """
        blueprint, agent = self.blueprint, self._rule.agent
        alpha = self.alpha if alpha is None else alpha
        weights = Weights.of(blueprint.utility, alpha)
        kind = kind or (None if choices else blueprint.kinds.get(task or ""))
        query = replace(_query(question, choices, context, kind), **dict(self._wording(task)))
        limit = min(max_new_tokens or blueprint.max_new_tokens, blueprint.max_new_tokens)
        scenario, chain = agent.signals[agent.signal_at(weights.cost)], self._rule.chain(weights)
        prepaid = Signal(np.empty(0), agent.charge, includes_answer=agent.reads_answer).prepaid
        confidences: dict[str, float] = {}
        cost = 0.0
        for index, gate in (*chain.gates, (chain.final, None)):
            name = self._rule.calibration.models[index]
            if (member := self.members.get(name)) is None:
                break
            seq2seq, price = member.model.identity.encoder_decoder, member.model.member.cost
            style, longest, seed = blueprint.prompt, blueprint.max_new_tokens, blueprint.seed
            seat = Seat(
                style, longest, seq2seq, member.adapter, scenario, seed, blueprint.follow_up
            )
            # A caller's own limit is not overrun by a follow-up.
            short = seat if limit == longest else replace(seat, max_new_tokens=limit, follow_up=0)
            last = name == list(blueprint.members)[-1]
            answering = (short.request(query), None) if last else agent.answer(short, query)
            reply = member.reply(*answering, None) if gate and agent.reads_answer else None
            if gate:
                calls = agent.checked_calls(seat, query, reply.text if reply else None)
                confidences[name] = agent.checked_confidence(query, member.ask(calls))
                cost += agent.charge * price
                if not gate(np.array([confidences[name]]))[0]:
                    continue
            reply = reply or member.reply(*answering, on_text)
            return Answer(
                text=reply.text,
                answer=extract_answer(reply.text, query.kind, query.choices),
                model=name,
                path=list(dict.fromkeys([*confidences, name])),
                cost=cost + price * (1 - prepaid if gate else 1),
                confidences=confidences,
                alpha=alpha,
                prompt_tokens=reply.prompt_tokens,
                new_tokens=reply.new_tokens,
                cut=reply.cut,
            )
        if self._successor is None:
            raise RuntimeError("the chain left this process, which has no successor")
        rest = self._successor.ask(query, alpha, limit, task)
        path, confidences = [*confidences, *rest.path], confidences | rest.confidences
        return replace(rest, path=path, cost=cost + rest.cost, confidences=confidences)

    def _wording(self, task: str | None) -> Wording:
        tasks = self.blueprint.tasks
        if task is None:
            return next(iter(shared)) if len(shared := set(tasks.values())) == 1 else Wording()
        if task not in tasks:
            raise InputError(f"The run has no task {task!r}. Choose from {', '.join(tasks)}.")
        return tasks[task]


def _rule_of(blueprint: Blueprint, name: str) -> SelfRouter:
    router = build_router(name, blueprint.routers[name], blueprint.agents, stored=True)
    if not isinstance(router, SelfRouter):
        raise InputError(f"{name} is no longer a cascade of agents. Restore its class.")
    return router


def _query(question: str, choices: Sequence[str] | None, context: str, kind: Kind | None) -> Query:
    options = () if choices is None else tuple(str(choice).strip() for choice in choices)
    if not question.strip():
        raise InputError("The question is empty. Ask something.")
    if sum(map(len, (question, context, *options))) > MOST_CHARACTERS:
        raise InputError(f"The question is over {MOST_CHARACTERS:,} characters. Shorten it.")
    if isinstance(choices, str) or len(options) == 1 or len(options) > len(LETTERS):
        raise InputError(f"Give choices as a list of 2 to {len(LETTERS)} options.")
    kind = kind or ("choice" if options else "span")
    if kind not in get_args(Kind) or (options and kind != "choice"):
        raise InputError(f"kind must be one of {', '.join(get_args(Kind))}; with choices, choice.")
    return Query("", "", question.strip(), kind, (), options, context.strip())
