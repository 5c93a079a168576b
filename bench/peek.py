"""The peek on SmolLM2-1.7B and ARC, before Qwen2.5-7B's log, and beside the linear probes.

    python bench/peek.py MIRROR TABLES FOLDER [overrides]

MIRROR holds the benchmarks, and TABLES the logs that `logged_questions` names. The inputs, store
and outputs go to FOLDER, so the same command resumes. The run has no training rows, so the linear
probes are fitted on the calibration rows too.
"""

import os
import sys
from pathlib import Path

from logged_questions import STRONG, write_inputs
from paper_agents import print_agents, print_routers

import disrouter
from disrouter.agents.early_exit import EarlyExitAgent
from disrouter.agents.probe import ProbeAgent
from disrouter.report.job import Job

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
    "engine.batch_tokens=24576",
]


class StateProbe(ProbeAgent):
    probe_split = "calibration"


class StartProbe(EarlyExitAgent):
    probe_split = "calibration"


def main():
    mirror, tables, folder = (Path(word).resolve() for word in sys.argv[1:4])
    tasks = write_inputs(["arc"], mirror, tables, folder, training=False)
    os.chdir(folder)
    job = Job.open(disrouter.run([*tasks, *SETTINGS, *sys.argv[4:]]).folder)
    print_agents(job)
    print_routers(job, "s1_7b", ["best_single"])


if __name__ == "__main__":
    main()
