"""Jobs that start together, on an empty store and an empty MLflow database."""

import pytest
from harness import program_serving, work_of

from disrouter import Cascade
from disrouter.report.job import find_jobs

pytestmark = pytest.mark.slow
SWEEP = (
    "-m",
    "alpha=0.2,0.8",
    "pool.use=[middle,large]",
    "routers=[disrouter_calibrated,disrouter_sft]",
)


@pytest.mark.parametrize("cluster", ["local", "ray"])
def test_parallel_jobs_train_each_adapter_once_and_equal_the_serial_run(
    finished, workspace, cluster
):
    process = workspace.spawn(*workspace.arguments("run", *SWEEP, f"cluster={cluster}"))
    assert process.wait() == 0
    jobs = find_jobs(workspace.root / "multirun")
    assert sum(work_of(job)["adapters_trained"] for job in jobs) == 2
    assert len(workspace.mlflow.search_model_versions()) == 2
    assert [run.info.status for run in workspace.runs("tags.kind = 'job'")] == ["FINISHED"] * 2
    serial = finished.jobs(*finished.arguments("run", *SWEEP))
    assert [(j.folder / "results.csv").read_text() for j in jobs] == [
        (j.folder / "results.csv").read_text() for j in serial
    ]


def test_agents_trained_side_by_side_are_the_ones_that_a_run_needs(workspace):
    models = f"model={workspace.models['small']},{workspace.models['middle']}"
    assert workspace.spawn(*workspace.arguments("train", "-m", models, "cluster=local")).wait() == 0
    job = workspace.run("routers=[disrouter_calibrated]", "alpha=0.5")
    assert work_of(job)["adapters_trained"] == 0
    assert len(workspace.mlflow.search_model_versions()) == 2


def test_a_real_mlflow_server_holds_the_runs_and_the_agents(workspace, monkeypatch):
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    command = ["mlflow", "server", "--workers=1", "--backend-store-uri=sqlite:///served.db"]
    with program_serving(command, workspace.root) as address:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
        job = workspace.run(
            "pool.use=[middle,large]", "routers=[disrouter_calibrated]", "alpha=0.2"
        )
        cascade = Cascade.from_run(job.run_id, store_dir=workspace.root / "elsewhere")
        assert cascade.ask("Box 1: which digit is iron?", kind="number").path == ["middle", "large"]
    assert not (workspace.root / "mlruns/mlflow.db").exists()
