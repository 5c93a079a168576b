"""Markdown, in which a user's text stays text: tables, and a job's description in MLflow."""

import html
import re
from collections.abc import Iterable, Sequence

from disrouter.report.listings import Listing
from disrouter.report.summary import Summary, advice

_LONGEST_DESCRIPTION = 8000


def escaped(text: str) -> str:
    one_line = html.escape(" ".join(text.splitlines()), quote=False)
    return re.sub(r"([\\`*\[\]|]|(?<!\w)_)", r"\\\1", one_line)


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are Markdown already."""
    lines = [map(escaped, headers), ["---"] * len(headers), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def job_description(summary: Summary, adapters: Sequence[str]) -> str:
    """The ranked tables, as many as MLflow has room for, and links to the adapters' versions."""
    # MLflow shows about four lines until it is asked for more, so the choices come first.
    opening = f"**{escaped(summary.headline)}**"
    chosen = [f"{r.recommended.name} at {r.goal}" for r in summary.rankings if r.recommended]
    if chosen:
        opening += escaped(f" Choose {', '.join(chosen)}.")
    blocks = [opening]
    blocks += map(escaped, summary.key)
    for ranking in summary.rankings:
        blocks.append(f"{escaped(advice(ranking))}\n\n{narrow_table(ranking.listing())}")
    blocks += map(escaped, summary.caveats)
    ending = ["`disrouter report` has the rest, and the commands that deploy a choice."]
    if adapters:
        ending.insert(0, f"Adapters: {', '.join(map(version_link, adapters))}.")
    while len("\n\n".join(blocks + ending)) > _LONGEST_DESCRIPTION and blocks:
        blocks.pop()
    return "\n\n".join(blocks + ending)[:_LONGEST_DESCRIPTION]


def narrow_table(listing: Listing) -> str:
    """MLflow's description is narrow and pads no cell, so this adds gaps and has no interval."""
    columns = [place for place, header in enumerate(listing.headers) if "95%" not in header]
    rows = [[escaped(row[place]) for place in columns] for row in listing.rows]
    if listing.marked is not None:
        rows[listing.marked][0] += " ★"
        rows[listing.marked] = [f"**{cell}**" if cell else "" for cell in rows[listing.marked]]
    lines = table([listing.headers[place] for place in columns], rows).splitlines()
    lines[1] = "|:--" * len(columns) + "|"
    return "\n".join(line.replace(" | ", "&ensp; | ") for line in lines)


def version_link(address: str) -> str:
    """A link to models:/NAME/VERSION in MLflow's UI."""
    name, _, version = address.removeprefix("models:/").rpartition("/")
    if not re.fullmatch(r"[\w.-]+", name):
        return escaped(address)
    return f"[{escaped(name)} v{version}](#/models/{name}/versions/{version})"
