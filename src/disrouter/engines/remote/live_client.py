"""The one way that a live cascade calls a served member."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

import openai

from disrouter.engines.remote import dialect
from disrouter.engines.remote.client import (
    MALFORMED,
    Client,
    FilteredError,
    Response,
    TooLongError,
    blamed_field,
    is_transient,
    reason,
)
from disrouter.engines.remote.dialect import BrokeOffError, Choice, Dialect, Fields
from disrouter.errors import AbandonedError, BusyError, DisrouterError, InputError, MemberError
from disrouter.support.progress import log

# The most that a caller is kept waiting between attempts, in all.
_PATIENCE_SECONDS = 10.0
_POLL_SECONDS = 0.2
_BAD_REQUEST = (400, 413, 422)
_NOT_IMPLEMENTED = 501
_TOKEN_LIMIT = re.compile(r"max[_ ](?:\w+[_ ])?tokens", re.IGNORECASE)


class RefusedError(InputError):
    """A served member's refusal of a request as it was made."""


class LiveClient(Client):
    """A client that a caller is waiting on.

    Unlike a job's, it never repeats a call that the server worked on, and sends no greeting, so
    that each call can be billed. A token limit that the server finds too high is lowered, but not
    below `least_tokens`, which the run has shown to work.
    """

    sends_greetings = False

    def __init__(self, client: Client, least_tokens: int) -> None:
        super().__init__(client.name, client.model, client.server, client.first_wait)
        self._least_tokens = least_tokens
        self._slots = threading.Semaphore(self.server.concurrency)
        self._has_warned_of_usage = False

    def send(
        self, body: Fields, abandoned: threading.Event, retries_blank: bool = True
    ) -> list[Choice]:
        learned = self.dialect.copy()
        response = self._call(body, learned, abandoned)
        learned.accepted.update(response.sent)
        self.dialect = learned
        return response.choices

    def forward(self, body: Fields, abandoned: threading.Event) -> Response:
        """The response to a body that the cascade's caller wrote."""
        learned = self.dialect.copy()
        try:
            response = self._call(body, learned, abandoned)
        except (TooLongError, FilteredError) as error:
            raise self._refusal(str(error)) from None
        # Another field may have been refused for this caller's value, which binds no one else.
        if "max_tokens" in learned.refused:
            self.dialect.leave_out("max_tokens")
        return response

    def _call(self, body: Fields, learned: Dialect, abandoned: threading.Event) -> Response:
        attempt = 0
        waited = 0.0
        while True:
            sent = learned.translated(body)
            try:
                with self._slot(abandoned):
                    return self._with_usage_checked(self._post(sent))
            except openai.APIStatusError as error:
                if dialect.is_cut(dialect.complaint_in(error.response.text)):
                    return Response(sent, {}, [dialect.cut_choice(sent)])
                if self._has_limit_to_lower(error, body, learned):
                    body = body | {"max_tokens": max(body["max_tokens"] // 2, self._least_tokens)}
                    continue
                field = blamed_field(error, learned, sent)
                if field:
                    learned.leave_out(field)
                    continue
                failure = self._failure_for(error)
                if error.status_code == _NOT_IMPLEMENTED or not is_transient(error):
                    raise failure from None
                wait = self._wait(attempt, error)
            except MALFORMED as error:
                was_worked_on = _was_worked_on(error)
                failure = self._outage(reason(error, self.api), was_worked_on)
                if was_worked_on:
                    raise failure from None
                wait = self._wait(attempt, None)
            waited += wait
            if attempt == self.server.retries or waited > _PATIENCE_SECONDS:
                raise failure
            abandoned.wait(wait)
            attempt += 1

    @contextmanager
    def _slot(self, abandoned: threading.Event) -> Iterator[None]:
        """Waits until fewer than `server.concurrency` calls are under way, or the caller leaves."""
        while not self._slots.acquire(timeout=_POLL_SECONDS):
            if abandoned.is_set():
                raise AbandonedError
        try:
            if abandoned.is_set():
                raise AbandonedError
            yield
        finally:
            self._slots.release()

    def _with_usage_checked(self, response: Response) -> Response:
        """A response that lacks either count is given neither, so that it is never billed short."""
        if all(choice.has_counts for choice in response.choices):
            return response
        if not self._has_warned_of_usage:
            self._has_warned_of_usage = True
            log.warning(
                "%s's server did not report its `usage`. Such a call is billed at its usual cost.",
                self.name,
            )
        choices = [choice.without_counts() for choice in response.choices]
        return response._replace(choices=choices)

    def _has_limit_to_lower(
        self, error: openai.APIStatusError, body: Fields, learned: Dialect
    ) -> bool:
        if error.status_code not in _BAD_REQUEST:
            return False
        if body.get("max_tokens", 0) <= self._least_tokens:
            return False
        complaint = dialect.complaint_in(error.response.text)
        if dialect.is_too_long(complaint):
            return True
        is_misspelt = learned.blamed(learned.translated(body), complaint, guesses=False)
        return bool(_TOKEN_LIMIT.search(complaint)) and not is_misspelt

    def _failure_for(self, error: openai.APIStatusError) -> Exception:
        """The error that the caller gets for a status: their own fault, a limit, or an outage."""
        status = error.status_code
        complaint = dialect.complaint_in(error.response.text)
        problem = self._without_address(reason(Exception(complaint), self.api))
        if status == 429 or (status < 500 and dialect.is_rate_limit(complaint)):
            retry_after = error.response.headers.get("retry-after")
            return BusyError(f"{self.name}'s server is over its limit ({problem}).", retry_after)
        is_bad_request = status in _BAD_REQUEST
        if status == 413 or (is_bad_request and dialect.is_too_long(complaint)):
            return TooLongError(problem)
        if (is_bad_request or status == 403) and dialect.is_filtered(complaint):
            return FilteredError(problem)
        if is_bad_request or status == _NOT_IMPLEMENTED:
            return self._refusal(problem)
        return self._outage(reason(error, self.api), was_worked_on=False)

    def _refusal(self, problem: str) -> DisrouterError:
        return RefusedError(f"{self.name}'s server refused this request ({problem}).")

    def _outage(self, problem: str, was_worked_on: bool) -> MemberError:
        message = (
            f"{self.name} at {self.server.url} failed ({problem}). Check the server, the model's "
            f"name and ${self.server.key_env}."
        )
        return MemberError(message, self.name, was_worked_on)

    def _without_address(self, text: str) -> str:
        return text.replace(urlsplit(self.server.url).netloc, "***")


def _was_worked_on(error: Exception) -> bool:
    """Whether the server took up a call that then failed, and so will charge for it."""
    if isinstance(error, openai.APITimeoutError):
        # By name, since the OpenAI client's HTTP library differs between its releases.
        return type(error.__cause__).__name__ != "ConnectTimeout"
    return isinstance(error, BrokeOffError)
