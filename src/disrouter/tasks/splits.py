"""Seeded, disjoint samples in which a larger size extends a smaller one."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from disrouter.support.hashing import derive_seed, digest
from disrouter.types import Query

CALIBRATION_SHARE = 0.25
# What a user's `split` column may say, and what it means.
SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "calibration": "calibration",
    "validation": "calibration",
    "valid": "calibration",
    "val": "calibration",
    "dev": "calibration",
    "test": "test",
    "eval": "test",
    "evaluation": "test",
}


@dataclass
class Splits:
    """A job's three disjoint sets of queries, over all of its benchmarks."""

    train: list[Query] = field(default_factory=list)
    calibration: list[Query] = field(default_factory=list)
    evaluation: list[Query] = field(default_factory=list)
    scored_split: dict[str, str] = field(default_factory=dict)  # By benchmark: the split's name.
    out_of_domain: set[str] = field(default_factory=set)  # Benchmarks with no rows to fit on.
    synthetic: bool = False
    shuffled: bool = False  # Whether some options are not in the order that their file has.

    def trains_routers(self, answered: int) -> bool:
        """Whether this many of the training rows will do for routers, or are too few."""
        return answered >= min(len(self.train), len(self.calibration))

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        return {
            "train": digest(self.train)[:12],
            "calibration": digest(self.calibration)[:12],
            "evaluation": digest(self.evaluation)[:12],
        }


@lru_cache(maxsize=1 << 16)
def stem(query: Query) -> str:
    """The words of the passage or, without one, of the question."""
    return " ".join(re.findall(r"\w+", (query.context or query.question).lower()))


def with_options(query: Query) -> str:
    """The stem and the options, sorted so that shuffling them gives the same text."""
    if query.context:
        return stem(query)
    options = sorted(choice.casefold() for choice in query.choices)
    return "\n".join([stem(query), *options])


def topic(query: Query) -> str:
    """The text by which duplicates are found: no two splits may share a topic."""
    if query.shares_stem:
        return with_options(query)
    return stem(query)


def topics(queries: Iterable[Query]) -> set[str]:
    """Each query's topic, and its stem with options, which may be its topic in another task."""
    found = set()
    for query in queries:
        found.add(topic(query))
        found.add(with_options(query))
    return found


def unit_hash(text: str, seed: int, purpose: str) -> float:
    """A hash of the text in [0, 1), so that a row's split does not depend on the other rows."""
    return derive_seed(purpose, seed, text) / 16**15


def sample(queries: Iterable[Query], size: int | None, seed: int) -> list[Query]:
    """The first `size` queries in an order that the seed fixes; all of them with None."""

    def rank(query: Query) -> str:
        return digest(seed, query.context, query.question, query.choices)

    return sorted(queries, key=rank)[:size]


def carve_calibration(queries: Iterable[Query], seed: int) -> tuple[list[Query], list[Query]]:
    """Divides training rows into training and calibration, a whole topic at a time."""
    train: list[Query] = []
    calibration: list[Query] = []
    for query in queries:
        if unit_hash(topic(query), seed, "calibration") < CALIBRATION_SHARE:
            calibration.append(query)
        else:
            train.append(query)
    return train, calibration


def without_topics(queries: Iterable[Query], others: Iterable[Query]) -> list[Query]:
    taken = topics(others)
    kept = []
    for query in queries:
        if topic(query) not in taken and with_options(query) not in taken:
            kept.append(query)
    return kept
