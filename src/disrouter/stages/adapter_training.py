"""The training of one adapter, from the replies that it needs to its folder in the store."""

import time
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from disrouter.agents import Agent
from disrouter.agents.calibrated import asked_if_able
from disrouter.artifacts.model_card import CARD, model_card
from disrouter.config import Settings
from disrouter.engines.adapter_check import write_check
from disrouter.engines.base import in_order
from disrouter.engines.executor import CallExecutor
from disrouter.engines.follow_up import with_follow_ups
from disrouter.engines.memory import check_fits
from disrouter.grading import GRADER_VERSION, extract_answer, is_rejection
from disrouter.grading.markers import OPENERS
from disrouter.metrics.assessment import within_auroc
from disrouter.stages.member import PoolMember, TrainedAdapter, topic_digest
from disrouter.store.adapters import UNFORCED, Manifest, open_adapter, write_manifest
from disrouter.support.files import atomic
from disrouter.support.progress import log
from disrouter.tasks.splits import topics
from disrouter.tracking.registry import Registry
from disrouter.training.labels import Label, LabelSummary
from disrouter.types import Adapter, Probe, PromptStyle, Query, Reply, Request

if TYPE_CHECKING:
    from disrouter.engines.hf.model import LoadedModel

_CANARY_QUERIES = (
    Query("", "", "What is 3 plus 4?", "number", ()),
    Query("", "", "Which moon has the longest day?", "choice", (), ("Io", "Titan")),
)


# There is a held-out row for this many training rows, within these bounds, so the curves are cheap.
_TRAINING_ROWS_EACH = 8
_LEAST_ROWS = 32
_MOST_ROWS = 512
# Each is written once in every scenario.
_UNFORCED_ROWS = 50


class Labels(NamedTuple):
    """A member's label for each training row. There is no summary if they were not sampled."""

    rows: list[Label]
    summary: LabelSummary | None


class Executor(CallExecutor):
    """What does a job's missing work: model calls, and trainings. `DryRun` only counts them."""

    def __init__(self, open_registry: Callable[[], Registry]) -> None:
        self._open_registry = open_registry  # Not opened yet, so that bad input fails sooner.

    def train(self, training: "AdapterTraining") -> TrainedAdapter:
        with training.model.store.lock(training.key, training.stage):
            if training.folder.exists():  # Another job has just trained it.
                return TrainedAdapter(*open_adapter(training.folder))
            log.info("%s", training.stage)
            with self._open_registry().training(training.facts) as curves:
                trained = training.run(curves.step)
                curves.finish(trained.adapter, trained.manifest)
        return trained


class AdapterTraining:
    """The training of one kind of agent on one member, which `run` carries out."""

    def __init__(
        self,
        member: PoolMember,
        agent: Agent,
        labels: Labels,
        key: str,
        start: TrainedAdapter | None,
    ) -> None:
        """`key` is the adapter's in the store, and `start` is the adapter that it continues."""
        self.member = member
        self.model = member.model
        self.settings = member.settings
        self.agent = agent
        self.labels = labels
        self.key = key
        self.start = start
        self.folder = self.model.store.adapter_dir(key)
        self.stage = f"{member.name}: training ({agent.name})"

    def run(self, report: Callable[[int, dict[str, float]], None]) -> TrainedAdapter:
        """Trains, and puts the adapter in the store. `report` is given each step's metrics."""
        from disrouter.training.fit import fit_adapter

        member = self.member
        model = self.model
        agent = self.agent
        start = self.start.adapter if self.start else None
        check_fits({member.name: model.member}, self.settings.engine, trained=[member.name])

        # All replies come before the weights load, as vLLM and transformers take turns on the card.
        held_out = HeldOutCurves(member, agent, Adapter(self.folder, self.key))
        started = time.monotonic()
        requests = agent.rollouts(member.seat, self.labels.rows, self.settings)
        with model.stats.not_counting():
            rollouts = model.generate(f"{agent.name} rollouts", requests, start)
        writing_seconds = time.monotonic() - started

        seat = replace(member.seat, rollouts=rollouts)
        loaded = model.engine.loaded()
        checkpoint = model.store.checkpoint(self.key)
        with atomic(self.folder) as scratch:
            history = fit_adapter(
                loaded,
                lambda: agent.objective(loaded, seat, self.labels.rows, self.settings),
                self.settings,
                scratch,
                checkpoint,
                start,
                report,
                self.stage,
                partial(held_out.metrics, loaded),
            )
            trained = Adapter(scratch, self.key)
            self._write_canary(trained)
            unforced = unforced_replies(member, agent, loaded, trained)
            if len(unforced):
                unforced.to_parquet(scratch / UNFORCED)
            manifest = self._manifest(history, writing_seconds)
            (scratch / CARD).write_text(model_card(manifest, agent.purpose), encoding="utf-8")
            write_manifest(scratch, manifest)

        checkpoint.unlink(missing_ok=True)
        model.stats.adapters_trained += 1
        timing = model.timing(agent.name, read=manifest.tokens, seconds=manifest.seconds)
        model.store.timings.add(timing)
        return TrainedAdapter(*open_adapter(self.folder))

    @property
    def facts(self) -> dict[str, Any]:
        """What it is trained with, for its manifest and its MLflow run."""
        engine = self.model.engine
        splits = self.member.splits
        about_labels = dict(self.settings.labels)
        if self.labels.summary:
            about_labels |= asdict(self.labels.summary)
        facts = recipe(self.agent, self.settings)
        facts["model"] = engine.identity.name
        facts["revision"] = engine.identity.revision
        facts["dtype"] = engine.dtype
        if engine.template:
            facts["chat_template_kwargs"] = engine.template
        facts["benchmarks"] = ", ".join(sorted({query.benchmark for query in splits.train}))
        facts["synthetic"] = splits.synthetic
        facts["training_rows"] = about_labels.pop("rows", len(splits.train))
        facts["grader.version"] = GRADER_VERSION
        if self.settings.reference:
            facts["reference"] = self.settings.reference
        for name, value in about_labels.items():
            facts[f"labels.{name}"] = round(value, 4)
        return facts

    def _manifest(self, history: list[dict[str, float]], writing_seconds: float) -> Manifest:
        trained_on = {topic_digest(topic) for topic in topics(self.member.splits.train)}
        if self.start:
            trained_on.update(self.start.manifest.topics)
        return Manifest(
            method=self.agent.name,
            model=self.model.identity.name,
            revision=self.model.identity.revision,
            prompt=self.settings.prompt,
            layers=self.settings.lora.layers,
            settings=self.facts,
            topics=sorted(trained_on),
            history=history,
            tokens=int(sum(metrics.get("tokens", 0) for metrics in history)),
            seconds=writing_seconds + sum(metrics["seconds"] for metrics in history),
        )

    def _write_canary(self, adapter: Adapter) -> None:
        """Stores one verdict, to detect an engine that drops LoRA layers.

        It is the least certain of a few, since that one moves most.
        """
        probes = []
        for query in _CANARY_QUERIES:
            for scenario in self.agent.signals.values():
                seat = replace(self.member.seat, adapter=adapter, scenario=scenario)
                calls = self.agent.calls(seat, query, "Answer: 7")
                probes += [call for call in calls if isinstance(call, Probe)]
        if not probes:  # An agent may ask for none.
            probes = [asked_if_able(query) for query in _CANARY_QUERIES]
        verdicts = in_order(self.model.engine.loaded().verdicts(probes, adapter))
        certainty = [abs(verdict.probability - 0.5) for verdict in verdicts]
        least = certainty.index(min(certainty))
        write_check(adapter.path, probes[least], verdicts[least])


def recipe(agent: Agent, settings: Settings) -> dict[str, Any]:
    """The settings that an adapter depends on, beyond its model and its labels."""
    values: dict[str, Any] = {
        "method": agent.name,
        "prompt": settings.prompt,
        "seed": settings.seed,
    }
    for name, value in settings.lora.recipe.items():
        values[f"lora.{name}"] = value
    for name, value in agent.options.items():
        values[f"agent.{agent.name}.{name}"] = value
    return values | agent.recipe(settings)


class HeldOutCurves:
    """A validation set: some calibration rows, and whether the base model answers each rightly.

    An agent that writes replies to find its confidence gets none, since that would be slow.
    """

    def __init__(self, member: PoolMember, agent: Agent, adapter: Adapter) -> None:
        self.agent = agent
        self.settings = member.settings
        scenario = agent.signals[agent.middle_signal]
        self.seat = replace(member.seat, adapter=adapter, scenario=scenario)
        self.queries: list[Query] = []
        if not (agent.reads_answer or agent.fits_linear_probe):
            rows = member.splits.calibration
            size = len(member.splits.train) // _TRAINING_ROWS_EACH
            size = min(max(size, _LEAST_ROWS), _MOST_ROWS)
            self.queries = rows[:: max(1, len(rows) // size)]
        self.calls: list[Any] = [agent.validated_calls(self.seat, q, None) for q in self.queries]
        if not all(isinstance(call, Probe) for calls in self.calls for call in calls):
            self.queries = []
        requests = [member.seat.request(query) for query in self.queries]
        replies = member.model.generate("base answers on held-out rows", requests)
        grades = member.model.grade([reply.text for reply in replies], self.queries)
        self.correct = np.array([right for _, right in grades])

    def metrics(self, model: "LoadedModel") -> dict[str, float]:
        """The loss and AUROC of the adapter that is attached to `model`."""
        if not self.queries:
            return {}
        probes = [call for calls in self.calls for call in calls]
        verdicts = iter(in_order(model.verdicts(probes)))
        confidences = []
        for query, calls in zip(self.queries, self.calls, strict=True):
            results = list(islice(verdicts, len(calls)))
            confidences.append(self.agent.validated_confidence(query, results))
        confidence = np.array(confidences)
        loss = self.agent.held_out_loss(self.seat, confidence, self.correct, self.settings)
        metrics = {"held_out_loss": loss}
        area = within_auroc(confidence, self.correct, [query.benchmark for query in self.queries])
        if not np.isnan(area):
            metrics["held_out_auroc"] = area
        return metrics


def unforced_replies(
    member: PoolMember, agent: Agent, model: "LoadedModel", adapter: Adapter
) -> pd.DataFrame:
    """What a trained agent writes when it is left to answer or reject. Empty for other kinds.

    A verdict compares just two tokens, so it cannot show that the agent would write either.
    """
    calibration = member.splits.calibration
    count = min(len(calibration), _UNFORCED_ROWS)
    queries = [calibration[place * len(calibration) // count] for place in range(count)]
    cases = []
    requests = []
    for query in queries:
        for scenario in agent.signals.values():
            seat = replace(member.seat, adapter=adapter, scenario=scenario)
            request = agent.unforced(seat, query)
            if request:
                cases.append((query, scenario.slug if scenario else ""))
                requests.append(request)
    if not requests:
        return pd.DataFrame()

    def write(asked: list[Request]) -> list[Reply]:
        return in_order(model.generate(asked, adapter))

    log.info("%s: writing %d unforced replies", member.name, len(requests))
    replies = with_follow_ups(requests, write(requests), write)
    return pd.DataFrame(
        {
            "query_id": query.id,
            "scenario": scenario,
            "response": reply.text,
            "follows_format": follows_format(reply.text, query, member.seat.style),
        }
        for (query, scenario), reply in zip(cases, replies, strict=True)
    )


def follows_format(response: str, query: Query, style: PromptStyle) -> bool:
    """Whether a reply is a rejection, or opens as a trained answer does and gives an answer."""
    if is_rejection(response):
        return True
    answer = extract_answer(response, query.kind, query.choices)
    return response.startswith(OPENERS[style]) and answer is not None
