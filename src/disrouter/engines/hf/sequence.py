"""A reply while it is being written."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from disrouter.engines.follow_up import follow_up_of, follow_up_tokens
from disrouter.engines.hf.codec import Codec, Tokens, shared_length
from disrouter.engines.stopping import StopRule
from disrouter.support.hashing import derive_seed
from disrouter.types import Finish, Reply, Request

# Room for the words that lead in to a follow-up, and for a reply that encodes a little longer.
_FOLLOW_UP_SLACK = 16


def positions_for(request: Request, prompt: Tokens) -> int:
    """The KV cache that a reply may fill, with its follow-up."""
    positions = len(prompt) + request.max_new_tokens
    follow_up = follow_up_tokens(request)
    if follow_up:
        positions += follow_up + _FOLLOW_UP_SLACK
    return positions


class SequenceState:
    """One request's prompt and tokens so far. A decode loop calls `extend` until `finish` is set.

    Another sequence may then resume from its KV cache: `then`, which is more of the same reply or
    the reply that it branched from, or else its follow-up. `unfinished` gives that one.
    """

    def __init__(
        self, request: Request, prompt: Tokens, codec: Codec, then: "SequenceState | None" = None
    ) -> None:
        if request.branch:
            prompt = replace(prompt, lead=codec.branch_lead(request.branch))
        self.request = request
        self.prompt = prompt
        self.codec = codec
        self.then = then
        self.positions: int = positions_for(request, prompt)
        if then:
            self.positions = max(self.positions, then.positions)
        self.tokens: list[int] = []
        self.finish: Finish | None = None
        self.score = 0.0  # The latest token's logit, by which a loop is checked.
        # A paused sequence records both, since the one that resumes it may ask for either.
        self.records = request.looks_inside
        self.keeps_states = request.hidden_state or request.stop_after is not None
        self.logprobs: list[float] = []
        # Tokens whose log-probabilities the decode loop gives it, before its first token.
        self.candidates = codec.candidates(request)
        self.candidate_logprobs: Sequence[float] = ()
        # The hidden states that its first and its last token were chosen from.
        self.first_state: Any = None
        self.last_state: Any = None
        # The first `cached` tokens of its row need no prefill. Their keys and values are in
        # `kv_cache`, in the decode loop's form, or else still where the loop wrote them.
        self.cached = 0
        self.kv_cache: Any = None
        self.resumable = True
        self._follow_up: SequenceState | None = None
        self._opening = codec.opening(prompt)
        tokens = self.tokens  # Not `self`, or a reference cycle would keep its KV cache alive.
        self._rule = StopRule(request, lambda: codec.decode(tokens), self._opening)
        # One random stream per request, so that neither batching nor resuming changes a sample.
        self._stream = None
        if request.temperature:
            seed = derive_seed(request.prompt, request.seed, request.sample)
            self._stream = np.random.default_rng(seed)
        if request.session and request.session.paused:
            self._resume(request.session.paused)

    @property
    def row(self) -> tuple[int, ...]:
        """The prompt and the reply so far. The model has read all but the last token."""
        return self.prompt.followed_by(self.tokens)

    @property
    def awaits_candidates(self) -> bool:
        return bool(self.candidates) and not self.tokens

    def uniforms(self, count: int) -> np.ndarray:
        """The next random numbers for sampling; zeros for a greedy request."""
        if self._stream is None:
            return np.zeros(count)
        return self._stream.random(count)

    def extend(
        self, tokens: Iterable[int], logprobs: Sequence[float] = (), states: Any = None
    ) -> None:
        """Appends tokens up to the one that ends the reply, so decoding too far changes nothing.

        A sequence that `records` also takes each token's log-probability, and the hidden state that
        it was chosen from.
        """
        for step, token in enumerate(tokens):
            self.tokens.append(token)
            if self.records:
                self.logprobs.append(logprobs[step])
            self.finish = self._ending(token)
            if self.keeps_states and states is not None and (len(self.tokens) == 1 or self.finish):
                self.last_state = states[step].cpu().clone()
                if len(self.tokens) == 1:
                    self.first_state = self.last_state
            if self.finish:
                return
        if self.request.watch:
            text = self._opening + self.codec.decode(self.tokens)
            if self.request.watch(text.lstrip()):
                self.finish = Finish.END

    @property
    def outlives_its_batch(self) -> bool:
        """Whether a live query may come back for its KV cache."""
        return self.request.session is not None and self.request.stop_after is not None

    @property
    def is_continued(self) -> bool:
        """Once it has finished: whether anything may resume from its KV cache."""
        return self.outlives_its_batch or self._next is not None

    @property
    def is_complete(self) -> bool:
        """Whether it has finished, and so has all that goes on from it."""
        if not self.finish:
            return False
        return self._next is None or self._next.is_complete

    def unfinished(self) -> "SequenceState | None":
        """Itself or, once it has finished, the sequence that goes on from it, if there is one."""
        if not self.finish:
            return self
        if self.request.session and self.outlives_its_batch:
            self.request.session.paused = self
        if self._next is None:
            return None
        self._next._resume(self)
        self.kv_cache = None
        return self._next.unfinished()

    def reply(self) -> Reply:
        request = self.request
        tokens = self.tokens[: request.stop_after]
        state = None
        if request.hidden_state:
            state = ((self.first_state.float() + self.last_state) / 2).half().numpy()
        logprobs = None
        if request.logprobs:
            logprobs = tuple(self.logprobs[: len(tokens)])
        continuation = None
        if self._follow_up:
            tokens_read = len(self._follow_up.prompt) - self._follow_up.cached
            continuation = replace(self._follow_up.reply(), prompt_tokens=tokens_read)
        reply = self.codec.reply(self.prompt, tokens, cast(Finish, self.finish))
        if request.branch:
            written = len(self.prompt.lead) + len(tokens)
            reply = replace(reply, prompt_tokens=len(self.prompt.prompt), new_tokens=written)
        return replace(
            reply,
            candidate_probabilities=tuple(math.exp(value) for value in self.candidate_logprobs),
            logprobs=logprobs,
            hidden_state=state,
            resumable=self.resumable and request.stop_after is not None,
            continuation=continuation,
        )

    @cached_property
    def _next(self) -> "SequenceState | None":
        """Once it has finished: the sequence that goes on from it, if there is one."""
        if self.then or not follow_up_tokens(self.request):
            return self.then
        request = follow_up_of(self.request, self.reply())
        if request:
            prompt = self.codec.encode(request.prompt, request.max_new_tokens)
            # One that would overrun its place in the cache is asked for separately.
            if positions_for(request, prompt) <= self.positions:
                self._follow_up = SequenceState(request, prompt, self.codec)
        return self._follow_up

    def _resume(self, earlier: "SequenceState") -> None:
        """Takes over an earlier sequence's KV cache and, if it is the same reply, its tokens."""
        if earlier.request.plain == self.request.plain and earlier.prompt == self.prompt:
            self.uniforms(len(earlier.tokens))  # Skips the draws that chose those tokens.
            self.first_state = earlier.first_state
            self.last_state = earlier.last_state
            self.candidate_logprobs = earlier.candidate_logprobs
            self.extend(earlier.tokens, earlier.logprobs)
        if self.codec.encoder_decoder:  # Only the encoder's output is kept.
            is_same_prompt = earlier.prompt.prompt == self.prompt.prompt
            self.cached = len(self.prompt.prompt) if is_same_prompt else 0
        else:
            # A follow-up encodes the reply's text, which need not give the tokens once written.
            self.cached = shared_length(earlier.row[:-1], self.row[:-1])
        self.kv_cache = earlier.kv_cache

    def _ending(self, token: int) -> Finish | None:
        # The pass that gives the state after k tokens also chooses the next, which is kept.
        if self.request.stop_after is not None and len(self.tokens) > self.request.stop_after:
            return Finish.PAUSED
        if token in self.codec.end_tokens:
            return Finish.END
        finish = self._rule.after(token, self.codec.piece(token))
        if finish:
            return finish
        if len(self.tokens) >= self.request.max_new_tokens:
            return Finish.LENGTH
        return None


def unfinished(seqs: Iterable[SequenceState]) -> list[SequenceState]:
    """What is still to be written, of these sequences and those that go on from them."""
    remaining = []
    for seq in seqs:
        rest = seq.unfinished()
        if rest:
            remaining.append(rest)
    return remaining
