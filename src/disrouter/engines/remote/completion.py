"""Gets a server's reply to a prompt, and tells a query that it will not answer from an outage."""

import threading
from contextlib import suppress
from dataclasses import dataclass, replace

from disrouter.engines.remote.client import GREETING, Client, FilteredError, TooLongError
from disrouter.engines.remote.dialect import Choice, Fields
from disrouter.types import Finish, Prompt

_KEPT_SHARE = 0.75
_SHORTEST_PASSAGE = 64
_REFUSED = Choice("", Finish.REFUSED)


@dataclass(frozen=True)
class Completion:
    """One call to a server: the request's fields, and the event that is set if another call fails.

    `greeting_tokens` is the token limit of the greeting by which the server's health is checked.
    A server that `continues` can go on with a reply that has been started, as vLLM can.
    """

    client: Client
    fields: Fields
    abandoned: threading.Event
    greeting_tokens: int
    continues: bool = False

    def of(self, prompt: Prompt) -> list[Choice]:
        """The choices for a prompt. A fault of the server is raised.

        They are empty or refused only if they were so again between two greetings that the
        server answered, since an outage may start or end at any call.
        """
        for is_first in (True, False):
            choices = self._fitted(prompt, retries_blank=is_first)
            if _is_answered(choices) or not self.client.sends_greetings:
                break
            self._greet()
        return choices

    def must_write(self) -> None:
        """Refuses a token limit within which the model writes nothing, even to a greeting."""
        if not any(choice.text.strip() for choice in self._greet()):
            raise self.client.failure(
                f"it writes no answer in {self.greeting_tokens} tokens, even to a greeting",
                "If it thinks first, turn that off, or raise generation.max_new_tokens (with "
                "prompt=direct, generation.direct_max_new_tokens)",
            )

    def _fitted(self, prompt: Prompt, retries_blank: bool) -> list[Choice]:
        """The choices, with the passage shortened for as long as the server finds it too long."""
        fitting = prompt
        with suppress(FilteredError):
            while True:
                with suppress(TooLongError):
                    choices = self.client.send(self._body(fitting), self.abandoned, retries_blank)
                    return [replace(choice, shortened=fitting is not prompt) for choice in choices]
                if not fitting.passage:
                    break
                kept = int(len(fitting.passage) * _KEPT_SHARE)
                passage = fitting.passage[:kept] if kept > _SHORTEST_PASSAGE else ""
                fitting = replace(fitting, passage=passage)
        return [_REFUSED]

    def _greet(self) -> list[Choice]:
        """The reply to a greeting, which only a server at fault leaves unanswered."""
        body = self._body(GREETING) | {"max_tokens": self.greeting_tokens, "n": None}
        try:
            choices = self.client.send(body, self.abandoned)
        except TooLongError as error:
            raise self.client.failure(str(error), "Lower generation.max_new_tokens") from None
        except FilteredError as error:
            raise self.client.failure(str(error), "Check your account and its filter") from None
        if not _is_answered(choices):
            raise self.client.failure(
                "an empty or filtered reply, even to a greeting",
                "Check the server, its chat template and its filter",
            )
        return choices

    def _body(self, prompt: Prompt) -> Fields:
        messages = prompt.messages
        continuation_fields = {}
        if prompt.earlier:
            # Most servers cannot continue a reply, so the follow-up is the next turn.
            instruction = f'Now write only "{prompt.lead}" and your final answer.'
            messages += [
                {"role": "assistant", "content": prompt.earlier},
                {"role": "user", "content": instruction},
            ]
        elif prompt.lead and self.continues:
            messages.append({"role": "assistant", "content": prompt.lead})
            continuation_fields = {"continue_final_message": True, "add_generation_prompt": False}
        return {"messages": messages} | self.fields | continuation_fields


def _is_answered(choices: list[Choice]) -> bool:
    return not all(choice.is_declined for choice in choices)
