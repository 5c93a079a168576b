"""Asks a model for its answer line where its reasoning ended without one (Kojima et al., 2022)."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from disrouter.grading import extract_answer, is_rejection
from disrouter.grading.markers import ANSWER_LABEL, first_line, stated_answers
from disrouter.grading.reply import answering_part, closing_tag
from disrouter.types import Reply, Request

Generate = Callable[[list[Request]], Sequence[Reply]]
LEAD = "Answer:"
# An expression or a sentence takes more tokens than a letter, a number or a phrase.
_LONGER = {"math": 2, "judge": 4}


def with_follow_ups(
    requests: Sequence[Request], generate: Generate, follow: Generate | None = None
) -> list[Reply]:
    """Each request's reply, continued where it needs to be. `follow` writes the continuations."""
    # Without the setting, so that turning it on or off reuses the stored replies.
    replies = list(generate([replace(r, follow_up=0) if r.follow_up else r for r in requests]))
    lacking = [i for i, reply in enumerate(replies) if _needs_one(requests[i], reply)]
    asked = [_continuing(requests[i], replies[i]) for i in lacking]
    for i, more in zip(lacking, (follow or generate)(asked) if asked else [], strict=True):
        reply, line = replies[i], first_line(ANSWER_LABEL.sub("", more.text))
        replies[i] = replace(
            reply,
            text=f"{reply.text}{closing_tag(reply.text)}\n{LEAD} {line}".strip(),
            prompt_tokens=reply.prompt_tokens + more.prompt_tokens,
            new_tokens=reply.new_tokens + more.new_tokens,
            followed_up=True,
        )
    return replies


def _needs_one(request: Request, reply: Reply) -> bool:
    if not request.follow_up or is_rejection(reply.text):
        return False
    text = answering_part(reply.text)
    if not stated_answers(text):
        return True
    # "Answer: none of these" has had its say.
    concluded = ANSWER_LABEL.match(text.rpartition("\n")[2]) and not reply.cut
    return not concluded and extract_answer(text, request.kind or "span", request.choices) is None


def _continuing(request: Request, reply: Reply) -> Request:
    written = f"{request.prompt.lead} {reply.text}{closing_tag(reply.text)}".strip()
    return Request(
        replace(request.prompt, earlier=written, lead=LEAD),
        request.follow_up * _LONGER.get(request.kind or "", 1),
        kind=request.kind,
        choices=request.choices,
    )
