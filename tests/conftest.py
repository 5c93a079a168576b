import gc
import os
import sqlite3
from contextlib import closing

os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
os.environ.pop("MLFLOW_TRACKING_URI", None)
# Training amplifies rounding, so a CPU's own kernels would give it different tiny models.
os.environ.setdefault("ATEN_CPU_CAPABILITY", "avx2")
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX2")
os.environ.setdefault("MKL_CBWR", "COMPATIBLE")

import pytest
import world
from benchmark_rows import write_mirror
from filelock import FileLock
from harness import Workspace
from mlflow.store.db import utils as mlflow_database
from remote_model import scripted, served

from disrouter.engines.remote import engine as remote_engine
from disrouter.routers import Context
from disrouter.store import Store


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # One worker takes the tests that share the finished run, so that it is made once.
    for item in items:
        if "finished" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("finished"))
    gc.freeze()  # Or each full collection walks all that torch and transformers define.


@pytest.fixture(scope="session", autouse=True)
def migrated_once():
    """MLflow takes seconds to build an empty database, so later ones are copies of the first."""
    migrate = mlflow_database._initialize_tables

    def copied(engine):
        with closing(sqlite3.connect(engine.url.database)) as new:
            if empty.execute("PRAGMA page_count").fetchone()[0]:
                empty.backup(new)
            else:
                migrate(engine)
                new.backup(empty)

    empty = sqlite3.connect(":memory:", check_same_thread=False)
    with closing(empty), pytest.MonkeyPatch.context() as patch:
        patch.setattr(mlflow_database, "_initialize_tables", copied)
        yield


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Trained once for all of xdist's workers, which share the parent of their folders."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    base = tmp_path_factory.getbasetemp()
    root = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "models"
    names = [*world.KNOWS, "encoder"]
    # Workers start from opposite ends, and so share the work.
    for name in names[:: -1 if worker % 2 else 1]:
        with FileLock(root / f"{name}.lock"):
            if not (root / name).exists():
                world.save_model(name, root / name)
    return {name: root / name for name in names}


@pytest.fixture(scope="session")
def finished(models, tmp_path_factory):
    """A workspace in which every router has run once. Tests may add to it."""
    workspace = Workspace(tmp_path_factory.mktemp("finished"), models)
    workspace.first = workspace.run()
    return workspace


@pytest.fixture(scope="module")
def mirror(tmp_path_factory):
    """A folder for `data.root`, with invented rows of every benchmark."""
    return write_mirror(tmp_path_factory.mktemp("mirror"))


@pytest.fixture
def workspace(models, tmp_path):
    return Workspace(tmp_path, models)


@pytest.fixture
def context(tmp_path):
    return Context(Store(tmp_path))


@pytest.fixture(scope="module")
def mock():
    with scripted() as app:
        yield app


@pytest.fixture
def member(mock, tmp_path, monkeypatch):
    """Makes a member whose server replies as it is told to, with no real waits between tries."""
    monkeypatch.setattr(remote_engine, "FIRST_WAIT_SECONDS", 0.0001)

    def replying(reply, **options):
        mock.reply, mock.bodies = reply, []
        return served(mock.url, tmp_path, **{"retries": 1, "concurrency": 1} | options)

    return replying
