"""What is done once for a sweep: the members' model work, and the summary at its end."""

from collections.abc import Callable
from pathlib import Path

import pandas as pd

from disrouter.memo import memoised
from disrouter.pool.inference import MemberResults
from disrouter.pool.member import PoolMember
from disrouter.report import listings, terminal
from disrouter.report.job import find_jobs, group_jobs
from disrouter.report.leaderboard import Leaderboard
from disrouter.report.summary import about_seeds
from disrouter.report.trainings import find_trainings, training_table
from disrouter.routers.factory import Needs
from disrouter.tables import write_csv
from disrouter.tracking.connection import Connection
from disrouter.tracking.jobs import log_figures, log_seeds

# A member's outcomes do not depend on these settings.
_ROUTING_ONLY = {"alpha", "utility", "pool", "routers", "router", "rule", "scorer"}
_ROUTING_ONLY |= {"budget", "keep", "target_confidence", "safeguard", "fit_repeats"}
_ROUTING_ONLY |= {"cost_by", "member_worth"}


def once_per_sweep(
    member: PoolMember, needs: Needs, collect: Callable[[], MemberResults]
) -> MemberResults:
    """What `collect` gives, or gave to an earlier job that differs only in its routing."""
    model, stats = member.model, member.model.stats
    before = stats.used_calls

    def counted() -> tuple[MemberResults, int]:
        return collect(), stats.used_calls - before

    inputs = [
        *("outcomes", model.name, model.keys.current, model.member.model_dump()),
        *(
            member.settings.model_dump(mode="json", exclude=_ROUTING_ONLY),
            member.splits.fingerprints,
        ),
        *(needs.splits, [agent.name for agent in needs.agents]),
        *(needs.every_answer, needs.labels, needs.targets),
    ]
    outcomes, calls = memoised(inputs, counted)
    stats.used_calls = before + calls
    return outcomes


def finish_sweep(folder: Path, launch: str, tracking_uri: str | None) -> None:
    """Draws the figures and pools the seeds, and logs both on the sweep's first run."""
    from disrouter.report.figures import draw_figures

    if not (jobs := [job for job in find_jobs(folder) if job.facts["sweep"] == launch]):
        return
    groups, connection, run_id = group_jobs(jobs), Connection(tracking_uri), jobs[0].run_id
    log_figures(connection, run_id, [f.path for f in draw_figures(groups, folder / "figures")])
    if repeated := [Leaderboard(group) for group in groups if len(group.seeds) > 1]:
        tables = [leaderboard.seed_table() for leaderboard in repeated]
        for leaderboard, table in zip(repeated, tables, strict=True):
            terminal.show_listing(listings.seeds(table), f"{leaderboard.group.full_label}: ")
        print(*about_seeds(repeated))
        write_csv(pd.concat(tables), folder / "seeds.csv")
        log_seeds(connection, run_id, pd.concat(tables), folder / "seeds.csv")
    print(f"\nSweep {launch}: its figures are on run {run_id}. Next: disrouter report")


def finish_training_sweep(folder: Path, launch: str) -> None:
    """Prints one table of a `train` sweep's jobs, those that failed included."""
    if jobs := [job for job in find_trainings(folder) if job.sweep == launch]:
        write_csv(training_table(jobs), folder / "trainings.csv")
        terminal.show_trainings(jobs)
