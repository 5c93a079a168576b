"""The train stage: each of a member's adapters is given, found in the store, or trained."""

from collections.abc import Sequence

import numpy as np

from disrouter.agents import Agent
from disrouter.agents.assessor import fit_assessor
from disrouter.hashing import digest
from disrouter.pool.adapter_training import AdapterTraining, recipe
from disrouter.pool.executor import Executor
from disrouter.pool.member import PoolMember, TrainedAdapter
from disrouter.progress import log
from disrouter.store.adapters import open_adapter
from disrouter.store.store import Arrays


def train_agents(member: PoolMember, agents: Sequence[Agent], executor: Executor) -> None:
    """Fills in the member's adapters, and its assessors where it can have no adapter."""
    labels_digest = digest(member.labels)
    for agent in member.lineage(agents):
        start = member.adapters.get(agent.starts_from or "")
        found = member.given if member.is_given(agent) else start
        if member.trains(agent):
            key = _adapter_key(member, agent, labels_digest, start)
            found = _load_or_train(member, agent, key, start, executor)
        elif member.learns_from_words(agent):
            member.assessors[agent.name] = _word_assessor(member, labels_digest)
        if found:
            member.adapters[agent.name] = found
            history = found.manifest.history if found.manifest.method == agent.name else []
            if history and (warning := agent.training_warning(history)):
                log.warning("%s %s", member.name, warning)


def _load_or_train(
    member: PoolMember, agent: Agent, key: str, start: TrainedAdapter | None, executor: Executor
) -> TrainedAdapter | None:
    """None if the training is skipped. The member then has one confidence for every query."""
    folder, summary = member.model.store.adapter_dir(key), member.label_summary
    if folder.exists():
        return TrainedAdapter(*open_adapter(folder))
    if agent.needs_varied_labels and summary and summary.problem:
        member.skipped.append(agent.name)
        member.assessors[agent.name] = {"usual": np.array([summary.accuracy])}
        return None
    return executor.train(AdapterTraining(member, agent, key, start))


def _adapter_key(
    member: PoolMember, agent: Agent, labels_digest: str, start: TrainedAdapter | None
) -> str:
    """Today's key, unless the store has the adapter only under an earlier release's."""
    model, settings = member.model, recipe(agent, member.settings)
    declared = vars(type(agent))  # A subclass does not inherit a version: its code differs.
    versions = [declared.get("version") or [agent.version, agent.code_digest]]
    if "former_version" in declared:
        versions.append(agent.former_version)
    weights_keys = [own := model.engine.weights_key]
    if own:
        weights_keys += [(revision, *own[1:]) for revision in model.identity.former_revisions]
    candidates = [
        # The stop rule is in the key only if the training writes replies of its own.
        digest(
            version,
            keys.current if "max_new_tokens" in settings else keys.lasting,
            *(labels_digest, settings, start and start.adapter.digest),
            *weights,
        )
        for keys in (model.keys, *model.former_keys)
        for version in versions
        for weights in weights_keys
    ]
    return next((key for key in candidates if model.store.adapter_dir(key).exists()), candidates[0])


def _word_assessor(member: PoolMember, labels_digest: str) -> Arrays:
    if member.label_summary is None:  # A dry run's labels are placeholders.
        return {"usual": np.ones(1)}
    log.info(
        "%s has no weights here, so its confidence is learned from the questions' words. "
        "Give it `weights` to train an adapter.",
        member.name,
    )
    key = digest("assessor", labels_digest)
    return member.model.store.arrays(key, "assessor", lambda: fit_assessor(member.labels))
