"""The engine for any OpenAI-compatible server."""

import math
import os
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, TypeVar

import openai

from disrouter.config import Member, Server
from disrouter.engines.base import Engine
from disrouter.engines.identity import ModelIdentity
from disrouter.engines.stopping import finish_of, through_answer_line
from disrouter.errors import ServerError, first_line
from disrouter.grading import is_rejection
from disrouter.hashing import derive_seed, digest
from disrouter.types import Adapter, Finish, OnText, Probe, Prompt, Reply, Request, Verdict

Call = TypeVar("Call")
Result = TypeVar("Result")
FIRST_WAIT_SECONDS = 0.5
_LONGEST_WAIT_SECONDS = 60.0
_RETRIED_STATUSES = {408, 409, 429}
_VERDICT_TOKENS = 8
_LEAST_READ_MASS = 0.1
# Fields that not every server takes. One that refuses them by name is asked without them.
_LOGPROBS = {"logprobs": True, "top_logprobs": 20}
# `transformers serve` ignores the temperature unless it is also told to sample.
_SAMPLING = {"generation_config": '{"do_sample": true, "top_k": 0, "top_p": 1.0}'}


def connect(server: Server) -> openai.OpenAI:
    # Never OPENAI_API_KEY unless asked: that would send one provider's key to another.
    key = os.environ.get(server.key_env) or "none"
    return openai.OpenAI(base_url=server.url, api_key=key, timeout=server.timeout, max_retries=0)


def reason(error: Exception, client: openai.OpenAI) -> str:
    """Why a call failed, without the key, which some servers echo."""
    text = str(error)
    if isinstance(error, openai.APIStatusError):
        text = f"{error.status_code}: {error.response.text}"
    if client.api_key != "none":
        text = text.replace(client.api_key, "***")
    return first_line(Exception(text))


class ServerEngine(Engine):
    device, dtype = "cuda", "served"

    def __init__(self, name: str, member: Member) -> None:
        if member.server is None:
            raise ValueError(f"{name} has no server")
        self.name, self.model, self.server = name, member.model, member.server
        self.identity, self.member = ModelIdentity(member.model, member.revision or "", {}), member
        self.key_parts = (member.server.url.rstrip("/"),)
        self.template = {k: v for k, v in member.chat_template_kwargs.items() if v is not None}
        self.client = connect(member.server)
        self._refused: set[str] = set()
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
        self,
        requests: Sequence[Request],
        adapter: Adapter | None = None,
        on_text: OnText | None = None,
    ) -> Iterator[dict[int, Reply]]:
        model = self._serving(adapter)

        def call(request: Request, abandoned: threading.Event) -> Reply:
            choice, usage = self._complete(
                model,
                request.prompt,
                abandoned,
                _SAMPLING if request.temperature else {},
                max_tokens=request.max_new_tokens,
                temperature=request.temperature,
                seed=derive_seed(request.prompt, request.seed, request.sample) % 2**31,
            )
            text = through_answer_line(choice.message.content, request.kind, request.choices)
            ending = Finish.LENGTH if choice.finish_reason == "length" else Finish.END
            finish = finish_of(text, (), request.kind, request.choices)
            return Reply(text.strip(), finish or ending, *usage)

        return self._concurrently(call, requests)

    def verdicts(
        self, probes: Sequence[Probe], adapter: Adapter | None = None
    ) -> Iterator[dict[int, Verdict]]:
        model = self._serving(adapter)

        def call(probe: Probe, abandoned: threading.Event) -> Verdict:
            choice, usage = self._complete(
                model,
                probe.prompt,
                abandoned,
                _LOGPROBS,
                max_tokens=_VERDICT_TOKENS,
                temperature=0,
            )
            probability = _probability(probe, choice)
            if probability is None and probe.must_be_read:
                raise ServerError(
                    f"{self.name} at {self.server.url} said neither {probe.yes} nor {probe.no}, "
                    f"but {choice.message.content[:40]!r}. Use a model that replies without "
                    "thinking first, then run the same command; finished work is kept."
                )
            return Verdict(0.5 if probability is None else probability, usage[0])

        return self._concurrently(call, probes)

    def _concurrently(
        self, call: Callable[[Call, threading.Event], Result], items: Sequence[Call]
    ) -> Iterator[dict[int, Result]]:
        """After a failure, starts nothing new, yields what was under way, and then raises."""

        def guarded(item: Call) -> Result | None:
            if abandoned.is_set():
                return None
            try:
                return call(item, abandoned)
            except ServerError:
                abandoned.set()
                raise

        abandoned = threading.Event()
        failure = None
        with ThreadPoolExecutor(self.server.concurrency) as threads:
            futures = {threads.submit(guarded, item): index for index, item in enumerate(items)}
            try:
                for future in as_completed(futures):
                    if error := future.exception():
                        failure = failure or error
                    elif (result := future.result()) is not None:
                        yield {futures[future]: result}
            finally:
                abandoned.set()
        if failure:
            raise failure

    def _complete(
        self,
        model: str,
        prompt: Prompt,
        abandoned: threading.Event,
        optional: dict[str, Any],
        **options: Any,
    ) -> tuple[Any, tuple[int, int]]:
        messages = prompt.messages
        body: dict[str, Any] = {"chat_template_kwargs": self.template} if self.template else {}
        if prompt.earlier:
            # Most servers cannot continue a reply, so the follow-up is the next turn.
            asking = f'Now write only "{prompt.lead}" and your final answer.'
            messages += [
                {"role": "assistant", "content": prompt.earlier},
                {"role": "user", "content": asking},
            ]
        elif prompt.lead and model != self.model:
            # Only vLLM serves adapters, and it can continue a reply that has been started.
            messages.append({"role": "assistant", "content": prompt.lead})
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        for attempt in range(self.server.retries + 1):
            wait = FIRST_WAIT_SECONDS * 2**attempt * random.uniform(1, 1.5)
            try:
                response = self._create(body, optional, model=model, messages=messages, **options)
                choice = (getattr(response, "choices", None) or [None])[0]
                text = choice and choice.message and choice.message.content
                # From a `disrouter serve`, an empty reply is what its model wrote.
                if (text or "").strip() or hasattr(response, "disrouter"):
                    usage = response.usage
                    counts = (usage.prompt_tokens, usage.completion_tokens) if usage else (0, 0)
                    return choice, counts
                problem = "an empty reply"
            except openai.APIStatusError as error:
                problem = reason(error, self.client)
                if error.status_code < 500 and error.status_code not in _RETRIED_STATUSES:
                    break
                asked = error.response.headers.get("retry-after", "")
                wait = float(asked) if asked.isdigit() else wait
            except (openai.APIError, ValueError) as error:
                problem = reason(error, self.client)
            if attempt < self.server.retries and abandoned.wait(min(wait, _LONGEST_WAIT_SECONDS)):
                break
        raise ServerError(
            f"{self.name} at {self.server.url} failed ({problem}). Check the server, the model's "
            f"name and ${self.server.key_env}, then run the same command; finished work is kept."
        )

    def _create(self, body: dict[str, Any], optional: dict[str, Any], **arguments: Any) -> Any:
        create = self.client.chat.completions.create
        if self._refused.isdisjoint(optional):
            try:
                return create(**arguments, extra_body=body | optional)
            except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                if not any(field in error.response.text for field in optional):
                    raise
                self._refused.update(optional)
        return create(**arguments, extra_body=body)

    def _serving(self, adapter: Adapter | None) -> str:
        """The name to ask for. vLLM caches adapters by name, so the name holds the digest."""
        if adapter is None:
            return self.model
        name = f"disrouter-{adapter.digest}"
        try:
            if name not in self._loaded and name not in [m.id for m in self.client.models.list()]:
                body = {"lora_name": name, "lora_path": str(adapter.path.resolve())}
                self.client.post("/load_lora_adapter", body=body, cast_to=str)
        except openai.APIError as error:
            raise ServerError(
                f"{self.server.url} cannot load {self.name}'s adapter "
                f"({reason(error, self.client)}). "
                f"Start vLLM with --enable-lora --lora-modules {name}=<the adapter's folder>, or "
                "unset the member's adapter so that it assesses itself by prompt."
            ) from None
        self._loaded.add(name)
        return name


def _probability(probe: Probe, choice: Any) -> float | None:
    """From the first token's alternatives where the server gives them, else from the text."""
    first = choice.logprobs.content[0] if choice.logprobs and choice.logprobs.content else None
    if first and probe.yes:
        yes, no = (
            sum(
                math.exp(option.logprob)
                for option in first.top_logprobs or []
                if option.token.strip() and side.lower().startswith(option.token.strip().lower())
            )
            for side in (probe.yes, probe.no)
        )
        # The first token of a thought has a Yes and a No among its alternatives too, far down.
        if yes + no > (_LEAST_READ_MASS if probe.must_be_read else 0):
            return yes / (yes + no)
    text = choice.message.content.strip(" \n*\"'").lower()
    words = text.replace(",", " ").replace(".", " ").split()
    if is_rejection(text) or words[:1] == [probe.no.lower()]:
        return 0.0
    return 1.0 if text.startswith(probe.yes.lower()) else None
