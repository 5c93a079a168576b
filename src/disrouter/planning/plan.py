"""Sums a rehearsal's missing work into calls, tokens, memory, disk and time."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from disrouter.agents.memory import BYTES_PER_PARAMETER, needed_bytes
from disrouter.agents.model import StoredModel
from disrouter.config import Settings
from disrouter.engines import hardware
from disrouter.planning.rates import Rates
from disrouter.planning.rehearsal import Pending
from disrouter.store.timings import Timing

_CALLS = ("replies", "verdicts")
_BYTES_PER_CALL = 250
# In the store, its graded tables, and a job's decisions.
_BYTES_PER_WRITTEN_TOKEN = 8
# A rank-1 LoRA on every layer has about this many weights for each parameter^(2/3).
_LORA_WEIGHTS = 0.8
_COLUMNS = ["member", "kind", "calls", "adapters", "tokens", "bytes", "seconds", "timed"]


def summarise(
    pending: Pending, models: Sequence[StoredModel], settings: Settings
) -> dict[str, Any]:
    """The fields of plan.json. `stages` has a row for each member and kind of work."""
    by_name = {model.name: model for model in models}
    seen = models[0].store.timings.read()
    rows = [_estimate(by_name[name], work, seen, settings) for name, work in pending.work]
    table = pd.DataFrame(rows, columns=_COLUMNS).groupby(["member", "kind"], sort=False)
    stages = table.agg(dict.fromkeys(_COLUMNS[2:-1], "sum") | {"timed": "all"}).reset_index()
    busy = [by_name[name] for name in stages["member"].unique()]
    local = {model.identity.key: model for model in busy if not model.member.server}.values()
    downloads = sum(map(_download_bytes, local))
    return {
        "format": 1,
        "model_calls": int(stages["calls"].sum()),
        "model_calls_is_bound": pending.bounded,
        "adapters": int(stages["adapters"].sum()),
        "tokens": round(stages["tokens"].sum()),
        "memory_gb": round(max(map(_memory_bytes, local), default=0) / 1e9, 2),
        "disk_gb": round((stages["bytes"].sum() + downloads) / 1e9, 4),
        "seconds": round(float(stages["seconds"].sum()), 1),
        "device": models[0].timing("").device,
        "stages": stages.drop(columns="bytes").round(1).to_dict("records"),
    }


def _estimate(
    model: StoredModel, work: Timing, seen: Sequence[Timing], settings: Settings
) -> list[Any]:
    rates = Rates(seen, "cuda" if model.member.server else model.device)
    read, reply = rates.prompt_tokens(work), rates.reply_tokens(work.model, work.limit)
    read = min(read, work.prompts * (settings.engine.max_prompt_tokens or math.inf))
    if calls := work.calls if work.kind in _CALLS else 0:
        written = calls * reply if work.kind == "replies" else 0.0
        size = calls * _BYTES_PER_CALL + written * _BYTES_PER_WRITTEN_TOKEN
        if model.keep_states and work.kind == "replies":
            size += _state_bytes(model, work, read)
    else:
        prompt, written = read / work.prompts, 0.0
        read = {
            # Half of the targets are rejections. The readout takes one more pass.
            "sft": settings.sft.examples * (prompt + reply / 2),
            "rl": settings.rl.examples * (prompt + reply),
            "calibrated": (settings.calibrated.epochs + 1) * work.calls * prompt,
        }[work.kind]
        # In fp32, in the store and again in the registry.
        size = 2 * 4 * settings.lora.rank * _LORA_WEIGHTS * model.parameters ** (2 / 3)
    seconds, timed = rates.seconds(work.model_copy(update={"read": read, "written": written}))
    return [model.name, work.kind, calls, int(not calls), read + written, size, seconds, timed]


def _state_bytes(model: StoredModel, work: Timing, read: float) -> float:
    """A frozen encoder's output is kept once for each prompt, whichever agent reads it."""
    width = model.identity.config.get("d_model", 0) if model.identity.encoder_decoder else 0
    return float(read * width * BYTES_PER_PARAMETER[model.dtype] * (not work.adapted))


def _memory_bytes(model: StoredModel) -> float:
    """Weights and working space. A GPU's cache takes what is free, so it is not a need."""
    cache = hardware.CPU_BATCH_BYTES if model.device == "cpu" else 0
    return needed_bytes(model.parameters, model.dtype) + cache


def _download_bytes(model: StoredModel) -> float:
    from huggingface_hub import try_to_load_from_cache

    identity = model.identity
    if identity.is_folder:
        return 0.0
    for name in ("model.safetensors", "model.safetensors.index.json"):
        if isinstance(try_to_load_from_cache(identity.name, name, revision=identity.revision), str):
            return 0.0
    saved = identity.config.get("dtype") or identity.config.get("torch_dtype")
    return model.parameters * (4 if saved == "float32" else 2)
