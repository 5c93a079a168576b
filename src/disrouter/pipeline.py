"""The kinds of job, each as its stages in order."""

import json
from pathlib import Path

import pandas as pd

from disrouter.config import Member
from disrouter.errors import InputError
from disrouter.evaluation.blueprint import write_blueprint
from disrouter.evaluation.collector import Collector
from disrouter.evaluation.pricing import check_priced
from disrouter.evaluation.replay_table import ReplayTable
from disrouter.evaluation.self_assessment import assessment_tables
from disrouter.evaluation.support import obstacle
from disrouter.metrics.scopes import Scopes
from disrouter.planning.plan import summarise
from disrouter.planning.rehearsal import Pending, Rehearsal
from disrouter.progress import log
from disrouter.report import listings, terminal
from disrouter.report.job import clear_outputs, find_jobs, group_jobs
from disrouter.report.standings import Standings
from disrouter.report.summary import about_seeds
from disrouter.routers.build import Needs, build_routers
from disrouter.stages import Stages
from disrouter.tables import write_csv
from disrouter.tracking.connection import Connection
from disrouter.tracking.jobs import job_run, log_figures, log_seeds


class Pipeline(Stages):
    def run(self) -> float:
        """Trains what is missing, routes and logs. Returns the first router's mean utility."""
        settings = self.settings
        check_priced(settings)
        self.check_memory(settings.pool.chosen)
        routers, needs, trainers = self.prepare()
        with job_run(self.connection, settings, settings.pool.label) as run:
            clear_outputs(self.folder)
            evidence, members = self.collect(trainers, needs)
            analysis = self.route(routers, evidence)
            write_blueprint(self.folder, trainers, members, self.registry.uri, analysis.contest)
            return self.publish(analysis, run)

    def replay(self) -> float:
        settings = self.settings
        if settings.table is None or not (settings.costs or settings.cost_by == "dollars"):
            raise InputError("replay needs a table and its pool: table=FILE 'costs={a:0.1,b:0.9}'.")
        routers = build_routers(settings)
        with self.work.stage("load"):
            table = ReplayTable(settings.table, settings.costs, settings.pool.use)
            routers = table.supported(
                routers, any(o.startswith("routers=") for o in self.overrides)
            )
            wanted = {need for router in routers.values() for need in router.needs}
            evidence = table.evidence(settings.data.seed, wanted, settings.cost_by)
            del table
        with job_run(self.connection, settings, evidence.pool, "replay") as run:
            clear_outputs(self.folder, spared=settings.table)
            return self.publish(self.route(routers, evidence), run)

    def plan(self) -> None:
        """Says what `run` still has to do."""
        settings, pending = self.settings, Pending()
        _, needs, trainers = self.prepare(pending)
        for trainer in trainers:
            Rehearsal(trainer, needs).run(last=trainer is trainers[-1])
        plan = summarise(pending, trainers[0].model, settings)
        (path := self.folder / "plan.json").write_text(json.dumps(plan, indent=2))
        terminal.show_plan(plan, settings.pool.label)
        try:
            if plan["model_calls"] and settings.engine.device != "cuda":
                self.check_memory(settings.pool.chosen)
        except InputError as error:
            log.warning(
                "`run` would be refused: %s To plan for a GPU, add engine.device=cuda.", error
            )
        print(f"\nWrote {path}")

    def train(self) -> None:
        """Makes one agent, assesses it on the calibration rows, and registers it."""
        settings = self.settings
        if settings.model is None:
            raise InputError("Name the model to train: disrouter train model=ID_OR_FOLDER.")
        name, template = Path(settings.model).name, settings.chat_template_kwargs or {}
        member = Member(
            model=settings.model, revision=settings.revision, cost=0, chat_template_kwargs=template
        )
        needs = Needs.for_training(settings)
        self.check_memory({settings.model: member})
        splits = self.load(needs)
        trainer = self.trainer(name, member, splits, needs)
        if settings.server:
            served = member.model_copy(update={"server": settings.server, "weights": False})
            trainer.labeller = self.trainer(name, served, splits, needs).model
        if reason := obstacle(needs.agents[0], [trainer]):
            raise InputError(f"method={settings.method} cannot run, since {reason}.")
        found = Collector(trainer, needs, scored="calibration").run(last=False)
        scopes = Scopes([query.benchmark for query in splits.calibration])
        table = assessment_tables(found.assessments, scopes)["self_assessment"]
        write_csv(table, path := self.folder / "self_assessment.csv")
        self.write_work()
        terminal.show_assessment(
            table, f"Self-assessment on {len(splits.calibration)} held-out rows"
        )
        if adapter := found.adapters.get(settings.method):
            self.registry.log_assessment(adapter, table, path)
            terminal.show_how_to_add(trainer, self.registry.uri(adapter), adapter.path)
        elif found.probes:
            print(
                f"\nIts linear probe is in the store, and needs no adapter. A run with the same "
                f"rows and routers=[disrouter_{settings.method}] uses it."
            )
        else:
            print(f"\n{settings.method} has no `objective`, so there is no adapter to register.")


def finish_sweep(folder: Path, launch: str, tracking_uri: str | None) -> None:
    """Draws the figures and pools the seeds, and logs both on the sweep's first run."""
    from disrouter.report.figures import draw_figures

    if not (jobs := [job for job in find_jobs(folder) if job.facts["sweep"] == launch]):
        return
    groups, connection, run_id = group_jobs(jobs), Connection(tracking_uri), jobs[0].run_id
    log_figures(connection, run_id, draw_figures(groups, folder / "figures"))
    if repeated := [Standings(group) for group in groups if len(group.seeds) > 1]:
        tables = [standings.seed_table() for standings in repeated]
        for standings, table in zip(repeated, tables, strict=True):
            terminal.show_listing(listings.seeds(table), f"{standings.label}: ")
        print(*about_seeds(repeated))
        write_csv(pd.concat(tables), folder / "seeds.csv")
        log_seeds(connection, run_id, pd.concat(tables), folder / "seeds.csv")
    print(f"\nSweep {launch}: its figures are on run {run_id}. Next: disrouter report")
