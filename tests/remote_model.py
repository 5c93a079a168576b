"""A pool member that lives behind a server, with its replies stored, and a scripted server."""

from contextlib import contextmanager
from functools import cache

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from harness import compose, serving

from disrouter.config import Member
from disrouter.engines.cached import CachedModel
from disrouter.engines.stats import RunStats
from disrouter.store import Store

settings = cache(compose)


def served(url, tmp_path, revision=None, **options):
    member = Member(model="remote", cost=0.5, revision=revision, server={"url": url, **options})
    return CachedModel("far", member, settings().engine, Store(tmp_path), RunStats())


@contextmanager
def scripted():
    """A server that answers with its `reply(body, first message)`, and keeps the `bodies`."""
    app = FastAPI()

    @app.post("/v1/chat/completions")
    async def complete(request: Request):
        app.bodies.append(body := await request.json())
        return app.reply(body, body["messages"][0]["content"])

    app.get("/v1/models")(lambda: {"data": [{"id": "disrouter-abc"}]})
    app.bodies = []
    with serving(app) as app.url:
        yield app


def saying(content, finish="stop", **more):
    return {"choices": [{"message": {"content": content} | more, "finish_reason": finish}]}


def refusal(message, status=400, **more):
    return JSONResponse({"error": {"message": message} | more}, status)
