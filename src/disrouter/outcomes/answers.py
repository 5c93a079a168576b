"""A member's graded answers as a frame, with a row for each query."""

from collections.abc import Sequence

import pandas as pd

from disrouter.grading import Grade, mentions_gold
from disrouter.grading.spans import contains, same_span, token_f1
from disrouter.types import Finish, Query, Reply, tokens_of

_COLUMNS = {
    "response": "str", "answer": "str", "gold": "str", "correct": bool,
    "unreadable": bool, "cut": bool, "shortened": bool, "f1": float, "containment": float,
    "followed_up": bool, "gold_elsewhere": bool, "refused": bool,
    "tokens_in": float, "tokens_out": float,
}  # fmt: skip


def answer_frame(
    queries: Sequence[Query], replies: Sequence[Reply], grades: Sequence[Grade]
) -> pd.DataFrame:
    rows = [_row(*case) for case in zip(queries, replies, grades, strict=True)]
    return pd.DataFrame(rows, columns=list(_COLUMNS)).astype(_COLUMNS)


def _row(query: Query, reply: Reply, grade: Grade) -> dict[str, object]:
    (answer, correct), (read, written) = grade, tokens_of(reply)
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
    if query.kind != "span":
        return row
    given, golds, rules = answer or "", query.golds, query.normaliser
    return row | {
        "gold": next((gold for gold in golds if same_span(given, gold, rules)), golds[0]),
        "f1": 1.0 if correct else max(token_f1(given, gold, rules) for gold in golds),
        "containment": float(correct or any(contains(reply.text, gold, rules) for gold in golds)),
    }
