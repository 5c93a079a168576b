"""One self-contained HTML page for a sweep, and its table as Markdown and LaTeX."""

import base64
import json
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import jinja2
import pandas as pd

from disrouter.artifacts.job import FinishedJob
from disrouter.artifacts.score_name import as_written
from disrouter.artifacts.training import TrainingRecord
from disrouter.errors import InputError
from disrouter.report import listings, paper_table
from disrouter.report.examples import examples_of
from disrouter.report.figures import draw_figures
from disrouter.report.groups import JobGroup, Selection, group_jobs, score_name_of
from disrouter.report.leaderboard import Leaderboard
from disrouter.report.listings import Listing, beside_published
from disrouter.report.paper_table import Cells, as_markdown, by_benchmark, cells_of
from disrouter.report.summary import Summary, advice
from disrouter.report.terminal import show_summary
from disrouter.report.trainings import (
    training_listing,
    training_sentences,
    training_table,
)
from disrouter.support.files import PARTIAL_PREFIX
from disrouter.support.spreadsheet import write_csv

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("disrouter.report", "."), autoescape=True
)


def write_report(
    jobs: Sequence[FinishedJob],
    folder: Path,
    tracking: Sequence[str] = (),
    missing: Sequence[str] = (),
    shown: Selection | None = None,
) -> Path:
    """Writes the report's files. They replace an earlier report's only once all are made.

    `tracking` has the overrides by which a recommendation's command finds these runs, and
    `missing` a sentence for each job of the sweep that is not among `jobs`.
    """
    groups = [group for group in group_jobs(jobs, shown) if len(group.table("results"))]
    _check_selection(group_jobs(jobs), shown or Selection(), groups)
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=folder) as scratch:
        _write(groups, Path(scratch), tracking, missing)
        (folder / "figures").mkdir(exist_ok=True)
        written = [path for path in Path(scratch).rglob("*") if path.is_file()]
        for path in written:
            path.replace(folder / path.relative_to(scratch))
    return folder / "report.html"


def _check_selection(every: Sequence[JobGroup], shown: Selection, left: Sequence[JobGroup]) -> None:
    results = pd.concat(group.table("results") for group in every)
    for key, column, wanted in [
        ("routers", "router", shown.routers),
        ("alpha", "alpha", shown.alphas),
    ]:
        known = list(results[column].unique())
        unknown = [value for value in wanted if value not in known]
        if unknown:
            choices = ", ".join(map(str, known))
            raise InputError(f"{key} names {unknown[0]}, which no job has. Choose from {choices}.")
    if not left:
        raise InputError("No job has those routers at that alpha. Leave one of the two out.")


def _write(
    groups: Sequence[JobGroup], folder: Path, tracking: Sequence[str], missing: Sequence[str]
) -> None:
    summary = Summary(groups, tracking)
    score = score_name_of(groups)
    figures = draw_figures(groups, folder / "figures", summary.recommendations)
    pools = [(leaderboard, cells_of(leaderboard)) for leaderboard in summary.leaderboards]
    seeds = pd.concat(leaderboard.seed_table() for leaderboard in summary.leaderboards)
    write_csv(as_written(seeds, score), folder / "seeds.csv")
    panels = {}
    for figure in figures:
        panels[figure.path.stem] = [base64.b64encode(png).decode() for png in figure.panels()]
    page = _TEMPLATES.get_template("page.html.jinja").render(
        sweep=groups[0].facts["sweep"],
        summary=summary,
        advice=advice,
        score=score,
        missing=missing,
        figures=panels,
        listings=_listings(summary, pools),
        examples={group.keyed: examples_of(group) for group in groups},
    )
    marks = {"missing_jobs": list(missing)} if missing else {}
    recommended = [recommendation.as_json() | marks for recommendation in summary.recommendations]
    for name, text in {
        "table.md": as_markdown(pools),
        "table.tex": paper_table.as_latex(pools),
        "paper.tex": paper_table.LATEX_DOCUMENT,
        "report.html": page,
        "recommendations.json": json.dumps(recommended, indent=2),
    }.items():
        (folder / name).write_text(text, encoding="utf-8")
    if missing:
        print("Some jobs did not finish, so a better choice may be missing.", *missing, sep="\n  ")
    show_summary(summary, commands=True)
    widest = max(len(paper_table.columns_of(leaderboard)) for leaderboard in summary.leaderboards)
    if widest > paper_table.MOST_COLUMNS:
        print(
            "table.tex is wider than a page. Choose fewer columns, as with 'alpha=[0.2,0.5,0.8]'."
        )


def _listings(
    summary: Summary, pools: Sequence[tuple[Leaderboard, Cells]]
) -> dict[str, list[tuple[str, Listing]]]:
    """By heading, each pool's table. One that is empty, or repeats another's, is left out."""
    found: dict[str, list[tuple[str, Listing]]] = {}
    for leaderboard, cells in pools:
        group = leaderboard.group
        details = group.table("details", "all")
        chosen = [r.chosen for r in summary.recommendations if r.chosen.group is group]
        settings = [(c.row["router"], *c.goal) for c in chosen]
        members = group.table("members").to_dict("records")
        members = [row for row in members if (row["router"], "alpha", row["alpha"]) in settings]
        for heading, listing in {
            "Beside the paper": beside_published(group.facts, leaderboard.results),
            "By benchmark": by_benchmark(leaderboard, cells),
            "Self-assessment": listings.assessment(
                group.table("self_assessment"), group.score_name
            ),
            "What each member is worth": listings.members(members),
            "Where utility is lost": listings.losses(details, leaderboard.overall),
            "Tokens and dollars": listings.dollars(details),
        }.items():
            earlier = [row for _, other in found.get(heading, []) for row in other.rows]
            if any(row not in earlier for row in listing.rows):
                found.setdefault(heading, []).append((group.keyed, listing))
    return found


def write_training_report(records: Sequence[TrainingRecord], folder: Path) -> Path:
    """Writes report.html and trainings.csv, and returns the page."""
    table = training_table(records)
    folder.mkdir(parents=True, exist_ok=True)
    write_csv(table, folder / "trainings.csv")
    page = _TEMPLATES.get_template("trainings.html.jinja").render(
        sweep=records[0].sweep, answer=training_sentences(table), listing=training_listing(table)
    )
    (folder / "report.html").write_text(page, encoding="utf-8")
    return folder / "report.html"
