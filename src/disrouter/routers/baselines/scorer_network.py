"""The scorer's network. Every model's tag goes before the text, so one pass serves them all."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel

from disrouter.engines import hardware
from disrouter.engines.hf.batching import by_length, pad
from disrouter.engines.hf.encoder_cache import Ids, encoded
from disrouter.engines.hf.loading import load_pretrained
from disrouter.engines.identity import identify
from disrouter.routers.base import Context
from disrouter.routers.baselines.scorer_settings import ScorerSettings
from disrouter.store.store import Arrays
from disrouter.support.hashing import digest
from disrouter.support.progress import log, progress
from disrouter.training.checkpoint import resume, save_checkpoint

_NEW_WEIGHTS_RATE = 2e-3
_CHECKPOINT_SECONDS = 180


class ScorerNetwork(torch.nn.Module):
    """A DistilBERT with a learned token and an output for each tag."""

    def __init__(self, settings: ScorerSettings, context: Context, tags: int, name: str) -> None:
        super().__init__()
        identity = identify(settings.model)
        device = hardware.resolve_device(context.device)
        bert, self.tokenizer = load_pretrained(AutoModel, identity, "cpu", "float32")
        self.settings = settings
        self.seed = context.seed
        self.name = name
        self.size = bert.num_parameters()
        self.pass_tokens = hardware.pass_tokens(device)

        # The frozen layers' output is cached, so that each epoch runs only the trained ones.
        frozen = max(len(bert.transformer.layer) - settings.trained_layers, 0)
        self.states_dir: Path | None = None
        if frozen:
            self.states_dir = context.store.states_dir(digest(identity.key, frozen))
        self.embeddings = bert.embeddings.requires_grad_(False)
        self.lower = bert.transformer.layer[:frozen].requires_grad_(False)
        self.upper = bert.transformer.layer[frozen:]

        # `head` reads every tag's state, and `own_heads` has an output for each tag, which reads
        # the mean state. Stored fits have these names.
        torch.manual_seed(context.seed)
        self.tags = torch.nn.Parameter(0.5 * torch.randn(tags, bert.config.dim))
        self.head = torch.nn.Linear(bert.config.dim, 1, bias=False)
        self.own_heads = torch.nn.Linear(bert.config.dim, tags, bias=False)
        self.in_bfloat16 = context.dtype == "bfloat16"
        self.prior = torch.nn.Parameter(torch.zeros(tags))
        self.to(device).eval()

    def forward(self, texts: Sequence[Ids]) -> torch.Tensor:
        with torch.no_grad():
            states = encoded(texts, self._read, self.pass_tokens, self.states_dir)
        device = self.tags.device
        rows = [torch.cat([self.tags, state.to(device)]) for state in states]
        _, mask = pad([[0] * len(row) for row in rows], device)
        with torch.autocast(device.type, torch.bfloat16, enabled=self.in_bfloat16):
            hidden = _through(self.upper, pad_sequence(rows, batch_first=True), mask).float()
        mean = (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        tagged = hidden[:, : len(self.tags)]
        logits: torch.Tensor = self.head(tagged)[..., 0] + self.own_heads(mean)
        return logits + self.prior

    def fit(
        self, texts: Sequence[str], correct: np.ndarray, checkpoint: Path | None = None
    ) -> Arrays:
        """Trains, from the checkpoint if there is one, and returns the trained weights."""
        log.info("%s: training on %d queries", self.name, len(texts))
        ids = self._tokenise(texts)
        labels = torch.tensor(correct, dtype=torch.float32, device=self.tags.device)
        # It starts by predicting each tag's mean.
        self.prior.data = labels.mean(0).logit(eps=0.01)
        torch.nn.init.zeros_(self.head.weight)
        torch.nn.init.zeros_(self.own_heads.weight)

        optimiser = self._optimiser()
        first_rates = [group["lr"] for group in optimiser.param_groups]
        batches = self._batches(len(ids))
        history = []
        if checkpoint:
            history = resume(checkpoint, optimiser)
        saved_at = time.monotonic()

        with progress(f"{self.name}: training", len(batches) - len(history)) as advance:
            for batch in batches[len(history) :]:
                share_left = 1 - len(history) / len(batches)
                for group, rate in zip(optimiser.param_groups, first_rates, strict=True):
                    group["lr"] = rate * share_left
                optimiser.zero_grad()
                loss = self._gradients(ids, labels, batch.tolist())
                history.append({"loss": loss})
                optimiser.step()
                if checkpoint and time.monotonic() - saved_at >= _CHECKPOINT_SECONDS:
                    save_checkpoint(checkpoint, optimiser, history)
                    saved_at = time.monotonic()
                advance(1)

        return {
            name: weight.detach().cpu().numpy()
            for name, weight in self.named_parameters()
            if weight.requires_grad
        }

    def _optimiser(self) -> torch.optim.AdamW:
        new_weights = [self.tags, self.prior, self.head.weight, self.own_heads.weight]
        groups: list[dict[str, Any]] = [
            {"params": self.upper.parameters()},
            {"params": new_weights, "lr": _NEW_WEIGHTS_RATE},
        ]
        return torch.optim.AdamW(groups, lr=self.settings.learning_rate, fused=True)

    def _batches(self, row_count: int) -> list[np.ndarray]:
        """The rows of each step, over all epochs."""
        rng = np.random.default_rng(self.seed)
        order = np.concatenate([rng.permutation(row_count) for _ in range(self.settings.epochs)])
        size = self.settings.batch_size
        return [order[start : start + size] for start in range(0, len(order), size)]

    @torch.no_grad()
    def predict(self, fitted: Arrays, texts: Sequence[str]) -> Arrays:
        weights = {name: torch.tensor(value) for name, value in fitted.items()}
        self.load_state_dict(weights, strict=False)
        ids = self._tokenise(texts)
        probability = torch.zeros(len(ids), len(self.tags))
        with progress(f"{self.name}: scoring", len(ids)) as advance:
            for rows in self._passes(ids, list(range(len(ids)))):
                logits = self([ids[index] for index in rows])
                probability[rows] = logits.sigmoid().cpu()
                advance(len(rows))
        compute = np.array([len(text) + len(self.tags) for text in ids], float) * self.size
        return {"probability": probability.numpy(), "compute": compute}

    def _gradients(self, ids: Sequence[Ids], labels: torch.Tensor, batch: list[int]) -> float:
        """Leaves the batch's gradients on the weights, and returns its mean loss."""
        total = 0.0
        for rows in self._passes(ids, batch):
            logits = self([ids[index] for index in rows])
            loss = torch.nn.functional.binary_cross_entropy_with_logits(
                logits, labels[rows], reduction="sum"
            )
            (loss / len(batch)).backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(self.parameters(), 1.0)
        return total / len(batch)

    def _passes(self, ids: Sequence[Ids], rows: list[int]) -> list[list[int]]:
        """The rows in groups of like length, each of which fits one forward pass."""
        lengths = [len(ids[row]) for row in rows]
        plan = by_length(lengths, self.pass_tokens, slack=0.3)
        return [[rows[position] for position in batch] for batch in plan]

    def _tokenise(self, texts: Sequence[str]) -> list[Ids]:
        rows = self.tokenizer(list(texts), truncation=True, max_length=self.settings.max_tokens)
        return [tuple(row) for row in rows["input_ids"]]

    def _read(self, texts: Sequence[Ids]) -> list[torch.Tensor]:
        ids, mask = pad(texts, self.tags.device)
        hidden = _through(self.lower, self.embeddings(ids), mask)
        return [state[: len(text)] for state, text in zip(hidden, texts, strict=True)]


def _through(layers: Any, hidden: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    bias = torch.where(mask.bool(), 0.0, torch.finfo(hidden.dtype).min)[:, None, None, :]
    for layer in layers:
        hidden = layer(hidden, bias)
    return hidden
