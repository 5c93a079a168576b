"""Sums a dry run's missing work into calls, tokens, memory, disk and time."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from disrouter.config import Settings
from disrouter.engines import Engine, hardware
from disrouter.engines.identity import is_downloaded
from disrouter.engines.judge import JUDGE
from disrouter.engines.memory import BYTES_PER_PARAMETER, needed_bytes, weight_bytes
from disrouter.pool.dry_run import DryRun, MissingWork
from disrouter.pool.rates import Rates
from disrouter.store import Store
from disrouter.store.timings import Timing

_BYTES_PER_CALL = 250
# In the store, its graded tables, and a job's decisions.
_BYTES_PER_WRITTEN_TOKEN = 8
# Four layers of fp16, in base64.
_STATE_BYTES_PER_DIMENSION = 4 * 2 * 4 / 3
_USUAL_WIDTH = 2048
# A rank-1 LoRA on every layer has about this many weights for each parameter^(2/3).
_LORA_WEIGHTS = 0.8
_COLUMNS = ["member", "kind", "calls", "adapters", "tokens", "bytes", "seconds", "timed"]


def summarise(dry_run: DryRun, store: Store, device: str, settings: Settings) -> dict[str, Any]:
    """The fields of plan.json. `stages` has a row for each member and kind of work."""
    seen = store.timings.read()
    rows = [_estimate(missing, seen, settings) for missing in dry_run.missing]
    table = pd.DataFrame(rows, columns=_COLUMNS).groupby(["member", "kind"], sort=False)
    stages = table.agg(dict.fromkeys(_COLUMNS[2:-1], "sum") | {"timed": "all"}).reset_index()
    busy = [missing.model.engine for missing in dry_run.missing]
    local = {engine.identity.key: engine for engine in busy if engine.in_process}.values()
    judged = sum(missing.size.calls for missing in dry_run.missing if missing.model.name == JUDGE)
    downloads = sum(map(_download_bytes, local))
    return {
        "format": 1,
        "model_calls": int(stages["calls"].sum()) - judged,
        "judge_calls": judged,
        "model_calls_is_bound": dry_run.is_upper_bound,
        "adapters": int(stages["adapters"].sum()),
        "tokens": round(stages["tokens"].sum()),
        "memory_gb": round(max(map(_memory_bytes, local), default=0) / 1e9, 2),
        "disk_gb": round((stages["bytes"].sum() + downloads) / 1e9, 4),
        "seconds": round(float(stages["seconds"].sum()), 1),
        "device": device,
        "stages": stages.drop(columns="bytes").round(1).to_dict("records"),
    }


def _estimate(missing: MissingWork, seen: Sequence[Timing], settings: Settings) -> list[Any]:
    model, engine, work, agent = missing.model, missing.model.engine, missing.size, missing.agent
    rates = Rates(seen, engine.device)
    read, reply = rates.prompt_tokens(work), rates.reply_tokens(work.model, work.limit)
    read = min(read, work.prompts * (settings.engine.max_prompt_tokens or math.inf))
    calls, written, effort = work.calls, 0.0, 1.0
    if agent:
        read = agent.training_tokens(settings, work.calls, read / work.prompts, reply)
        calls, effort = 0, agent.effort[engine.device]
        # In fp32, in the store and again in the registry.
        size = 2 * 4 * settings.lora.rank * _LORA_WEIGHTS * engine.parameters ** (2 / 3)
    else:
        written = calls * reply if work.kind == "replies" else 0.0
        calls += missing.shared_calls
        size = calls * _BYTES_PER_CALL + written * _BYTES_PER_WRITTEN_TOKEN
        config = engine.identity.config
        width = config.get("hidden_size") or config.get("d_model") or _USUAL_WIDTH
        size += missing.hidden_states * width * _STATE_BYTES_PER_DIMENSION
        # A frozen encoder's output is kept once for each prompt, whichever agent reads it.
        if (
            written
            and model.keep_states
            and engine.identity.encoder_decoder
            and not missing.adapted
        ):
            size += read * width * BYTES_PER_PARAMETER[engine.dtype]
    seconds, timed = rates.seconds(work.model_copy(update={"read": read, "written": written}))
    seconds *= 1 if timed else effort
    return [model.name, work.kind, calls, int(not calls), read + written, size, seconds, timed]


def _memory_bytes(engine: Engine) -> float:
    """Weights and working space. A GPU's cache takes what is free, so it is not a need."""
    cache = hardware.CPU_BATCH_BYTES if engine.device == "cpu" else 0
    return needed_bytes(weight_bytes(engine.parameters, engine.dtype, engine.identity)) + cache


def _download_bytes(engine: Engine) -> float:
    config = engine.identity.config
    saved = (
        "float32" if (config.get("dtype") or config.get("torch_dtype")) == "float32" else "float16"
    )
    return (
        0.0
        if is_downloaded(engine.identity)
        else weight_bytes(engine.parameters, saved, engine.identity)
    )
