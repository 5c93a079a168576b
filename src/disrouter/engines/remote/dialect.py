"""What differs among servers of OpenAI's chat API: the fields they take, and how they reply."""

import json
import math
import re
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, zip_longest
from typing import Any, NamedTuple

from disrouter.grading import is_rejection
from disrouter.grading.reply import answering_part, is_thinking
from disrouter.types import Finish, Probe

Fields = dict[str, Any]
# So that labels are drawn from the model's own distribution, whatever the server's defaults.
# `transformers serve` also ignores the temperature unless it is told to sample.
SAMPLING = {
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "generation_config": '{"do_sample": true, "top_k": 0, "top_p": 1.0}',
}
LOGPROBS = {"logprobs": True, "top_logprobs": 20}
_FEWER_LOGPROBS = 5
# Unless it is told, vLLM applies a checkpoint's own penalty, which no member does in process.
NO_PENALTY = {"repetition_penalty": 1.0}
_OPTIONAL_FIELDS = (
    *NO_PENALTY,
    *SAMPLING,
    "top_logprobs",
    "logprobs",
    "seed",
    "temperature",
    "n",
    "max_tokens",
)
_TOO_LONG = re.compile(
    r"context[ _](?:length|size|window)|maximum model length|(?:prompt|input)[^.]{0,30}too long"
    r"|too many (?:input )?tokens|input token count|`inputs` (?:tokens|must have less)",
    re.IGNORECASE,
)
_FILTERED = re.compile(
    r"content[ _](?:filter|policy|management)|invalid_prompt|moderation|safety", re.IGNORECASE
)
# Any other reason for a reply's end, such as "error" or "abort", means that it broke off.
_FINISHES = {
    "stop": Finish.END,
    "stop_sequence": Finish.END,
    "eos": Finish.END,
    "eos_token": Finish.END,
    "end_turn": Finish.END,
    "complete": Finish.END,
    "completed": Finish.END,
    "tool_calls": Finish.END,
    "function_call": Finish.END,
    "length": Finish.LENGTH,
    "max_tokens": Finish.LENGTH,
    "max_output_tokens": Finish.LENGTH,
    "model_length": Finish.LENGTH,
    "refusal": Finish.REFUSED,
    "recitation": Finish.REFUSED,
    "prohibited_content": Finish.REFUSED,
    "blocklist": Finish.REFUSED,
    "spii": Finish.REFUSED,
    "sensitive": Finish.REFUSED,
    "guardrail_intervened": Finish.REFUSED,
}
_UNSUPPORTED = re.compile("unsupported|not supported|unknown|unrecognized", re.IGNORECASE)
_CHARACTERS_IN_A_TOKEN = 4
_AROUND_A_CANDIDATE = " \n()[]*."
_ERROR_KEYS = ("error", "message", "detail", "msg", "loc", "code", "type", "param")


class BrokeOffError(ValueError):
    """A reply that the server started and did not finish."""


class Dialect:
    """The request fields that one server accepts, learned from its errors. Thread-safe."""

    def __init__(self, extra: Mapping[str, Any]) -> None:
        self._extra = extra
        self._lock = threading.Lock()
        self.refused: set[str] = set()
        # Those of the requests that it has answered.
        self.accepted: set[str] = set()

    def copy(self) -> "Dialect":
        copy = Dialect(self._extra)
        with self._lock:
            copy.refused = set(self.refused)
        copy.accepted = set(self.accepted)
        return copy

    def translated(self, fields: Fields) -> Fields:
        """The request body: `fields` without those that the server refused, plus the extras."""
        with self._lock:
            refused = set(self.refused)
        body = {name: value for name, value in fields.items() if name not in refused}
        if "max_tokens" in refused or self._extra.get("max_tokens", 0) is None:
            body["max_completion_tokens"] = fields.get("max_tokens")
        if "top_logprobs" in refused and "logprobs" in body:
            body["top_logprobs"] = _FEWER_LOGPROBS
        if "repetition_penalty" in refused and "generation_config" not in refused:
            # `transformers serve` takes it here instead.
            generation = json.loads(body.get("generation_config", "{}"))
            body["generation_config"] = json.dumps(generation | NO_PENALTY)
        body |= self._extra
        body = {name: value for name, value in body.items() if value is not None}
        if not body.get("logprobs"):
            body.pop("top_logprobs", None)
        return body

    def blamed(self, sent: Fields, complaint: str, guesses: bool = True) -> str | None:
        """The optional field that an error names or, with `guesses`, that it may be about."""
        optional = [
            name for name in _OPTIONAL_FIELDS if name in sent and self._extra.get(name) is None
        ]
        suspects = []
        for name in optional:
            if re.search(rf"(?<![\w\\]){name}\b", complaint, re.IGNORECASE):
                suspects.append(name)
        if "logprobs" in optional and re.search(r"log[ _-]?prob", complaint, re.IGNORECASE):
            suspects.append("logprobs")
        # If max_tokens is merely too high, do not switch to max_completion_tokens.
        if "max_completion_tokens" not in complaint and not _UNSUPPORTED.search(complaint):
            suspects = [name for name in suspects if name != "max_tokens"]
        if guesses:
            # Servers word their limit on choices in many ways, and may not name an unknown field.
            if "n" in optional:
                suspects.append("n")
            for name in ("repetition_penalty", "generation_config"):
                if name in optional and name not in self.accepted:
                    suspects.append(name)
        if not suspects:
            return None
        field = suspects[0]
        if field == "top_logprobs" and sent[field] == _FEWER_LOGPROBS:
            return "logprobs"  # Asking for fewer has been tried.
        return field

    def leave_out(self, field: str) -> bool:
        """Marks a field as refused. Returns whether that is news."""
        with self._lock:
            is_news = field not in self.refused
            self.refused.add(field)
        return is_news


def complaint_in(text: str) -> str:
    """The message in an error response, without the request that some servers echo."""

    def words(value: Any) -> Iterator[str]:
        if isinstance(value, dict):
            value = [value[key] for key in _ERROR_KEYS if value.get(key)]
        if isinstance(value, list):
            for item in value:
                yield from words(item)
        else:
            yield str(value)

    try:
        return " ".join(words(json.loads(text)))
    except ValueError:
        return text


def is_too_long(complaint: str) -> bool:
    return _TOO_LONG.search(complaint) is not None


def is_filtered(complaint: str) -> bool:
    return _FILTERED.search(complaint) is not None


def is_rate_limit(complaint: str) -> bool:
    return re.search(r"rate[ _-]?limit", complaint, re.IGNORECASE) is not None


def is_cut(complaint: str) -> bool:
    """Whether it is OpenAI's error for a reply that used all its tokens on reasoning."""
    return "could not finish the message" in complaint.lower()


class Token(NamedTuple):
    """A token that a server wrote, and the likeliest ones at its place with their probabilities."""

    text: str
    logprob: float
    alternatives: tuple[tuple[str, float], ...]


@dataclass(frozen=True)
class Choice:
    """One completion from a server's response."""

    text: str
    finish: Finish
    thought: bool = False  # Whether the model reasoned first, in the text or in a separate field.
    # The alternatives to the first token that it wrote, be that reasoning or text.
    first: tuple[tuple[str, float], ...] = ()
    prompt_tokens: int = 0
    new_tokens: int = 0
    shortened: bool = False
    # The tokens of `text`.
    tokens: tuple[Token, ...] = ()
    # Whether it is from a `disrouter serve`, whose empty reply is what its model wrote.
    from_cascade: bool = False

    @property
    def is_blank(self) -> bool:
        """Whether the text is empty although it was neither cut nor refused."""
        return not self.text.strip() and self.finish == Finish.END and not self.from_cascade

    @property
    def is_declined(self) -> bool:
        return self.is_blank or self.finish == Finish.REFUSED

    @property
    def has_counts(self) -> bool:
        """Whether the server reported both the tokens that it read and those that it wrote."""
        return bool(self.prompt_tokens and (self.new_tokens or not self.text))

    def without_counts(self) -> "Choice":
        return replace(self, prompt_tokens=0, new_tokens=0)


def choices_in(response: Mapping[str, Any]) -> list[Choice]:
    """The response's completions. The tokens written are shared among them by length.

    Raises a ValueError if it has none, or if one broke off.
    """
    listed = response.get("choices")
    if response.get("error") or not listed:
        raise ValueError(response.get("error") or "a reply with no choices")
    read, written = _counts(response.get("usage") or {})
    messages = [choice.get("message") or {"content": choice.get("text")} for choice in listed]
    texts = [_text_of(message.get("content")) for message in messages]
    total_length = sum(len(text) + 1 for text in texts)
    choices = []
    for choice, message, text in zip(listed, messages, texts, strict=True):
        finish = Finish.REFUSED if message.get("refusal") else _finish_of(choice)
        share = (len(text) + 1) / total_length
        tokens = _tokens(choice.get("logprobs") or {})
        first_alternatives = tokens[0].alternatives if tokens else ()
        reasoned_apart = _has_separate_reasoning(message)
        if reasoned_apart:
            tokens = _after_reasoning(tokens, text)
        choices.append(
            Choice(
                text,
                finish,
                thought=reasoned_apart or is_thinking(text[:20]),
                first=first_alternatives,
                prompt_tokens=read,
                new_tokens=round(written * share),
                tokens=tokens,
                from_cascade="disrouter" in response,
            )
        )
    return choices


def _has_separate_reasoning(message: Mapping[str, Any]) -> bool:
    """Whether a message has reasoning outside its text: in a field, or as a part of its content."""
    if message.get("reasoning_content") or message.get("reasoning"):
        return True
    content = message.get("content")
    return isinstance(content, list) and "thinking" in str(content)


def cut_choice(sent: Fields) -> Choice:
    """The reply that an `is_cut` error stands for. It comes with no counts, so one is estimated."""
    characters = sum(len(_text_of(message.get("content"))) for message in sent["messages"])
    read = math.ceil(characters / _CHARACTERS_IN_A_TOKEN)
    written = sent.get("max_completion_tokens") or sent.get("max_tokens", 0)
    return Choice("", Finish.LENGTH, thought=True, prompt_tokens=read, new_tokens=written)


def _finish_of(choice: Mapping[str, Any]) -> Finish:
    # Some servers never give a reason.
    why = str(choice.get("finish_reason") or "stop").lower()
    if is_filtered(why):
        return Finish.REFUSED
    if choice.get("error") or why not in _FINISHES:
        raise BrokeOffError(f"a reply that broke off: {choice.get('error') or why}")
    return _FINISHES[why]


def _counts(usage: Mapping[str, Any]) -> tuple[int, int]:
    """The tokens read and written. Some servers leave reasoning out of `completion_tokens`."""
    read = usage.get("prompt_tokens") or usage.get("input_tokens") or 0
    written = usage.get("completion_tokens") or usage.get("output_tokens") or 0
    details = usage.get("completion_tokens_details") or {}
    reasoned = details.get("reasoning_tokens") or 0
    if reasoned > written:
        written += reasoned
    if read:
        total = usage.get("total_tokens") or 0
        written = max(written, total - read)
    return read, written


def _text_of(content: Any) -> str:
    """The text of a message's content, which may be a list of parts."""
    if not isinstance(content, list):
        return content or ""
    texts = []
    for part in content:
        if not isinstance(part, dict):
            texts.append(part or "")
        elif part.get("type", "text") in ("text", "output_text"):
            texts.append(part.get("text") or "")
    return "".join(texts)


def _tokens(logprobs: Mapping[str, Any]) -> tuple[Token, ...]:
    listed = []
    for entry in logprobs.get("content") or []:
        top = [(other["token"], other["logprob"]) for other in entry.get("top_logprobs") or []]
        listed.append((entry.get("token"), entry.get("logprob"), top))
    if not listed:  # As the older completions API gives them.
        texts = logprobs.get("tokens") or []
        token_logprobs = logprobs.get("token_logprobs") or []
        top_logprobs = logprobs.get("top_logprobs") or []
        for text, logprob, likeliest in zip_longest(texts, token_logprobs, top_logprobs):
            listed.append((text, logprob, list((likeliest or {}).items())))
    tokens = []
    for text, logprob, top in listed:
        alternatives = [(other, math.exp(value)) for other, value in top if value is not None]
        if logprob is not None or alternatives:
            tokens.append(Token(text or "", logprob or 0.0, tuple(alternatives)))
    return tuple(tokens)


def _after_reasoning(tokens: tuple[Token, ...], text: str) -> tuple[Token, ...]:
    """The tokens from where the text starts. Some servers list those of the reasoning before it."""
    spelled = "".join(token.text for token in tokens)
    start = spelled.rfind(text)
    if start < 0:  # A character that takes several tokens is spelled otherwise.
        start = len(spelled) - len(text)
    ends = accumulate(len(token.text) for token in tokens)
    return tuple(token for token, end in zip(tokens, ends, strict=True) if end > start)


def candidate_probabilities(candidates: Sequence[str], choice: Choice) -> tuple[float, ...]:
    """Each candidate's probability at the first token that spells one, in brackets, bold or plain.

    Candidates that the server did not list there share what probability it left.
    """
    listed: dict[str, float] = {}
    for token in choice.tokens:
        if token.text.strip(_AROUND_A_CANDIDATE) in candidates:
            listed = dict(token.alternatives) | {token.text: math.exp(token.logprob)}
            break
    found: dict[str, float] = defaultdict(float)
    for text, chance in listed.items():
        found[text.strip(_AROUND_A_CANDIDATE)] += chance
    unlisted = [text for text in candidates if text not in found]
    left = max(1 - sum(listed.values()), 0.0)
    for text in unlisted:
        found[text] = left / len(unlisted)
    return tuple(found[text] for text in candidates)


def probability(probe: Probe, choice: Choice, trained: bool) -> float | None:
    """The probe's P(yes), from the first token's top log-probabilities, or else from the text."""
    if probe.yes and (trained or not choice.thought):
        yes = _side_probability(probe.yes, choice, trained)
        no = _side_probability(probe.no, choice, trained)
        least_total = 0.1 if probe.must_be_read else 0
        if yes + no > least_total:
            # A side that is not among the alternatives is less likely than any of them.
            unlisted = 0.0
            if len(choice.first) >= _FEWER_LOGPROBS:
                unlisted = min(chance for _, chance in choice.first) / 2
            yes = yes or unlisted
            no = no or unlisted
            return yes / (yes + no)
    return _probability_from_text(probe, choice)


def _side_probability(side: str, choice: Choice, trained: bool) -> float:
    """The probability that the first token starts this side: the probe's yes, or its no.

    A `trained` adapter has one token for each side; a prompted model may spell it several ways.
    """
    if trained:
        longest = ""
        its_chance = 0.0
        for token, chance in choice.first:
            if token and side.startswith(token) and len(token) > len(longest):
                longest = token
                its_chance = chance
        return its_chance
    chances = []
    for token, chance in choice.first:
        spelling = token.strip().lower()
        if spelling and side.lower().startswith(spelling):
            chances.append(chance)
    return sum(chances)


def _probability_from_text(probe: Probe, choice: Choice) -> float | None:
    """1 for a yes, 0 for a no, and None for a text that is neither."""
    text = answering_part(choice.text).strip(" \n*\"'").lower()
    if not text:
        return None
    if is_rejection(text) or re.match(rf"{re.escape(probe.no.lower())}\b", text):
        return 0.0
    # If the probe's "no" is a rejection, any other text counts as "yes".
    if text.startswith(probe.yes.lower()) or is_rejection(probe.no):
        return 1.0
    return None
