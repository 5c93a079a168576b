"""A DistilBERT that predicts correctness from a tag and a text. Its fit and scores are stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from disrouter.engines.identity import identify
from disrouter.routers.base import Context
from disrouter.routers.baselines.scorer_settings import ScorerSettings
from disrouter.store.store import Arrays
from disrouter.support.hashing import digest


@dataclass
class Scorer:
    """A classifier of texts. `correct` has a row for each one and a column for each tag."""

    settings: ScorerSettings
    context: Context
    texts: Sequence[str]
    correct: np.ndarray
    name: str

    @cached_property
    def _key(self) -> str:
        recipe = self.settings.model_dump() | {"model": identify(self.settings.model).key}
        return digest(
            "scorer 2",
            recipe,
            self.context.seed,
            self.context.dtype,
            list(self.texts),
            self.correct.tolist(),
        )

    def score(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """P(correct) for each text and tag, and the parameters × tokens of its pass."""
        store = self.context.store

        def compute() -> Arrays:
            from disrouter.routers.baselines.scorer_network import ScorerNetwork

            network = ScorerNetwork(self.settings, self.context, self.correct.shape[1], self.name)
            checkpoint = store.checkpoint(self._key)
            fitted = store.arrays(
                self._key, self.name, lambda: network.fit(self.texts, self.correct, checkpoint)
            )
            checkpoint.unlink(missing_ok=True)
            return network.predict(fitted, texts)

        stored = store.arrays(digest(self._key, list(texts)), self.name, compute)
        return stored["probability"], stored["compute"]
