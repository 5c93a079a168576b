"""Tokens and seconds for pending work, from a store's timings or from reference rates."""

import math
from collections.abc import Sequence

from disrouter.store.timings import Timing

_CHARACTERS_PER_TOKEN = 4
_TEMPLATE_TOKENS = 30
_REPLY_TOKENS = 190
# Seconds for a token that is read, and one that is written: a fixed part, and a part for each
# billion parameters. docs/scaling.md gives their sources.
_REFERENCE = {"cpu": ((3e-5, 0.02), (2e-4, 0.08)), "cuda": ((4e-6, 1e-5), (2.2e-5, 2e-5))}


class Rates:
    """An estimator of tokens and seconds, scaled to the work that a store has timed."""

    def __init__(self, seen: Sequence[Timing], device: str) -> None:
        self.seen, self.device = seen, device

    def prompt_tokens(self, work: Timing) -> float:
        """In all of the work's distinct prompts."""
        own = [t for t in self.seen if t.model == work.model and t.characters and t.read]
        return _rough_tokens(work) * _ratio([(t.read, _rough_tokens(t)) for t in own])

    def reply_tokens(self, model: str, limit: int) -> float:
        """In one reply."""
        own = [t for t in self.seen if (t.model, t.kind, t.limit) == (model, "replies", limit)]
        if not own:
            return min(_REPLY_TOKENS, limit / 2)
        return _ratio([(t.written, t.calls) for t in own])

    def seconds(self, work: Timing) -> tuple[float, bool]:
        """Also whether this store has timed such work on this device. The nearest size counts."""
        alike = [t for t in self.seen if (t.device, t.kind) == (work.device, work.kind)]
        alike = [t for t in alike if self._reference(t)]
        if not alike:
            return self._reference(work), False
        nearest = min(alike, key=lambda t: (t.model != work.model, _distance(t, work))).model
        pairs = [(t.seconds, self._reference(t)) for t in alike if t.model == nearest]
        return self._reference(work) * _ratio(pairs), True

    def _reference(self, work: Timing) -> float:
        billions = _size(work) / 1e9
        read, written = (fixed + each * billions for fixed, each in _REFERENCE[self.device])
        return work.read * read + work.written * written


def _rough_tokens(work: Timing) -> float:
    return work.characters / _CHARACTERS_PER_TOKEN + work.prompts * _TEMPLATE_TOKENS


def _ratio(pairs: Sequence[tuple[float, float]]) -> float:
    return sum(a for a, _ in pairs) / sum(b for _, b in pairs) if pairs else 1.0


def _size(work: Timing) -> float:
    return work.parameters or 1e9


def _distance(first: Timing, second: Timing) -> float:
    return abs(math.log(_size(first) / _size(second)))
