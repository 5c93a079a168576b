import os

os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
os.environ.pop("MLFLOW_TRACKING_URI", None)

import pytest
import world
from harness import Workspace


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    members = {name: world.save_member(name, root / name) for name in world.KNOWS}
    return members | {"encoder": world.save_encoder(root / "encoder")}


@pytest.fixture(scope="session")
def finished(models, tmp_path_factory):
    """A workspace in which every router has run once. Tests may add to it."""
    workspace = Workspace(tmp_path_factory.mktemp("finished"), models)
    workspace.first = workspace.run()
    return workspace


@pytest.fixture
def workspace(models, tmp_path):
    return Workspace(tmp_path, models)
