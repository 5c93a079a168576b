"""Tables as Markdown, in which a user's text stays text."""

import html
import re
from collections.abc import Iterable, Sequence


def escaped(text: str) -> str:
    one_line = html.escape(" ".join(text.splitlines()), quote=False)
    return re.sub(r"([\\`*\[\]|]|(?<!\w)_)", r"\\\1", one_line)


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are Markdown already."""
    lines = [map(escaped, headers), ["---"] * len(headers), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
