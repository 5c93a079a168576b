"""The tables that a job prints."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from disrouter.agents import Agent
from disrouter.evaluation.review import Estimate, Review
from disrouter.grading import is_rejection
from disrouter.measure import Measure
from disrouter.pool.member import PoolMember, for_hydra, scenarios_override
from disrouter.progress import log
from disrouter.report import listings
from disrouter.report.job import Job
from disrouter.report.listings import number, small
from disrouter.report.published import beside_published
from disrouter.report.summary import about_reference
from disrouter.report.trainings import (
    TrainingJob,
    training_listing,
    training_sentences,
    training_table,
)

FORMULAS = {"paper": "accuracy − α·cost", "blend": "α·accuracy + (1−α)·(1−cost)"}


def show(
    title: str, headers: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1
) -> None:
    """Prints plain text as a table, but no empty column. The first `labels` align to the left."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    rows = list(rows)
    filled = [index for index in range(len(headers)) if any(row[index] for row in rows)]
    for index in filled:
        table.add_column(
            Text(headers[index]), justify="left" if index < labels else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(row[index]) for index in filled))
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 160
    console.print(Text(f"\n{title}", style="bold"), table)


def show_listing(
    listing: listings.Listing | None, prefix: str = "", measure: Measure | None = None
) -> None:
    if listing:
        listing = listing.worded(measure or Measure())
        show(prefix + listing.title, listing.headers, listing.rows, listing.labels)


def show_diagnosis(tables: Mapping[str, pd.DataFrame]) -> None:
    """At the α nearest the middle; the files have them all."""
    alpha = min(tables["details"]["alpha"], key=lambda value: abs(value - 0.5))
    details, members, subsets = (
        tables[name][tables[name]["alpha"] == alpha] if name in tables else pd.DataFrame()
        for name in ("details", "members", "subsets")
    )
    show_listing(listings.losses(details[details["scope"] == "all"]))
    show_listing(listings.members(members))
    show_listing(listings.subsets(subsets))


def show_results(job: Job, tables: Mapping[str, pd.DataFrame]) -> None:
    results, details, comparisons = (tables[n] for n in ("results", "details", "comparisons"))
    shares = [column for column in details if str(column).startswith("share.")]
    against = comparisons[comparisons["against"] == "best_single"].astype({"alpha": float})
    keys = ["router", "alpha", "scope"]
    rows = results.merge(details, on=keys).merge(against, on=keys, how="left")
    rows = rows[rows["scope"] == "all"]
    synthetic = ", synthetic tasks" if job.facts["synthetic"] else ""
    print(
        f"\n{job.facts['pool']}: {rows['n'].iloc[0]} queries{synthetic}; "
        f"utility = {job.measure.word(FORMULAS[job.facts['utility']])}"
    )
    print(f"'answered by' is the % for {' / '.join(str(s).removeprefix('share.') for s in shares)}")
    for alpha, group in rows.groupby("alpha"):
        show(
            f"α = {alpha:g}",
            [
                "router",
                "utility",
                "95% interval",
                "vs best single",
                "spend",
                job.measure.name,
                "cost",
                "$ per 1,000",
                "answered by",
                "not from routing",
            ],
            [
                [
                    row["router"],
                    number(row["utility"]),
                    f"{row['utility_low']:.3f}..{row['utility_high']:.3f}",
                    ""
                    if pd.isna(row["outcome"])
                    else f"{row['difference']:+.3f} {row['outcome']:8}",
                    number(row["spend"], ".2f"),
                    number(row["accuracy"]),
                    small(row["cost"]),
                    small(1000 * row["cost_usd"]),
                    "/".join(f"{100 * row[share]:.0f}" for share in shares),
                    "" if pd.isna(row.get("note")) else job.measure.word(row["note"]),
                ]
                for row in group.sort_values("utility", ascending=False, kind="stable").to_dict(
                    "records"
                )
            ],
        )
    if reference := job.facts.get("reference"):
        print(about_reference(reference))
    for note in job.facts.get("notes", []):
        print(note)
    show_listing(beside_published(job.facts, results))
    show_listing(listings.targets(tables.get("targets", pd.DataFrame())), measure=job.measure)
    if len(dear := rows[rows["spend"] > 1.005]):
        log.warning(
            "These take more compute than always asking the largest model (spend over 1): %s. "
            "cost_by=compute makes routers pay for that.",
            ", ".join(f"{r.router} at α={r.alpha:g} ({r.spend:.2f})" for r in dear.itertuples()),
        )


def show_assessment(table: pd.DataFrame, measure: Measure, title: str = "Self-assessment") -> None:
    if "note" in table:  # A verdict's reason is too long for a cell, and is printed on its own.
        table = table.assign(note=table["note"].str.replace(r":[^;]*", "", regex=True))
    if listing := listings.assessment(table):
        show(title, listing.worded(measure).headers, listing.rows, listing.labels)


def show_examples(path: Path) -> None:
    """The share of rejections among the examples of each agent that has scenarios."""
    if not path.exists():
        return
    examples = pd.read_parquet(path, columns=["model", "agent", "scenario", "target"])
    examples = examples[examples["scenario"] != ""]
    rejects = examples["target"].map(is_rejection)
    groups = rejects.groupby([examples["model"], examples["agent"], examples["scenario"]])
    rows = [[*names, f"{len(own):,}", f"{own.mean():.0%}"] for names, own in groups]
    if rows:
        headers = ["model", "agent", "scenario", "examples", "rejections"]
        show(f"Trained on ({path.name} has the examples)", headers, rows, labels=3)


def show_grading(table: pd.DataFrame) -> None:
    headers = {
        "unreadable": "unreadable",
        "cut": "cut",
        "gold_elsewhere": "gold outside the answer",
        "refused": "refused",
        "followed_up": "followed up",
    }
    if len(table):
        rows = table[table["source"] == "base"].to_dict("records")
        cells = [[row["model"], *(number(row[name], ".1%") for name in headers)] for row in rows]
        show("Grading (audit.csv has the replies)", ["model", *headers.values()], cells)


def show_review(review: Review) -> None:
    figures = review.metrics
    leads = {"control": review.over_control, "length": review.over_length}
    names = {
        "auroc": "the agent",
        "control": "untrained control",
        "length": "question length alone",
    }
    if review.control.value == 0.5 and pd.isna(review.control.low):
        names["control"] = "chance"
    rows = [
        [shown, listings.bounded(figures, name), _signed(leads[name]) if name in leads else ""]
        for name, shown in names.items()
    ]
    title = f"AUROC within benchmarks on {review.rows:,} held-out rows, with 95% intervals"
    show(title, ["confidence from", "AUROC", "the agent's lead"], rows)
    advice = "" if review.outcome == "better" else " See docs/troubleshooting.md."
    print(f"\nVerdict: {review.reason}.{advice}")


def _signed(lead: Estimate) -> str:
    interval = "" if pd.isna(lead.low) else f" ({lead.low:+.2f}, {lead.high:+.2f})"
    return number(lead.value, "+.3f") + interval


def show_trainings(jobs: Sequence[TrainingJob]) -> None:
    show_listing(training_listing(table := training_table(jobs)))
    print("", *training_sentences(table), sep="\n")


def show_how_to_add(member: PoolMember, agent: Agent, uri: str, folder: Path) -> None:
    model, pool = member.model, member.settings.pool
    sized = sorted((m.parameters, m.cost) for m in pool.members.values() if m.parameters)
    sizes, costs = zip(*sized or [(1.0, 0.1)], strict=True)
    cost = np.interp(np.log(model.engine.parameters), np.log(sizes), costs)
    fields = model.member.model_dump(exclude_defaults=True)
    fields |= {"model": model.identity.name, "cost": round(float(cost), 2), "adapter": uri}
    overrides = [f"+pool.members.mine={for_hydra(fields)}"]
    if "scenarios" in agent.options:
        overrides.append(scenarios_override(agent.name, agent.options["scenarios"]))
    print(
        f"\nRegistered as {uri}; the adapter is also in {folder}\n"
        f"Add it to a pool with this override (its cost is placed by size among {pool.name}'s):\n"
        f"  {shlex.join(overrides)}"
    )


def show_plan(plan: Mapping[str, Any], pool: str) -> None:
    if not plan["stages"]:
        print(f"\n{pool}: every reply and adapter is in the store, so no pool model will load.")
        return
    rows = [
        [
            stage["member"],
            f"training ({stage['kind']})" if stage["adapters"] else stage["kind"],
            f"{stage['calls']:,}" if stage["calls"] else "",
            f"{stage['tokens']:,.0f}",
            _duration(stage["seconds"]),
            "this store" if stage["timed"] else "reference",
        ]
        for stage in plan["stages"]
    ]
    headers = ["member", "work", "calls", "tokens", "time", "rate from"]
    show(f"{pool} on {plan['device']}", headers, rows, labels=2)
    bound = "at most " if plan["model_calls_is_bound"] else ""
    print(
        f"\nLeft to do: {bound}{plan['model_calls']:,} model calls and {plan['adapters']} "
        f"trainings.\nEstimated: {plan['tokens']:,} tokens, {plan['memory_gb']:.1f} GB of memory, "
        f"{plan['disk_gb']:.2f} GB of disk and {_duration(plan['seconds'])}, not counting "
        "loading, the baselines' fits or scoring."
    )


def _duration(seconds: float) -> str:
    if seconds >= 5400:
        return f"{seconds / 3600:,.1f} h"
    return f"{seconds / 60:.0f} min" if seconds >= 90 else f"{seconds:.0f} s"
