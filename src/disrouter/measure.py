"""What a job's share of right answers is called in everything that a user reads."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd


@dataclass(frozen=True)
class Measure:
    """`accuracy` or, where a `reference` member's answers stood in for golds, `agreement`.

    The code says accuracy throughout. These methods reword our own text on its way out, and must
    not be given a user's.
    """

    name: str = "accuracy"

    @classmethod
    def of(cls, reference: str | None) -> "Measure":
        return cls("agreement") if reference else cls()

    def word(self, text: str) -> str:
        # What follows a dot, as in the column `share.NAME`, is a user's name.
        text = re.sub(r"(?<![\w.])(\w+_)?accuracy", rf"\1{self.name}", text)
        return re.sub(r"^Accuracy", self.name.capitalize(), text)

    def keys(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """For metrics, whose names end with ours after any slash."""
        parts = {name: name.rpartition("/") for name in values}
        return {"".join([*p[:2], self.word(p[2])]): values[name] for name, p in parts.items()}

    def columns(self, table: pd.DataFrame) -> pd.DataFrame:
        table = table.rename(columns=self.word)
        return table.replace({"measure": {"accuracy": self.name}})

    def restored(self, table: pd.DataFrame) -> pd.DataFrame:
        """The table that `columns` was given."""
        table = table.rename(columns=lambda n: n if "." in n else n.replace(self.name, "accuracy"))
        return table.replace({"measure": {self.name: "accuracy"}})


def worded_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A training's settings, whose `labels.accuracy` is agreement if it had a reference."""
    name = Measure.of(settings.get("reference")).name
    return {key.replace("labels.accuracy", f"labels.{name}"): own for key, own in settings.items()}
