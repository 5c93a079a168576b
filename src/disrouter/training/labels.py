"""How often a model answers each training query rightly."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pandas as pd

from disrouter.config import Settings
from disrouter.engines.stored import StoredModel
from disrouter.grading import Grade
from disrouter.grading.markers import reasoning_of
from disrouter.progress import log
from disrouter.tasks import prompts
from disrouter.types import PromptStyle, Query, Reply, Scenario

# Balancing a class rarer than this would only repeat a handful of examples.
RAREST_BALANCED_SHARE = 0.05


@dataclass(frozen=True)
class Label:
    """`targets` are the model's own right answers, rewritten to end in one form of answer line."""

    query: Query
    p: float
    targets: tuple[str, ...]

    def rejects(self, scenario: Scenario) -> bool:
        return self.p < round(1 - scenario.alpha, 9)


def label(model: StoredModel, queries: Sequence[Query], settings: Settings) -> list[Label]:
    count, style = settings.labels.samples, settings.prompt
    limit, heat = settings.generation.limit(style), settings.labels.temperature
    follow_up = settings.generation.follow_up_limit(style)
    greedy = [prompts.request(prompts.answering(q, style), q, limit, follow_up) for q in queries]

    def build() -> pd.DataFrame:
        requests = [
            replace(request, temperature=heat, seed=settings.seed, sample=sample)
            for request in greedy
            for sample in range(count)
        ]
        replies = model.generate("labelling", requests)
        grades = model.grade([r.text for r in replies], [q for q in queries for _ in range(count)])
        own = [slice(start, start + count) for start in range(0, len(replies), count)]
        rows = [
            _summary(q, replies[s], grades[s], style) for q, s in zip(queries, own, strict=True)
        ]
        return pd.DataFrame(rows, columns=["p", "targets", "alike"])

    table = model.graded(["labels", queries, greedy, count, heat, settings.seed], build, queries)
    if not model.engine.in_process and count > 1 and table["alike"].all():
        log.warning(
            "%s gave one reply to all of each query's samples, so its labels are all 0 or 1. "
            "Check that its server follows `temperature`.",
            model.name,
        )
    return list(map(Label, queries, table["p"].tolist(), map(tuple, table["targets"])))


def _summary(
    query: Query, samples: Sequence[Reply], grades: Sequence[Grade], style: PromptStyle
) -> tuple[float, list[str], bool]:
    right = [(reply, answer) for reply, (answer, ok) in zip(samples, grades, strict=True) if ok]
    whole = [(reply, answer) for reply, answer in right if not reply.cut] or right
    targets = [
        # Only the reply as it stands is known to satisfy a task's own grader.
        f"{prompts.OPENERS[style]} {reply.text}"
        if query.grader
        else prompts.target(reasoning_of(reply.text), str(answer), style)
        for reply, answer in whole
    ]
    return len(right) / len(samples), targets, len({reply.text for reply in samples}) == 1


def warn_if_lopsided(name: str, labels: Sequence[Label]) -> None:
    share = sum(label.p for label in labels) / len(labels)
    if not RAREST_BALANCED_SHARE <= share <= 1 - RAREST_BALANCED_SHARE:
        log.warning(
            "%s is almost always %s (%.1f%% of samples right). It is trained on its labels as "
            "they are, unbalanced, and will %s nearly everything.",
            name,
            "right" if share > 0.5 else "wrong",
            100 * share,
            "answer" if share > 0.5 else "reject",
        )
