"""Adapter folders: PEFT's own two files, a model card, and a manifest."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from disrouter.errors import InputError, StoreError
from disrouter.support.hashing import digest_files
from disrouter.types import Adapter, PromptStyle

FORMAT_VERSION = 1
MANIFEST = "disrouter.json"
CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
# One stored verdict, as a canary that detects an engine which applies the adapter wrongly.
CHECK = "verdict.json"
# What it takes to use an adapter, and so what an export holds.
FILES = (MANIFEST, CONFIG, WEIGHTS, CHECK, "README.md")
# What it was trained on, and what it then wrote freely. An older adapter has neither.
EXAMPLES = "training_examples.parquet"
UNFORCED = "unforced_replies.parquet"


@dataclass(frozen=True)
class Manifest:
    """The record of how an adapter was trained, saved beside its weights."""

    method: str
    model: str
    revision: str
    prompt: PromptStyle
    layers: str
    settings: dict[str, Any]
    # Digests of the passages and questions trained on, so that no run scores or calibrates on them.
    topics: list[str]
    history: list[dict[str, float]]  # The metrics of each training step.
    tokens: int
    seconds: float

    @property
    def is_reviewed(self) -> bool:
        """Whether runs assess it on held-out rows. Older stores lack the calls for that."""
        return "labels.accuracy" in self.settings


def write_manifest(folder: Path, manifest: Manifest) -> None:
    fields = {"format": FORMAT_VERSION, "digest": _weights_digest(folder)} | asdict(manifest)
    (folder / MANIFEST).write_text(json.dumps(fields), encoding="utf-8")


def open_adapter(folder: Path) -> tuple[Adapter, Manifest]:
    if not (folder / MANIFEST).is_file():
        raise InputError(
            f"{folder} is not an adapter made by `disrouter train`: it has no {MANIFEST}. Check "
            "the path, or leave `adapter` unset to have one trained."
        )
    damaged = StoreError(
        f"The adapter in {folder} is truncated or damaged. Delete that folder and run the same "
        "command to train it again, or copy it again from its source."
    )
    try:
        fields = json.loads((folder / MANIFEST).read_bytes())
        version = fields.pop("format")
        if version > FORMAT_VERSION:
            raise StoreError(f"The adapter in {folder} has format {version}. Upgrade disrouter.")
        adapter = Adapter(folder, fields.pop("digest"))
        if adapter.digest != _weights_digest(folder):
            raise damaged
        return adapter, Manifest(**fields)
    except (ValueError, KeyError, TypeError, FileNotFoundError) as error:
        raise damaged from error


def read_table(adapter: Adapter, name: str) -> pd.DataFrame | None:
    """An adapter's `EXAMPLES` or `UNFORCED` replies, if it has them."""
    path = adapter.path / name
    if not path.exists():
        return None
    try:
        return pd.read_parquet(path)
    except ValueError as error:
        raise StoreError(f"{path} is truncated or damaged. Delete it, or copy it again.") from error


def _weights_digest(folder: Path) -> str:
    return digest_files([folder / CONFIG, folder / WEIGHTS])
