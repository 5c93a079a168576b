"""One self-contained HTML page for a sweep, and its table as Markdown and LaTeX."""

import base64
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from disrouter.metrics.scopes import Scopes, outcome
from disrouter.metrics.utility import Weights
from disrouter.report.figures import draw_figures
from disrouter.report.job import Job, JobGroup, group_jobs
from disrouter.report.paper_table import LEGEND, as_latex, as_markdown, paper_tables

_SHOWN_CHARACTERS = 1500


def write_report(jobs: Sequence[Job], folder: Path) -> Path:
    groups = group_jobs(jobs)
    figures = draw_figures(groups, folder / "figures")
    tables = list(paper_tables(groups))
    (folder / "table.md").write_text(as_markdown(tables), encoding="utf-8")
    (folder / "table.tex").write_text(as_latex(tables), encoding="utf-8")
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("disrouter.report", "."), autoescape=True
    )
    page = templates.get_template("page.html.jinja").render(
        sweep=jobs[0].facts["sweep"],
        jobs=len(jobs),
        synthetic=any(job.facts["synthetic"] for job in jobs),
        winners=list(winners(groups)),
        figures={path.stem: base64.b64encode(path.read_bytes()).decode() for path in figures},
        tables=tables,
        legend=LEGEND,
        examples={group.label: _examples(group) for group in groups},
    )
    (folder / "report.html").write_text(page, encoding="utf-8")
    return folder / "report.html"


def winners(groups: Sequence[JobGroup]) -> Iterator[dict[str, Any]]:
    """The best pool and router at each α, among jobs with the same queries and formula."""
    contests: dict[tuple[str, str, float], list[dict[Any, Any]]] = {}
    for group in groups:
        for job in group.jobs:
            results = job.table("results")
            for row in results[
                (results["scope"] == "all") & (results["router"] != "oracle")
            ].to_dict("records"):
                key = (job.facts["utility"], job.facts["data.fingerprint.evaluation"], row["alpha"])
                contests.setdefault(key, []).append(row | {"job": job, "label": group.label})
    for (formula, _, alpha), entries in sorted(contests.items()):
        best, *others = sorted(entries, key=lambda entry: -entry["utility"])
        benchmarks, leading = _utilities(best, formula)
        scopes = Scopes(benchmarks)
        tied = [
            entry
            for entry in others
            if outcome(*scopes.intervals(leading - _utilities(entry, formula)[1])["all"]) == "tie"
        ]
        yield best | {"formula": formula, "alpha": alpha, "tied": tied}


def _utilities(entry: dict[Any, Any], formula: str) -> tuple[pd.Series, Any]:
    rows = pd.read_parquet(
        entry["job"].folder / "decisions.parquet",
        columns=["benchmark", "correct", "cost"],
        filters=[("router", "==", entry["router"]), ("alpha", "==", float(entry["alpha"]))],
    )
    utility = Weights.of(formula, entry["alpha"]).utility(rows["correct"], rows["cost"])
    return rows["benchmark"], utility.to_numpy()


def _examples(group: JobGroup) -> list[dict[str, Any]]:
    rows = pd.concat([pd.read_parquet(job.folder / "examples.parquet") for job in group.jobs])
    rows = rows.fillna(dict.fromkeys(["response", "gold"], ""))
    queries: dict[str, dict[str, Any]] = {}
    for row in rows.to_dict("records"):
        query = queries.setdefault(
            row["query_id"],
            {
                "id": row["query_id"],
                "question": row["question"][:_SHOWN_CHARACTERS],
                "gold": row["gold"],
                "responses": [],
                "routes": [],
            },
        )
        # Most routers end at the same few responses, so each is written once.
        if (response := row["response"][-_SHOWN_CHARACTERS:]) not in query["responses"]:
            query["responses"].append(response)
        query["routes"].append(
            [
                row["alpha"],
                row["router"],
                " → ".join(row["path"]),
                round(row["cost"], 4),
                row["correct"],
                query["responses"].index(response),
            ]
        )
    for query in queries.values():  # A cluster's jobs start in any order.
        query["routes"].sort(key=lambda route: route[0])
    return list(queries.values())
