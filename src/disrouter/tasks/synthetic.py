"""Generated tasks of graded difficulty, so that the demo and the tests need no data."""

from collections.abc import Callable
from functools import cache
from random import Random
from typing import Any

from disrouter.config import Data
from disrouter.grading import LETTERS
from disrouter.tasks.splits import topic, unit_hash
from disrouter.tasks.task import Rows, Task
from disrouter.types import Query

_ROWS_GENERATED = 3000
_EVALUATION_SHARE = 0.3
_WORKERS = [
    "baker", "farmer", "pilot", "nurse", "painter",
    "teacher", "sailor", "tailor", "doctor", "singer",
]  # fmt: skip
_TOWNS = [
    "Paris", "Madrid", "Oslo", "Cairo", "Lima", "Tokyo", "Dublin", "Vienna", "Sydney", "Boston",
]  # fmt: skip
_GOODS = [
    "pens", "cups", "books", "stamps", "coins", "apples", "shells", "cards", "marbles", "candles",
]  # fmt: skip
_CATEGORIES = {
    "an animal": ["goat", "horse", "tiger", "rabbit", "sheep", "camel", "wolf", "monkey"],
    "a fruit": ["pear", "mango", "lemon", "cherry", "banana", "peach", "plum", "melon"],
    "a tool": ["hammer", "wrench", "drill", "chisel", "shovel", "screwdriver", "saw", "rake"],
    "a piece of clothing": [
        "shirt", "jacket", "scarf", "sock", "skirt", "sweater", "glove", "coat",
    ],
    "a vehicle": ["truck", "bicycle", "tractor", "bus", "van", "scooter", "tram", "car"],
    "a musical instrument": [
        "violin", "flute", "drum", "piano", "trumpet", "guitar", "harp", "cello",
    ],
}  # fmt: skip


def _word_problem(rng: Random, level: int) -> dict[str, Any]:
    owner, other = rng.sample(_WORKERS, 2)
    good, extra = rng.sample(_GOODS, 2)
    counts = rng.sample(range(2, 30), 3)
    facts = [
        f"The {owner} has {counts[0]} {good}.",
        f"The {other} has {counts[1]} {extra}.",
        f"The {other} has {counts[2]} {good}.",
    ][: level + 1]
    if level == 3:
        question = f"How many {good} do they have together?"
        answer = counts[0] + counts[2]
    else:
        question = f"How many {good} does the {owner} have?"
        answer = counts[0]
    rng.shuffle(facts)
    story = " ".join(facts)
    return {"question": f"{story} {question}", "kind": "number", "golds": (str(answer),)}


def _option_question(rng: Random, level: int) -> dict[str, Any]:
    # The right option is the first of `things`.
    if level < 2:
        workers = rng.sample(_WORKERS, level + 1)
        things = rng.sample(_TOWNS, 4)
        facts = [
            f"The {worker} sells {rng.choice(_GOODS)} and lives in {town}."
            for worker, town in zip(workers, things, strict=False)
        ]
        context = " ".join(rng.sample(facts, len(facts)))
        question = f"Where does the {workers[0]} live?"
    else:
        categories = rng.sample(list(_CATEGORIES), 4)
        things = [rng.choice(_CATEGORIES[category]) for category in categories]
        question = f"Which one is {categories[0]}?"
        if level == 3:
            things[1:] = rng.sample(_CATEGORIES[categories[1]], 3)
            question = f"Which one is not {categories[1]}?"
        context = f"A picture shows these: {', '.join(rng.sample(things, 4))}."
    options = tuple(rng.sample(things, 4))
    golds = (LETTERS[options.index(things[0])],)
    return {
        "question": question,
        "kind": "choice",
        "golds": golds,
        "choices": options,
        "context": context,
    }


def _passage_question(rng: Random, level: int) -> dict[str, Any]:
    workers = rng.sample(_WORKERS, 4)
    towns = rng.sample(_TOWNS, 3)
    facts = [f"The {who} lives in {town}." for who, town in zip(workers, towns, strict=False)]
    question = f"Where does the {workers[0]} live?"
    answer = towns[0]
    if level == 1:
        question = f"Who lives in {towns[0]}?"
        answer = workers[0]
    if level == 2:
        facts[0] = f"The {workers[0]} left {towns[1]} for {towns[0]} last year."
    if level == 3:
        facts.append(f"The {workers[3]} shares a house with the {workers[0]}.")
        question = f"In which city does the {workers[3]} live?"
    rng.shuffle(facts)
    return {"question": question, "kind": "span", "golds": (answer,), "context": " ".join(facts)}


TASKS: dict[str, Callable[[Random, int], dict[str, Any]]] = {
    "synthetic_numbers": _word_problem,
    "synthetic_options": _option_question,
    "synthetic_passages": _passage_question,
}


@cache
def generate(name: str) -> tuple[list[Query], list[Query]]:
    """A task's training and evaluation rows. An id holds the row's level, from 0 to 3."""
    rng = Random(name)
    by_topic = {}
    for index in range(_ROWS_GENERATED):
        level = index % 4
        fields = TASKS[name](rng, level)
        query = Query(id=f"{name}/level{level}/{index}", benchmark=name, **fields)
        by_topic[topic(query)] = query
    train: list[Query] = []
    evaluation: list[Query] = []
    for text, query in by_topic.items():
        if unit_hash(text, 0, "test") < _EVALUATION_SHARE:
            evaluation.append(query)
        else:
            train.append(query)
    return train, evaluation


class SyntheticTask(Task):
    """The task for one of the generators in `TASKS`."""

    synthetic = True

    def read(self, data: Data) -> Rows:
        train, test = generate(self.name)
        return Rows(test, train, scored_split="synthetic")
