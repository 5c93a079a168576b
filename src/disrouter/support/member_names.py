"""Members' names, which may hold any character, in a pool's label and in `costs`."""

import csv
import io
import re
from collections.abc import Iterable

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_COST = re.compile(rf"""\s*("[^"]*"|'[^']*'|.+?)\s*:\s*({_NUMBER})\s*(?:,|$)""")


def join_members(names: Iterable[str]) -> str:
    """As in small+large. A name that holds a + is put in quotes."""
    label = io.StringIO()
    csv.writer(label, delimiter="+").writerow(names)
    return label.getvalue().removesuffix("\r\n")


def split_members(label: str) -> list[str]:
    return next(csv.reader([label], delimiter="+"))


def read_costs(text: str) -> list[tuple[str, float]] | None:
    """The entries of {NAME:COST,...}, or None for other text. A name ends at the colon of its cost.

    A name may be in quotes, or have Hydra's backslashes.
    """
    if not re.fullmatch(r"{.+}", text):
        return None
    entries = text[1:-1]
    left_over = _COST.sub("", entries)
    if left_over.strip():
        return None
    costs = []
    for name, cost in _COST.findall(entries):
        unquoted = re.sub(r"""^(["'])(.*)\1$""", r"\2", name)
        unescaped = re.sub(r"\\(\W)", r"\1", unquoted)
        costs.append((unescaped, float(cost)))
    return costs
