"""Sums a dry run's missing work into calls, tokens, memory, disk and time."""

import math
from dataclasses import dataclass
from typing import Any, cast

from disrouter.agents import Agent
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


@dataclass
class Estimate:
    """The size of one member's missing work of one kind. Untimed work has no `seconds`."""

    member: str
    kind: str
    calls: int = 0
    adapters: int = 0
    tokens: float = 0.0
    disk_bytes: float = 0.0
    seconds: float | None = 0.0

    def add(self, other: "Estimate") -> None:
        self.calls += other.calls
        self.adapters += other.adapters
        self.tokens += other.tokens
        self.disk_bytes += other.disk_bytes
        if self.seconds is None or other.seconds is None:
            self.seconds = None
        else:
            self.seconds += other.seconds


def summarise(dry_run: DryRun, store: Store, device: str, settings: Settings) -> dict[str, Any]:
    """The fields of plan.json. `stages` has a row for each member and kind of work."""
    rates = Rates(store.timings.read())
    total = Estimate("", "")
    stages: dict[tuple[str, str], Estimate] = {}
    for missing in dry_run.missing:
        estimator = _training if missing.agent else _calls
        estimate = estimator(missing, rates, settings)
        key = estimate.member, estimate.kind
        stages.setdefault(key, Estimate(*key)).add(estimate)
        total.add(estimate)
    engines = [missing.model.engine for missing in dry_run.missing]
    local = {engine.identity.key: engine for engine in engines if engine.in_process}.values()
    judged = sum(missing.size.calls for missing in dry_run.missing if missing.model.name == JUDGE)
    memory = max((_memory_bytes(engine, settings) for engine in local), default=0)
    downloads = sum(map(_download_bytes, local))
    return {
        "format": 2,
        "model_calls": total.calls - judged,
        "judge_calls": judged,
        "model_calls_is_bound": dry_run.is_upper_bound,
        "adapters": total.adapters,
        "tokens": round(total.tokens),
        "memory_gb": round(memory / 1e9, 2),
        "disk_gb": round((total.disk_bytes + downloads) / 1e9, 4),
        "seconds": total.seconds and round(total.seconds, 1),
        "device": device,
        "stages": [_as_row(stage) for stage in stages.values()],
    }


def _as_row(stage: Estimate) -> dict[str, Any]:
    return {
        "member": stage.member,
        "kind": stage.kind,
        "calls": stage.calls,
        "adapters": stage.adapters,
        "tokens": round(stage.tokens),
        "seconds": stage.seconds and round(stage.seconds, 1),
        "timed": stage.seconds is not None,
    }


def _prompt_tokens(work: Timing, rates: Rates, settings: Settings) -> float:
    most = work.prompts * (settings.engine.max_prompt_tokens or math.inf)
    return min(rates.prompt_tokens(work), most)


def _training(missing: MissingWork, rates: Rates, settings: Settings) -> Estimate:
    work = missing.size
    prompt = _prompt_tokens(work, rates, settings) / work.prompts
    reply = rates.reply_tokens(work.model, work.limit)
    tokens = cast(Agent, missing.agent).training_tokens(settings, work.calls, prompt, reply)
    weights = settings.lora.rank * _LORA_WEIGHTS * missing.model.engine.parameters ** (2 / 3)
    return Estimate(
        missing.model.name,
        work.kind,
        adapters=1,
        tokens=tokens,
        disk_bytes=2 * 4 * weights,  # In fp32, in the store and again in the registry.
        seconds=rates.seconds(work.model_copy(update={"read": tokens})),
    )


def _calls(missing: MissingWork, rates: Rates, settings: Settings) -> Estimate:
    work = missing.size
    engine = missing.model.engine
    read = _prompt_tokens(work, rates, settings)
    written = 0.0
    if work.kind == "replies":
        written = work.calls * rates.reply_tokens(work.model, work.limit)
    calls = work.calls + missing.shared_calls
    config = engine.identity.config
    width = config.get("hidden_size") or config.get("d_model") or _USUAL_WIDTH
    disk_bytes = calls * _BYTES_PER_CALL + written * _BYTES_PER_WRITTEN_TOKEN
    disk_bytes += missing.hidden_states * width * _STATE_BYTES_PER_DIMENSION
    # A frozen encoder's output is kept once for each prompt, whichever agent reads it.
    keeps_states = missing.model.keep_states and engine.identity.encoder_decoder
    if written and keeps_states and not missing.adapted:
        disk_bytes += read * width * BYTES_PER_PARAMETER[engine.dtype]
    return Estimate(
        missing.model.name,
        work.kind,
        calls=calls,
        tokens=read + written,
        disk_bytes=disk_bytes,
        seconds=rates.seconds(work.model_copy(update={"read": read, "written": written})),
    )


def _memory_bytes(engine: Engine, settings: Settings) -> float:
    """Weights, working space and the KV cache. Unless it is set, a GPU's takes what is free."""
    cache = hardware.CPU_BATCH_BYTES if engine.device == "cpu" else 0
    if settings.engine.batch_tokens and engine.identity.config:
        from transformers import AutoConfig

        config = AutoConfig.from_pretrained(engine.identity.name, **engine.identity.load_arguments)
        per_token = hardware.cache_bytes(config, BYTES_PER_PARAMETER[engine.dtype])
        cache = settings.engine.batch_tokens * per_token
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
