"""The label and train stages: how often a member is right, and the adapters that learn it."""

from dataclasses import dataclass, field

import numpy as np

from disrouter.agents import Agent
from disrouter.agents.assessor import fit_assessor
from disrouter.artifacts.score_name import score_name
from disrouter.routers.factory import Needs
from disrouter.stages.adapter_training import AdapterTraining, Executor, Labels, recipe
from disrouter.stages.member import PoolMember, TrainedAdapter
from disrouter.store.adapters import open_adapter
from disrouter.store.store import Arrays
from disrouter.support.hashing import digest
from disrouter.support.progress import log
from disrouter.training.labels import sample_labels


@dataclass
class Learned:
    """What one member's agents have learned from its labels. Both dicts are by kind of agent."""

    labels: Labels
    adapters: dict[str, TrainedAdapter] = field(default_factory=dict)
    # An assessor stands in for an adapter. It gives a confidence from the question alone.
    assessors: dict[str, Arrays] = field(default_factory=dict)
    # The kinds that were not trained, since the labels could teach them nothing.
    skipped: list[str] = field(default_factory=list)


def label(member: PoolMember, needs: Needs) -> Labels:
    """Samples and grades answers to the training rows, if an agent or a router learns from them."""
    with member.model.stats.stage("label"):
        agents = member.lineage(needs.agents)
        learns = any(member.trains(agent) or member.learns_from_words(agent) for agent in agents)
        if not (needs.labels or learns):
            return Labels([], None)
        rows, summary = sample_labels(member.labeller, member.splits.train, member.settings)
    if summary:
        score = score_name(member.settings.reference)
        log.info("%s: %s%s", member.name, score, str(summary).removeprefix("accuracy"))
    return Labels(rows, summary)


def train_agents(member: PoolMember, labels: Labels, needs: Needs, executor: Executor) -> Learned:
    """Each agent's adapter is given, found in the store, or trained by the executor."""
    learned = Learned(labels)
    with member.model.stats.stage("train"):
        labels_digest = digest(labels.rows)
        for agent in member.lineage(needs.agents):
            start = learned.adapters.get(agent.starts_from or "")
            adapter = member.given if member.is_given(agent) else start
            if member.trains(agent):
                key = _adapter_key(member, agent, labels_digest, start)
                training = AdapterTraining(member, agent, labels, key, start)
                if training.folder.exists():
                    adapter = TrainedAdapter(*open_adapter(training.folder))
                elif agent.needs_varied_labels and labels.summary and labels.summary.problem:
                    # The member then has one confidence for every query.
                    learned.assessors[agent.name] = {"usual": np.array([labels.summary.accuracy])}
                    learned.skipped.append(agent.name)
                    adapter = None
                else:
                    adapter = executor.train(training)
            elif member.learns_from_words(agent):
                learned.assessors[agent.name] = _word_assessor(member, labels, labels_digest)
            if adapter:
                learned.adapters[agent.name] = adapter
                _warn_of_training(member, agent, adapter)
    return learned


def _warn_of_training(member: PoolMember, agent: Agent, adapter: TrainedAdapter) -> None:
    manifest = adapter.manifest
    if manifest.method != agent.name or not manifest.history:
        return
    warning = agent.training_warning(manifest.history)
    if warning:
        log.warning("%s %s", member.name, warning)


def _adapter_key(
    member: PoolMember, agent: Agent, labels_digest: str, start: TrainedAdapter | None
) -> str:
    """Today's key, unless the store has the adapter only under an earlier release's."""
    model = member.model
    settings = recipe(agent, member.settings)
    start_digest = start.adapter.digest if start else None

    declared = vars(type(agent))  # A subclass does not inherit a version: its code differs.
    versions = [declared.get("version") or [agent.version, agent.code_digest]]
    if "former_version" in declared:
        versions.append(agent.former_version)

    weights_key = model.engine.weights_key
    weights_keys = [weights_key]
    if weights_key:
        for revision in model.identity.former_revisions:
            weights_keys.append((revision, *weights_key[1:]))

    candidates = []  # Each list starts with what holds today.
    for keys in [model.keys, *model.former_keys]:
        # The stop rule is in the key only if the training writes replies.
        model_key = keys.current if "max_new_tokens" in settings else keys.lasting
        for version in versions:
            for weights in weights_keys:
                key = digest(version, model_key, labels_digest, settings, start_digest, *weights)
                candidates.append(key)
    todays_key = candidates[0]
    for key in candidates:
        if model.store.adapter_dir(key).exists():
            return key
    return todays_key


def _word_assessor(member: PoolMember, labels: Labels, labels_digest: str) -> Arrays:
    if labels.summary is None:  # A plan has not sampled them.
        return {"usual": np.ones(1)}
    log.info(
        "%s has no weights here, so its confidence is learned from the questions' words. "
        "Give it `weights` to train an adapter.",
        member.name,
    )
    key = digest("assessor", labels_digest)
    return member.model.store.arrays(key, "assessor", lambda: fit_assessor(labels.rows))
