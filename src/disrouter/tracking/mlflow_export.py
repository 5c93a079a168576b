"""Makes an exported folder an MLflow model, and registers it."""

import re
import warnings
from importlib.metadata import requires, version
from pathlib import Path

from disrouter.tracking.connection import Connection
from disrouter.tracking.registry import add_version

_DIGEST_TAG = "cascade_digest"


def write_mlflow_model(folder: Path, alpha: float) -> None:
    """Creates `folder` as an MLflow model, which loads the cascade that is then written into it."""
    from mlflow import pyfunc
    from mlflow.models import ModelSignature
    from mlflow.types import ParamSchema, ParamSpec

    required = [line for line in requires("disrouter") or [] if ";" not in line]
    names = [re.split(r"[^\w.-]", line)[0] for line in required]
    # An input example would be run through the cascade, which is not in the folder yet.
    warnings.filterwarnings("ignore", ".*An input example was not provided")
    pyfunc.save_model(
        str(folder),
        loader_module="disrouter.live.pyfunc",
        # The package goes along as source: a registry's package of this name would not be ours.
        code_paths=[str(Path(__file__).parents[1])],
        pip_requirements=[f"{name}=={version(name).partition('+')[0]}" for name in names],
        signature=ModelSignature(params=ParamSchema([ParamSpec("alpha", "double", alpha)])),
    )


def register(connection: Connection, run_id: str, folder: Path, name: str, digest: str) -> str:
    """Registers an export as a new version, with the digest of its cascade. Returns its address."""
    # Each export has its own place, so a later one changes no earlier version.
    with connection.client() as client:
        place = f"exports/{len(client.list_artifacts(run_id, 'exports')) + 1}"
    tags = {_DIGEST_TAG: digest}
    return add_version(connection, f"cascade-{name}", run_id, folder, place, tags=tags)


def registered_address(connection: Connection, run_id: str, digest: str) -> str | None:
    """The address of the run's export with this digest; None if it was never registered."""
    wanted = f"run_id = '{run_id}' AND tags.{_DIGEST_TAG} = '{digest}'"
    with connection.client() as client:
        versions = client.search_model_versions(wanted, 1, ["creation_timestamp DESC"])
    if not versions:
        return None
    return f"models:/{versions[0].name}/{versions[0].version}"
