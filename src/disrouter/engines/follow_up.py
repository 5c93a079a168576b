"""Asks a model for its answer line where its reasoning ended without one (Kojima et al., 2022)."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from disrouter.grading import extract_answer, is_rejection
from disrouter.grading.markers import ANSWER_LABEL, first_line, stated_answers
from disrouter.grading.reply import answering_part, closing_tag
from disrouter.types import Finish, Reply, Request

Generate = Callable[[list[Request]], Sequence[Reply]]
LEAD = "Answer:"
# An expression or a sentence takes more tokens than a letter, a number or a phrase.
_LONGER = {"math": 2, "judge": 4}


def with_follow_ups(
    requests: Sequence[Request], replies: Sequence[Reply], generate: Generate
) -> list[Reply]:
    """The replies, each continued where it needs to be.

    `generate` writes the follow-ups that did not come with their replies.
    """
    asked = {
        index: request
        for index, reply in enumerate(replies)
        if not reply.continuation and (request := follow_up_of(requests[index], reply))
    }
    written = dict(zip(asked, generate(list(asked.values())) if asked else [], strict=True))
    return [
        _joined(reply, more) if (more := reply.continuation or written.get(index)) else reply
        for index, reply in enumerate(replies)
    ]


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
    return request.follow_up * _LONGER.get(request.kind or "", 1)


def _lacks_an_answer(request: Request, reply: Reply) -> bool:
    if is_rejection(reply.text) or reply.finish == Finish.REFUSED:
        return False
    text = answering_part(reply.text)
    if not stated_answers(text):
        return True
    # "Answer: none of these" has had its say.
    concluded = ANSWER_LABEL.match(text.rpartition("\n")[2]) and not reply.cut
    return not concluded and extract_answer(text, request.kind or "span", request.choices) is None


def _joined(reply: Reply, more: Reply) -> Reply:
    line = first_line(ANSWER_LABEL.sub("", more.text))
    return replace(
        reply,
        text=f"{reply.text}{closing_tag(reply.text)}\n{LEAD} {line}".strip(),
        prompt_tokens=reply.prompt_tokens + more.prompt_tokens,
        new_tokens=reply.new_tokens + more.new_tokens,
        followed_up=True,
        logprobs=None if reply.logprobs is None else reply.logprobs + (more.logprobs or ()),
        continuation=None,
    )
