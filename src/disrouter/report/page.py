"""One self-contained HTML page for a sweep, and its table as Markdown and LaTeX."""

import base64
import json
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jinja2
import pandas as pd

from disrouter.errors import InputError
from disrouter.files import PARTIAL_PREFIX
from disrouter.report import latex, listings
from disrouter.report.examples import examples_of
from disrouter.report.figures import draw_figures
from disrouter.report.job import Job, JobGroup, Selection, group_jobs, measure_of
from disrouter.report.leaderboard import Leaderboard
from disrouter.report.paper_table import LEGEND, as_markdown, paper_tables
from disrouter.report.published import beside_published
from disrouter.report.recommendations import recommend
from disrouter.report.summary import NO_CHOICE, advice, caveats
from disrouter.report.terminal import FORMULAS
from disrouter.spreadsheet import write_csv


def write_report(
    jobs: Sequence[Job],
    folder: Path,
    tracking: Sequence[str] = (),
    missing: Sequence[str] = (),
    shown: Selection | None = None,
) -> Path:
    """Writes the report's files. They replace an earlier report's only once all are made.

    `tracking` has the overrides by which a recommendation's command finds these runs, and
    `missing` a sentence for each job of the sweep that is not among `jobs`.
    """
    groups = [own for own in group_jobs(jobs, shown) if len(own.table("results"))]
    _check_selection(group_jobs(jobs), shown or Selection(), groups)
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=folder) as scratch:
        _write(groups, Path(scratch), tracking, missing)
        (folder / "figures").mkdir(exist_ok=True)
        for path in [own for own in Path(scratch).rglob("*") if own.is_file()]:
            path.replace(folder / path.relative_to(scratch))
    return folder / "report.html"


def _check_selection(every: Sequence[JobGroup], shown: Selection, left: Sequence[JobGroup]) -> None:
    results = pd.concat(group.table("results") for group in every)
    for key, column, wanted in [
        ("routers", "router", shown.routers),
        ("alpha", "alpha", shown.alphas),
    ]:
        known = list(results[column].unique())
        if unknown := [own for own in wanted if own not in known]:
            choices = ", ".join(map(str, known))
            raise InputError(f"{key} names {unknown[0]}, which no job has. Choose from {choices}.")
    if not left:
        raise InputError("No job has those routers at that alpha. Leave one of the two out.")


def _write(
    groups: Sequence[JobGroup], folder: Path, tracking: Sequence[str], missing: Sequence[str]
) -> None:
    jobs, measure = [job for group in groups for job in group.jobs], measure_of(groups)
    every = [Leaderboard(group) for group in groups]
    recommended = recommend(every, tracking)
    figures = draw_figures(groups, folder / "figures", recommended)
    both = [paper_tables(leaderboard) for leaderboard in every]
    overall, by_benchmark = ([table for pair in both for table in pair[side]] for side in (0, 1))
    seeds = pd.concat(leaderboard.seed_table() for leaderboard in every)
    write_csv(measure.columns(seeds), folder / "seeds.csv")
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("disrouter.report", "."), autoescape=True
    )
    page = templates.get_template("page.html.jinja").render(
        sweep=jobs[0].facts["sweep"],
        jobs=len(jobs),
        synthetic=any(job.facts["synthetic"] for job in jobs),
        groups=groups,
        formulas=dict.fromkeys(measure.word(FORMULAS[own.formula]) for own in every),
        measure=measure,
        missing=missing,
        recommended=(said := [(advice(own), own.command, own.to_deploy) for own in recommended]),
        caveats=(notes := [*([] if said else [NO_CHOICE]), *caveats(every)]),
        figures={
            figure.path.stem: [base64.b64encode(png).decode() for png in figure.panels()]
            for figure in figures
        },
        listings=_listings(groups, seeds),
        tables=overall,
        by_benchmark=by_benchmark,
        legend=LEGEND,
        examples={group.label: examples_of(group) for group in groups},
    )
    marks = {"missing_jobs": list(missing)} if missing else {}
    for name, text in {
        "table.md": as_markdown(overall),
        "table.tex": latex.as_latex(every),
        "paper.tex": latex.DOCUMENT,
        "report.html": page,
        "recommendations.json": json.dumps(
            [own.as_json() | marks for own in recommended], indent=2
        ),
    }.items():
        (folder / name).write_text(text, encoding="utf-8")
    if missing:
        print("Some jobs did not finish, so a better choice may be missing.", *missing, sep="\n  ")
    for group in (group for group in groups if group.label != group.full_label):
        print(f"{group.label} stands for {group.full_label}")
    for sentence, command, to_deploy in said:
        print(f"\n{sentence}" + (f"\n  {step}" if (step := command or to_deploy) else ""))
    print("", *notes, sep="\n")
    if any(len(latex.columns_of(own)) > latex.MOST_COLUMNS for own in every):
        print(
            "table.tex is wider than a page. Choose fewer columns, as with 'alpha=[0.2,0.5,0.8]'."
        )


def _listings(groups: Sequence[JobGroup], seeds: pd.DataFrame) -> dict[str, list[Any]]:
    """By heading, the tables for each group."""
    found: dict[str, list[Any]] = {}
    for group in groups:
        details = group.table("details", "all")
        for heading, listing in {
            "Beside the paper": beside_published(group.facts, group.table("results")),
            "Self-assessment": listings.assessment(group.table("self_assessment")),
            "Budgets and accuracy to keep": listings.targets(group.table("targets")),
            "Seeds": listings.seeds(seeds[seeds["pool"] == group.full_label]),
            "Tokens and dollars": listings.dollars(details),
            "What each member is worth": listings.members(group.table("members")),
            "Which members to keep": listings.subsets(group.shown.of(group.by_seed("subsets"))),
            "Where utility is lost": listings.losses(details),
        }.items():
            if listing:
                found.setdefault(measure_of(groups).word(heading), []).append(
                    (group.label, listing.worded(group.measure))
                )
    return found
