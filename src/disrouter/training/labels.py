"""How often a model answers each training query rightly, and the examples drawn from that."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random

import pandas as pd

from disrouter.agents import prompts
from disrouter.agents.model import StoredModel
from disrouter.config import Settings
from disrouter.grading import grade
from disrouter.grading.markers import reasoning_of
from disrouter.progress import log
from disrouter.types import PromptStyle, Query, Reply

# Balancing a class rarer than this would only repeat a handful of examples.
RAREST_BALANCED_SHARE = 0.05


@dataclass(frozen=True)
class Label:
    """`targets` are the model's own right answers, rewritten to end in one form of answer line."""

    query: Query
    p: float
    targets: tuple[str, ...]

    def rejects(self, scenario: prompts.Scenario) -> bool:
        return self.p < round(1 - scenario.alpha, 9)


def label(model: StoredModel, queries: Sequence[Query], settings: Settings) -> list[Label]:
    count, style = settings.labels.samples, settings.prompt
    limit, heat = settings.generation.limit(style), settings.labels.temperature
    greedy = [prompts.request(prompts.answering(query, style), query, limit) for query in queries]

    def build() -> pd.DataFrame:
        requests = [
            replace(request, temperature=heat, seed=settings.seed, sample=sample)
            for request in greedy
            for sample in range(count)
        ]
        replies = model.generate("labelling", requests)
        samples = [replies[start : start + count] for start in range(0, len(replies), count)]
        rows = [_summary(query, own, style) for query, own in zip(queries, samples, strict=True)]
        return pd.DataFrame(rows, columns=["p", "targets", "alike"])

    table = model.graded(["labels", queries, greedy, count, heat, settings.seed], build)
    if model.member.server and count > 1 and table["alike"].all():
        log.warning(
            "%s gave one reply to all of each query's samples, so its labels are all 0 or 1. "
            "Check that its server follows `temperature`.",
            model.name,
        )
    return list(map(Label, queries, table["p"].tolist(), map(tuple, table["targets"])))


def _summary(
    query: Query, samples: Sequence[Reply], style: PromptStyle
) -> tuple[float, list[str], bool]:
    graded = [(reply, *grade(reply.text, query)) for reply in samples]
    right = [(reply, answer) for reply, answer, correct in graded if correct]
    whole = [(reply, answer) for reply, answer in right if not reply.cut] or right
    targets = [prompts.target(reasoning_of(r.text), str(answer), style) for r, answer in whole]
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


def balanced(
    labels: Sequence[Label], size: int, rng: Random
) -> list[tuple[Label, prompts.Scenario]]:
    """Answers and rejections one to one over all scenarios together; within each would blunt α."""
    pairs = [(label, scenario) for label in labels for scenario in prompts.SCENARIOS]
    rejections = [(label, scenario) for label, scenario in pairs if label.rejects(scenario)]
    answers = [(label, scenario) for label, scenario in pairs if not label.rejects(scenario)]
    if min(len(rejections), len(answers)) < RAREST_BALANCED_SHARE * len(pairs):
        log.info(
            "Too few %s to balance", "answers" if len(rejections) > len(answers) else "rejections"
        )
        return _draw(pairs, size, rng)
    drawn = _draw(answers, size // 2, rng) + _draw(rejections, size - size // 2, rng)
    return rng.sample(drawn, size)


def natural_weights(
    labels: Sequence[Label], drawn: Sequence[tuple[Label, prompts.Scenario]]
) -> list[float]:
    """For each drawn example, what restores answers and rejections to their shares in `labels`."""
    natural = Counter(label.rejects(s) for label in labels for s in prompts.SCENARIOS)
    sides = [label.rejects(scenario) for label, scenario in drawn]
    counts = Counter(sides)
    return [natural[side] / natural.total() * len(sides) / counts[side] for side in sides]


def _draw(
    pairs: list[tuple[Label, prompts.Scenario]], size: int, rng: Random
) -> list[tuple[Label, prompts.Scenario]]:
    """Uses every pair once before any is repeated."""
    rounds = size // len(pairs) + 1
    return [pair for _ in range(rounds) for pair in rng.sample(pairs, len(pairs))][:size]
