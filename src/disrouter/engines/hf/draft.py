"""A reply while it is being written."""

from collections.abc import Callable, Iterable
from typing import cast

import numpy as np

from disrouter.engines.hf.codec import Codec, Tokens
from disrouter.engines.stopping import answer_line_end, loops
from disrouter.grading.markers import REJECTION, is_rejection
from disrouter.grading.reply import opened_block
from disrouter.hashing import derive_seed
from disrouter.types import Finish, Reply, Request

# A rejection opens its reply, so it is whole within this many tokens.
_REJECTION_TOKENS = 32
_REJECTION_END = REJECTION.split()[-1]
_PROMPT_TAIL = 8


class Draft:
    """`on_text` is given the text so far, for streaming."""

    def __init__(
        self,
        request: Request,
        prompt: Tokens,
        codec: Codec,
        on_text: Callable[[str], None] | None = None,
    ) -> None:
        self.request, self.prompt, self.codec, self.on_text = request, prompt, codec, on_text
        self.tokens: list[int] = []
        self.finish: Finish | None = None
        self.score = 0.0  # The latest token's logit, by which a loop is checked.
        self._trail = self._line = ""
        # One random stream per request, so that neither batching nor resuming changes a sample.
        self._stream = None
        if request.temperature:
            seed = derive_seed(request.prompt, request.seed, request.sample)
            self._stream = np.random.default_rng(seed)

    def draws(self, count: int) -> np.ndarray:
        return self._stream.random(count) if self._stream else np.zeros(count)

    def extend(self, tokens: Iterable[int]) -> None:
        """Takes tokens up to the one that ends the reply, so looking late changes nothing."""
        for token in tokens:
            self.tokens.append(token)
            self._trail += chr(token)
            self.finish = self._ending(token)
            if self.finish:
                return
        if self.on_text:
            self.on_text(self.codec.decode(self.tokens).strip())
        if self.request.watch and self.request.watch(self.codec.decode(self.tokens).lstrip()):
            self.finish = Finish.END

    def reply(self) -> Reply:
        return self.codec.reply(self.prompt, self.tokens, cast(Finish, self.finish))

    def _ending(self, token: int) -> Finish | None:
        if token in self.codec.end_tokens:
            return Finish.END
        if self.request.free:
            return Finish.LENGTH if len(self.tokens) >= self.request.max_new_tokens else None
        # Decoding the reply at each token would take longer than a GPU's step. The pieces of its
        # last line, though not its exact text, tell when that is worth it.
        piece, count = self.codec.piece(token), len(self.tokens)
        self._line += piece.lower()
        may_reject = count <= _REJECTION_TOKENS and _REJECTION_END in self._line
        if may_reject and is_rejection(self.codec.decode(self.tokens)):
            return Finish.REJECTION
        if "\n" in piece:
            ended, _, self._line = self._line.rpartition("\n")
            if "answer" in ended and self._has_an_answer_line():
                return Finish.ANSWER
        if loops(self._trail):
            return Finish.LOOP
        return Finish.LENGTH if count >= self.request.max_new_tokens else None

    def _has_an_answer_line(self) -> bool:
        decode, request = self.codec.decode, self.request
        # Some chat templates open the reasoning block themselves.
        opening = opened_block(decode(list(self.prompt.followed_by()[-_PROMPT_TAIL:])))
        text = opening + decode(self.tokens)
        return answer_line_end(text, request.kind, request.choices) is not None
