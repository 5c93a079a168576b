"""A sweep's conclusions, in a few sentences: which router to choose, and what routing gains."""

from collections.abc import Iterator, Sequence

import pandas as pd

from disrouter.report.leaderboard import Leaderboard
from disrouter.report.winners import SIMPLE, Winner, target_winner

_MOST_TARGETS = 4
_NO_CHOICE = (
    "No router is chosen, since these jobs have no figures on held-out fitting rows. Run them "
    "again with best_single among the routers."
)


def sentences(every: Sequence[Leaderboard], won: Sequence[Winner]) -> list[str]:
    middle = min(won, key=lambda winner: abs(winner.row["alpha"] - 0.5), default=None)
    return [
        _choice(middle) if middle else _NO_CHOICE,
        *dict.fromkeys(note for leaderboard in every for note in leaderboard.group.notes),
        *_gains(every),
        *_targets(every),
        *(_members(middle) if middle else []),
        *about_seeds(every),
    ]


def _choice(winner: Winner) -> str:
    row, label = winner.row, winner.leaderboard.label
    why = "It was chosen on held-out fitting rows, and these figures are from the evaluation rows."
    if row["router"] == "best_per_benchmark":
        why += " But it must be told each query's benchmark."
    if row["spend"] > 1.005:
        why += f" But it takes {row['spend']:.2f} times the compute of the largest model alone."
    return (
        f"At α = {row['alpha']:g}, choose {row['router']} on {label}: utility "
        f"{row['utility']:.3f}, with accuracy {row['accuracy']:.3f} at a cost of "
        f"{row['cost']:.3g}. {why}"
    )


def _gains(every: Sequence[Leaderboard]) -> Iterator[str]:
    found = [
        (leads["all"], router, alpha, leaderboard.label)
        for leaderboard in every
        for router, alpha in leaderboard.utilities
        if router not in ("oracle", *SIMPLE)
        and (leads := leaderboard.over_best_single(router, alpha))
    ]
    if better := [item for item in found if item[0].outcome == "better"]:
        lead, router, alpha, label = max(better)
        paying, settings = (len({item[2:] for item in items}) for items in (better, found))
        where = f" on {label}" if len(every) > 1 else ""
        yield (
            f"A router beats the pool's best single model in {paying} of {settings} settings. The "
            f"largest gain is {router}'s{where} at α = {alpha:g}: {lead.difference:+.3f} "
            f"({lead.low:+.3f}, {lead.high:+.3f})."
        )
    elif any(lead.outcome != "untested" for lead, *_ in found):
        yield "On the evaluation rows, no router is significantly above the best single model."
    if untested := dict.fromkeys(
        router for leaderboard in every for router in leaderboard.untested
    ):
        yield f"Not tested against it, as they were fitted only once: {', '.join(untested)}."


def _targets(every: Sequence[Leaderboard]) -> Iterator[str]:
    table = pd.concat(s.group.table("targets").assign(pool=s.label) for s in every)
    # Costs from compute or dollars are on each pool's own scale.
    if "assured" not in table or len({leaderboard.scale for leaderboard in every}) > 1:
        return
    goals = list(table[table["router"] != "oracle"].groupby(["target", "value"]))
    for (target, value), rows in goals[:_MOST_TARGETS]:
        if target == "budget":
            goal = f"a budget of {value:g}"
        else:
            goal = f"keeping {value:.4g} of the best accuracy"
        if not (best := target_winner(rows)):
            yield f"For {goal}, the calibration rows show no router's setting to hold."
            continue
        where = f" on {best['pool']}" if len(every) > 1 else ""
        held = "held" if best["met"] == 1 else "did not hold"
        yield (
            f"For {goal}, choose {best['router']}{where}. It {held} on the evaluation rows, with "
            f"accuracy {best['accuracy']:.3f} at a cost of {best['cost']:.3g}."
        )


def _members(winner: Winner) -> Iterator[str]:
    table, alpha = winner.leaderboard.group.by_seed("subsets"), winner.row["alpha"]
    if len(table) and len(rows := table[table["alpha"] == alpha]):
        kept = " or, by seed, ".join(rows["members"].str.replace("+", ", ").unique())
        yield f"For {rows['router'].iloc[0]} at α = {alpha:g}, the members to keep are {kept}."


def about_seeds(every: Sequence[Leaderboard]) -> Iterator[str]:
    if repeated := [leaderboard for leaderboard in every if len(leaderboard.group.seeds) > 1]:
        count = max(len(leaderboard.group.seeds) for leaderboard in repeated)
        still = [r for r in repeated[0].unmoved if all(r in other.unmoved for other in repeated)]
        everyone = {router for leaderboard in repeated for router, _ in leaderboard.utilities}
        which = "any router" if set(still) == everyone else ", ".join(still)
        same = f" The seed changes nothing for {which}." if still else ""
        yield f"Figures are means of {count} seeds, and comparisons cover seeds and rows.{same}"
