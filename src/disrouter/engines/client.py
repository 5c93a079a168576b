"""Sends one chat request to a server, with retries and in that server's dialect."""

import os
import random
import threading
from contextlib import suppress
from dataclasses import replace
from typing import Any

import openai

from disrouter.config import Server
from disrouter.engines import dialect
from disrouter.engines.dialect import Choice, Dialect, Fields
from disrouter.errors import ServerError, first_line
from disrouter.progress import log
from disrouter.types import Finish, Prompt

_LONGEST_WAIT_SECONDS = 60.0
_RETRIED_STATUSES = {408, 409, 429}
_KEPT_SHARE, _SHORTEST_PASSAGE = 0.75, 64
# If the server does to this what it did to a query, the fault is not the query's.
_PLAIN = Prompt("Say hello.")
_CONSEQUENCES = {
    "temperature": "its answers are not greedy, and its labels are drawn at its own temperature",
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


class _TooLongError(Exception):
    """The server's refusal of a prompt that does not fit its context."""


class Client:
    """A connection to one OpenAI-compatible server.

    The OpenAI client's own retries do not suffice: an empty reply or an error in a 200 must be
    retried too, and every wait must end when another call fails.
    """

    def __init__(self, name: str, server: Server, first_wait: float) -> None:
        self.name, self.server, self.first_wait = name, server, first_wait
        self.api, self.dialect = connect(server), Dialect(server.extra)
        self._has_answered = False
        self._warned: set[str] = set()

    def complete(
        self, prompt: Prompt, fields: Fields, abandoned: threading.Event, continues: bool = False
    ) -> list[Choice]:
        """A fault of the server is raised. A query that it will not answer gets an empty choice."""
        fitting = prompt
        while True:
            try:
                choices = self._attempts(_body(fitting, fields, continues), abandoned)
                break
            except _TooLongError as error:
                if not fitting.passage:
                    self._must_answer(
                        fields, abandoned, f"{error}", "Lower generation.max_new_tokens"
                    )
                    return [Choice("", Finish.REFUSED)]
                kept = int(len(fitting.passage) * _KEPT_SHARE)
                fitting = replace(
                    fitting, passage=fitting.passage[:kept] if kept > _SHORTEST_PASSAGE else ""
                )
        if all(choice.is_blank for choice in choices):
            self._must_answer(
                fields, abandoned, "an empty reply", "Check the server's chat template"
            )
        elif all(choice.finish == Finish.REFUSED for choice in choices):
            self._must_answer(fields, abandoned, "it filters every prompt", "Check its filter")
        else:
            self._has_answered = True
        return [replace(choice, shortened=fitting is not prompt) for choice in choices]

    def _must_answer(
        self, fields: Fields, abandoned: threading.Event, problem: str, fix: str
    ) -> None:
        if self._has_answered:
            return
        with suppress(_TooLongError):
            choices = self._attempts(_body(_PLAIN, fields, False), abandoned)
            self._has_answered |= any(
                not c.is_blank and c.finish != Finish.REFUSED for c in choices
            )
        if not self._has_answered:
            raise self._failure(problem, fix)

    def _attempts(self, body: Fields, abandoned: threading.Event) -> list[Choice]:
        attempt, blank = 0, None
        while True:
            wait = self.first_wait * 2**attempt * random.uniform(1, 1.5)
            sent = self.dialect.translated(body)
            try:
                response: Any = self.api.post("/chat/completions", body=sent, cast_to=object)
                if not (choices := dialect.choices_in(response)):
                    raise ValueError(response.get("error") or "a reply with no choices")
                # From a `disrouter serve`, an empty reply is what its model wrote.
                self._has_answered |= "disrouter" in response
                if "disrouter" in response or not all(choice.is_blank for choice in choices):
                    return choices
                blank, problem = choices, "an empty reply"
            except openai.APIStatusError as error:
                status, problem, blank = error.status_code, reason(error, self.api), None
                said = dialect.complaint_in(error.response.text)
                if status == 413 or (status != 429 and dialect.is_too_long(said)):
                    raise _TooLongError(problem) from None
                if status in (400, 403, 422, 500):
                    if self._adapts(sent, said, status):
                        continue
                    if status != 500 and dialect.is_filtered(said):
                        return [Choice("", Finish.REFUSED)]
                if status < 500 and status not in _RETRIED_STATUSES:
                    raise self._failure(problem, refused=status not in (401, 403, 404)) from None
                asked = error.response.headers.get("retry-after", "")
                wait = float(asked) if asked.isdigit() else wait
            except (openai.APIError, ValueError, TypeError, KeyError, AttributeError) as error:
                problem, blank = reason(error, self.api), None
            if attempt == self.server.retries and blank:
                return blank
            if attempt == self.server.retries or abandoned.wait(min(wait, _LONGEST_WAIT_SECONDS)):
                raise self._failure(problem)
            attempt += 1

    def _adapts(self, sent: Fields, said: str, status: int) -> bool:
        # llama.cpp gives 500 for more choices than it has slots, but most 500s say nothing of us.
        if (status == 500 and "n" not in sent) or ("n" in sent and dialect.is_filtered(said)):
            return False
        field = self.dialect.learn(sent, "" if status == 500 else said)
        if field in _CONSEQUENCES and field not in self._warned:
            self._warned.add(field)
            log.warning("%s's server refuses %s, so %s.", self.name, field, _CONSEQUENCES[field])
        return field is not None

    def _failure(self, problem: str, fix: str = "", refused: bool = False) -> ServerError:
        usual = f"Check the server, the model's name and ${self.server.key_env}"
        fix = fix or ("Change what it names, through server.extra" if refused else usual)
        return ServerError(
            f"{self.name} at {self.server.url} failed ({problem}). {fix}, then run the same "
            "command; finished work is kept."
        )


def _body(prompt: Prompt, fields: Fields, continues: bool) -> Fields:
    """A server that `continues` can go on with a reply that has been started, as vLLM can."""
    messages, more = prompt.messages, {}
    if prompt.earlier:
        # Most servers cannot continue a reply, so the follow-up is the next turn.
        asking = f'Now write only "{prompt.lead}" and your final answer.'
        messages += [
            {"role": "assistant", "content": prompt.earlier},
            {"role": "user", "content": asking},
        ]
    elif prompt.lead and continues:
        messages.append({"role": "assistant", "content": prompt.lead})
        more = {"continue_final_message": True, "add_generation_prompt": False}
    return {"messages": messages} | fields | more
