"""The tables that a job prints."""

import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from disrouter.artifacts.training import TrainingRecord
from disrouter.evaluation.review import Review
from disrouter.grading import is_rejection
from disrouter.report import listings
from disrouter.report.listings import Listing, beside_published
from disrouter.report.summary import Summary, advice
from disrouter.report.trainings import (
    training_listing,
    training_sentences,
    training_table,
)

_COLUMNS = 100


def show(
    title: str, headers: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1
) -> None:
    """Prints plain text as a table, but no empty column. The first `labels` align to the left."""
    cells = [dict(zip(headers, row, strict=True)) for row in rows]
    print(f"\n{title}")
    _print_table(listings.listing_of(title, cells), headers[:labels], 160)


def show_listing(listing: Listing) -> None:
    if listing.rows:
        say("", listing.title)
        _print_table(listing)


def _print_table(listing: Listing, left: Sequence[str] = (), width: int = _COLUMNS) -> None:
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1), pad_edge=False, show_edge=False)
    for column, header in enumerate(listing.headers):
        is_left = header in left if left else listing.is_words(column)
        table.add_column(Text(header), justify="left" if is_left else "right", overflow="fold")
    for place, row in enumerate(listing.rows):
        cells = [Text(cell) for cell in row]
        style = None
        if place == listing.marked:
            cells[0].append(" ★")
            style = "bold"
        table.add_row(*cells, style=style)
    console = Console(highlight=False)
    console.width = min(console.width, width) if console.is_terminal else width
    console.print(table)


def say(*paragraphs: str) -> None:
    for text in paragraphs:
        print(textwrap.fill(text, _COLUMNS, break_long_words=False, break_on_hyphens=False))


def show_summary(summary: Summary, commands: bool = False) -> None:
    """The ranked tables. A command is never wrapped, so that it can be pasted."""
    say("", summary.headline, *summary.key)
    for ranking in summary.rankings:
        say("", advice(ranking))
        _print_table(ranking.listing())
        if commands and ranking.recommendation and ranking.recommendation.command:
            print(f"  {ranking.recommendation.command}")
    for caveat in summary.caveats:
        say("", caveat)
    for board in summary.leaderboards:
        show_listing(beside_published(board.group.facts, board.results))


def show_assessment(table: pd.DataFrame) -> None:
    if "note" in table:  # A verdict's reason is too long for a cell, and is printed apart.
        table = table.assign(note=table["note"].str.replace(r":[^;]*", "", regex=True))
    show_listing(listings.assessment(table))


def show_examples(path: Path) -> None:
    """The share of rejections among the examples of each agent that has scenarios."""
    if not path.exists():
        return
    examples = pd.read_parquet(path, columns=["model", "agent", "scenario", "target"])
    examples = examples[examples["scenario"] != ""]
    rejects = examples["target"].map(is_rejection)
    groups = rejects.groupby([examples["model"], examples["agent"], examples["scenario"]])
    rows = [[*names, f"{len(group):,}", f"{group.mean():.0%}"] for names, group in groups]
    if rows:
        headers = ["model", "agent", "scenario", "examples", "rejections"]
        show(f"Trained on ({path.name} has the examples)", headers, rows, labels=3)


def show_review(review: Review) -> None:
    names = {
        "auroc": "the agent",
        "control": "untrained control",
        "length": "question length alone",
    }
    if review.control.value == 0.5 and pd.isna(review.control.low):
        names["control"] = "chance"
    rows = []
    for name, shown in names.items():
        lead = listings.bounded(review.metrics, f"over_{name}", sign="+")
        rows.append([shown, listings.bounded(review.metrics, name), lead])
    title = f"AUROC within benchmarks on {review.rows:,} held-out rows, with 95% intervals"
    show(title, ["confidence from", "AUROC", "the agent's lead"], rows)
    advice = "" if review.judgement == "better" else " See docs/training.md."
    print(f"\nVerdict: {review.reason}.{advice}")


def show_trainings(records: Sequence[TrainingRecord]) -> None:
    table = training_table(records)
    listing = training_listing(table)
    show(listing.title, listing.headers, listing.rows, labels=3)
    print("", *training_sentences(table), sep="\n")
