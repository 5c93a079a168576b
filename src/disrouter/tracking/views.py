"""The lists of runs that MLflow's UI shows with no set-up."""

import json
from collections.abc import Sequence
from typing import Any

from disrouter.tracking.connection import Connection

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
