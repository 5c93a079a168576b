"""One self-contained HTML page for a sweep, and its table as Markdown and LaTeX."""

import base64
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from disrouter.report import latex, listings
from disrouter.report.examples import examples_of
from disrouter.report.figures import draw_figures
from disrouter.report.job import Job, JobGroup, group_jobs
from disrouter.report.leaderboard import Leaderboard
from disrouter.report.paper_table import LEGEND, as_markdown, paper_tables
from disrouter.report.published import beside_published
from disrouter.report.recommendations import recommend
from disrouter.report.summary import NO_CHOICE, advice, caveats
from disrouter.report.terminal import FORMULAS
from disrouter.tables import write_csv


def write_report(jobs: Sequence[Job], folder: Path, tracking: Sequence[str] = ()) -> Path:
    """`tracking` has the overrides by which a recommendation's command finds these runs."""
    groups = group_jobs(jobs)
    every = [Leaderboard(group) for group in groups]
    recommended = recommend(every, tracking)
    figures = draw_figures(groups, folder / "figures", recommended)
    both = [paper_tables(leaderboard) for leaderboard in every]
    overall, by_benchmark = ([table for pair in both for table in pair[side]] for side in (0, 1))
    seeds = pd.concat(leaderboard.seed_table() for leaderboard in every)
    write_csv(seeds, folder / "seeds.csv")
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("disrouter.report", "."), autoescape=True
    )
    page = templates.get_template("page.html.jinja").render(
        sweep=jobs[0].facts["sweep"],
        jobs=len(jobs),
        synthetic=any(job.facts["synthetic"] for job in jobs),
        groups=groups,
        formulas=dict.fromkeys(FORMULAS[leaderboard.formula] for leaderboard in every),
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
    for name, text in {
        "table.md": as_markdown(overall),
        "table.tex": latex.as_latex(overall, by_benchmark),
        "paper.tex": latex.DOCUMENT,
        "report.html": page,
        "recommendations.json": json.dumps([own.as_json() for own in recommended], indent=2),
    }.items():
        (folder / name).write_text(text, encoding="utf-8")
    for group in (group for group in groups if group.label != group.full_label):
        print(f"{group.label} stands for {group.full_label}")
    for sentence, command, to_deploy in said:
        print(f"\n{sentence}" + (f"\n  {step}" if (step := command or to_deploy) else ""))
    print("", *notes, sep="\n")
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
            "Seeds": listings.seeds(seeds[seeds["pool"] == group.full_label]),
            "Tokens and dollars": listings.dollars(details),
            "What each member is worth": listings.members(group.table("members")),
            "Which members to keep": listings.subsets(group.by_seed("subsets")),
            "Where utility is lost": listings.losses(details),
        }.items():
            if listing:
                found.setdefault(heading, []).append((group.label, listing))
    return found
