"""A cascade behind OpenAI's chat API. `_Server.complete` is where a chat request starts."""

import logging
import secrets
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePath
from typing import Any, TypeVar

from fastapi import FastAPI
from fastapi import Request as HttpRequest
from fastapi.responses import JSONResponse, Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from disrouter.errors import BusyError, DisrouterError, MemberError, first_line
from disrouter.metrics.utility import Weights
from disrouter.serving.bill import Bill
from disrouter.serving.cascade import Cascade
from disrouter.serving.chat import Chat, FieldError, FromPredecessor
from disrouter.serving.exchange import Exchange, completion, error_response, status_and_message
from disrouter.serving.metrics import Metrics
from disrouter.serving.records import Record, Recorder
from disrouter.serving.request import Answer
from disrouter.serving.successor import wiring_problem
from disrouter.support.progress import log

Body = TypeVar("Body", bound=BaseModel)
MOST_BYTES = 1 << 20
_CHAT = "/v1/chat/completions"
_ROUTE = "/v1/route"
# A line for each request, with none of its text.
access_log = logging.getLogger("disrouter.requests")


class _Cancellation(BaseModel):
    """The previous process's word that a request's caller has left."""

    id: str


class _Server:
    """The state and the endpoints of one `disrouter serve`."""

    def __init__(
        self, cascade: Cascade, api_key: str | None, queue: int, recorders: Sequence[Recorder]
    ) -> None:
        self.cascade = cascade
        self.api_key = api_key
        self.recorders = recorders
        self.started = int(time.time())
        self.counters = Metrics(cascade.config.members)
        self.under_way: dict[str, Exchange] = {}
        cascade.queues.limit = queue
        # Each request has a thread. Some are left when the members' and the successor's queues
        # are all full.
        self.most_under_way = queue * (len(cascade.config.members) + 2)
        self.threads = ThreadPoolExecutor(self.most_under_way)

    async def complete(self, request: HttpRequest) -> Response:
        exchange = await self._start(request, _CHAT)
        # Wait for the first text, so that a failure before it still gets its status code.
        # Unless the reply is streamed none comes, and this waits for the whole answer.
        first_text = await exchange.next_text("")
        answer = None
        if first_text is None:
            error = exchange.answer.exception()
            if error:
                return error_response(error, exchange.bill)
            answer = exchange.answer.result()
        head: dict[str, Any] = {
            "id": exchange.id,
            "created": int(time.time()),
            "model": "disrouter",
            "system_fingerprint": self.cascade.fingerprint,
        }
        ignored = exchange.chat.ignored_fields(answer, self.cascade.config)
        if ignored:
            head["ignored"] = ignored
        if answer and not exchange.chat.stream:
            return JSONResponse(head | {"object": "chat.completion"} | completion(answer))
        return StreamingResponse(exchange.events(head, first_text), media_type="text/event-stream")

    async def route(self, request: HttpRequest) -> Response:
        """The member that should answer, and what the query would cost with its answer."""
        exchange = await self._start(request, _ROUTE)
        try:
            answer = await exchange.answer
        except Exception as error:
            return error_response(error, exchange.bill)
        choice: dict[str, Any] = {
            "model": answer.model,
            "path": answer.path,
            "confidences": answer.confidences,
            "cost": answer.cost,
            "alpha": answer.alpha,
        }
        config = self.cascade.config
        if answer.model in config.members:  # A relay's choice may be from another run.
            model = config.members[answer.model].model
            choice["model_id"] = PurePath(model).name if PurePath(model).is_absolute() else model
            choice["cost"] += config.usual_cost(answer.model)
        return JSONResponse(choice)

    async def health(self) -> dict[str, str]:
        return {"status": "ok"}

    async def metrics(self, request: HttpRequest) -> Response:
        self._authorise(request)
        return Response(self.counters.text(), media_type=CONTENT_TYPE_LATEST)

    async def models(self, request: HttpRequest) -> dict[str, Any]:
        self._authorise(request)
        card = {
            "id": "disrouter",
            "object": "model",
            "owned_by": "disrouter",
            "created": self.started,
            "cascade": self.cascade.fingerprint,
            "members": list(self.cascade.members),
        }
        return {"object": "list", "data": [card]}

    async def expected_utility(self, request: HttpRequest) -> dict[str, float]:
        """For the previous process of a relay."""
        self._authorise(request)
        body = await _read(request, FromPredecessor)
        self._check_fingerprint(body)
        weights = Weights(*body.weights)
        utility = await run_in_threadpool(self.cascade.expected_utility, weights, body.count)
        return {"utility": utility}

    async def cancel(self, request: HttpRequest) -> dict[str, str]:
        """For the previous process. The request's stream then ends with what it has cost."""
        self._authorise(request)
        body = await _read(request, _Cancellation)
        if body.id in self.under_way:
            self.under_way[body.id].caller.gone.set()
        return {"status": "ok"}

    async def _start(self, request: HttpRequest, endpoint: str) -> Exchange:
        """Checks a request, and gives it to a worker thread."""
        started = time.time_ns()
        try:
            chat = await self._checked_chat(request)
        except Exception as error:
            status, _ = status_and_message(error)
            self._count(endpoint, started, status, None, Bill())
            raise
        exchange = Exchange(request, chat, endpoint, started)
        exchange.start(self.threads, self._work)
        self.under_way[exchange.id] = exchange
        exchange.answer.add_done_callback(lambda _: self.under_way.pop(exchange.id))
        return exchange

    async def _checked_chat(self, request: HttpRequest) -> Chat:
        self._authorise(request)
        chat = await _read(request, Chat)
        if chat.hop:
            self._check_fingerprint(chat.hop)
            problem = wiring_problem(chat.hop.member, list(self.cascade.members))
            if problem:
                raise HTTPException(409, problem)
        if len(self.under_way) >= self.most_under_way:
            raise BusyError("The server is full. Try again shortly.")
        return chat

    def _work(self, exchange: Exchange) -> Answer:
        """Answers a request on its worker thread, and counts and records it however it ends."""
        request = None
        answer = None
        status = 200
        problem = None
        try:
            request = exchange.chat.route_request(self.cascade, exchange.endpoint == _ROUTE)
            answer = self.cascade.run(request, exchange.caller, exchange.bill)
            if not request.route_only:
                self.counters.count_answer(answer, self.cascade.expected_shares(request))
            return answer
        except Exception as error:
            status, problem = status_and_message(error)
            if isinstance(error, MemberError):
                log.warning("%s", error)
            elif status == 500:
                log.exception("Request %s failed.", exchange.id)
            raise
        finally:
            self._count(exchange.endpoint, exchange.started, status, answer, exchange.bill)
            if request:
                times = (exchange.started, time.time_ns())
                cost = exchange.bill.cost
                self._record(Record(exchange.id, times, request, answer, problem, cost))

    def _count(
        self, endpoint: str, started: int, status: int, answer: Answer | None, bill: Bill
    ) -> None:
        seconds = (time.time_ns() - started) / 1e9
        self.counters.count_request(endpoint, status, seconds, bill)
        line = f"{endpoint} {status} {1000 * seconds:.0f} ms"
        if answer:
            line += f" {' > '.join(answer.path)}"
        if answer or bill.cost:
            line += f", cost {bill.cost:.3g}"
        access_log.info("%s", line)

    def _record(self, record: Record) -> None:
        for recorder in self.recorders:
            try:
                recorder(record)
            except OSError as error:  # A full disk must not stop the answers.
                log.warning("Request %s was not recorded (%s).", record.id, first_line(error))

    def _authorise(self, request: HttpRequest) -> None:
        given = request.headers.get("authorization", "").encode()
        if self.api_key and not secrets.compare_digest(given, f"Bearer {self.api_key}".encode()):
            raise HTTPException(401, "The API key is missing or wrong. Send it as a bearer token.")

    def _check_fingerprint(self, body: FromPredecessor) -> None:
        if body.cascade != self.cascade.fingerprint:
            raise HTTPException(409, "It serves another run or router")


def create_app(
    cascade: Cascade,
    api_key: str | None = None,
    queue: int = 64,
    recorders: Sequence[Recorder] = (),
) -> FastAPI:
    """`queue` is the most requests that may be at one member, waiting or being answered."""
    server = _Server(cascade, api_key, queue, recorders)
    app = FastAPI(openapi_url=None)
    for failure in (HTTPException, DisrouterError, ClientDisconnect, Exception):
        app.add_exception_handler(failure, lambda _, error: error_response(error))
    app.post(_CHAT)(server.complete)
    app.post(_ROUTE)(server.route)
    app.get("/health")(server.health)
    app.get("/metrics")(server.metrics)
    app.get("/v1/models")(server.models)
    app.post("/v1/promise")(server.expected_utility)
    app.post("/v1/cancel")(server.cancel)
    return app


async def _read(request: HttpRequest, kind: type[Body]) -> Body:
    body = b""
    async for part in request.stream():
        body += part
        if len(body) > MOST_BYTES:
            raise HTTPException(413, f"The request is over {MOST_BYTES:,} bytes. Shorten it.")
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"])) or "body"
        raise FieldError(field, f"{problem['msg'].removeprefix('Value error, ')}.") from None
