"""A sweep's conclusions in words, which the terminal and the page both give."""

from collections.abc import Iterator, Sequence

from disrouter.report.leaderboard import Leaderboard
from disrouter.report.listings import in_shares
from disrouter.report.recommendations import SINGLE, Candidate, Recommendation

NO_CHOICE = (
    "Nothing is recommended, since these jobs have no figures on held-out fitting rows. Run them "
    "again with best_single among the routers."
)
_GOALS = {
    "alpha": "At α = {:g}",
    "budget": "For a budget of {:g}",
    "keep": "To keep {:g} of the best {name}",
}


def advice(recommended: Recommendation) -> str:
    """What to choose, and how that did on the evaluation rows."""
    chosen, row = recommended.chosen, recommended.chosen.row
    measure = chosen.job.measure
    figures = f"{measure.name} {row['accuracy']:.3f} at a cost of {row['cost']:.3g}"
    if row["target"] == "alpha":
        figures = f"utility {row['utility']:.3f}, with {figures}"
    goal = _GOALS[row["target"]].format(row["value"], name=measure.name)
    said = [f"{goal}, choose {_named(chosen)}: {figures}."]
    if row["router"] != SINGLE:
        unsure = (
            ", which these rows cannot tell from none" if row["low"] <= 0 <= row["high"] else ""
        )
        said.append(
            f"Against {_single(row['against'])}, its {measure.word(row['measure'])} differs by "
            f"{row['difference']:+.3f} ({row['low']:+.3f}, {row['high']:+.3f}){unsure}."
        )
        if isinstance(row.get("note"), str) and row["note"]:
            said.append(f"That is not all routing, since {measure.word(row['note'])}.")
    elif not recommended.unservable:
        said.append("No router was clearly better on the held-out rows.")
    if row["target"] != "alpha" and in_shares(row):
        said.append(f"The queries are answered by {in_shares(row)}.")
    if row.get("assured") is False:
        said.append("Nothing was shown to meet this target, and this comes nearest.")
    if row.get("met") is False:
        said.append("It missed the target on the evaluation rows.")
    if other := recommended.unservable:
        said.append(f"{_named(other)} did better on the held-out rows, but cannot be served.")
    return " ".join(said)


def _named(candidate: Candidate) -> str:
    row = candidate.row
    if row["router"] == SINGLE:
        return _single(row["against"])
    some = f", with only {', '.join(candidate.members)}" if candidate.is_subset else ""
    return f"{row['router']} on {candidate.group.label}{some}"


def _single(models: str) -> str:
    return f"a random mix of {models}" if " and " in models else f"{models} alone"


def about_reference(reference: str) -> str:
    return (
        f"There are no gold answers here. Agreement is the share of answers that match "
        f"{reference}'s, which may themselves be wrong. That flatters {reference}, so choose by "
        "`keep` or `budget` rather than by α."
    )


def caveats(every: Sequence[Leaderboard]) -> Iterator[str]:
    references = dict.fromkeys(leaderboard.group.facts.get("reference") for leaderboard in every)
    yield from map(about_reference, filter(None, references))
    yield from dict.fromkeys(note for leaderboard in every for note in leaderboard.group.notes)
    yield from dict.fromkeys(note for leaderboard in every for note in _about_tuning(leaderboard))
    if untested := dict.fromkeys(name for leaderboard in every for name in leaderboard.untested):
        yield f"These were fitted only once, so they get no mark: {', '.join(untested)}."
    yield from about_seeds(every)


def _about_tuning(leaderboard: Leaderboard) -> Iterator[str]:
    leads = leaderboard.group.table("comparisons", "all")
    for row in leads.to_dict("records"):
        if row["against"] == SINGLE and isinstance(row.get("note"), str) and row["note"]:
            note = leaderboard.group.measure.word(row["note"])
            yield f"At α = {row['alpha']:g}, {row['router']}'s lead is not all routing: {note}."


def about_seeds(every: Sequence[Leaderboard]) -> Iterator[str]:
    if repeated := [leaderboard for leaderboard in every if len(leaderboard.group.seeds) > 1]:
        count = max(len(leaderboard.group.seeds) for leaderboard in repeated)
        still = [r for r in repeated[0].unmoved if all(r in other.unmoved for other in repeated)]
        everyone = {router for leaderboard in repeated for router, _ in leaderboard.utilities}
        which = "any router" if set(still) == everyone else ", ".join(still)
        same = f" The seed changes nothing for {which}." if still else ""
        yield (
            f"Tables are means of {count} seeds, and their comparisons cover seeds and rows. A "
            f"recommendation's figures are those of the one run that it names.{same}"
        )
