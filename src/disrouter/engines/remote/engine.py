"""The engine for any OpenAI-compatible server."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, cast

import openai

from disrouter.config import Member
from disrouter.engines.adapter_check import check_adapter
from disrouter.engines.base import Engine, in_order
from disrouter.engines.identity import ModelIdentity
from disrouter.engines.remote.client import Client, Response, reason
from disrouter.engines.remote.completion import Completion
from disrouter.engines.remote.dialect import (
    LOGPROBS,
    NO_PENALTY,
    SAMPLING,
    Choice,
    Fields,
    candidate_probabilities,
    probability,
)
from disrouter.engines.remote.live_client import LiveClient
from disrouter.engines.stopping import stop_text
from disrouter.errors import NoLogprobsError, ServerError, UnreadableVerdictError
from disrouter.store.results import NoVerdict
from disrouter.support.hashing import derive_seed, digest
from disrouter.support.progress import log
from disrouter.types import Adapter, Finish, Probe, Prompt, Reply, Request, Verdict

Item = TypeVar("Item")
Result = TypeVar("Result")
FIRST_WAIT_SECONDS = 0.5
_VERDICT_TOKENS = 16
# A model that gives no verdict on this gives none at all.
_EASY_PROBE = Probe(Prompt("Is water wet? Reply Yes or No."), "Yes", "No")
_ASK_AGAIN = "They count as wrong; `disrouter store prune what=failed` has them asked for again"
_WHY_EMPTY = {
    Finish.LENGTH: "reached the token limit before any answer. They count as cut and wrong; raise "
    "generation.max_new_tokens",
    Finish.REFUSED: f"were filtered, or their question alone was too long. {_ASK_AGAIN}",
    Finish.END: f"were empty each time they were asked for. {_ASK_AGAIN}",
}


class ServerEngine(Engine):
    """An engine that asks an OpenAI-compatible server, several calls at a time."""

    device = "cuda"
    dtype = "served"

    def __init__(self, name: str, member: Member) -> None:
        if member.server is None:
            raise ValueError(f"{name} has no server")
        self.name = name
        self.member = member
        self.model = member.model
        self.server = member.server
        self.identity = ModelIdentity(member.model, member.revision or "", {})
        url = member.server.url.rstrip("/")
        extra = member.server.extra
        self.key_parts = (url, extra) if extra else (url,)
        self.template = {
            name: value for name, value in member.chat_template_kwargs.items() if value is not None
        }
        self.client = Client(name, member.model, member.server, FIRST_WAIT_SECONDS)
        self._loaded_adapters: set[str] = set()

    @property
    def parameters(self) -> float:
        return self.member.parameters or math.nan

    @property
    def precision(self) -> str:
        return "served"

    @property
    def place(self) -> str:
        return digest(self.server.url)

    def keep_to_one_model(self, first_reported: Callable[[str], str]) -> None:
        self.client.first_reported = first_reported

    def generate(
        self, requests: Sequence[Request], adapter: Adapter | None = None
    ) -> Iterator[dict[int, Reply]]:
        call = partial(self._replies, self._served_name(adapter), requests)
        empty = Counter[Finish]()
        for batch in self._concurrently(call, _groups(requests)):
            for reply in batch.values():
                if not reply.text and reply.finish in _WHY_EMPTY:
                    empty[reply.finish] += 1
            yield batch
        for finish, count in empty.items():
            log.warning("%s: %d replies %s.", self.name, count, _WHY_EMPTY[finish])

    def verdicts(
        self, probes: Sequence[Probe], adapter: Adapter | None = None
    ) -> Iterator[dict[int, Verdict]]:
        model = self._served_name(adapter)

        def call(index: int, abandoned: threading.Event) -> dict[int, Verdict]:
            return {index: self._verdict(model, probes[index], abandoned)}

        yield from self._concurrently(call, range(len(probes)))

    def go_live(self, least_tokens: int) -> None:
        """From now on, its calls are made for callers who are waiting."""
        self.client = LiveClient(self.client, least_tokens)

    def forward(self, body: Mapping[str, Any], abandoned: threading.Event) -> Response:
        """After `go_live`: the response to a request that a caller wrote."""
        fields = {"model": self.model, "chat_template_kwargs": self.template or None}
        return cast(LiveClient, self.client).forward(dict(body) | fields, abandoned)

    def live_results(
        self, calls: Sequence[Any], adapter: Adapter | None, abandoned: threading.Event
    ) -> Iterator[Mapping[int, Reply | Verdict]]:
        """Makes one caller's requests, or probes, in turn. Yields each result as its call ends."""
        model = self._served_name(adapter)
        if isinstance(calls[0], Probe):
            for index, probe in enumerate(calls):
                yield {index: self._verdict(model, probe, abandoned)}
        else:
            for group in _groups(calls):
                yield self._replies(model, calls, group, abandoned)

    def _replies(
        self, model: str, requests: Sequence[Request], group: list[int], abandoned: threading.Event
    ) -> dict[int, Reply]:
        """The replies to one of `_groups`, by their requests' positions."""
        replies: dict[int, Reply] = {}
        while len(replies) < len(group):
            left = group[len(replies) :]
            first = requests[left[0]]
            choices = self._write(model, first, len(left), abandoned)
            lacks_logprobs = any(choice.text and not choice.tokens for choice in choices)
            if lacks_logprobs and (first.logprobs or first.candidates):
                raise self._no_logprobs()
            for index, choice in zip(left, choices, strict=False):
                replies[index] = _reply(first, choice)
        return replies

    def _verdict(self, model: str, probe: Probe, abandoned: threading.Event) -> Verdict:
        choice, p_yes = self._read(model, probe, abandoned)
        if p_yes is not None:
            return Verdict(p_yes, choice.prompt_tokens, choice.shortened)
        # The server has been shown to work if it declined this one query.
        if not choice.is_declined:
            if probe.must_be_read or choice.thought:
                raise self._unreadable(probe, choice)
            if self.client.sends_greetings:
                _, easy_p_yes = self._read(model, _EASY_PROBE, abandoned)
                if easy_p_yes is None:
                    raise self._unreadable(probe, choice)
        return NoVerdict(0.0, choice.prompt_tokens)

    def _read(
        self, model: str, probe: Probe, abandoned: threading.Event
    ) -> tuple[Choice, float | None]:
        """The server's reply to a probe, and the probability of its `yes` if that can be read."""
        fields = LOGPROBS | {"max_tokens": _VERDICT_TOKENS, "temperature": 0}
        completion = self._completion(model, fields, abandoned, _VERDICT_TOKENS)
        choice = completion.of(probe.prompt)[0]
        if choice.finish == Finish.REFUSED:  # Its text, if any, is the filter's.
            return choice, None
        return choice, probability(probe, choice, trained=model != self.model)

    def try_logprobs(self) -> None:
        trial = Request(
            _EASY_PROBE.prompt, _VERDICT_TOKENS, logprobs=True, stop_after=_VERDICT_TOKENS
        )
        reply = in_order(self.generate([trial]))[0]
        if not reply.logprobs:
            raise self._no_logprobs()

    def _no_logprobs(self) -> ServerError:
        return NoLogprobsError(
            f"{self.name}'s server at {self.server.url} gives no log-probabilities"
        )

    def _unreadable(self, probe: Probe, choice: Choice) -> ServerError:
        fix = "Use a model that follows the instruction"
        if choice.thought or choice.finish == Finish.LENGTH:
            fix = (
                "If it thinks first, turn that off with server.extra={reasoning_effort:none} "
                "or chat_template_kwargs={enable_thinking:false}"
            )
        return UnreadableVerdictError(
            f"{self.name} at {self.server.url} gives no verdict: it said neither "
            f"{probe.yes or 'an answer'} nor {probe.no}, but {choice.text[:40]!r}. {fix}, "
            "then run the same command; finished work is kept."
        )

    def _write(
        self, model: str, request: Request, samples: int, abandoned: threading.Event
    ) -> list[Choice]:
        """Up to this many samples, from the request's `sample` on."""
        limit = max(request.most_tokens, 1)
        fields: Fields = {}
        if request.temperature:
            fields |= SAMPLING
        fields |= {
            "max_tokens": limit,
            "logprobs": request.logprobs or None,
            "temperature": request.temperature,
            # vLLM draws choice i with this seed plus i.
            "seed": derive_seed(request.prompt, request.seed) % 2**30 + request.sample,
            "n": samples if samples > 1 else None,
        }
        if request.candidates:
            fields |= LOGPROBS
        completion = self._completion(model, fields, abandoned, limit)
        choices = completion.of(request.prompt)
        must_write = self.client.sends_greetings and _is_a_whole_answer(request)
        if must_write and all(_is_cut_before_it_starts(choice) for choice in choices):
            ran_out = all(choice.thought or choice.new_tokens >= limit for choice in choices)
            if not (ran_out and self.client.has_written):
                completion.must_write()
        return choices

    def _completion(
        self, model: str, fields: Fields, abandoned: threading.Event, greeting_tokens: int
    ) -> Completion:
        always = NO_PENALTY | {"model": model, "chat_template_kwargs": self.template or None}
        # Only vLLM serves adapters.
        continues = model != self.model
        return Completion(self.client, fields | always, abandoned, greeting_tokens, continues)

    def _concurrently(
        self, call: Callable[[Item, threading.Event], dict[int, Result]], items: Sequence[Item]
    ) -> Iterator[dict[int, Result]]:
        """After a failure, starts nothing new, yields what was under way, and then raises."""

        def guarded(item: Item) -> dict[int, Result]:
            if abandoned.is_set():
                return {}
            try:
                return call(item, abandoned)
            except ServerError:
                abandoned.set()
                raise

        abandoned = threading.Event()
        failure = None
        with ThreadPoolExecutor(self.server.concurrency) as threads:
            futures = [threads.submit(guarded, item) for item in items]
            try:
                for future in as_completed(futures):
                    if future.exception():
                        failure = failure or future.exception()
                    elif future.result():
                        yield future.result()
            finally:
                abandoned.set()
        if failure:
            raise failure

    def _served_name(self, adapter: Adapter | None) -> str:
        """The name to ask for. vLLM caches adapters by name, so the name holds the digest."""
        if adapter is None:
            return self.model
        name = f"disrouter-{adapter.digest}"
        api = self.client.api
        if name in self._loaded_adapters:
            return name
        try:
            if name not in [model.id for model in api.models.list()]:
                body = {"lora_name": name, "lora_path": str(adapter.path.resolve())}
                api.post("/load_lora_adapter", body=body, cast_to=str)
        except openai.APIError as error:
            raise ServerError(
                f"{self.server.url} cannot load {self.name}'s adapter ({reason(error, api)}). "
                f"Start vLLM with --enable-lora --lora-modules {name}=<the adapter's folder>, or "
                "give the member `weights`, so that its adapter runs here."
            ) from None

        def read_verdict(probe: Probe) -> Verdict:
            return in_order(self.verdicts([probe], adapter))[0]

        self._loaded_adapters.add(name)  # First, since the check asks for it by name.
        try:
            check_adapter(self.name, adapter, read_verdict)
        except ServerError:
            self._loaded_adapters.discard(name)
            raise
        return name


def _groups(requests: Sequence[Request]) -> list[list[int]]:
    """The requests' positions, with a query's samples together: they can go in one call."""
    alike: dict[Request | int, list[int]] = {}
    for index, request in enumerate(requests):
        key = replace(request, sample=0) if request.temperature else index
        alike.setdefault(key, []).append(index)
    return list(alike.values())


def _is_a_whole_answer(request: Request) -> bool:
    """Whether it is for a reply to grade: not a chat's, a follow-up, or only a reply's start."""
    return not (request.free or request.prompt.earlier) and request.stop_after is None


def _is_cut_before_it_starts(choice: Choice) -> bool:
    return choice.finish == Finish.LENGTH and not (choice.text.strip() or choice.from_cascade)


def _reply(request: Request, choice: Choice) -> Reply:
    """The server's choice as a reply, cut where the stop rule ends it."""
    written = choice.text if request.most_tokens else ""
    text, stopped = stop_text(request, written)
    logprobs = None
    if request.logprobs:
        kept = []
        start = 0
        for token in choice.tokens:
            if stopped and start >= len(text):
                break
            kept.append(token.logprob)
            start += len(token.text)
        logprobs = tuple(kept[: request.stop_after])
    if stopped:
        finish = stopped
    elif choice.finish == Finish.LENGTH and request.most_tokens == request.stop_after:
        finish = Finish.PAUSED
    else:
        finish = choice.finish
    return Reply(
        text.strip(),
        finish,
        prompt_tokens=choice.prompt_tokens,
        new_tokens=choice.new_tokens,
        shortened=choice.shortened,
        logprobs=logprobs,
        candidate_probabilities=candidate_probabilities(request.candidates, choice),
    )
