"""What is done once for a sweep: the members' model work, and the summary at its end."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import pandas as pd

from disrouter.errors import DisrouterError
from disrouter.memo import memoised
from disrouter.pool.inference import MemberResults
from disrouter.pool.member import PoolMember
from disrouter.progress import log
from disrouter.report import terminal
from disrouter.report.job import Failure, Job, find_failures, find_jobs, group_jobs, missing_jobs
from disrouter.report.summary import Summary
from disrouter.report.trainings import find_trainings, training_table
from disrouter.routers.factory import Needs
from disrouter.spreadsheet import write_csv
from disrouter.stages.context import JobContext
from disrouter.tracking.connection import Connection, reason_of, without_secrets
from disrouter.tracking.jobs import log_figures, log_seeds

# A member's outcomes do not depend on these settings.
_ROUTING_ONLY = {"alpha", "utility", "pool", "routers", "router", "rule", "scorer"}
_ROUTING_ONLY |= {"budget", "keep", "target_confidence", "safeguard", "fit_repeats"}
_ROUTING_ONLY |= {"cost_by", "member_worth", "objective"}


def once_per_sweep(
    member: PoolMember, needs: Needs, collect: Callable[[], MemberResults]
) -> MemberResults:
    """What `collect` gives, or gave to an earlier job that differs only in its routing."""
    model, stats = member.model, member.model.stats
    before = len(stats.used_calls)

    def counted() -> tuple[MemberResults, list[str]]:
        return collect(), stats.used_calls[before:]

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
    stats.used_calls += calls
    return outcomes


@contextmanager
def failure_recorded(job: JobContext) -> Iterator[None]:
    """Records why a sweep's job failed in its log, its folder and MLflow. Hydra shows only one."""
    asked = job.invocation
    try:
        yield
    except Exception as error:
        if asked.number is not None:
            name = without_secrets(" ".join(asked.differences()))
            failure = Failure(
                job.settings.launch, asked.started, asked.number, name, reason_of(error)
            )
            log.error("%s", failure, exc_info=not isinstance(error, DisrouterError))
            # The disk or the tracking server may be what failed.
            with suppress(DisrouterError, OSError):
                failure.save(job.folder)
                if asked.verb in ("run", "replay") and not job.tracker.has_run:
                    job.tracker.log_failure(error)
        raise


def finish_sweep(verb: str, folder: Path, launch: tuple[str, int], uri: str | None) -> None:
    """Sums up the jobs that finished, then raises an error that names every part that failed."""
    failures = [failure for failure in find_failures(folder) if failure.launch == launch]
    problems = list(map(str, failures))
    if verb == "train":
        if trainings := [job for job in find_trainings(folder) if job.launch == launch]:
            write_csv(training_table(trainings), folder / "trainings.csv")
            terminal.show_trainings(trainings)
    elif jobs := [job for job in find_jobs(folder) if job.launch == launch]:
        problems += [line for line in missing_jobs(jobs, failures) if line not in problems]
        try:
            _summarise(jobs, folder, Connection(uri, reached=True))
        except (DisrouterError, OSError) as error:
            problems.append(f"The sweep's figures failed: {error}")
    if problems:
        raise DisrouterError("\n  ".join(["The sweep is not complete.", *problems]))


def _summarise(jobs: Sequence[Job], folder: Path, connection: Connection) -> None:
    """Prints one table for all the jobs. Logs their figures and seeds on the sweep's first run."""
    from disrouter.report.figures import draw_figures

    summary = Summary(group_jobs(jobs))
    terminal.show_summary(summary)
    run_id = jobs[0].run_id
    figures = draw_figures(summary.groups, folder / "figures")
    log_figures(connection, run_id, [figure.path for figure in figures])
    repeated = [board for board in summary.leaderboards if len(board.group.seeds) > 1]
    if repeated:
        tables = [board.group.measure.columns(board.seed_table()) for board in repeated]
        write_csv(pd.concat(tables), folder / "seeds.csv")
        log_seeds(connection, run_id, folder / "seeds.csv")
    print(f"\nSweep {jobs[0].launch[0]}: its figures are on run {run_id}.")
    print("`disrouter report` has the rest, with export commands; `disrouter ui` opens MLflow.")
