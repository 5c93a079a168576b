"""The kinds of job, each as its stages in order."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from disrouter.agents.memory import check_fits
from disrouter.agents.model import StoredModel
from disrouter.agents.work import Work
from disrouter.benchmarks.load import shared_splits
from disrouter.benchmarks.splits import Splits
from disrouter.config import Member, Settings
from disrouter.errors import InputError
from disrouter.evaluation import collect
from disrouter.evaluation.decisions import write_decisions, write_examples
from disrouter.evaluation.evidence import Evidence
from disrouter.evaluation.recording import METHOD_FOR_NEED, Recorder
from disrouter.evaluation.replay import Recording
from disrouter.evaluation.routing import Routing
from disrouter.evaluation.scores import Scores
from disrouter.evaluation.self_assessment import assessment_tables
from disrouter.live.blueprint import write_blueprint
from disrouter.metrics.scopes import Scopes
from disrouter.planning.plan import summarise
from disrouter.planning.rehearsal import Pending, Rehearsal, RehearsedModel, RehearsedTrainer
from disrouter.progress import log
from disrouter.report import terminal
from disrouter.report.job import Job, by_setting
from disrouter.routers import Context, Router
from disrouter.routers.registry import build_routers
from disrouter.routers.self_routing import Rl, Sft
from disrouter.store import Store
from disrouter.tables import write_csv
from disrouter.tracking.connection import Connection
from disrouter.tracking.jobs import JobRun, job_run, log_figures
from disrouter.tracking.registry import Registry
from disrouter.training.trainer import Trainer


@dataclass
class Pipeline:
    settings: Settings
    folder: Path
    overrides: Sequence[str] = ()
    in_sweep: bool = False
    work: Work = field(default_factory=Work)

    def run(self) -> float:
        """Trains what is missing, routes and logs. Returns the first router's mean utility."""
        settings = self.settings
        self._check_memory(settings.pool.chosen)
        routers = build_routers(settings)
        needs = _needs(routers)
        splits = self._load(needs)
        trainers = [
            self._trainer(name, member, splits, needs)
            for name, member in settings.pool.chosen.items()
        ]
        with job_run(self.connection, settings, settings.pool.label) as run:
            records = collect.record_pool(trainers, needs)
            evidence = collect.assemble(records, splits, settings)
            evidence.facts |= {
                f"model.{t.model.name}": f"{t.model.identity.key} ({t.model.precision})"
                for t in trainers
            }
            collect.outcomes(records, splits, settings).to_parquet(self.folder / "outcomes.parquet")
            write_blueprint(
                self.folder,
                [t.model for t in trainers],
                records,
                evidence,
                routers,
                settings,
                self.registry,
            )
            return self._evaluate(routers, evidence, run)

    def plan(self) -> None:
        """Says what `run` still has to do."""
        settings, pending = self.settings, Pending()
        needs = _needs(build_routers(settings))
        splits = self._load(needs)
        trainers = [
            self._trainer(name, member, splits, needs, pending)
            for name, member in settings.pool.chosen.items()
        ]
        for trainer in trainers:
            Rehearsal(trainer).run(needs, last=trainer is trainers[-1])
        plan = summarise(pending, [trainer.model for trainer in trainers], settings)
        (path := self.folder / "plan.json").write_text(json.dumps(plan, indent=2))
        terminal.show_plan(plan, settings.pool.label)
        if plan["model_calls"] and settings.engine.device != "cuda":
            try:
                self._check_memory(settings.pool.chosen)
            except InputError as error:
                log.warning(
                    "`run` would be refused: %s To plan for a GPU, add engine.device=cuda.", error
                )
        print(f"\nWrote {path}")

    def replay(self) -> float:
        settings = self.settings
        if settings.table is None or not settings.costs:
            raise InputError("replay needs a table and its pool: table=FILE 'costs={a:0.1,b:0.9}'.")
        routers = build_routers(settings)
        with self.work.stage("load"):
            recording = Recording(settings.table, settings.costs, settings.pool.use)
            routers = recording.supported(
                routers, strict=any(o.startswith("routers=") for o in self.overrides)
            )
            evidence = recording.evidence(settings.data.seed, _needs(routers))
            del recording
        with job_run(self.connection, settings, evidence.pool) as run:
            return self._evaluate(routers, evidence, run)

    def train(self) -> None:
        """Makes one agent, assesses it on the calibration rows, and registers it."""
        settings = self.settings
        if settings.model is None:
            raise InputError("Name the model to train: disrouter train model=ID_OR_FOLDER.")
        member = Member(model=settings.model, revision=settings.revision, cost=0.0)
        self._check_memory({settings.model: member})
        needs = {need for need, method in METHOD_FOR_NEED.items() if method == settings.method}
        splits = self._load(needs | {"calibration"})
        trainer = self._trainer(Path(settings.model).name, member, splits, needs)
        if settings.server:
            served = member.model_copy(update={"server": settings.server})
            trainer.labeller = self._trainer(trainer.model.name, served, splits, needs).model
        record = Recorder(trainer, scored="calibration").run(needs, last=False)
        scopes = Scopes([query.benchmark for query in splits.calibration])
        assessment = assessment_tables(record.assessments, scopes)["self_assessment"]
        write_csv(assessment, path := self.folder / "self_assessment.csv")
        adapter = record.adapters[settings.method]
        self.registry.log_assessment(adapter, assessment, path)
        self._write_work()
        terminal.show_assessment(
            assessment, f"Self-assessment on {len(splits.calibration)} held-out rows"
        )
        print(_how_to_add(trainer, self.registry.uri(adapter), adapter.path))

    @cached_property
    def store(self) -> Store:
        return Store(self.settings.store.dir)

    @cached_property
    def connection(self) -> Connection:
        return Connection(self.settings.tracking.uri)

    @cached_property
    def registry(self) -> Registry:
        return Registry(self.connection, self.settings.tracking.experiment)

    def _check_memory(self, members: Mapping[str, Member]) -> None:
        # A model that has replies here has run before, and may need no loading now.
        new = {name: m for name, m in members.items() if not self.store.replies.has(m.model)}
        check_fits(new, self.settings.engine)

    def _load(self, needs: set[str]) -> Splits:
        with self.work.stage("load"):
            splits = shared_splits(self.settings.benchmarks, self.settings.data)
        collect.check_rows(splits, needs)
        sizes = len(splits.train), len(splits.calibration), len(splits.evaluation)
        log.info("%d training, %d calibration and %d evaluation rows", *sizes)
        return splits

    def _trainer(
        self,
        name: str,
        member: Member,
        splits: Splits,
        needs: set[str],
        pending: Pending | None = None,
    ) -> Trainer:
        """With `pending`, one that only notes its work there."""
        settings = self.settings
        if member.adapter and member.adapter.startswith("models:/"):
            member = member.model_copy(
                update={"adapter": str(self.registry.fetch(member.adapter, self.store))}
            )
        reused = name != list(settings.pool.chosen)[-1] and bool(needs & set(METHOD_FOR_NEED))
        keep_states = settings.store.encoder_states and settings.lora.layers == "decoder" and reused
        parts = name, member, settings.engine, self.store, self.work, keep_states
        if pending:
            return RehearsedTrainer(RehearsedModel(pending, *parts), splits, settings)
        return Trainer(StoredModel(*parts), splits, settings, self.registry)

    def _evaluate(self, routers: Mapping[str, Router], evidence: Evidence, run: JobRun) -> float:
        settings, pool = self.settings, evidence.evaluation
        with self.work.stage("route"):
            context = Context(self.store, settings.seed, settings.engine.device)
            routing = Routing(routers, evidence, settings.utility, context)
            scores = Scores(routing, settings.alpha)
        with self.work.stage("score"):
            tables = scores.tables() | assessment_tables(evidence.assessments, scores.scopes)
            for name, table in tables.items():
                write_csv(table, self.folder / f"{name}.csv")
            write_decisions(scores.routed, evidence, self.folder / "decisions.parquet")
            write_examples(scores.routed, evidence, self.folder / "examples.parquet")
        facts = {
            "pool": evidence.pool,
            "costs": ", ".join(f"{cost:g}" for cost in pool.costs),
            "utility": settings.utility,
            "seed": settings.seed,
            "data.seed": settings.data.seed,
            "sweep": settings.launch,
        }
        job = Job(self.folder, run.id, facts | evidence.facts, list(self.overrides))
        job.save()
        terminal.show_results(job)
        with self.work.stage("log"):
            run.log_results(job, tables, routing.describe)
            if not self.in_sweep:
                from disrouter.report.figures import draw_figures

                terminal.show_assessment(job.table("self_assessment"))
                log_figures(
                    self.connection,
                    run.id,
                    draw_figures(by_setting([job]), self.folder / "figures"),
                )
        self._write_work()
        run.log_files(job, asdict(self.work))
        print(f"\nMLflow run {run.id}; files in {self.folder}")
        results: pd.DataFrame = tables["results"]
        first = results[(results["router"] == next(iter(routers))) & (results["scope"] == "all")]
        return float(first["utility"].mean())

    def _write_work(self) -> None:
        (self.folder / "work.json").write_text(json.dumps(asdict(self.work), indent=2))


def _needs(routers: Mapping[str, Router]) -> set[str]:
    needs = {need for router in routers.values() for need in router.needs}
    # Another router may take an agent's answer where the agent itself would reject.
    if any(r.needs & {"sft", "rl"} and type(r) not in (Sft, Rl) for r in routers.values()):
        needs.add("every_answer")
    return needs


def _how_to_add(trainer: Trainer, uri: str, folder: Path) -> str:
    model, settings = trainer.model, trainer.settings
    sized = sorted((m.parameters, m.cost) for m in settings.pool.members.values() if m.parameters)
    sizes, costs = zip(*sized or [(1.0, 0.1)], strict=True)
    cost = np.interp(np.log(model.parameters), np.log(sizes), costs)
    revision = f",revision:{json.dumps(settings.revision)}" if settings.revision else ""
    name, adapter = json.dumps(model.identity.name), json.dumps(uri)
    member = f"{{model:{name}{revision},cost:{cost:.2f},adapter:{adapter}}}"
    return (
        f"\nRegistered as {uri}; the adapter is also in {folder}\n"
        "Add it to a pool with this override (its cost is placed by size among "
        f"{settings.pool.name}'s):\n"
        f"  {shlex.quote(f'+pool.members.mine={member}')}"
    )
