"""Pools of real models, from tables of outcomes that others recorded."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from disrouter.cli.composition import compose
from disrouter.evaluation.analysis import Analysis
from disrouter.evaluation.fitted_routers import FittedRouters
from disrouter.metrics.resampling import hold_out
from disrouter.outcomes.assemble import Division, assemble
from disrouter.outcomes.evidence import Answers, Evidence
from disrouter.outcomes.replay import ReplayTable
from disrouter.routers import Context, Signal
from disrouter.store import Store

COSTS = {2: [0.1, 0.9], 3: [0.1, 0.4, 0.9], 4: [0.1, 0.3, 0.6, 0.9], 5: [0.1, 0.2, 0.4, 0.7, 0.9]}
FIVE = {
    "mixed5": ("options_twelve_models", "yi-6b solar-10.7b yi-34b mixtral-8x7b gpt-4-turbo"),
    "mixed4": ("options_twelve_models", "llama2-7b llama2-13b yi-34b gpt-4-turbo"),
    "llama2": ("options_twelve_models", "llama2-7b llama2-13b llama2-70b"),
    "yi": ("options_twelve_models", "yi-6b yi-34b"),
    "llama3": ("nine_models", "llama3.2-1b llama3.2-3b llama3.1-8b llama3.1-70b llama3.1-405b"),
}
# These played no part in the design of any router.
FRESH = {
    "qwen": ("qwen25_four_models", "qwen2.5-3b qwen2.5-7b qwen2.5-32b qwen2.5-72b"),
    "gpt4o": ("nine_models", "llama3.1-8b gpt-4o-mini qwen2.5-72b-instruct gpt-4o"),
    "falcon": ("options_twelve_models", "falcon-40b gpt-3.5-turbo gpt-4-turbo"),
    "mmlu_pro": (
        "mmlu_pro_thirteen_models",
        "Phi-3-mini-4k-instruct Llama-3.1-8B-Instruct Qwen1.5-72B-Chat Llama-3.1-70B-Instruct",
    ),
}
# With a peek before a chain of thought.
PEEK = {
    "two": ("mmlu_seven_models_cot", "llama3.1-8b gpt-4o"),
    "gemma": ("mmlu_seven_models_cot", "mistral-7b gemma2-9b gpt-4o"),
    "mini": ("mmlu_seven_models_cot", "llama3.1-8b gpt-4o-mini gpt-4o"),
    "five": ("mmlu_seven_models_cot", "mistral-7b llama3.1-8b gemma2-9b gpt-4o-mini gpt-4o"),
}


def costs_of(members):
    return dict(zip(members.split(), COSTS[len(members.split())], strict=True))


class Pool:
    """A pool's `rows`, on the benchmarks that its table scores, to be split in many ways."""

    def __init__(self, folder, name, overrides=(), train_only=False):
        stem, members = (FIVE | FRESH | PEEK)[name]
        table = ReplayTable(Path(folder, f"{stem}.parquet"), costs_of(members))
        self.name, self.settings = name, compose(overrides, "replay")
        needs = {"confidence"}
        self._recorded = own = table.evidence(0, needs)
        every = np.arange(len(table.ids))
        whole = Division(every, every, every, table.groups, table.ids)
        rows = assemble(table, whole, needs, None, name, {}).evaluation
        rows = own.train if train_only else rows
        self.rows = rows.take(np.flatnonzero(~rows.benchmarks.isin(own.unscored)))
        self.context = Context(Store(self.settings.store.dir), self.settings.seed)

    def recorded(self):
        return self._recorded.train, self._recorded.evaluation

    def split(self, size, seed, most_scored=3000):
        fit, rest = hold_out(self.rows.groups, size / len(self.rows), [size, seed])
        return self.rows.take(fit), self.rows.take(rest[:most_scored])

    def analysis(self, split, routers, confidence="charged"):
        """A recorded confidence came with its answer, so it is `charged`. It may be `free`, as if
        it had come first, and then the last member has none, as in a run. Or there is `none`."""
        fit, scored = (_with_confidence(rows, confidence) for rows in split)
        answers = Answers([pd.DataFrame({"correct": column}) for column in scored.correct.T])
        ids = pd.Series(np.arange(len(scored)))
        evidence = Evidence(self.name, fit, fit, scored, ids, {"base": answers}, set(), {})
        evidence.passages = pd.Series(scored.groups)
        return Analysis(FittedRouters(routers, evidence, self.settings, self.context))


def _with_confidence(rows, kind):
    if kind == "free":
        values = rows.signals["confidence"].values.copy()
        values[:, -1] = np.nan
        return replace(rows, signals={"confidence": Signal(values)})
    return rows if kind == "charged" else replace(rows, signals={})
