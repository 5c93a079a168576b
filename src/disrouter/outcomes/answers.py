"""A member's graded answers as a frame, with a row for each query."""

from collections.abc import Sequence

import pandas as pd

from disrouter.grading import Grade, mentions_gold
from disrouter.grading.spans import contains, same_span, token_f1
from disrouter.types import Finish, Query, Reply, tokens_of

_COLUMNS = {
    "response": "str",
    "answer": "str",
    "gold": "str",
    "correct": bool,
    "unreadable": bool,
    "cut": bool,
    "shortened": bool,
    "f1": float,
    "containment": float,
    "followed_up": bool,
    "gold_elsewhere": bool,
    "refused": bool,
    "tokens_in": float,
    "tokens_out": float,
}


def answer_frame(
    queries: Sequence[Query], replies: Sequence[Reply], grades: Sequence[Grade]
) -> pd.DataFrame:
    rows = []
    for query, reply, grade in zip(queries, replies, grades, strict=True):
        rows.append(_row(query, reply, grade))
    return pd.DataFrame(rows, columns=list(_COLUMNS)).astype(_COLUMNS)


def _row(query: Query, reply: Reply, grade: Grade) -> dict[str, object]:
    answer, correct = grade
    read, written = tokens_of(reply)
    row: dict[str, object] = {
        "response": reply.text,
        "answer": answer,
        "gold": query.golds[0],
        "correct": correct,
        "tokens_in": read,
        "tokens_out": written,
        "unreadable": answer is None and not correct,
        "cut": reply.cut,
        "refused": reply.finish == Finish.REFUSED,
        "shortened": reply.shortened,
        "followed_up": reply.followed_up,
        "gold_elsewhere": not correct and mentions_gold(reply.text, query),
    }
    if query.kind == "span":
        row.update(_span_columns(query, reply, answer or "", correct))
    return row


def _span_columns(query: Query, reply: Reply, answer: str, correct: bool) -> dict[str, object]:
    """The gold span that the answer matches, if any does, and two scores for a near miss."""
    golds = query.golds
    rules = query.normaliser
    shown_gold = next((gold for gold in golds if same_span(answer, gold, rules)), golds[0])
    if correct:
        return {"gold": shown_gold, "f1": 1.0, "containment": 1.0}
    f1 = max(token_f1(answer, gold, rules) for gold in golds)
    has_gold = any(contains(reply.text, gold, rules) for gold in golds)
    return {"gold": shown_gold, "f1": f1, "containment": float(has_gold)}
