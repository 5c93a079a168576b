"""The live cascade."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np

from disrouter.agents.agent import Agent
from disrouter.agents.memory import check_fits
from disrouter.agents.model import StoredModel
from disrouter.agents.prompts import nearest_scenario
from disrouter.agents.work import Work
from disrouter.errors import InputError
from disrouter.grading import LETTERS, extract_answer
from disrouter.live.answer import Answer
from disrouter.live.blueprint import FILE, Blueprint
from disrouter.live.member import LiveMember
from disrouter.metrics.utility import Weights
from disrouter.routers import Context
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
        self._rule = blueprint.routers[router].router()
        rows = blueprint.calibration(list(blueprint.members).index(next(iter(members))))
        self._rule.fit(rows, rows, Context(store))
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
        members = {}
        for name in here:
            revision = blueprint.revisions[name]
            pinned = blueprint.members[name].model_copy(update={"revision": revision or None})
            model = StoredModel(name, pinned, blueprint.engine, store, Work())
            if model.identity.revision != revision:
                raise InputError(
                    f"{pinned.model} has changed since the run. Restore it, or run again."
                )
            uri = blueprint.adapters[name].get(blueprint.routers[router].method)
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
    ) -> Answer:
        """`kind` defaults to "choice" with `choices`, else "span". `alpha` defaults to the run's.

        `on_text` is given the reply so far, as it is written.
        """
        alpha = self.alpha if alpha is None else alpha
        weights = Weights.of(self.blueprint.utility, alpha)
        query = _query(question, choices, context, kind)
        limit = min(max_new_tokens or self.blueprint.max_new_tokens, self.blueprint.max_new_tokens)
        scenario = None if self._rule.method == "calibrated" else nearest_scenario(weights.cost)
        chain = self._rule.chain(weights)
        confidences: dict[str, float] = {}
        for index, gate in (*chain.gates, (chain.final, None)):
            name = self._rule.calibration.models[index]
            if (member := self.members.get(name)) is None:
                break
            seq2seq = member.model.identity.encoder_decoder
            # A member that ends the chain gives its base answer, as it did in the evaluation.
            agent = Agent(
                self.blueprint.prompt, limit, seq2seq, member.adapter if gate else None, scenario
            )
            if gate:
                confidences[name] = member.confidence(agent.probe(query))
                if not gate(np.array([confidences[name]]))[0]:
                    continue
            reply = member.reply(agent.request(query), agent.answering_adapter is not None, on_text)
            return Answer(
                text=reply.text,
                answer=extract_answer(reply.text, query.kind, query.choices),
                model=name,
                path=list(dict.fromkeys([*confidences, name])),
                cost=member.model.member.cost,
                confidences=confidences,
                alpha=alpha,
                prompt_tokens=reply.prompt_tokens,
                new_tokens=reply.new_tokens,
                cut=reply.cut,
            )
        if self._successor is None:
            raise RuntimeError("the chain left this process, which has no successor")
        rest = self._successor.ask(query, alpha, limit)
        return replace(
            rest, path=[*confidences, *rest.path], confidences=confidences | rest.confidences
        )


def _query(question: str, choices: Sequence[str] | None, context: str, kind: Kind | None) -> Query:
    options = () if choices is None else tuple(str(choice).strip() for choice in choices)
    if not question.strip():
        raise InputError("The question is empty. Ask something.")
    if sum(map(len, (question, context, *options))) > MOST_CHARACTERS:
        raise InputError(f"The question is over {MOST_CHARACTERS:,} characters. Shorten it.")
    if isinstance(choices, str) or len(options) == 1 or len(options) > len(LETTERS):
        raise InputError(f"Give choices as a list of 2 to {len(LETTERS)} options.")
    kind = kind or ("choice" if options else "span")
    if kind not in get_args(Kind) or (kind == "choice") != bool(options):
        raise InputError("kind must be 'choice' with choices, and 'number' or 'span' without.")
    return Query("", "", question.strip(), kind, (), options, context.strip())
