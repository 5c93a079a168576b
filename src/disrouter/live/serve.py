"""A cascade behind OpenAI's chat API."""

import asyncio
import json
import secrets
import time
import uuid
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import BaseModel, Field, ValidationError
from starlette.exceptions import HTTPException

from disrouter.config import Alpha, Count
from disrouter.errors import InputError, ServerError
from disrouter.evaluation.blueprint import Wording
from disrouter.live.answer import Answer
from disrouter.live.cascade import Cascade
from disrouter.tasks.prompts import unwrapped
from disrouter.types import Kind

MOST_BYTES = 1 << 20
_ERROR_TYPES = {
    401: "authentication_error",
    429: "rate_limit_error",
    500: "server_error",
    502: "server_error",
}


class _Part(BaseModel):
    type: Literal["text"]
    text: str


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part]

    @property
    def text(self) -> str:
        return (
            self.content
            if isinstance(self.content, str)
            else "\n".join(p.text for p in self.content)
        )


class _Chat(BaseModel):
    """Decoding is greedy, so sampling options are accepted and have no effect."""

    messages: Annotated[list[_Message], Field(min_length=1)]
    stream: bool | None = None
    n: Literal[1] | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    alpha: Alpha | None = None
    choices: list[str] | None = None
    context: str = ""
    kind: Kind | None = None
    task: str | None = None

    def put_to(self, cascade: Cascade, on_text: Callable[[str], None] | None) -> Answer:
        *earlier, last = self.messages
        if last.role != "user":
            raise InputError("The last message must be the user's question.")
        question, choices, kind, task = last.text, self.choices, self.kind, self.task
        passages = [*(message.text for message in earlier), self.context]
        tasks, style = cascade.blueprint.tasks, cascade.blueprint.prompt
        # A pool that has us as a member sends its whole prompt, which must not be wrapped twice.
        own = {wording.instruction for wording in tasks.values()}
        if not (choices or kind) and (sent := unwrapped(question, own - {""}, style)):
            query, sent_style = sent
            if sent_style != style:
                raise InputError(
                    f"This cascade answers with prompt={style}, not {sent_style}. "
                    "Run with that, or serve another run."
                )
            question, choices, kind = query.question, list(query.choices), query.kind
            wording = Wording(
                instruction=query.instruction, system=earlier[0].text if earlier else ""
            )
            if task := next((name for name in tasks if tasks[name] == wording), None):
                passages = passages[bool(earlier) :]
                kind = cascade.blueprint.kinds[task] if query.instruction and not choices else kind
            passages.append(query.context)
        return cascade.ask(
            question,
            self.alpha,
            choices=choices,
            context="\n\n".join(passages),
            kind=kind,
            max_new_tokens=self.max_completion_tokens or self.max_tokens,
            on_text=on_text,
            task=task,
        )


def create_app(cascade: Cascade, api_key: str | None = None, queue: int = 64) -> FastAPI:
    app = FastAPI(openapi_url=None)
    threads = ThreadPoolExecutor(queue)
    under_way: set[asyncio.Future[Answer]] = set()
    started = int(time.time())
    for failure in (HTTPException, InputError, ServerError, Exception):
        app.add_exception_handler(failure, lambda _, error: _error_response(error))

    def authorise(request: Request) -> None:
        given = request.headers.get("authorization", "").encode()
        if api_key and not secrets.compare_digest(given, f"Bearer {api_key}".encode()):
            raise HTTPException(401, "The API key is missing or wrong. Send it as a bearer token.")

    @app.get("/v1/models")
    async def models(request: Request) -> dict[str, Any]:
        authorise(request)
        card = {"id": "disrouter", "object": "model", "created": started, "owned_by": "disrouter"}
        return {"object": "list", "data": [card]}

    @app.post("/v1/chat/completions")
    async def complete(request: Request) -> Response:
        authorise(request)
        chat = await _read(request)
        if len(under_way) >= queue:
            raise HTTPException(429, f"{queue} requests are already waiting. Try again shortly.")
        loop = asyncio.get_running_loop()
        texts: asyncio.Queue[str | None] = asyncio.Queue()

        def on_text(text: str) -> None:
            loop.call_soon_threadsafe(texts.put_nowait, text)

        answer = loop.run_in_executor(
            threads, chat.put_to, cascade, on_text if chat.stream else None
        )
        under_way.add(answer)
        answer.add_done_callback(under_way.discard)
        answer.add_done_callback(lambda _: texts.put_nowait(None))
        head = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": "disrouter",
        }
        # Wait for the first text, so that a failure before it still gets its status code.
        if (first := await texts.get()) is None:
            await answer
        if chat.stream:
            return StreamingResponse(
                _events(head, first, texts, answer), media_type="text/event-stream"
            )
        message = {"role": "assistant", "content": answer.result().text}
        return JSONResponse(
            head | {"object": "chat.completion"} | _ending(answer.result(), message=message)
        )

    return app


async def _read(request: Request) -> _Chat:
    body = b""
    async for part in request.stream():
        body += part
        if len(body) > MOST_BYTES:
            raise HTTPException(413, f"The request is over {MOST_BYTES:,} bytes. Shorten it.")
    try:
        return _Chat.model_validate_json(body)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(
            f"{'.'.join(map(str, problem['loc'])) or 'body'}: {problem['msg']}."
        ) from None


async def _events(
    head: dict[str, Any],
    text: str | None,
    texts: "asyncio.Queue[str | None]",
    answer: "asyncio.Future[Answer]",
) -> AsyncIterator[str]:
    def event(fields: dict[str, Any]) -> str:
        return f"data: {json.dumps(head | {'object': 'chat.completion.chunk'} | fields)}\n\n"

    def delta(**fields: str) -> str:
        return event({"choices": [{"index": 0, "delta": fields, "finish_reason": None}]})

    yield delta(role="assistant", content="")
    sent = ""
    while text is not None:
        # A character that spans tokens shows as U+FFFD until it is whole.
        if text.startswith(sent) and not text.endswith("\ufffd"):
            yield delta(content=text[len(sent) :])
            sent = text
        text = await texts.get()
    if error := answer.exception():
        yield f"data: {bytes(_error_response(error).body).decode()}\n\n"
        return
    yield event(_ending(answer.result(), delta={"content": answer.result().text[len(sent) :]}))
    yield "data: [DONE]\n\n"


def _ending(answer: Answer, **content: dict[str, str]) -> dict[str, Any]:
    return {
        "choices": [{"index": 0, **content, "finish_reason": "length" if answer.cut else "stop"}],
        "usage": {
            "prompt_tokens": answer.prompt_tokens,
            "completion_tokens": answer.new_tokens,
            "total_tokens": answer.prompt_tokens + answer.new_tokens,
        },
        "disrouter": asdict(answer),
    }


def _error_response(error: BaseException) -> JSONResponse:
    status, message = 500, "The server failed; see its log."
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, InputError | ServerError):
        status, message = 400 if isinstance(error, InputError) else 502, str(error)
    kind = _ERROR_TYPES.get(status, "invalid_request_error")
    return JSONResponse(
        {"error": {"message": message, "type": kind, "param": None, "code": None}}, status
    )
