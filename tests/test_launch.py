"""What Hydra's own features do to a command, and one run spread over a local cluster."""

import os
import signal
import sys
from pathlib import Path

import pandas as pd
import pytest
from harness import Workspace, work_of
from hydra.core.hydra_config import HydraConfig
from replay_rows import COSTS, recorded

from disrouter.agents.probe import ProbeAgent
from disrouter.artifacts.job import find_jobs
from disrouter.engines import hardware
from disrouter.routers.simple import Smallest

pytestmark = pytest.mark.xdist_group("launch")
REPLAY = "replay", "-m", "table=t.csv", COSTS, "routers=[smallest]", "fit_repeats=0"
RUN = "routers=[disrouter_calibrated,disrouter_peek,largest]", "calibrated.epochs=1", "alpha=0.2"


@pytest.fixture
def table(workspace):
    recorded().to_csv(workspace.root / "t.csv", index=False)
    return workspace


@pytest.mark.long
def test_a_glob_sweeps_over_presets_from_where_the_command_was_given(table):
    for name, alpha in ("mine_a", 0.2), ("mine_b", 0.7):
        (table.root / f"conf/experiment/{name}.yaml").write_text(
            f"# @package _global_\nalpha: {alpha}\n"
        )
    presets = "experiment=glob(mine_*)", "--config-dir", "conf"
    jobs = table.jobs(*REPLAY, "~router.knn", "hydra.job.chdir=true", *presets)
    assert [set(job.table("results")["alpha"]) for job in jobs] == [{0.2}, {0.7}]
    assert list(table.root.glob("**/mlflow.db")) == [table.root / "mlruns/mlflow.db"]
    assert "knn:" not in (jobs[0].folder / ".hydra/config.yaml").read_text()
    with pytest.raises(SystemExit, match="gives no value"):
        table.command(*REPLAY, "experiment=glob(yours_*)")


class Brittle(Smallest):
    def __init__(self, level):
        self.level = level

    def route(self, queries, weights):
        assert self.level != 2
        return super().route(queries, weights)


@pytest.mark.long
def test_a_trial_that_fails_does_not_stop_a_tuner(table):
    tuner = "hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "hydra.sweeper.n_jobs=1"
    router = "+router.mine._target_=test_launch.Brittle", "+router.mine.level=1,2,3,4"
    with pytest.raises(SystemExit, match="level=2"):
        table.command(*REPLAY, *tuner, *router, "routers=[mine]", "alpha=0.5")
    assert len(find_jobs(table.root / "multirun")) == 3


class Witness(ProbeAgent):
    """It notes each process's cards, and fails in the first worker as the file `fault` says."""

    def calls(self, seat, query, response):
        if "SUBMITIT_EXECUTOR" in os.environ:
            with Path(f"cards-{os.getpid()}").open("a") as file:
                print(os.environ["CUDA_VISIBLE_DEVICES"], file=file)
            fault = Path("fault").read_text() if Path("fault").exists() else ""
            is_first = HydraConfig.get().job.num == 0
            if fault == "kill" and is_first:
                os.kill(os.getpid(), signal.SIGKILL)
            assert not (fault == "raise" and is_first), "a planted fault"
        return super().calls(seat, query, response)


WITNESS = "+agent.witness._target_=test_launch.Witness", "routers=[disrouter_witness]", "alpha=0.2"


@pytest.fixture
def cluster(workspace, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    return workspace


@pytest.mark.long
def test_workers_give_the_tables_of_one_process(cluster, models, tmp_path_factory):
    few = (*RUN, "pool.use=[middle,large]")
    spread = cluster.run(*few, "cluster=local")
    alone = Workspace(tmp_path_factory.mktemp("alone"), models).run(*few)
    for name in ("results", "self_assessment"):
        pd.testing.assert_frame_equal(spread.table(name), alone.table(name))
    counts = ["model_calls", "stored_calls", "adapters_trained", "models_loaded"]
    assert [work_of(spread)[name] for name in counts] == [work_of(alone)[name] for name in counts]
    assert len(cluster.mlflow.search_model_versions()) == 1
    assert "Loading" not in (spread.folder / "disrouter.log").read_text()
    assert "Loading" in (spread.folder / "members/middle/disrouter.log").read_text()


@pytest.mark.long
def test_a_worker_gets_a_card_and_a_failure_or_a_kill_loses_nothing(cluster, monkeypatch):
    few = (*WITNESS, "pool.use=[small,middle]", "control=false", "cluster=local")
    with monkeypatch.context() as patch:
        patch.setattr("disrouter.cli.cluster.local_cards", lambda settings: ["7"])
        (cluster.root / "fault").write_text("raise")
        with pytest.raises(SystemExit, match=r"small: AssertionError.*a planted fault"):
            cluster.run(*few)
    assert [set(seen.read_text().split()) for seen in cluster.root.glob("cards-*")] == [{"7"}] * 2
    (cluster.root / "fault").write_text("kill")
    with pytest.raises(SystemExit, match="A worker ended with no result"):
        cluster.run(*few)
    job = cluster.run(*few[:-1])
    # The last member's worker finished both times, so only the first has anything to do.
    assert work_of(job)["models_loaded"] == 1
    assert work_of(job)["stored_calls"] == 48 + 40


def test_each_local_worker_holds_a_card_of_its_own(context, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6,GPU-gone")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    cards = hardware.visible_cards()
    with context.store.lock_any(cards) as first:
        with context.store.lock_any(cards) as second:
            assert [cards[first], cards[second]] == ["4", "6"]
        with context.store.lock_any(cards) as third:
            assert third == second
