"""Sends one chat request to a server, with retries and in that server's dialect."""

import os
import random
import re
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import openai

from disrouter.config import Server
from disrouter.engines.remote import dialect
from disrouter.engines.remote.dialect import Choice, Dialect, Fields
from disrouter.errors import ServerError, first_line
from disrouter.support.progress import log
from disrouter.types import Prompt

# If the server does to this what it did to a query, the fault is not the query's.
GREETING = Prompt("Say hello.")
# What a call raises if the server cannot be reached, or sends something that is no reply.
MALFORMED = (openai.APIError, ValueError, TypeError, KeyError, AttributeError)
_LONGEST_WAIT_SECONDS = 60.0
# So that the usual five retries take two minutes, and outlast a limit per minute.
_RATE_LIMIT_PATIENCE = 8
_RETRIED_STATUSES = {408, 409, 429}
# Every server that takes a temperature takes this one.
_MIDDLING_TEMPERATURE = 0.5
# What follows, for the log, if a server refuses one of these fields.
_CONSEQUENCES = {
    "temperature": "its answers and its labels are both drawn in the one way that it has",
    "logprobs": "a verdict by prompt is only 0 or 1",
}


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


def is_transient(error: openai.APIStatusError) -> bool:
    """Whether another attempt may do better. No 5xx says anything about the query."""
    return error.status_code >= 500 or error.status_code in _RETRIED_STATUSES


def blamed_field(error: openai.APIStatusError, known: Dialect, sent: Fields) -> str | None:
    """The optional field that an error is about, if there is one."""
    status = error.status_code
    complaint = dialect.complaint_in(error.response.text)
    # llama.cpp gives 500 for more choices than it has slots. No other 500 is about us.
    if status == 500 and known.blamed(sent, "") == "n":
        return "n"
    if status not in (400, 403, 422):
        return None
    if dialect.is_too_long(complaint) or dialect.is_filtered(complaint):
        return None
    return known.blamed(sent, complaint, guesses=status != 403)


class Response(NamedTuple):
    """A request's body as it was sent, the server's JSON, and the choices in that."""

    sent: Fields
    received: Fields
    choices: list[Choice]


class FilteredError(Exception):
    """The server's refusal of a prompt for what it says."""


class TooLongError(Exception):
    """The server's refusal of a prompt that does not fit its context."""


class Client:
    """A connection to one OpenAI-compatible server.

    The OpenAI client's own retries do not suffice: an empty reply or an error in a 200 must be
    retried too, and every wait must end when another call fails.
    """

    # Whether a reply that is empty or refused is checked against a greeting's.
    sends_greetings = True

    def __init__(self, name: str, model: str, server: Server, first_wait: float) -> None:
        self.name = name
        self.model = model
        self.server = server
        self.first_wait = first_wait
        self.api = connect(server)
        self.dialect = Dialect(server.extra)
        # Given the model that the server reports, returns the one that it reported first.
        self.first_reported: Callable[[str], str] = lambda reported: reported
        self.has_written = False
        self._responses = 0

    def send(
        self, body: Fields, abandoned: threading.Event, retries_blank: bool = True
    ) -> list[Choice]:
        """The server's choices, which are blank only if every attempt's were."""
        attempt = 0
        responses = self._responses
        while True:
            sent = self.dialect.translated(body)
            blank = None
            failure = None
            try:
                choices = self._post(sent).choices
                self.dialect.accepted.update(sent)
                if not (retries_blank and all(choice.is_blank for choice in choices)):
                    return choices
                blank = choices
                problem = "an empty reply"
            except openai.APIStatusError as error:
                if dialect.is_cut(dialect.complaint_in(error.response.text)):
                    return [dialect.cut_choice(sent)]
                if self._adapts(error, body, sent, abandoned):
                    continue
                self._raise_if_final(error)
                failure = error
                problem = reason(error, self.api)
            except MALFORMED as error:
                problem = reason(error, self.api)
            is_limited = failure is not None and failure.status_code == 429
            if is_limited and self._responses > responses:
                # Other calls are getting through the limit, so this one's turn will come.
                attempt = 0
                responses = self._responses
            if attempt == self.server.retries and blank:
                return blank
            if attempt == self.server.retries or abandoned.wait(self._wait(attempt, failure)):
                if is_limited:
                    fix = "Check your rate limit and quota there, or raise server.retries"
                    raise self.failure(problem, fix)
                raise self.failure(problem)
            attempt += 1

    def failure(self, problem: str, fix: str = "Check the server") -> ServerError:
        return ServerError(
            f"{self.name} at {self.server.url} failed ({problem}). {fix}, "
            "then run the same command; finished work is kept."
        )

    def _post(self, sent: Fields) -> Response:
        response: Any = self.api.post("/chat/completions", body=sent, cast_to=object)
        choices = dialect.choices_in(response)
        # For an adapter, a server reports the adapter's name.
        if sent["model"] == self.model and response.get("model"):
            self._refuse_another_model(str(response["model"]))
        self.has_written |= any(choice.text.strip() for choice in choices)
        self._responses += 1
        return Response(sent, response, choices)

    def _refuse_another_model(self, reported: str) -> None:
        first = self.first_reported(reported)
        if first != reported:
            raise ServerError(
                f"{self.name}'s server at {self.server.url} now reports the model {reported!r}, "
                f"but its stored replies are from {first!r}. Have it serve that one again. Or, to "
                f"start afresh and keep those replies, give {self.name} a new `revision`."
            )

    def _adapts(
        self, error: openai.APIStatusError, body: Fields, sent: Fields, abandoned: threading.Event
    ) -> bool:
        """Whether the error is about a field that requests will do without from now on."""
        field = blamed_field(error, self.dialect, sent)
        if field == "temperature" and sent[field] != _MIDDLING_TEMPERATURE:
            # Going without is right only for a model that has no temperature to set.
            trial = {"messages": GREETING.messages, field: _MIDDLING_TEMPERATURE, "n": None}
            self.send(body | trial, abandoned)
            if field not in self.dialect.refused:
                fix = "Give labels.temperature, or server.extra.temperature, a value that it takes"
                raise self.failure(reason(error, self.api), fix) from None
        if field is None:
            return False
        is_news = self.dialect.leave_out(field)
        if is_news and field in _CONSEQUENCES:
            log.warning("%s's server takes no %s, so %s.", self.name, field, _CONSEQUENCES[field])
        return True

    def _raise_if_final(self, error: openai.APIStatusError) -> None:
        """Raises unless another attempt may do better."""
        if is_transient(error):
            return
        status = error.status_code
        complaint = dialect.complaint_in(error.response.text)
        problem = reason(error, self.api)
        if dialect.is_rate_limit(complaint):
            raise self.failure(problem, "Check your rate limit and quota there") from None
        if status == 413 or (status in (400, 422) and dialect.is_too_long(complaint)):
            raise TooLongError(problem) from None
        if status in (400, 403, 422) and dialect.is_filtered(complaint):
            raise FilteredError(problem) from None
        if not self._responses:  # Whatever was left out on a guess was not the cause.
            self.dialect = Dialect(self.server.extra)
        fix = "Change what it names, through server.extra"
        if status in (401, 402, 403, 404):
            fix = f"Check the address, the model's name, your account and ${self.server.key_env}"
        raise self.failure(problem, fix) from None

    def _wait(self, attempt: int, failure: openai.APIStatusError | None) -> float:
        """The seconds before the next attempt: a back-off, or longer if the server asks."""
        wait: float = self.first_wait * 2**attempt * random.uniform(1, 1.5)
        if failure:
            retry_after = failure.response.headers.get("retry-after", "")
            if re.fullmatch(r"\d+(\.\d+)?", retry_after):
                wait = max(wait, float(retry_after))
            elif failure.status_code == 429:
                wait *= _RATE_LIMIT_PATIENCE
        return min(wait, _LONGEST_WAIT_SECONDS)
