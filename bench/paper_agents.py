"""Agents on Granite 4.0 350M, before a strong model's log: their tables, and two replies.

    python bench/paper_agents.py MIRROR TABLES FOLDER [overrides]

MIRROR holds the benchmarks, and TABLES the logs that `logged_questions` names. The inputs, store
and outputs go to FOLDER, so the same command resumes.
"""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

from logged_questions import STRONG, write_inputs

import disrouter
from disrouter.agents import Seat, SftAgent
from disrouter.artifacts.job import FinishedJob
from disrouter.cli.composition import compose
from disrouter.engines.base import in_order
from disrouter.engines.hf.model import LoadedModel
from disrouter.engines.identity import identify
from disrouter.report.listings import bounded, number
from disrouter.store import Store
from disrouter.store.adapters import open_adapter
from disrouter.types import Query

SETTINGS = [
    "pool=granite_smollm2",
    "pool.members.g350m.cost=0.1",
    f"+pool.members.strong={{recorded:log.parquet,model:{STRONG},cost:0.9}}",
    "pool.use=[g350m,strong]",
    "routers=[disrouter_sft,disrouter_rl,disrouter_calibrated,disrouter_mesh,disrouter_probe,"
    "disrouter_peek,disrouter_early_exit,disrouter_logprob,"
    "best_per_benchmark,best_single,smallest,largest]",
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
# Our own, in no benchmark.
QUESTIONS = [
    Query("", "", "Which of these is a liquid at room temperature?", "choice", (), ("ice", "milk")),
    Query(
        "",
        "",
        "A ferry makes 7 crossings a day with 46 cars each, but on Sundays 3 crossings with a "
        "third fewer than 48 cars. A ticket is $12, and one car in ten goes free. What does the "
        "ferry take in 5 weeks?",
        "number",
        (),
    ),
]


def print_row(*cells):
    print(f"| {' | '.join(cells)} |")


def print_agents(job):
    print()
    print_row("Agent", "`follows_format`", "Answer rate", "AUROC", "Change in forced accuracy")
    for row in job.table("self_assessment").query("scope == 'all'").to_dict("records"):
        follows = number(row["follows_format"], ".1%")
        change = number(row["forced_accuracy_change"], "+.3f")
        area = bounded(row, "auroc_within")
        print_row(row["agent"], follows, f"{row['answer_rate']:.0%}", area, change)


def print_routers(job, member, rivals):
    keys = ["router", "alpha", "scope"]
    rows = job.table("results").merge(job.table("details"), on=keys).query("scope == 'all'")
    leads = job.table("comparisons").query("scope == 'all'")
    leads = leads.set_index(["router", "alpha", "against"])
    print()
    print_row("α", "Router", "Accuracy", "Cost", f"Share of {member}", "Utility", *rivals)
    for row in rows.to_dict("records"):
        cells = [f"{row['alpha']:g}", row["router"], number(row["accuracy"]), number(row["cost"])]
        cells.append(f"{row[f'share.{member}']:.0%}")
        cells.append("{utility:.3f} ({utility_low:.3f}, {utility_high:.3f})".format(**row))
        for rival in rivals:
            pair = row["router"], row["alpha"], rival
            lead = "{difference:+.3f} ({low:+.3f}, {high:+.3f}) {outcome}"
            cells.append(lead.format(**leads.loc[pair]) if pair in leads.index else "")
        print_row(*cells)


def print_replies(job, settings):
    """What the SFT agent writes in the Cost First scenario, with nothing forced."""
    digests = json.loads((job.folder / "cascade.json").read_text())["adapter_digests"]["g350m"]
    if "sft" not in digests:
        return
    folder = Store(settings.store.dir).find_adapter(digest=digests["sft"])
    adapter, _ = open_adapter(folder)
    agent = SftAgent()
    seat = replace(Seat.of(settings, False), adapter=adapter, scenario=agent.scenarios[2])
    requests = []
    for query in QUESTIONS:
        task = settings.task["logged_arc" if query.choices else "logged_gsm8k"]
        requests.append(agent.unforced(seat, replace(query, instruction=task.instruction["cot"])))
    identity = identify(settings.pool.members["g350m"].model)
    model = LoadedModel.load(identity, "cpu", settings.engine.dtype)
    for query, reply in zip(QUESTIONS, in_order(model.generate(requests, adapter)), strict=True):
        print(f"\n{query.question}\n{reply.text}")


def main():
    mirror, tables, folder = (Path(word).resolve() for word in sys.argv[1:4])
    tasks = write_inputs(["gsm8k", "arc"], mirror, tables, folder)
    os.chdir(folder)
    overrides = [*tasks, *SETTINGS, *sys.argv[4:]]
    job = FinishedJob.open(disrouter.run(overrides).folder)
    print_agents(job)
    print_routers(job, "g350m", ["best_single", "best_per_benchmark"])
    print_replies(job, compose(overrides))


if __name__ == "__main__":
    main()
