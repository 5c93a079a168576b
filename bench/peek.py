"""The peek on SmolLM2-1.7B and ARC, before Qwen2.5-7B's log, and beside the linear probes.

    python bench/peek.py MIRROR TABLES FOLDER [overrides]

MIRROR holds the benchmarks, and TABLES the logs that `logged_questions` names. The inputs, store
and outputs go to FOLDER, so the same command resumes. The run has no training rows, so the linear
probes are fitted on the calibration rows too.
"""

import os
import sys
from pathlib import Path

import numpy as np
from logged_questions import STRONG, write_inputs
from paper_agents import print_agents, print_routers
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold

import disrouter
from disrouter.agents import Features, Seat
from disrouter.agents.early_exit import EarlyExitAgent
from disrouter.agents.peek import PeekAgent
from disrouter.agents.probe import ProbeAgent
from disrouter.artifacts.job import FinishedJob
from disrouter.cli.composition import compose
from disrouter.engines.cached import CachedModel
from disrouter.engines.stats import RunStats
from disrouter.store import Store
from disrouter.tasks.load import load_splits
from disrouter.training.linear_probe import fit_probe, probe_confidence

SETTINGS = [
    "pool=smollm2",
    "pool.members.s1_7b.cost=0.2",
    f"+pool.members.strong={{recorded:log.parquet,model:{STRONG},cost:0.9}}",
    "pool.use=[s1_7b,strong]",
    "+agent.state._target_=peek.StateProbe",
    "+agent.start._target_=peek.StartProbe",
    "routers=[disrouter_peek,disrouter_state,disrouter_start,best_single,smallest,largest,oracle]",
    "alpha=[0.2,0.3,0.5,0.8]",
    "control=false",
    "data.train_size=0",
    "data.calibration_size=400",
    "data.eval_size=600",
    "generation.max_new_tokens=256",
    "generation.follow_up_tokens=12",
    "engine.dtype=bfloat16",
    "engine.batch_tokens=40960",
]


class StateProbe(ProbeAgent):
    probe_split = "calibration"


class StartProbe(EarlyExitAgent):
    probe_split = "calibration"


def print_inputs(settings, name):
    """What each input tells a linear probe: AUROCs on the calibration rows, cross-validated."""
    queries = load_splits(settings.benchmarks, settings.data, settings.task).calibration
    store = Store(settings.store.dir)
    model = CachedModel(name, settings.pool.members[name], settings.engine, store, RunStats())
    seat = Seat.of(settings, encoder_decoder=False)
    answers = model.generate("answers", list(map(seat.request, queries)))
    grades = model.grade([reply.text for reply in answers], queries)
    correct = np.array([right for _, right in grades])
    inputs = {}
    for label, agent in {"peek": PeekAgent(), "state": StateProbe(), "start": StartProbe()}.items():
        replies = model.generate(label, [agent.calls(seat, query, None)[0] for query in queries])
        inputs[label] = [agent.features(q, [r]) for q, r in zip(queries, replies, strict=True)]
    pairs = zip(inputs["state"], inputs["peek"], strict=True)
    inputs["state and peek"] = [Features(state.hidden_state, peek.values) for state, peek in pairs]
    benchmarks = np.array([query.benchmark for query in queries])
    print()
    for label, features in inputs.items():
        said = cross_validated(features, correct)
        for benchmark in sorted(set(benchmarks)):
            rows = benchmarks == benchmark
            print(f"{label}, {benchmark}: {roc_auc_score(correct[rows], said[rows]):.3f}")


def cross_validated(features, correct):
    said = np.zeros(len(correct))
    for fitting, held in StratifiedKFold(5, shuffle=True, random_state=0).split(correct, correct):
        probe = fit_probe([features[row] for row in fitting], correct[fitting], fitting)
        said[held] = [probe_confidence(probe, features[row]) for row in held]
    return said


def main():
    mirror, tables, folder = (Path(word).resolve() for word in sys.argv[1:4])
    tasks = write_inputs(["arc"], mirror, tables, folder, training=False)
    os.chdir(folder)
    overrides = [*tasks, *SETTINGS, *sys.argv[4:]]
    job = FinishedJob.open(disrouter.run(overrides).folder)
    print_agents(job)
    print_routers(job, "s1_7b", ["best_single"])
    print_inputs(compose(overrides), "s1_7b")


if __name__ == "__main__":
    main()
