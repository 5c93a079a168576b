"""The code that a job ran: versions, commits, and a user's own routers, agents and graders."""

import inspect
import json
import platform
import subprocess
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution, version
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

from disrouter import __version__
from disrouter.config import Settings
from disrouter.support.files import atomic
from disrouter.support.hashing import digest, digest_code, users_classes

_LIBRARIES = (
    "torch",
    "transformers",
    "peft",
    "datasets",
    "mlflow",
    "hydra-core",
    "numpy",
    "pandas",
    "scikit-learn",
    "scipy",
)


class UsersCode(NamedTuple):
    """A digest of a user's router, agent or grader, and its source by file name."""

    digest: str
    files: dict[str, str]

    def keep_in(self, store: Path) -> None:
        """Copies the source to the store. It may hold secrets, so it never goes to MLflow."""
        for name, text in self.files.items():
            with atomic(store / "code" / self.digest / name) as scratch:
                scratch.touch(mode=0o600)
                scratch.write_text(text, encoding="utf-8")


def users_code(settings: Settings, verb: str) -> dict[str, UsersCode]:
    """By the key that names it, such as `router.mine`. Each must already have been imported."""
    routers = [] if verb == "train" else settings.routers
    targets = {f"router.{name}": settings.router_spec(name)["_target_"] for name in routers}
    targets |= {f"agent.{name}": spec.get("_target_", "") for name, spec in settings.agent.items()}
    targets |= {f"grader.{name}": task.grader for name, task in settings.task.items()}
    found = {}
    for key, target in targets.items():
        if target and not target.startswith("disrouter."):
            # An agent that no router uses need not be importable.
            with suppress(ImportError, AttributeError, ValueError):
                found[key] = _code_of(resolve_name(target))
    return found


@cache  # As for `digest_code`, a later edit of the file is not the code that runs.
def _code_of(defined: Any) -> UsersCode:
    files: dict[str, str] = {}
    for part in users_classes(defined) if inspect.isclass(defined) else [defined]:
        module = inspect.getmodule(part)
        path = getattr(module, "__file__", None)
        if path:
            files[f"{part.__module__}.py"] = Path(path).read_text("utf-8", errors="replace")
        else:
            # A notebook keeps the source of functions, but not of classes.
            functions = filter(inspect.isfunction, [part, *vars(part).values()])
            with suppress(OSError):
                files[f"{part.__qualname__}.py"] = "\n".join(map(inspect.getsource, functions))
    version = digest(files) if inspect.isroutine(defined) else digest_code(defined)
    return UsersCode(version[:12], files)


def environment() -> dict[str, str]:
    """Tags for the versions, and for the commits of disrouter and of the working directory."""
    commits = {
        "mlflow.source.git.commit": _package_commit(),
        "user.git.commit": _commit(Path.cwd()),
    }
    return _versions() | {name: commit for name, commit in commits.items() if commit}


@cache
def _versions() -> dict[str, str]:
    tags = {"version.disrouter": __version__, "version.python": platform.python_version()}
    return tags | {f"version.{n}": version(n) for n in _LIBRARIES}


@cache
def _package_commit() -> str | None:
    # Only a source checkout: an installed copy may lie inside someone else's repository.
    root = Path(__file__).parents[3]
    if (root / ".git").exists():
        return _commit(root)
    with suppress(PackageNotFoundError, KeyError):  # pip records the commit of a git URL.
        origin = json.loads(distribution("disrouter").read_text("direct_url.json") or "{}")
        return str(origin["vcs_info"]["commit_id"])
    return None


def _commit(folder: Path) -> str | None:
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    with suppress(OSError, subprocess.CalledProcessError):
        said = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
        return said.stdout.strip()
    return None
