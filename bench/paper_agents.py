"""The LoRA agents on Granite 4.0 350M, before a strong model's log, as one table.

    python bench/paper_agents.py MIRROR TABLES FOLDER [overrides]

MIRROR holds the benchmarks, and TABLES the logs that `logged_questions` names. The inputs, store
and outputs go to FOLDER, so the same command resumes.
"""

import os
import sys
from pathlib import Path

from logged_questions import STRONG, write_inputs

import disrouter

SETTINGS = [
    "pool=granite_smollm2",
    "pool.members.g350m.cost=0.1",
    f"+pool.members.strong={{recorded:log.parquet,model:{STRONG},cost:0.9}}",
    "pool.use=[g350m,strong]",
    "routers=[disrouter_sft,disrouter_rl,disrouter_calibrated,best_single,best_per_benchmark,"
    "smallest,largest,oracle]",
    "data.train_size=400",
    "data.calibration_size=200",
    "data.eval_size=300",
    "labels.samples=4",
    "data.forced_size=100",
    "sft.examples=1600",
    "sft.learning_rate=4e-4",
    "rl.examples=640",
    "rl.learning_rate=1e-4",
    "calibrated.epochs=1",
    "generation.max_new_tokens=256",
    "generation.follow_up_tokens=12",
    "engine.dtype=bfloat16",
    "engine.batch_tokens=76800",
]


def main():
    mirror, tables, folder = (Path(word).resolve() for word in sys.argv[1:4])
    tasks = write_inputs(["gsm8k", "arc"], mirror, tables, folder)
    os.chdir(folder)
    disrouter.run([*tasks, *SETTINGS, *sys.argv[4:]])


if __name__ == "__main__":
    main()
