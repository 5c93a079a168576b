"""FORC for several pools of one table: its encoder is tuned once, on all of their members."""

from dataclasses import field
from pathlib import Path

from pydantic.dataclasses import dataclass

from disrouter.config import STRICT
from disrouter.outcomes.replay import ReplayTable
from disrouter.routers import Routes
from disrouter.routers.baselines.forc import Forc
from disrouter.routers.baselines.scorer import Scorer
from disrouter.routers.baselines.tuning import questions


@dataclass(config=STRICT)
class SharedForc(Forc):
    """`table` is the one being replayed, and must have a `split` column."""

    table: str = ""
    members: list[str] = field(default_factory=list)

    def fit(self, train, calibration, context):
        super().fit(train, calibration, context)
        whole = ReplayTable(Path(self.table), None, self.members).evidence(0, set(self.needs))
        shared = Forc(self.scorer)
        shared.fit(whole.train, whole.calibration, context)
        rows = shared.train
        if questions(rows) != questions(self.train):
            raise ValueError(f"{self.table} does not have this job's training rows.")
        self.columns = [rows.models.index(name) for name in train.models]
        self.shared = Scorer(self.scorer, context, questions(rows), rows.targets, "forc")

    def route(self, queries, weights):
        held_out, _ = self.shared.score(questions(self.calibration))
        predicted, compute = self.shared.score(questions(queries))
        chosen = self.tuned(held_out[:, self.columns], weights).choose(predicted[:, self.columns])
        return Routes.direct(chosen, len(queries.models), compute)
