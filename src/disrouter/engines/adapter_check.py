"""A canary verdict, stored with an adapter, that detects vLLM ignoring some of its layers."""

import json
import math
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from disrouter.errors import ServerError
from disrouter.store.adapters import CHECK, CONFIG
from disrouter.types import Adapter, Probe, Prompt, Verdict

# In log-odds. Two engines in bf16 differ by a tenth or two.
_TOLERANCE = 0.4
_SUREST = 0.99


def write_check(folder: Path, probe: Probe, verdict: Verdict) -> None:
    # Rounded, so that a resumed training leaves the same bytes.
    fields = {"format": 1, "probe": asdict(probe), "probability": round(verdict.probability, 4)}
    (folder / CHECK).write_text(json.dumps(fields), encoding="utf-8")


def adapts_the_head(adapter: Adapter) -> bool:
    path = adapter.path / CONFIG
    if not path.exists():
        return False
    config = json.loads(path.read_bytes())
    return "lm_head" in str(config.get("target_modules"))


def require_check(name: str, adapter: Adapter) -> None:
    """Refuses to give vLLM an adapter that has no canary, since nothing would show it ignored."""
    if not (adapter.path / CHECK).exists():
        raise ServerError(
            f"{name}'s adapter has no stored verdict, so nothing would show if vLLM ignored it. "
            "Run it on transformers: set engine.backend=transformers, and give a served member "
            "`weights`. Or have it trained again, after `disrouter store prune adapter=NAME`."
        )


def check_adapter(name: str, adapter: Adapter, read: Callable[[Probe], Verdict]) -> None:
    """Raises unless `read` gives about the verdict that was stored with the adapter."""
    require_check(name, adapter)
    stored = json.loads((adapter.path / CHECK).read_bytes())
    prompt_fields = stored["probe"].pop("prompt")
    prompt_fields["turns"] = tuple(tuple(turn) for turn in prompt_fields["turns"])
    probe = Probe(Prompt(**prompt_fields), **stored["probe"])
    found = read(probe).probability
    if abs(_log_odds(found) - _log_odds(stored["probability"])) > _TOLERANCE:
        raise ServerError(
            f"{name}'s adapter gives the verdict {found:.3f} there, and gave "
            f"{stored['probability']:.3f} where it was trained. Check that vLLM has the same "
            "weights and chat template, unquantised, and read its log for layers that it ignored."
        )


def _log_odds(probability: float) -> float:
    probability = min(max(probability, 1 - _SUREST), _SUREST)
    return math.log(probability / (1 - probability))
