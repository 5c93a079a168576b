"""The paper's figures beside a run's."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from harness import compose

from disrouter.artifacts.job import FinishedJob
from disrouter.report import terminal
from disrouter.report.groups import group_jobs
from disrouter.report.listings import beside_published
from disrouter.report.page import write_report
from disrouter.report.summary import Summary
from disrouter.tasks.catalogue import BENCHMARKS

RESULTS = pd.DataFrame(
    {"scope": ["in_domain", "out_of_domain", "all"], "alpha": 0.5, "router": "disrouter_rl"}
).assign(utility=0.5, utility_low=0.4, utility_high=0.6)


def facts_of(*overrides):
    settings = compose(*overrides)
    pool = settings.pool.chosen
    return (
        {"utility": settings.utility, "prompt": settings.prompt, "cost_by": settings.cost_by}
        | {"costs": ", ".join(f"{member.cost:g}" for member in pool.values())}
        | {f"model.{name}": f"{member.model}@abc (bfloat16)" for name, member in pool.items()}
        | {f"scored_split.{name}": "test" for name in settings.benchmarks or BENCHMARKS}
        | {"out_of_domain": ["headqa", "hellaswag", "squad"]}
    )


@pytest.mark.parametrize(
    ("overrides", "published"),
    [
        (["experiment=paper"], [("in domain", "0.61"), ("out of domain", "0.48")]),
        (["experiment=paper_subset"], [("in domain", "0.60")]),
        (["pool.use=[q3b,q14b]"], []),
        (["pool.members.q3b.cost=0.5"], []),
        (["pool.members.q3b.model=other/model"], []),
        (["benchmarks=[gsm8k,squad,hellaswag,headqa]"], []),
        (["utility=blend"], []),
        (["prompt=direct"], []),
    ],
)
def test_only_the_papers_setting_is_compared(overrides, published):
    listing = beside_published(facts_of(*overrides), RESULTS)
    assert [(row[2], row[4]) for row in listing.rows] == published


def test_the_subset_has_the_settings_that_key_the_whole_pools_stored_work():
    whole, subset = (compose(f"experiment={name}") for name in ("paper", "paper_subset"))
    differing = {"pool": {"use"}, "launch": True}
    assert whole.model_dump(exclude=differing) == subset.model_dump(exclude=differing)


@pytest.mark.long
def test_the_terminal_and_the_report_show_both(tmp_path, capsys):
    job = FinishedJob.open(
        shutil.copytree(Path(__file__).parent / "formats/v2/job", tmp_path / "job")
    )
    kept = {k: v for k, v in job.facts.items() if not k.startswith(("model.", "scored_split."))}
    job.facts = kept | facts_of("experiment=paper")
    terminal.show_summary(Summary(group_jobs([job])))
    (ours,) = (
        job.table("results").query("router == 'disrouter_sft' and scope == 'in_domain'").utility
    )
    line = next(line for line in capsys.readouterr().out.splitlines() if "in domain" in line)
    assert (line.split()[4], line.split()[-2:]) == (f"{ours:.3f}", ["0.57", f"{ours - 0.57:+.2f}"])
    page = write_report([job], tmp_path).read_text()
    assert "Beside the paper" in page and '<td class="number">0.57<' in page
