"""One self-contained HTML page for a sweep, and its table as Markdown and LaTeX."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from disrouter.report import latex, listings
from disrouter.report.figures import draw_figures
from disrouter.report.job import Job, JobGroup, group_jobs
from disrouter.report.leaderboard import Leaderboard
from disrouter.report.paper_table import LEGEND, as_markdown, paper_tables
from disrouter.report.published import beside_published
from disrouter.report.summary import sentences
from disrouter.report.winners import winners
from disrouter.tables import write_csv

_SHOWN_CHARACTERS = 1500


def write_report(jobs: Sequence[Job], folder: Path) -> Path:
    groups = group_jobs(jobs)
    every = [Leaderboard(group) for group in groups]
    examples = {group.label: _examples(group) for group in groups}
    figures = draw_figures(groups, folder / "figures", as_pdf=True)
    both = [paper_tables(leaderboard) for leaderboard in every]
    overall, by_benchmark = ([table for pair in both for table in pair[side]] for side in (0, 1))
    seeds, won = pd.concat(leaderboard.seed_table() for leaderboard in every), list(winners(every))
    write_csv(seeds, folder / "seeds.csv")
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("disrouter.report", "."), autoescape=True
    )
    page = templates.get_template("page.html.jinja").render(
        sweep=jobs[0].facts["sweep"],
        jobs=len(jobs),
        synthetic=any(job.facts["synthetic"] for job in jobs),
        answer=(answer := sentences(every, won)),
        winners=won,
        figures={path.stem: base64.b64encode(path.read_bytes()).decode() for path in figures},
        listings=_listings(groups, seeds),
        tables=overall,
        by_benchmark=by_benchmark,
        legend=LEGEND,
        examples=examples,
    )
    for name, text in {
        "table.md": as_markdown(overall),
        "table.tex": latex.as_latex(overall, by_benchmark),
        "paper.tex": latex.DOCUMENT,
        "report.html": page,
    }.items():
        (folder / name).write_text(text, encoding="utf-8")
    print(*answer, sep="\n")
    return folder / "report.html"


def _listings(groups: Sequence[JobGroup], seeds: pd.DataFrame) -> dict[str, list[Any]]:
    """By heading, the tables for each group."""
    found: dict[str, list[Any]] = {}
    for group in groups:
        details = group.table("details", "all")
        for heading, listing in {
            "Beside the paper": beside_published(group.facts, group.table("results")),
            "Self-assessment": listings.assessment(group.table("self_assessment")),
            "Budgets and accuracy to keep": listings.targets(group.table("targets")),
            "Seeds": listings.seeds(seeds[seeds["pool"] == group.label]),
            "Tokens and dollars": listings.dollars(details),
            "What each member is worth": listings.members(group.table("members")),
            "Which members to keep": listings.subsets(group.by_seed("subsets")),
            "Where utility is lost": listings.losses(details),
        }.items():
            if listing:
                found.setdefault(heading, []).append((group.label, listing))
    return found


def _examples(group: JobGroup) -> list[dict[str, Any]]:
    """The example queries of the first seed, each with every router's path through the pool."""
    jobs = [job for job in group.jobs if job.facts["seed"] == group.seeds[0]]
    rows = pd.concat([job.rows("examples") for job in jobs])
    rows = rows.drop_duplicates(["router", "alpha", "query_id"], keep="last")
    rows = rows.fillna(dict.fromkeys(["response", "gold"], ""))
    queries: dict[str, dict[str, Any]] = {}
    for row in rows.to_dict("records"):
        query = queries.setdefault(
            row["query_id"],
            {
                "id": row["query_id"],
                "question": row["question"][:_SHOWN_CHARACTERS],
                "gold": row["gold"],
                "right": ", ".join(row.get("right_models", ["not recorded"])) or "no one",
                "responses": [],
                "routes": [],
            },
        )
        # Most routers end at the same few responses, so each is written once.
        if (response := row["response"][-_SHOWN_CHARACTERS:]) not in query["responses"]:
            query["responses"].append(response)
        confidences = row.get("confidences", [None] * len(row["path"]))
        query["routes"].append(
            [
                row["alpha"],
                row["router"],
                " → ".join(map(_with_confidence, row["path"], confidences)),
                round(row["cost"], 4),
                row["correct"],
                query["responses"].index(response),
                row.get("loss", "none"),
            ]
        )
    for query in queries.values():  # A cluster's jobs start in any order.
        query["routes"].sort(key=lambda route: route[0])
    return list(queries.values())


def _with_confidence(model: str, confidence: float | None) -> str:
    return model if pd.isna(confidence) else f"{model} ({confidence:.2f})"
