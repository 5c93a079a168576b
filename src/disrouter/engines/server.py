"""The engine for any OpenAI-compatible server."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from itertools import accumulate
from typing import Any, TypeVar

import openai

from disrouter.config import Member
from disrouter.engines.adapter_check import check_adapter
from disrouter.engines.base import Engine, in_order
from disrouter.engines.client import Client, reason
from disrouter.engines.dialect import LOGPROBS, SAMPLING, Choice, probability
from disrouter.engines.identity import ModelIdentity
from disrouter.engines.stopping import stop_text
from disrouter.errors import NoLogprobsError, ServerError, UnreadableVerdictError
from disrouter.hashing import derive_seed, digest
from disrouter.progress import log
from disrouter.types import Adapter, Finish, Probe, Prompt, Reply, Request, Verdict

Item = TypeVar("Item")
Result = TypeVar("Result")
FIRST_WAIT_SECONDS = 0.5
_VERDICT_TOKENS = 16
# A model that gives verdicts at all may fail to on this share of queries, which then pass on.
_MOST_UNREAD_SHARE = 0.1
_EASY = Probe(Prompt("Is water wet? Reply Yes or No."), "Yes", "No")
_EMPTY = {
    Finish.LENGTH: "reached the token limit before any answer; raise generation.max_new_tokens",
    Finish.REFUSED: "were filtered, or their question alone was too long",
    Finish.END: "were empty each time they were asked for",
}


class ServerEngine(Engine):
    """An engine that asks an OpenAI-compatible server, several calls at a time."""

    device, dtype = "cuda", "served"

    def __init__(self, name: str, member: Member) -> None:
        if member.server is None:
            raise ValueError(f"{name} has no server")
        self.name, self.model, self.server = name, member.model, member.server
        self.identity, self.member = ModelIdentity(member.model, member.revision or "", {}), member
        url, extra = member.server.url.rstrip("/"), member.server.extra
        self.key_parts = (url, extra) if extra else (url,)
        self.template = {k: v for k, v in member.chat_template_kwargs.items() if v is not None}
        self.client = Client(name, member.server, FIRST_WAIT_SECONDS)
        self._loaded: set[str] = set()

    @property
    def parameters(self) -> float:
        return self.member.parameters or math.nan

    @property
    def precision(self) -> str:
        return "served"

    @property
    def place(self) -> str:
        return digest(self.server.url)

    def generate(
        self, requests: Sequence[Request], adapter: Adapter | None = None
    ) -> Iterator[dict[int, Reply]]:
        model, empty = self._serving(adapter), Counter[Finish]()
        # A query's samples go in one request, where the server takes that.
        alike: dict[Any, list[int]] = {}
        for index, request in enumerate(requests):
            alike.setdefault(
                replace(request, sample=0) if request.temperature else index, []
            ).append(index)

        def call(group: list[int], abandoned: threading.Event) -> dict[int, Reply]:
            replies: dict[int, Reply] = {}
            while left := group[len(replies) :]:
                first = requests[left[0]]
                fields = (SAMPLING if first.temperature else {}) | {
                    "max_tokens": max(first.most_tokens, 1),
                    "logprobs": first.logprobs or None,
                    "temperature": first.temperature,
                    # vLLM draws choice i with this seed plus i.
                    "seed": derive_seed(first.prompt, first.seed) % 2**30 + first.sample,
                    "n": len(left) if len(left) > 1 else None,
                }
                choices = self._complete(model, first.prompt, fields, abandoned)
                if first.logprobs and any(choice.text and not choice.tokens for choice in choices):
                    raise self._no_logprobs()
                replies |= {i: _reply(first, c) for i, c in zip(left, choices, strict=False)}
            return replies

        for batch in self._concurrently(call, list(alike.values())):
            empty.update(r.finish for r in batch.values() if not r.text and r.finish in _EMPTY)
            yield batch
        for finish, count in empty.items():
            log.warning("%s: %d replies %s. They count as wrong.", self.name, count, _EMPTY[finish])

    def verdicts(
        self, probes: Sequence[Probe], adapter: Adapter | None = None
    ) -> Iterator[dict[int, Verdict]]:
        model = self._serving(adapter)
        unread: dict[int, Choice] = {}

        def read(probe: Probe, abandoned: threading.Event) -> tuple[Choice, float | None]:
            fields = LOGPROBS | {"max_tokens": _VERDICT_TOKENS, "temperature": 0}
            choice = self._complete(model, probe.prompt, fields, abandoned)[0]
            return choice, probability(probe, choice, trained=adapter is not None)

        def call(index: int, abandoned: threading.Event) -> dict[int, Verdict]:
            choice, value = read(probe := probes[index], abandoned)
            if value is not None:
                return {index: Verdict(value, choice.prompt_tokens, choice.shortened)}
            unread[index] = choice
            many = len(unread) > max(_MOST_UNREAD_SHARE * len(probes), 3)
            if probe.must_be_read or choice.thought or many or read(_EASY, abandoned)[1] is None:
                raise self._unreadable(probe, choice)
            return {}

        yield from self._concurrently(call, range(len(probes)))
        if unread:
            log.warning(
                "%s gave no verdict on %d queries, so it passes them on.", self.name, len(unread)
            )
            yield {index: Verdict(0.0, choice.prompt_tokens) for index, choice in unread.items()}

    def try_logprobs(self) -> None:
        trial = Request(_EASY.prompt, _VERDICT_TOKENS, logprobs=True)
        if not in_order(self.generate([trial]))[0].logprobs:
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

    def _complete(
        self, model: str, prompt: Prompt, fields: dict[str, Any], abandoned: threading.Event
    ) -> list[Choice]:
        fields = fields | {"model": model, "chat_template_kwargs": self.template or None}
        # Only vLLM serves adapters.
        return self.client.complete(prompt, fields, abandoned, continues=model != self.model)

    def _concurrently(
        self, call: Callable[[Item, threading.Event], dict[int, Result]], items: Sequence[Item]
    ) -> Iterator[dict[int, Result]]:
        """After a failure, starts nothing new, yields what was under way, and then raises."""

        def guarded(item: Item) -> dict[int, Result]:
            try:
                return {} if abandoned.is_set() else call(item, abandoned)
            except ServerError:
                abandoned.set()
                raise

        abandoned = threading.Event()
        failure = None
        with ThreadPoolExecutor(self.server.concurrency) as threads:
            futures = [threads.submit(guarded, item) for item in items]
            try:
                for future in as_completed(futures):
                    if error := future.exception():
                        failure = failure or error
                    elif results := future.result():
                        yield results
            finally:
                abandoned.set()
        if failure:
            raise failure

    def _serving(self, adapter: Adapter | None) -> str:
        """The name to ask for. vLLM caches adapters by name, so the name holds the digest."""
        if adapter is None:
            return self.model
        name, api = f"disrouter-{adapter.digest}", self.client.api
        if name in self._loaded:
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
        self._loaded.add(name)
        try:
            check_adapter(self.name, adapter, lambda p: in_order(self.verdicts([p], adapter))[0])
        except ServerError:
            self._loaded.discard(name)
            raise
        return name


def _reply(request: Request, choice: Choice) -> Reply:
    text, finish = stop_text(request, choice.text if request.most_tokens else "")
    starts = accumulate((len(token) for token, _ in choice.tokens), initial=0)
    pairs = zip(starts, choice.tokens, strict=False)
    kept = [value for start, (_, value) in pairs if not finish or start < len(text)]
    if not finish and choice.finish == Finish.LENGTH and request.most_tokens == request.stop_after:
        finish = Finish.PAUSED
    counts = choice.prompt_tokens, choice.new_tokens
    logprobs = tuple(kept[: request.stop_after]) if request.logprobs else None
    return Reply(
        text.strip(), finish or choice.finish, *counts, choice.shortened, logprobs=logprobs
    )
