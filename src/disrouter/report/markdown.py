"""Tables as Markdown, in which a user's text stays text."""

import html
import re
from collections.abc import Iterable, Sequence

from disrouter.report.listings import Listing


def escaped(text: str) -> str:
    one_line = html.escape(" ".join(text.splitlines()), quote=False)
    return re.sub(r"([\\`*\[\]|]|(?<!\w)_)", r"\\\1", one_line)


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are Markdown already."""
    lines = [map(escaped, headers), ["---"] * len(headers), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def of_listing(listing: Listing) -> str:
    rows = [list(map(escaped, row)) for row in listing.rows]
    if listing.marked is not None:
        rows[listing.marked][0] += " ★"
        rows[listing.marked] = [f"**{cell}**" if cell else "" for cell in rows[listing.marked]]
    return table(listing.headers, rows)
