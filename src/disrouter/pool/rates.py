"""Tokens and seconds for pending work, from a store's timings."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import nnls

from disrouter.store.timings import Timing

# For a model that the store has not seen.
_CHARACTERS_PER_TOKEN = 4
_TEMPLATE_TOKENS = 30
_REPLY_TOKENS = 190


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
    return sum(a for a, _ in pairs) / sum(b for _, b in pairs) if pairs else 1.0
