"""Finding the right thing in a tracking store that others use too."""

from functools import partialmethod

import pytest
from mlflow import MlflowClient

from disrouter.errors import InputError
from disrouter.store import Store
from disrouter.tracking.connection import Connection
from disrouter.tracking.registry import Registry
from disrouter.tracking.search import read_artifact


def test_a_registered_version_is_fetched_from_its_own_source(tmp_path):
    connection = Connection(f"sqlite:///{tmp_path}/mlruns/mlflow.db")
    with connection.client() as client:
        run = client.create_run(connection.experiment("theirs")).info
        client.create_registered_model("kept")
        for place in ("adapter", "best/adapter"):
            client.log_text(run.run_id, place, f"{place}/which.txt")
            client.create_model_version("kept", f"{run.artifact_uri}/{place}", run.run_id)
        client.create_model_version("kept", str(tmp_path), run.run_id)
    registry, store = Registry(connection, "mine"), Store(tmp_path / "store")
    fetched = [registry.fetch(f"models:/kept/{version}", store) for version in (1, 2)]
    assert [(folder / "which.txt").read_text() for folder in fetched] == ["adapter", "best/adapter"]
    with pytest.raises(InputError, match="models:/kept/3 is not a folder of an MLflow run"):
        registry.fetch("models:/kept/3", store)


def test_a_run_is_found_beyond_the_first_page_of_experiments(finished, monkeypatch):
    connection = Connection(finished.uri)
    for number in range(3):
        connection.experiment(f"another team {number}")
    short_pages = partialmethod(MlflowClient.search_experiments, max_results=2)
    monkeypatch.setattr(MlflowClient, "search_experiments", short_pages)
    _, run_id, *_ = read_artifact(connection, None, "cascade.json", "disrouter")
    assert finished.mlflow.get_run(run_id).data.tags["kind"] == "job"
