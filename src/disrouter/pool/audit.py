"""The replies whose grade deserves a second look, and how their share differs between members."""

from collections.abc import Mapping, Sequence

import pandas as pd

from disrouter.pool.inference import MemberResults
from disrouter.progress import log
from disrouter.types import Query

DOUBTS = ["unreadable", "cut", "gold_elsewhere"]
_WIDE_GAP = 0.10
# Fewer replies than this are no evidence of a gap.
_LEAST_REPLIES = 5


def audit_tables(
    members: Mapping[str, MemberResults], queries: Sequence[Query]
) -> dict[str, pd.DataFrame]:
    """`audit` lists the doubtful replies to evaluation rows, and `grading` gives their shares."""
    rows = pd.DataFrame([(q.benchmark, q.id) for q in queries], columns=["benchmark", "query_id"])
    written = pd.concat(
        rows.assign(model=name, source=source).join(frame)[frame["response"].notna()]
        for name, member in members.items()
        for (split, source), frame in member.answers.items()
        if split == "evaluation"
    )
    flags = [*DOUBTS, "refused", "followed_up"]
    written = written.astype(dict.fromkeys([*flags, "correct"], bool))
    written["doubtful"] = written[DOUBTS].any(axis="columns")
    by_source = written.groupby(["model", "source"], sort=False)
    shares = by_source[[*flags, "doubtful"]].mean().assign(n=by_source.size()).reset_index()
    _warn_if_uneven(shares[shares["source"] == "base"].set_index("model"))
    shown = ["model", "source", "benchmark", "query_id", *flags, "correct", "answer", "gold"]
    return {"audit": written.loc[written["doubtful"], [*shown, "response"]], "grading": shares}


def _warn_if_uneven(shares: pd.DataFrame) -> None:
    doubtful = shares["doubtful"]
    gap = doubtful.max() - doubtful.min()
    if gap > _WIDE_GAP and round(gap * shares["n"].min()) >= _LEAST_REPLIES:
        log.warning(
            "%.0f%% of %s's replies are unreadable, cut, or hold the gold outside their answer, "
            "against %.0f%% of %s's. That biases the routing. Read audit.csv; a higher token limit "
            "or another instruction may help.",
            *(100 * doubtful.max(), doubtful.idxmax(), 100 * doubtful.min(), doubtful.idxmin()),
        )
