"""A cascade of two members on a mock server, written by hand so that it needs no run."""

import json
import threading
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit

from fastapi import FastAPI
from remote_model import saying, settings

from disrouter import Cascade
from disrouter.artifacts.cascade_file import CascadeConfig
from disrouter.config import PACKAGED_AGENTS

COSTS = {"a": 0.1, "b": 0.9}
USAGE = {"usage": {"prompt_tokens": 30, "completion_tokens": 10}}
TOOLS = [{"type": "function", "function": {"name": "tide"}}]
EASY = "An easy sum"
HARD = "A hard sum"


class Provider:
    """A hosted API. Its model a is sure of all but hard questions, which only b gets right.

    `reply` writes the answers. A call to a model that is `stalled` waits for `release`.
    """

    def __init__(self):
        self.app = FastAPI()
        self.app.post("/v1/chat/completions")(self._complete)
        self.reset()

    def reset(self):
        self.bodies = []
        self.reply = self.usual_reply
        self.stalled = set()
        self.release = threading.Event()

    def usual_reply(self, body):
        is_wrong = body["model"] == "a" and "hard" in json.dumps(body["messages"])
        return saying("Answer: 0" if is_wrong else "Answer: 7") | USAGE

    def called(self):
        return [body["model"] for body in self.bodies]

    def _complete(self, body: dict):
        if body.get("logprobs"):
            return saying("No" if "hard" in json.dumps(body["messages"]) else "Yes") | USAGE
        self.bodies.append(body)
        if body["model"] in self.stalled:
            self.release.wait(30)
        return self.reply(body)


def cascade_on(provider, folder, server=None, member=None, successor=None, **changes):
    """A fifth of its calibration rows are hard. `server` has settings for both members."""
    router = changes.pop("router", "disrouter_calibrated")
    members = {
        name: {
            "model": name,
            "cost": cost,
            "price": {"input": 10 * cost, "output": 20 * cost},
            "server": {"url": provider.url, "retries": 0, "assess": "prompt"} | (server or {}),
        }
        for name, cost in COSTS.items()
    }
    is_easy = [row % 5 > 0 for row in range(200)]
    fields = {
        "members": members,
        "revisions": dict.fromkeys(members, ""),
        "adapters": {name: {} for name in members},
        "routers": {router: settings().router_spec(router)},
        "agents": PACKAGED_AGENTS,
        "utility": "paper",
        "alpha": 0.5,
        "prompt": "cot",
        "max_new_tokens": 64,
        "engine": settings().engine,
        "evaluation_rows": 200,
        "benchmarks": ["sums"] * 200,
        "correct": [[easy, True] for easy in is_easy],
        "signals": {"confidence": {"values": [[float(easy), 0.0] for easy in is_easy]}},
    }
    (folder / "cascade.json").write_text(CascadeConfig(**fields | changes).model_dump_json())
    return Cascade.from_folder(folder, member=member, successor=successor)


@contextmanager
def request_under_way(url, text, path="/chat/completions", **fields):
    """Sends a request, and hangs up when the block ends."""
    connection = HTTPConnection(urlsplit(url).netloc, timeout=30)
    body = {"messages": [{"role": "user", "content": text}]} | fields
    connection.request("POST", f"/v1{path}", json.dumps(body))
    try:
        yield connection
    finally:
        connection.close()


def post(url, text, **fields):
    """The status and the body of the reply."""
    with request_under_way(url, text, **fields) as connection:
        response = connection.getresponse()
        return response.status, json.load(response)


def metric(url, name):
    """The sum of a counter's series."""
    connection = HTTPConnection(urlsplit(url).netloc, timeout=30)
    connection.request("GET", "/metrics")
    lines = connection.getresponse().read().decode().splitlines()
    connection.close()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"disrouter_{name}"))


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    raise TimeoutError
