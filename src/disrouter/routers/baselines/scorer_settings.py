"""The options of the DistilBERT that FrugalGPT and FORC train."""

from disrouter.config import Count, Positive, Section
from disrouter.engines.identity import identify
from disrouter.errors import InputError


class ScorerSettings(Section):
    """The config's `scorer` section."""

    model: str = "distilbert/distilbert-base-uncased"
    trained_layers: Count = 6
    max_tokens: Count = 256
    epochs: Count = 3
    batch_size: Count = 16
    learning_rate: Positive = 3e-5

    def check(self) -> None:
        if identify(self.model).config.get("model_type") != "distilbert":
            raise InputError(f"scorer.model={self.model} is not a DistilBERT. Choose one that is.")
