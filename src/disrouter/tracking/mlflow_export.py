"""Makes an exported folder an MLflow model, and registers it."""

import re
import shutil
from importlib.metadata import requires, version
from pathlib import Path

from disrouter.tracking.connection import Connection
from disrouter.tracking.registry import add_version


def write_mlflow_model(folder: Path, alpha: float) -> None:
    import platform

    import yaml
    from mlflow import pyfunc
    from mlflow.models import Model, ModelSignature
    from mlflow.types import ParamSchema, ParamSpec

    # The package goes along as source: a registry's package of this name would not be ours.
    package, unneeded = Path(__file__).parents[1], shutil.ignore_patterns("__pycache__")
    shutil.copytree(package, folder / "code" / package.name, ignore=unneeded)
    names = [
        re.split(r"[^\w.-]", line)[0] for line in requires("disrouter") or [] if ";" not in line
    ]
    pins = "".join(f"{name}=={version(name).partition('+')[0]}\n" for name in names)
    (folder / "requirements.txt").write_text(pins)
    environment = {"python": platform.python_version(), "dependencies": ["-r requirements.txt"]}
    (folder / "python_env.yaml").write_text(
        yaml.safe_dump(environment | {"build_dependencies": ["pip"]})
    )
    model = Model(
        signature=ModelSignature(params=ParamSchema([ParamSpec("alpha", "double", alpha)]))
    )
    pyfunc.add_to_model(model, "disrouter.live.pyfunc", code="code", python_env="python_env.yaml")
    model.save(folder / "MLmodel")


def register(connection: Connection, run_id: str, folder: Path, name: str) -> str:
    # Each export has its own place, so a later one changes no earlier version.
    with connection.client() as client:
        place = f"exports/{len(client.list_artifacts(run_id, 'exports')) + 1}"
    return add_version(connection, f"cascade-{name}", run_id, folder, place)
