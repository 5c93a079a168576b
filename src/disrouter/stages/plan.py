"""`plan`: an executor that counts the work that the store lacks, and that work's size."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, cast

import numpy as np
from scipy.optimize import nnls

from disrouter.agents import Agent
from disrouter.config import Settings
from disrouter.engines import Engine, hardware
from disrouter.engines.executor import PLACEHOLDER, Model, prompt_text
from disrouter.engines.identity import is_downloaded
from disrouter.engines.judge import JUDGE
from disrouter.engines.memory import BYTES_PER_PARAMETER, needed_bytes, weight_bytes
from disrouter.errors import InputError
from disrouter.report.plan import show_plan
from disrouter.stages.adapter_training import AdapterTraining, Executor
from disrouter.stages.job import Job
from disrouter.stages.load import Pool, check_pool_fits
from disrouter.stages.member import TrainedAdapter
from disrouter.store import Store
from disrouter.store.adapters import Manifest
from disrouter.store.results import Values, values_of
from disrouter.store.timings import Timing
from disrouter.support.progress import log
from disrouter.types import Adapter, Call, Finish, Reply, Request, Verdict

_REPLY = values_of(Reply(PLACEHOLDER, Finish.END, 0, 0))
# A negative count of tokens marks it.
_VERDICT = values_of(Verdict(1.0, -1))

_BYTES_PER_CALL = 250
# In the store, its graded tables, and a job's decisions.
_BYTES_PER_WRITTEN_TOKEN = 8
# Four layers of fp16, in base64.
_STATE_BYTES_PER_DIMENSION = 4 * 2 * 4 / 3
_USUAL_WIDTH = 2048
# A rank-1 LoRA on every layer has about this many weights for each parameter^(2/3).
_LORA_WEIGHTS = 0.8

# For a model that the store has not seen.
_CHARACTERS_PER_TOKEN = 4
_TEMPLATE_TOKENS = 30
_REPLY_TOKENS = 190


@dataclass(frozen=True)
class MissingWork:
    """Some calls to one model, or else the training of `agent` on it."""

    model: Model
    size: Timing
    adapted: bool = False
    agent: Agent | None = None
    # Calls beyond `size.calls` that take their results from those, at no cost of their own.
    shared_calls: int = 0
    hidden_states: int = 0


class DryRun(Executor):
    """An executor that gives placeholders for missing results, so that a run's stages go on."""

    dry_run = True

    def __init__(self) -> None:
        self.missing: list[MissingWork] = []
        # Members with one model share their calls and adapters.
        self._counted: set[str] = set()
        self._guesses = count()

    def keys(self, model: Model, calls: Sequence[Call], adapter: Adapter | None) -> list[str]:
        """A call that is made from a placeholder is a guess at a real one, and is always new."""
        keys = []
        for call in calls:
            if PLACEHOLDER in prompt_text(call):
                self.is_upper_bound = True
                keys.append(f"guess {next(self._guesses)}")
            else:
                keys.append(model.keys.of(call, adapter))
        return keys

    def make_calls(
        self, model: Model, stage: str, missing: Mapping[str, Call], adapter: Adapter | None
    ) -> dict[str, Values]:
        calls = [call for key, call in missing.items() if key not in self._counted]
        if calls:
            self._counted.update(missing)
            requests = [call for call in calls if isinstance(call, Request)]
            size = model.timing("replies" if requests else "verdicts", calls)
            if model.engine.in_process and any(request.prompt.earlier for request in requests):
                # A follow-up goes on from its reply's KV cache, and reads next to nothing.
                size = size.model_copy(update={"characters": 0})
            work = MissingWork(
                model,
                size,
                adapted=bool(adapter),
                shared_calls=len(calls) - size.calls,
                hidden_states=sum(request.hidden_state for request in requests),
            )
            self.missing.append(work)
        return {
            key: _REPLY if isinstance(call, Request) else _VERDICT for key, call in missing.items()
        }

    def train(self, training: AdapterTraining) -> TrainedAdapter:
        member = training.member
        if training.key not in self._counted:
            self._counted.add(training.key)
            requests = [member.seat.request(query) for query in member.splits.train]
            size = member.model.timing(training.agent.name, requests)
            self.missing.append(MissingWork(member.model, size, agent=training.agent))
        manifest = Manifest(
            method=training.agent.name,
            model="",
            revision="",
            prompt=member.settings.prompt,
            layers=member.settings.lora.layers,
            settings=training.facts | {"labels.accuracy": None},  # So that it is reviewed.
            topics=[],
            history=[],
            tokens=0,
            seconds=0,
        )
        return TrainedAdapter(Adapter(training.folder, training.key), manifest)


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


def write_plan(job: Job, pool: Pool, dry_run: DryRun) -> None:
    """Prints what the dry run found missing, and writes it to plan.json."""
    device = pool.members[0].model.engine.place if pool.members else "no device"
    plan = _summarise(dry_run, job.store, device, job.settings)
    path = job.folder / "plan.json"
    path.write_text(json.dumps(plan, indent=2))
    show_plan(plan, job.settings.pool.label, job.invocation.overrides)
    if plan["model_calls"] and job.settings.engine.device != "cuda":
        real_job = Job(job.settings, job.folder, job.invocation)
        try:
            check_pool_fits(real_job, pool.needs.trains)
        except InputError as error:
            log.warning(
                "`run` would be refused: %s To plan for a GPU, add engine.device=cuda.", error
            )
    print(f"\nWrote {path}")


def _summarise(dry_run: DryRun, store: Store, device: str, settings: Settings) -> dict[str, Any]:
    """The fields of plan.json. `stages` has a row for each member and kind of work."""
    rates = Rates(store.timings.read())
    total = Estimate("", "")
    stages: dict[tuple[str, str], Estimate] = {}
    local_engines = {}
    judge_calls = 0
    for missing in dry_run.missing:
        estimator = _training if missing.agent else _calls
        estimate = estimator(missing, rates, settings)
        key = (estimate.member, estimate.kind)
        stages.setdefault(key, Estimate(estimate.member, estimate.kind)).add(estimate)
        total.add(estimate)
        engine = missing.model.engine
        if engine.in_process:
            local_engines[engine.identity.key] = engine
        if missing.model.name == JUDGE:
            judge_calls += missing.size.calls
    memory = max((_memory_bytes(engine, settings) for engine in local_engines.values()), default=0)
    downloads = sum(map(_download_bytes, local_engines.values()))
    return {
        "format": 2,
        "model_calls": total.calls - judge_calls,
        "judge_calls": judge_calls,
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


def _prompt_tokens(work: Timing, rates: "Rates", settings: Settings) -> float:
    most = work.prompts * (settings.engine.max_prompt_tokens or math.inf)
    return min(rates.prompt_tokens(work), most)


def _training(missing: MissingWork, rates: "Rates", settings: Settings) -> Estimate:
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


def _calls(missing: MissingWork, rates: "Rates", settings: Settings) -> Estimate:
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
    if is_downloaded(engine.identity):
        return 0.0
    config = engine.identity.config
    saved_as = config.get("dtype") or config.get("torch_dtype")
    dtype = "float32" if saved_as == "float32" else "float16"
    return weight_bytes(engine.parameters, dtype, engine.identity)


class Rates:
    """An estimator of tokens and seconds, scaled to the work that a store has timed."""

    def __init__(self, seen: Sequence[Timing]) -> None:
        self.seen = seen

    def prompt_tokens(self, work: Timing) -> float:
        """In all of the work's distinct prompts."""
        alike = [t for t in self.seen if t.model == work.model and t.characters and t.read]
        return _rough_tokens(work) * _ratio([(t.read, _rough_tokens(t)) for t in alike])

    def reply_tokens(self, model: str, limit: int) -> float:
        """In one reply."""
        alike = [t for t in self.seen if (t.model, t.kind, t.limit) == (model, "replies", limit)]
        if not alike:
            return min(_REPLY_TOKENS, limit / 2)
        return _ratio([(t.written, t.calls) for t in alike])

    def seconds(self, work: Timing) -> float | None:
        """None unless the store has timed this kind of work, by this model on this device."""
        wanted = work.device, work.model, work.kind
        alike = [t for t in self.seen if (t.device, t.model, t.kind) == wanted]
        alike = [timing for timing in alike if timing.read or timing.written]
        if not alike:
            return None
        # The seconds for a token that is read, and for one that is written.
        tokens = np.array([(timing.read, timing.written) for timing in alike])
        rates, _ = nnls(tokens, [timing.seconds for timing in alike])
        return float(rates @ (work.read, work.written))


def _rough_tokens(work: Timing) -> float:
    return work.characters / _CHARACTERS_PER_TOKEN + work.prompts * _TEMPLATE_TOKENS


def _ratio(pairs: Sequence[tuple[float, float]]) -> float:
    if not pairs:
        return 1.0
    return sum(above for above, _ in pairs) / sum(below for _, below in pairs)
