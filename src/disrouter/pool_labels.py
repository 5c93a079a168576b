"""A pool's members as one label, such as small+large. A name that holds a + is put in quotes."""

import csv
import io
from collections.abc import Iterable


def join_members(names: Iterable[str]) -> str:
    csv.writer(label := io.StringIO(), delimiter="+").writerow(names)
    return label.getvalue().removesuffix("\r\n")


def split_members(label: str) -> list[str]:
    return next(csv.reader([label], delimiter="+"))
