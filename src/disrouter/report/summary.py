"""What a job or a sweep found: one sentence on whether routing pays, and the ranked tables."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from disrouter.evaluation.candidates import SINGLE
from disrouter.report.groups import JobGroup, score_name_of
from disrouter.report.leaderboard import Leaderboard
from disrouter.report.listings import in_shares, small
from disrouter.report.ranking import Entry, Ranking, rank
from disrouter.report.recommendations import Candidate

_NOT_ROUTERS = ("oracle", SINGLE, "best_per_benchmark", "smallest", "largest", "random")
_MOST_SPEND = 1.005


class Summary:
    """The ranked tables of some groups of jobs, and the sentences that go around them."""

    def __init__(self, groups: Sequence[JobGroup], tracking: Sequence[str] = ()) -> None:
        self.groups = groups
        self.leaderboards = [Leaderboard(group) for group in groups]
        self.rankings = rank(self.leaderboards, tracking)
        self.recommendations = [r.recommendation for r in self.rankings if r.recommendation]

    @property
    def headline(self) -> str:
        largest_first = sorted(self.groups, key=lambda group: -len(group.members))
        models = _listed(name for group in largest_first for name in _models(group))
        rankings = [r for r in self.rankings if r.recommendation] or self.rankings
        routers = [e for r in rankings for e in r.entries if e.router not in _NOT_ROUTERS]
        among = "among those that `routers=` shows" if self._is_narrowed else "here"
        if not any(entry.lead for entry in routers):
            return f"No router {among} was compared with the best single one of {models}."
        paying = [(ranking, _winner(ranking)) for ranking in rankings]
        where = _listed(str(ranking.goal) for ranking, winner in paying if winner)
        if not where:
            return (
                f"Routing does not clearly pay on {models}: no router {among} is significantly "
                "better than the best single model."
            )
        said = f"Routing pays on {models} at {where}"
        winners = [winner for r, winner in paying if winner and r.goal.target == "alpha"]
        if winners:
            best = max(winners, key=lambda entry: entry.figure("difference"))
            said += f", by up to {best.figure('difference'):.3f} in utility"
            said += " (partly from tuning)" if _tuning_note(best) else ""
        elsewhere = _listed((str(r.goal) for r, winner in paying if not winner), "or")
        return f"{said}, but not clearly at {elsewhere}." if elsewhere else f"{said}."

    @property
    def main_choice(self) -> str | None:
        main = self._main_ranking
        if main is None or main.recommended is None:
            return None
        return f"{main.goal} {main.recommended.name}"

    @property
    def metrics(self) -> dict[str, float]:
        """For MLflow: the main choice's figures, and each goal's under a prefix."""
        metrics: dict[str, float] = {}
        for ranking in self.rankings:
            entry = ranking.recommended
            if entry is None:
                continue
            figures = {
                entry.group.score_name: entry.figure("accuracy"),
                "cost": entry.figure("cost"),
                "utility": entry.figure("utility"),
            }
            if ranking is self._main_ranking:
                metrics |= figures
            prefix = f"{ranking.goal.target}/{ranking.goal.value:g}"
            metrics |= {f"{prefix}/{name}": value for name, value in figures.items()}
        return metrics

    @property
    def _main_ranking(self) -> Ranking | None:
        """The one that stands for a job: at its middle α, or else for its first target."""
        chosen = [ranking for ranking in self.rankings if ranking.recommendation]
        at_alphas = [ranking for ranking in chosen if ranking.goal.target == "alpha"]
        if at_alphas:
            return at_alphas[len(at_alphas) // 2]
        return next(iter(chosen), None)

    @property
    def _is_narrowed(self) -> bool:
        """Whether the report's `routers=` hides a router that was run."""
        for group in self.groups:
            if not group.shown.routers:
                continue
            hidden = set(group.by_seed("results")["router"]) - set(group.shown.routers)
            if hidden - set(_NOT_ROUTERS):
                return True
        return False

    @property
    def key(self) -> list[str]:
        """What the tables' figures are, and what each pool's number stands for."""
        formulas = _listed((board.formula_text for board in self.leaderboards), "or")
        queries = _listed((f"{board.overall['n'].max():,.0f}" for board in self.leaderboards), "or")
        kind = "synthetic queries" if any(g.facts["synthetic"] for g in self.groups) else "queries"
        lines = [
            f"Utility is {formulas}, on {queries} {kind}. ★ was chosen on other, held-out rows."
        ]
        return lines + [group.keyed for group in self.groups if len(self.groups) > 1]

    @property
    def caveats(self) -> list[str]:
        said = []
        for group in self.groups:
            if "reference" in group.facts:
                reference = group.facts["reference"]
                said.append(
                    f"There are no gold answers here. Agreement is the share of answers that match "
                    f"{reference}'s, which may themselves be wrong. That flatters {reference}, so "
                    "a choice is made by `keep` or `budget`, and never by α."
                )
            said += group.notes
        if not self.recommendations:
            said.append(
                "Nothing is recommended, since these jobs have no figures on held-out fitting "
                "rows. Run them again with best_single among the routers."
            )
        said += _about_seeds(self.leaderboards)
        return list(dict.fromkeys(said))


def advice(ranking: Ranking) -> str:
    """A table's caption: what to choose, why not a higher row, and what to beware of."""
    target, value = ranking.goal
    score = score_name_of([entry.group for entry in ranking.entries])
    goal = f"At α = {value:g}" if target == "alpha" else f"For a budget of {value:g}"
    if target == "keep":
        best = ranking.most_accurate
        goal = f"To keep {value:g} of {best['model']}'s {score} of {best['accuracy']:.3f}"
    entry = ranking.recommended
    if entry is None or entry.candidate is None:
        return " ".join([f"{goal}, nothing is recommended.", *_about_tuning(ranking)])
    figures = f"{score} {entry.figure('accuracy'):.3f}"
    figures += f" at a cost of {small(entry.figure('cost'))}"
    if target == "alpha":
        figures = f"utility {entry.figure('utility'):.3f}, with {figures}"
    said = [f"{goal}, choose {_named(entry.candidate)}: {figures}."]
    if target != "alpha" and entry.router != SINGLE and in_shares(entry.figures):
        said.append(f"Its queries are answered by {in_shares(entry.figures)}.")
    if entry.figure("spend") > _MOST_SPEND:
        said.append(
            f"It takes {entry.figure('spend'):.2f} times the compute of always asking the largest "
            "model; cost_by=compute makes routers pay for that."
        )
    if entry.candidate.goal != ranking.goal:
        said.append(f"It is set for {entry.candidate.goal}, which did better on held-out rows.")
    if not entry.candidate.is_assured:
        said.append("Nothing was shown to meet this target, and this comes nearest.")
    if ranking.misses(entry):
        said.append("It missed the target on the evaluation rows.")
    higher: dict[str, list[str]] = {}
    for other in ranking.entries:
        if ranking.place(other) < ranking.place(entry) and other.router != "oracle":
            name = other.router + (f" on {other.group.label}" if ranking.has_pools else "")
            higher.setdefault(_why_not(other, entry.candidate), []).append(name)
    said += [f"{_listed(names)} ranked higher, but {why}." for why, names in higher.items()]
    return " ".join([*said, *_about_tuning(ranking)])


def _why_not(entry: Entry, chosen: Candidate) -> str:
    rival = entry.candidate
    if entry.router == "best_per_benchmark":
        return "must be told each query's benchmark"
    if rival is None:
        return "had no held-out rows to be chosen on"
    if not (rival.row["servable"] or rival.is_replay):
        return "cannot be served"
    if chosen.is_assured and not rival.is_assured:
        return "could not be shown to meet the target on held-out rows"
    if rival.held_out <= chosen.held_out:
        return "did no better on held-out rows"
    return "led by less than the noise on held-out rows"


def _winner(ranking: Ranking) -> Entry | None:
    """A router that is significantly better than its pool's single model, and above every other."""
    for entry in ranking.entries:
        if entry.router == SINGLE:
            return None
        if "mark" in entry.figures:
            is_better = entry.figures["mark"] == "better"
        else:
            # An interval is not corrected for the number of routers, so only the choice counts.
            least = min(_gain(ranking, entry, "low"), _gain(ranking, entry, "high"))
            is_better = entry is ranking.recommended and least > 0 and not ranking.misses(entry)
        if is_better and entry.router not in _NOT_ROUTERS:
            return entry
    return None


def _gain(ranking: Ranking, entry: Entry, column: str = "difference") -> float:
    """Over the best single model. For `keep`, that is the cost saved."""
    return -entry.figure(column) if ranking.goal.target == "keep" else entry.figure(column)


def _named(candidate: Candidate) -> str:
    row = candidate.row
    if row["router"] != SINGLE:
        some = f", with only {', '.join(candidate.members)}" if candidate.is_subset else ""
        return f"{row['router']} on {candidate.group.label}{some}"
    if " and " in row["against"]:
        return f"a random mix of {in_shares(candidate.means) or row['against']}"
    return f"{row['against']} alone"


def _models(group: JobGroup) -> list[str]:
    """Each member's model, or the member's name where a table of outcomes gave no other."""
    facts = [group.facts.get(f"model.{member}", "") for member in group.members]
    models = [Path(fact.rpartition("@")[0]).name for fact in facts]
    return [model or member for model, member in zip(models, group.members, strict=True)]


def _listed(names: Iterable[str], last: str = "and") -> str:
    distinct = list(dict.fromkeys(names))
    return f" {last} ".join(filter(None, [", ".join(distinct[:-1]), *distinct[-1:]]))


def _tuning_note(entry: Entry) -> str:
    note = entry.figures.get("note")
    if not isinstance(note, str):
        return ""
    return note.replace("'s accuracy by", f"'s {entry.group.score_name} by")


def _about_tuning(ranking: Ranking) -> list[str]:
    leading = [entry for entry in ranking.entries if _gain(ranking, entry) > 0]
    notes = [f"for {e.router}, {_tuning_note(e)}" for e in leading if _tuning_note(e)]
    return [f"Not all of a lead is routing: {'; '.join(dict.fromkeys(notes))}."] if notes else []


def _about_seeds(leaderboards: Sequence[Leaderboard]) -> Iterator[str]:
    repeated = [board for board in leaderboards if len(board.group.seeds) > 1]
    if not repeated:
        return
    count = max(len(board.group.seeds) for board in repeated)
    still = [r for r in repeated[0].unmoved if all(r in board.unmoved for board in repeated)]
    everyone = {router for board in repeated for router, _ in board.utilities}
    which = "any router" if set(still) == everyone else ", ".join(still)
    same = f" The seed changes nothing for {which}." if still else ""
    yield f"Figures are means of {count} seeds, and an export is of the first.{same}"
