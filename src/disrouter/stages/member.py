"""One model of a pool, with the job's rows and any adapter that its config gives it."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from disrouter.agents import Agent, Seat
from disrouter.agents.factory import build_agent
from disrouter.agents.paper import SCENARIOS
from disrouter.config import Settings
from disrouter.engines.adapter_check import require_check
from disrouter.engines.cached import CachedModel
from disrouter.errors import InputError
from disrouter.store.adapters import Manifest, open_adapter
from disrouter.support.hashing import digest
from disrouter.tasks.splits import Splits, stem, topics
from disrouter.types import Adapter


class TrainedAdapter(NamedTuple):
    """An adapter's folder, and the record of its training."""

    adapter: Adapter
    manifest: Manifest


class PoolMember:
    """A model behind the store, with the rows and settings that the stages ask it by."""

    def __init__(self, model: CachedModel, splits: Splits, settings: Settings) -> None:
        self.name = model.name
        self.model = model
        self.splits = splits
        self.settings = settings
        # The model that writes its labels: itself, or the same model on a server.
        self.labeller = model
        self.seat = Seat.of(
            settings,
            model.identity.encoder_decoder,
            model.grade,
            is_served=bool(model.member.server),
        )
        # The adapter that its config names.
        self.given = self._open_given() if model.member.adapter else None

    def lineage(self, agents: Sequence[Agent]) -> list[Agent]:
        """The agents, each after the kind whose adapter it continues."""
        ordered: dict[str, Agent] = {}
        for agent in agents:
            if agent.starts_from and not self.is_given(agent):
                earlier = self.lineage([build_agent(agent.starts_from, self.settings.agent)])
                ordered |= {kind.name: kind for kind in earlier}
            ordered[agent.name] = agent
        return list(ordered.values())

    def is_given(self, agent: Agent) -> bool:
        return self.given is not None and self.given.manifest.method == agent.name

    def trains(self, agent: Agent) -> bool:
        """Whether this kind needs an adapter that is trained on this member's labels."""
        return agent.trains and self.model.engine.can_train and not self.is_given(agent)

    def learns_from_words(self, agent: Agent) -> bool:
        """Whether, having no weights here, it learns this kind's confidence from the questions."""
        server = self.model.member.server
        wanted = agent.learns_from_words and server is not None and server.assess == "learned"
        return wanted and not (self.trains(agent) or self.is_given(agent))

    def _open_given(self) -> TrainedAdapter:
        """The adapter that the config names. It is refused if it does not suit this run."""
        adapter, manifest = open_adapter(Path(str(self.model.member.adapter)).expanduser())
        key = f"pool.members.{self.name}.adapter"
        self._check_base_model(key, manifest)
        if manifest.prompt != self.settings.prompt:
            raise InputError(
                f"{key} was trained with prompt={manifest.prompt}. Run with that, "
                "or train a new one."
            )
        self._check_template(key, manifest)
        self._check_scenarios(key, manifest)
        if not self.model.engine.can_train or self.settings.engine.backend == "vllm":
            require_check(self.name, adapter)
        self._check_no_leak(key, manifest)
        return TrainedAdapter(adapter, manifest)

    def _check_base_model(self, key: str, manifest: Manifest) -> None:
        identity = self.model.identity
        if identity.revision:
            is_same = identity.has_revision(manifest.revision)
        else:  # A server does not say which revision it holds.
            is_same = manifest.model == identity.name
        if not is_same:
            raise InputError(
                f"{key} belongs to another base model, "
                f"{manifest.model} at {manifest.revision[:12]}, "
                f"not {identity.name} at {identity.revision[:12]}. Set the member's model and "
                "revision to match, or train a new adapter."
            )

    def _check_no_leak(self, key: str, manifest: Manifest) -> None:
        trained_on = set(manifest.topics)
        seen = set()
        for query in self.splits.calibration + self.splits.evaluation:
            names = [stem(query), *topics([query])]
            if any(topic_digest(name) in trained_on for name in names):
                seen.add(stem(query))
        if seen:
            raise InputError(
                f"{key} was trained on {len(seen)} of this run's held-out questions or passages. "
                "Use the data and data.seed that it was trained with, or train a new one."
            )

    def _check_scenarios(self, key: str, manifest: Manifest) -> None:
        if manifest.method not in self.settings.agent:
            return
        then = manifest.settings.get(f"agent.{manifest.method}.scenarios")
        if then != build_agent(manifest.method, self.settings.agent).options.get("scenarios"):
            override = scenarios_override(manifest.method, then or list(map(asdict, SCENARIOS)))
            raise InputError(
                f"{key} was trained on other scenarios. Run with {shlex.quote(override)}, or train "
                "a new one."
            )

    def _check_template(self, key: str, manifest: Manifest) -> None:
        """Refuses an adapter that would be given other prompts than it was trained on."""
        # A served member's adapter runs here if its weights do.
        engine = getattr(self.model.engine, "local", self.model.engine)
        then = manifest.settings.get("chat_template_kwargs", {})
        now = engine.template
        names = set(then) | set(now)
        if not engine.in_process:  # A server cannot be given the date.
            names.discard("strftime_now")
        overrides = []
        for name in sorted(names):
            if then.get(name) != now.get(name):
                value = json.dumps(then.get(name), ensure_ascii=False)
                overrides.append(f"++pool.members.{self.name}.chat_template_kwargs.{name}={value}")
        if overrides:
            raise InputError(
                f"{key} was trained with other chat_template_kwargs. Run with "
                f"{shlex.join(overrides)}, or train a new one."
            )


def scenarios_override(agent: str, scenarios: list[dict[str, Any]]) -> str:
    return f"++agent.{agent}.scenarios={for_hydra(scenarios)}"


def for_hydra(value: Any) -> str:
    """A value as an override writes it: as JSON, but with bare keys."""
    if isinstance(value, list):
        return "[" + ",".join(map(for_hydra, value)) + "]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{for_hydra(inner)}" for key, inner in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)


def topic_digest(topic: str) -> str:
    """How a manifest lists a passage or question that its adapter was trained on."""
    return digest(topic)[:16]
