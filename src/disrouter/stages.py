"""The stages that the kinds of job are made of, and the store and tracking that they share."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path

import pandas as pd

from disrouter.agents.trainer import Trainer
from disrouter.config import Member, Settings
from disrouter.engines.judge import JUDGE, Judge
from disrouter.engines.memory import check_fits
from disrouter.engines.stored import StoredModel
from disrouter.engines.work import Work
from disrouter.errors import InputError
from disrouter.evaluation import collect
from disrouter.evaluation.analysis import Analysis, analysed
from disrouter.evaluation.collector import MemberEvidence
from disrouter.evaluation.decisions import write_decisions
from disrouter.evaluation.evidence import Evidence
from disrouter.evaluation.pricing import priced
from disrouter.evaluation.scores import Scores
from disrouter.evaluation.support import supported
from disrouter.planning.rehearsal import Pending, RehearsedJudge, RehearsedModel, RehearsedTrainer
from disrouter.progress import log
from disrouter.report import terminal
from disrouter.report.job import Job, group_jobs
from disrouter.routers import Context, Router
from disrouter.routers.build import Needs, build_routers
from disrouter.store import Store
from disrouter.tables import write_csv
from disrouter.tasks.load import shared_splits
from disrouter.tasks.splits import Splits
from disrouter.tracking.connection import Connection
from disrouter.tracking.jobs import JobRun, log_figures
from disrouter.tracking.registry import Registry


@dataclass
class Stages:
    settings: Settings
    folder: Path
    overrides: Sequence[str] = ()
    in_sweep: bool = False
    work: Work = field(default_factory=Work)
    judge: Judge | None = None
    # The overrides that tell this job from the others of its sweep.
    swept: Sequence[str] = ()

    @cached_property
    def store(self) -> Store:
        return Store(self.settings.store.dir)

    @cached_property
    def connection(self) -> Connection:
        return Connection(self.settings.tracking.uri)

    @cached_property
    def registry(self) -> Registry:
        return Registry(self.connection, self.settings.tracking.experiment)

    def check_memory(self, members: Mapping[str, Member]) -> None:
        # A model that has replies here has run before, and may need no loading now.
        new = {name: m for name, m in members.items() if not self.store.replies.has(m.model)}
        # The last member is never trained, so if it is served, it never loads.
        if (last := list(members)[-1]) in new and members[last].server:
            del new[last]
        check_fits(new, self.settings.engine)

    def load(self, needs: Needs) -> Splits:
        settings = self.settings
        with self.work.stage("load"):
            splits = shared_splits(
                settings.benchmarks, settings.data, settings.task, settings.prompt
            )
        sizes = len(splits.train), len(splits.calibration), len(splits.evaluation)
        if not all(getattr(splits, s) for s in (*needs.splits, *["train"] * needs.learns)):
            raise InputError(
                f"There are {sizes[0]} training and {sizes[1]} calibration rows, and the routers "
                "need some to fit on. Add an in-domain benchmark or more rows, or use "
                "'routers=[oracle,smallest,largest,random]'."
            )
        log.info("%d training, %d calibration and %d evaluation rows", *sizes)
        return splits

    def trainer(
        self,
        name: str,
        member: Member,
        splits: Splits,
        needs: Needs,
        pending: Pending | None = None,
    ) -> Trainer:
        """With `pending`, one that only notes its work there."""
        settings = self.settings
        if member.adapter and member.adapter.startswith("models:/"):
            folder = self.registry.fetch(member.adapter, self.store)
            member = member.model_copy(update={"adapter": str(folder)})
        reused = name != list(settings.pool.chosen)[-1] and needs.trains
        keep_states = settings.store.encoder_states and settings.lora.layers == "decoder" and reused
        parts = name, member, settings.engine, self.store, self.work, keep_states
        model = RehearsedModel(pending, *parts) if pending else StoredModel(*parts)
        if any(query.is_judged for query in splits.train + splits.calibration + splits.evaluation):
            model.grade = self._judge_beside({name: member}, pending)
        if isinstance(model, RehearsedModel):
            return RehearsedTrainer(model, splits, settings)
        return Trainer(model, splits, settings, self.registry)

    def _judge_beside(self, members: Mapping[str, Member], pending: Pending | None) -> Judge:
        """It stays in memory for the job, since RL asks it at every step."""
        if (member := self.settings.judge.member) is None:
            raise InputError("A task of the kind `judge` needs one. Name it with judge.model=ID.")
        # Two vLLM engines would each want the whole card.
        engine = self.settings.engine.model_copy(update={"backend": "transformers"})
        parts = JUDGE, member.model_copy(update={"weights": False}), engine, self.store, Work()
        if pending:
            return RehearsedJudge(RehearsedModel(pending, *parts))
        if not self.store.replies.has(member.model):
            check_fits({**members, JUDGE: member}, self.settings.engine, together=True)
        self.judge = self.judge or Judge(StoredModel(*parts))
        return self.judge

    def prepare(
        self, pending: Pending | None = None
    ) -> tuple[dict[str, Router], Needs, list[Trainer]]:
        """The routers that the pool can serve, what they need, and a trainer for each member."""
        settings = self.settings
        routers = build_routers(settings)
        needs = Needs.of(routers, settings)
        splits, pool = self.load(needs), settings.pool.chosen.items()
        trainers = [self.trainer(name, member, splits, needs, pending) for name, member in pool]
        routers = supported(routers, trainers, settings)
        return routers, Needs.of(routers, settings), trainers

    def collect(
        self, trainers: Sequence[Trainer], needs: Needs
    ) -> tuple[Evidence, list[MemberEvidence]]:
        """Labels, trains and asks each member, and leaves what `replay` will read."""
        settings, splits = self.settings, trainers[0].splits
        members = collect.collect_pool(trainers, needs)
        evidence = collect.assemble(members, needs, splits, settings)
        for model in (trainer.model for trainer in trainers):
            evidence.facts[f"model.{model.name}"] = (
                f"{model.identity.key} ({model.engine.precision})"
            )
        if self.judge:
            evidence.facts["judge"] = self.judge.model.identity.key
            self.judge.model.engine.unload()
        collect.replay_table(members, splits, settings).to_parquet(self.folder / "outcomes.parquet")
        return evidence, members

    def route(self, routers: dict[str, Router], evidence: Evidence) -> Analysis:
        settings, engine = self.settings, self.settings.engine
        with self.work.stage("route"):
            # A baseline's encoder is small, so only a request lowers its precision.
            dtype = "float32" if engine.dtype == "auto" else engine.dtype
            context = Context(self.store, settings.seed, engine.device, dtype)
            return analysed(routers, priced(evidence, settings.cost_by), settings, context)

    def publish(self, analysis: Analysis, run: JobRun) -> float:
        """Writes, prints and logs the tables. Returns the first router's mean utility."""
        settings, evidence = self.settings, analysis.evidence
        with self.work.stage("route"):
            scores = Scores(analysis.contest, settings.alpha)
        with self.work.stage("score"):
            tables = analysis.tables(scores, settings)
            for name, table in tables.items():
                write_csv(table, self.folder / f"{name}.csv")
            write_decisions(scores.decided, analysis.contest, self.folder)
        facts = {
            "pool": evidence.pool,
            "costs": ", ".join(f"{cost:g}" for cost in evidence.evaluation.costs),
            "cost_by": settings.cost_by,
            "utility": settings.utility,
            "seed": settings.seed,
            "data.seed": settings.data.seed,
            "sweep": settings.launch,
            "out_of_domain": sorted(evidence.out_of_domain),
        }
        job = Job(self.folder, run.id, facts | evidence.facts, list(self.overrides))
        job.save()
        terminal.show_results(job, tables)
        with self.work.stage("log"):
            run.log_results(job, tables, scores.contest.describe, self.swept)
            if not self.in_sweep:
                from disrouter.report.figures import draw_figures

                terminal.show_diagnosis(tables)
                terminal.show_grading(job.table("grading"))
                terminal.show_assessment(job.table("self_assessment"))
                figures = draw_figures(group_jobs([job]), self.folder / "figures")
                log_figures(self.connection, run.id, figures)
        self.write_work()
        run.log_files(job, asdict(self.work))
        print(f"\nMLflow run {run.id}; files in {self.folder}")
        results: pd.DataFrame = tables["results"]
        first = (results["router"] == scores.contest.names[0]) & (results["scope"] == "all")
        return float(results.loc[first, "utility"].mean())

    def write_work(self) -> None:
        self.work.judge_calls = self.judge.model.work.model_calls if self.judge else 0
        (self.folder / "work.json").write_text(json.dumps(asdict(self.work), indent=2))
