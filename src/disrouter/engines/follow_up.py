"""Asks a model for its answer line where its reasoning ended without one (Kojima et al., 2022)."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from disrouter.grading import answer_kind, extract_answer, is_rejection
from disrouter.grading.markers import ANSWER_LABEL, first_line, stated_answers
from disrouter.grading.reply import answering_part, closing_tag
from disrouter.types import Finish, Reply, Request

Generate = Callable[[list[Request]], Sequence[Reply]]
LEAD = "Answer:"


def with_follow_ups(
    requests: Sequence[Request], replies: Sequence[Reply], generate: Generate
) -> list[Reply]:
    """The replies, each continued where it needs to be.

    `generate` writes the follow-ups that did not come with their replies.
    """
    continued = list(replies)
    missing: dict[int, Request] = {}
    for index, reply in enumerate(replies):
        if reply.continuation:
            continued[index] = _joined(reply, reply.continuation)
            continue
        request = follow_up_of(requests[index], reply)
        if request:
            missing[index] = request
    if missing:
        follow_ups = generate(list(missing.values()))
        for index, follow_up in zip(missing, follow_ups, strict=True):
            continued[index] = _joined(replies[index], follow_up)
    return continued


def follow_up_of(request: Request, reply: Reply) -> Request | None:
    """The request for the answer line that the reply lacks; None if it needs none."""
    if not follow_up_tokens(request) or not _lacks_an_answer(request, reply):
        return None
    written = f"{request.prompt.lead} {reply.text}{closing_tag(reply.text)}".strip()
    if reply.finish == Finish.LENGTH and not written:  # Hidden reasoning cannot be continued.
        return None
    return Request(
        replace(request.prompt, earlier=written, lead=LEAD),
        follow_up_tokens(request),
        kind=request.kind,
        choices=request.choices,
        logprobs=request.logprobs,
    )


def follow_up_tokens(request: Request) -> int:
    """The most that a follow-up may write. A branch, or the start of a reply, gets none."""
    if request.branch or request.stop_after is not None:
        return 0
    return request.follow_up * answer_kind(request.kind or "span").follow_up_multiple


def _lacks_an_answer(request: Request, reply: Reply) -> bool:
    if is_rejection(reply.text) or reply.finish == Finish.REFUSED:
        return False
    text = answering_part(reply.text)
    if not stated_answers(text):
        return True
    last_line = text.rpartition("\n")[2]
    if ANSWER_LABEL.match(last_line) and not reply.cut:  # "Answer: none of these" has had its say.
        return False
    return extract_answer(text, request.kind or "span", request.choices) is None


def _joined(reply: Reply, follow_up: Reply) -> Reply:
    """One reply that ends in the follow-up's answer line, and counts the tokens of both."""
    line = first_line(ANSWER_LABEL.sub("", follow_up.text))
    logprobs = reply.logprobs
    if logprobs is not None and follow_up.logprobs:
        logprobs = logprobs + follow_up.logprobs
    return replace(
        reply,
        text=f"{reply.text}{closing_tag(reply.text)}\n{LEAD} {line}".strip(),
        prompt_tokens=reply.prompt_tokens + follow_up.prompt_tokens,
        new_tokens=reply.new_tokens + follow_up.new_tokens,
        followed_up=True,
        logprobs=logprobs,
        continuation=None,
    )
