"""Tests a decoding loop against plain forward passes, before any reply is trusted to it."""

from collections.abc import Iterable, Sequence
from random import Random
from typing import Any

import torch

from disrouter.engines.hf.codec import Codec, Tokens
from disrouter.engines.hf.decoder_only import DecoderOnly
from disrouter.engines.hf.sequence import SequenceState
from disrouter.errors import InputError, NotFiniteError, first_line
from disrouter.types import Finish, Prompt, Request

_PROMPT_TOKENS = (20, 11, 6, 3)
_CACHE_TOKENS = 1024
# The mean error in a logit that rounding explains, in standard deviations of the logits.
_TOLERANCES = {torch.float32: 0.01, torch.bfloat16: 0.15}


def mismatch(network: DecoderOnly, codec: Codec) -> str | None:
    """Writes a few tokens, and says how they differ from a plain pass's, if they do."""
    try:
        return _mismatch(network, codec)
    except torch.OutOfMemoryError:
        raise InputError(
            f"The device has no memory left to run {network.model.name_or_path}. Free some, then "
            "run the same command; finished work is kept."
        ) from None


@torch.no_grad()
def _mismatch(network: DecoderOnly, codec: Codec) -> str | None:
    model = network.model
    steps = network.trial_steps
    rng = Random(0)
    vocabulary = range(min(len(codec.tokenizer), model.config.get_text_config().vocab_size))
    seqs = []
    for length in _PROMPT_TOKENS:
        prompt = Tokens(tuple(rng.choices(vocabulary, k=length)), lead=())
        seqs.append(_Trial(Request(Prompt(""), steps), prompt, codec))
    try:
        for _ in network.write(seqs, _CACHE_TOKENS):
            pass
    except torch.OutOfMemoryError:
        raise  # That says nothing about this path.
    except NotFiniteError:
        ids = torch.tensor([seqs[0].row], device=model.device)
        if not model(input_ids=ids).logits.isfinite().all():
            raise  # The model is at fault, and not this path.
        return "its logits are not finite"
    except Exception as error:  # Whatever a kernel, an architecture or a newer transformers raises.
        return f"it failed ({type(error).__name__}: {first_line(error)})"
    errors = []
    for seq in seqs:
        ids = torch.tensor([seq.prompt.followed_by(seq.tokens[:-1])], device=model.device)
        plain = model(input_ids=ids, use_cache=False).logits[0, -steps:].float()
        chosen = plain[range(steps), seq.tokens]
        # How far the chosen tokens fall short of the best, and how far the last logit is off.
        shortfall = (plain.amax(-1) - chosen).mean()
        last_logit_error = (chosen[-1] - seq.score).abs()
        errors.append(float((shortfall + last_logit_error) / plain.std()))
    mean_error = sum(errors) / len(errors)
    if mean_error <= _TOLERANCES.get(model.dtype, _TOLERANCES[torch.bfloat16]):
        return None
    return f"its logits are {mean_error:.2f} deviations from a plain pass's"


class _Trial(SequenceState):
    """A sequence that ends only at its token limit."""

    def extend(
        self, tokens: Iterable[int], logprobs: Sequence[float] = (), states: Any = None
    ) -> None:
        self.tokens += tokens
        if len(self.tokens) >= self.request.max_new_tokens:
            self.finish = Finish.LENGTH
