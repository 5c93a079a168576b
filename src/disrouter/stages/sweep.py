"""What a sweep's jobs share, what a failed one leaves, and the summary at the sweep's end."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import pandas as pd

from disrouter.artifacts.job import Failure, FinishedJob, find_failures, find_jobs, missing_jobs
from disrouter.artifacts.score_name import as_written
from disrouter.artifacts.training import find_trainings
from disrouter.errors import DisrouterError
from disrouter.report import terminal
from disrouter.report.groups import group_jobs
from disrouter.report.summary import Summary
from disrouter.report.trainings import training_table
from disrouter.routers.factory import Needs
from disrouter.stages.infer import MemberResults
from disrouter.stages.job import Job
from disrouter.stages.member import PoolMember
from disrouter.support import memo
from disrouter.support.hashing import digest
from disrouter.support.progress import log
from disrouter.support.spreadsheet import write_csv
from disrouter.tracking.connection import Connection, reason_of, without_secrets
from disrouter.tracking.jobs import log_figures, log_seeds

# A member's results do not depend on these settings.
_ROUTING_ONLY = {"alpha", "utility", "pool", "routers", "router", "rule", "scorer"}
_ROUTING_ONLY |= {"budget", "keep", "target_confidence", "safeguard", "fit_repeats"}
_ROUTING_ONLY |= {"cost_by", "member_worth", "objective"}


class SharedResults:
    """One member's results, shared in memory by the jobs that differ only in their routing.

    It is made before the member's work, so that it can tell which stored calls that work used.
    """

    def __init__(self, member: PoolMember, needs: Needs) -> None:
        model = member.model
        self._stats = model.stats
        self._calls_before = len(model.stats.used_calls)
        self._key = digest(
            "results",
            model.name,
            model.keys.current,
            model.member.model_dump(),
            member.settings.model_dump(mode="json", exclude=_ROUTING_ONLY),
            member.splits.fingerprints,
            needs.splits,
            [agent.name for agent in needs.agents],
            needs.every_answer,
            needs.labels,
            needs.targets,
        )

    def from_earlier_job(self) -> MemberResults | None:
        """The results, if there are any. Their calls then count as used by this job."""
        kept: tuple[MemberResults, list[str]] | None = memo.recall(self._key)
        if kept is None:
            return None
        results, calls = kept
        self._stats.used_calls += calls
        return results

    def keep(self, results: MemberResults) -> None:
        calls = self._stats.used_calls[self._calls_before :]
        memo.remember(self._key, (results, calls))


@contextmanager
def failure_recorded(job: Job) -> Iterator[None]:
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
        trainings = [record for record in find_trainings(folder) if record.launch == launch]
        if trainings:
            write_csv(training_table(trainings), folder / "trainings.csv")
            terminal.show_trainings(trainings)
    else:
        jobs = [job for job in find_jobs(folder) if job.launch == launch]
        if jobs:
            problems += [line for line in missing_jobs(jobs, failures) if line not in problems]
            try:
                _summarise(jobs, folder, Connection(uri, reached=True))
            except (DisrouterError, OSError) as error:
                problems.append(f"The sweep's figures failed: {error}")
    if problems:
        raise DisrouterError("\n  ".join(["The sweep is not complete.", *problems]))


def _summarise(jobs: Sequence[FinishedJob], folder: Path, connection: Connection) -> None:
    """Prints one table for all the jobs. Logs their figures and seeds on the sweep's first run."""
    from disrouter.report.figures import draw_figures

    summary = Summary(group_jobs(jobs))
    terminal.show_summary(summary)
    run_id = jobs[0].run_id
    figures = draw_figures(summary.groups, folder / "figures")
    log_figures(connection, run_id, [figure.path for figure in figures])
    repeated = [board for board in summary.leaderboards if len(board.group.seeds) > 1]
    if repeated:
        tables = [as_written(board.seed_table(), board.group.score_name) for board in repeated]
        write_csv(pd.concat(tables), folder / "seeds.csv")
        log_seeds(connection, run_id, folder / "seeds.csv")
    print(f"\nSweep {jobs[0].launch[0]}: its figures are on run {run_id}.")
    print("`disrouter report` has the rest, with export commands; `disrouter ui` opens MLflow.")
