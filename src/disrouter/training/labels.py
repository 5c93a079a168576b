"""How often a model answers each training query rightly."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import pandas as pd

from disrouter.config import Settings
from disrouter.engines.cached import CachedModel
from disrouter.engines.executor import is_placeholder
from disrouter.engines.sampling_check import check_it_samples
from disrouter.grading import Grade, answer_kind
from disrouter.grading.markers import OPENERS, reasoning_of
from disrouter.tasks import prompts
from disrouter.types import PromptStyle, Query, Reply, Scenario

# Balancing a class rarer than this would only repeat a handful of examples.
RAREST_BALANCED_SHARE = 0.05
# A class that rare can still be learned from this many rows of it.
_LEAST_RARE_ROWS = 10


@dataclass(frozen=True)
class Label:
    """A training query, with the share `p` of the model's sampled answers that were right.

    `targets` are those right answers, rewritten to end in one form of answer line.
    """

    query: Query
    p: float
    targets: tuple[str, ...]

    def rejects(self, scenario: Scenario) -> bool:
        return self.p < round(1 - scenario.alpha, 9)


@dataclass(frozen=True)
class LabelSummary:
    """What a model's labels look like. All but `rows` and `deviation` are shares."""

    rows: int
    accuracy: float
    # The standard deviation of p, and the queries with p = 0, in between, and with p = 1.
    deviation: float
    never_right: float
    sometimes_right: float
    always_right: float
    # Of the sampled replies.
    unreadable: float
    cut: float

    def __str__(self) -> str:
        return (
            f"accuracy {self.accuracy:.1%} on {self.rows:,} training rows. Spread of labels: "
            f"{self.never_right:.0%} never right, {self.sometimes_right:.0%} sometimes, "
            f"{self.always_right:.0%} always (deviation {self.deviation:.2f}). "
            f"Replies: {self.unreadable:.1%} unreadable, {self.cut:.1%} cut."
        )

    @property
    def problem(self) -> str | None:
        """Why these labels can teach a model nothing about its limits, and what to change."""
        rarer = min(self.accuracy, 1 - self.accuracy)
        lopsided = rarer < RAREST_BALANCED_SHARE and rarer * self.rows < _LEAST_RARE_ROWS
        if not lopsided and self.deviation > 1e-9:
            return None
        if not lopsided:
            return "every row has the same label. Raise data.train_size, or add a benchmark."
        if self.accuracy > 0.5:
            return "it is almost always right. Add harder questions, or make it the last member."
        if self.cut > 0.5:
            return (
                f"{self.cut:.0%} of its replies are cut. Raise generation.max_new_tokens, or with "
                "prompt=direct generation.direct_max_new_tokens."
            )
        if self.unreadable > 0.5:
            return (
                f"{self.unreadable:.0%} of its replies hold no readable answer. Use an "
                "instruction-tuned model, another `prompt`, or another task.NAME.instruction."
            )
        return (
            "it is almost always wrong. Add easier questions, raise data.train_size, or use a "
            "stronger model; and check that the gold answers are right."
        )


def sample_labels(
    model: CachedModel, queries: Sequence[Query], settings: Settings
) -> tuple[list[Label], LabelSummary | None]:
    """Samples and grades answers to each query. A dry run that lacks some gets no summary."""
    style = settings.prompt
    count = settings.labels.samples
    temperature = settings.labels.temperature
    limit = settings.generation.limit(style)
    follow_up = settings.generation.follow_up_limit(style)
    greedy = []
    for query in queries:
        prompt = prompts.answering(query, style)
        greedy.append(prompts.request(prompt, query, limit, follow_up))

    def build() -> pd.DataFrame:
        requests = []
        asked = []
        for query, request in zip(queries, greedy, strict=True):
            drawn = replace(request, temperature=temperature, seed=settings.seed)
            for sample in range(count):
                requests.append(replace(drawn, sample=sample))
                asked.append(query)
        check_it_samples(model, requests, count)
        replies = model.generate("labelling", requests)
        grades = model.grade([reply.text for reply in replies], asked)
        rows = []
        for index, query in enumerate(queries):
            samples = slice(index * count, (index + 1) * count)
            rows.append(_row(query, replies[samples], grades[samples], style))
        return pd.DataFrame(rows)

    parts = ["labels", queries, greedy, count, temperature, settings.seed]
    table = model.cached_table(parts, build, queries)
    labels = []
    for query, p, targets in zip(queries, table["p"].tolist(), table["targets"], strict=True):
        labels.append(Label(query, p, tuple(targets)))
    if table["placeholder"].any():
        return labels, None
    return labels, _summary(table)


def _summary(table: pd.DataFrame) -> LabelSummary:
    p = table["p"]
    return LabelSummary(
        rows=len(p),
        accuracy=float(p.mean()),
        deviation=float(p.std(ddof=0)),
        never_right=float((p == 0).mean()),
        sometimes_right=float(p.between(0, 1, "neither").mean()),
        always_right=float((p == 1).mean()),
        unreadable=float(table["unreadable"].mean()),
        cut=float(table["cut"].mean()),
    )


def _row(
    query: Query, samples: Sequence[Reply], grades: Sequence[Grade], style: PromptStyle
) -> dict[str, object]:
    """One query's row in the table of labels."""
    right = []
    for reply, (answer, is_right) in zip(samples, grades, strict=True):
        if is_right:
            right.append((reply, answer))
    # A reply that was cut off is imitated only if there is no other.
    imitated = [(reply, answer) for reply, answer in right if not reply.cut] or right
    return {
        "p": len(right) / len(samples),
        "targets": [_training_target(query, reply, answer, style) for reply, answer in imitated],
        "unreadable": fmean(answer is None and not is_right for answer, is_right in grades),
        "cut": fmean(reply.cut for reply in samples),
        "placeholder": any(map(is_placeholder, samples)),
    }


def _training_target(query: Query, reply: Reply, answer: str | None, style: PromptStyle) -> str:
    if query.grader:  # Only the reply as it stands is known to satisfy a user's grader.
        return f"{OPENERS[style]} {reply.text}"
    return answer_kind(query.kind).training_target(reasoning_of(reply.text), str(answer), style)
