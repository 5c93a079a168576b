"""Jobs that start together, on an empty store and an empty MLflow database."""

import logging
import os
import sys
import time
from types import SimpleNamespace

import pytest
import requests
from fastapi import FastAPI, Request, Response
from harness import program_serving, serving, work_of
from replay_rows import COSTS, recorded

from disrouter import Cascade
from disrouter.artifacts.job import find_jobs
from disrouter.errors import ServerError
from disrouter.routers.simple import Smallest
from disrouter.tracking.connection import Connection
from disrouter.tracking.registry import Registry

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


class SeesTheGpus(Smallest):
    def describe(self, weights):
        return {"gpus": os.environ.get("CUDA_VISIBLE_DEVICES", "all")}


@pytest.mark.parametrize("visible", ["2,3", None])
def test_a_local_clusters_jobs_see_the_gpus_that_their_launcher_does(workspace, visible):
    recorded().to_csv(workspace.root / "t.csv", index=False)
    given = {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": visible}
    environment = {name: value for name, value in (os.environ | given).items() if value is not None}
    router = "+router.mine._target_=test_cluster.SeesTheGpus", "routers=[mine]", "alpha=0.5"
    sweep = "replay", "-m", "table=t.csv", COSTS, *router, "cluster=local"
    assert workspace.spawn(*sweep, env=environment).wait() == 0
    assert workspace.runs("tags.kind = 'router'")[0].data.params["gpus"] == (visible or "all")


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


def test_a_tracking_server_may_be_down_for_a_while_or_not_know_its_name(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    command = ["mlflow", "server", "--workers=1", "--backend-store-uri=sqlite:///served.db"]
    front, state = FastAPI(), {"down until": 0, "host": "127.0.0.1"}
    with program_serving(command, tmp_path) as address:

        @front.api_route("/{path:path}", methods=["GET", "POST"])
        async def relay(request: Request):
            if time.monotonic() < state["down until"]:
                return Response(status_code=503)
            headers = {"host": state["host"], "content-type": "application/json"}
            url = f"{address}{request.url.path}?{request.url.query}"
            reply = requests.request(
                request.method, url, data=await request.body(), headers=headers
            )
            return Response(reply.content, reply.status_code)

        with serving(front) as url:
            connection = Connection(url.removesuffix("/v1"))
            with Registry(connection, "e").training({"model": "m", "method": "sft"}) as run:
                state["down until"], run._flushed = time.monotonic() + 10, 0
                run.step(0, {"loss": 1.5})
            with connection.client() as client:
                assert client.get_run(run.run_id).data.metrics == {"loss": 1.5}
            state["host"] = "unlisted.example"
            with pytest.raises(ServerError, match="--allowed-hosts 127"):
                connection.experiment("e")


def test_a_sweep_joins_a_ray_cluster_that_is_already_running(workspace, monkeypatch):
    import ray

    cluster = ray.init(num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)
    try:
        monkeypatch.setenv("RAY_ADDRESS", cluster.address_info["gcs_address"])
        recorded().to_csv(workspace.root / "t.csv", index=False)
        # The cluster was started in another folder, and these paths are relative.
        sweep = "-m", "table=t.csv", COSTS, "routers=[smallest]", "alpha=0.2,0.8"
        assert workspace.spawn("replay", *sweep, "cluster=ray").wait() == 0
    finally:
        ray.shutdown()
    assert len(find_jobs(workspace.root / "multirun")) == 2
    assert len(workspace.runs("tags.kind = 'job'")) == 2


def test_a_job_that_submitit_queues_again_is_not_marked_as_failed(workspace):
    from submitit.core.job_environment import SignalHandler

    def requeued():
        # What submitit's handler does once it has asked Slurm to queue the job again.
        SignalHandler._exit(SimpleNamespace(_logger=logging.getLogger(), env=None))

    connection = Connection(workspace.uri)
    with pytest.raises(SystemExit), connection.run(connection.experiment("e"), "job", {}):
        requeued()
    assert [run.info.status for run in workspace.runs("")] == ["KILLED"]
