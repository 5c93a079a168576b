"""What MLflow's UI shows with no set-up: the lists of runs, and a job's description."""

import json
import re
from collections.abc import Sequence
from typing import Any

from disrouter.report import markdown
from disrouter.report.listings import Listing
from disrouter.report.summary import Summary, advice
from disrouter.tracking.connection import Connection

DESCRIPTION = "mlflow.note.content"
_LONGEST_DESCRIPTION = 8000
_VIEW_TAG = "mlflow.sharedViewState.disrouter"


def add_view(
    connection: Connection, experiment: str, kind: str, metrics: Sequence[str], tag: str
) -> None:
    """Saves a list of one `kind` of run, so that no job is pushed off it by children."""
    widths = {f"metrics.`{name}`": 90 for name in metrics} | {f"tags.`{tag}`": 230}
    state = {
        "searchFilter": f"tags.kind = '{kind}'",
        "selectedColumns": list(widths),
        "columnOrder": list(widths),
        "columnWidths": widths,
    }
    view = {"name": "Jobs", "createdAt": 0, "state": json.dumps(state)}
    with connection.client() as client:
        if _VIEW_TAG not in client.get_experiment(experiment).tags:
            client.set_experiment_tag(experiment, _VIEW_TAG, json.dumps(view))


def address_of_runs(experiment: Any) -> str:
    """What follows the server's address. An experiment's own address opens on its traces."""
    view = "&viewStateShareKey=disrouter" if _VIEW_TAG in experiment.tags else ""
    return f"/#/experiments/{experiment.experiment_id}/runs?workflowType=machine_learning{view}"


def job_description(summary: Summary, adapters: Sequence[str]) -> str:
    """The ranked tables, as many as MLflow has room for, and links to the adapters' versions."""
    # MLflow shows about four lines until it is asked for more.
    chosen = [f"{r.recommended.name} at {r.goal}" for r in summary.rankings if r.recommended]
    choices = f" Choose {', '.join(chosen)}." if chosen else ""
    blocks = [f"**{markdown.escaped(summary.headline)}**{markdown.escaped(choices)}"]
    blocks += map(markdown.escaped, summary.key)
    for ranking in summary.rankings:
        table = as_table(ranking.listing())
        blocks.append(f"{markdown.escaped(advice(ranking))}\n\n{table}")
    blocks += map(markdown.escaped, summary.caveats)
    ending = ["`disrouter report` has the rest, and the commands that deploy a choice."]
    if adapters:
        ending.insert(0, f"Adapters: {', '.join(map(version_link, adapters))}.")
    while len("\n\n".join(blocks + ending)) > _LONGEST_DESCRIPTION and blocks:
        blocks.pop()
    return "\n\n".join(blocks + ending)[:_LONGEST_DESCRIPTION]


def as_table(listing: Listing) -> str:
    """MLflow's description is narrow and pads no cell, so this adds gaps and has no interval."""
    columns = [place for place, header in enumerate(listing.headers) if "95%" not in header]
    rows = [[markdown.escaped(row[place]) for place in columns] for row in listing.rows]
    if listing.marked is not None:
        rows[listing.marked][0] += " ★"
        rows[listing.marked] = [f"**{cell}**" if cell else "" for cell in rows[listing.marked]]
    lines = markdown.table([listing.headers[place] for place in columns], rows).splitlines()
    lines[1] = "|:--" * len(columns) + "|"
    return "\n".join(line.replace(" | ", "&ensp; | ") for line in lines)


def version_link(address: str) -> str:
    """Markdown for models:/NAME/VERSION."""
    name, _, version = address.removeprefix("models:/").rpartition("/")
    if not re.fullmatch(r"[\w.-]+", name):
        return markdown.escaped(address)
    return f"[{markdown.escaped(name)} v{version}](#/models/{name}/versions/{version})"
