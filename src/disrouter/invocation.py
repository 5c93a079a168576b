"""How a job was asked for: its command, its config and its place in a sweep."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Invocation:
    """What Hydra knows of a job, beside its settings."""

    verb: str
    overrides: Sequence[str] = ()
    # The config with every value resolved, and its keys that refer to others, as `${gamma}` does.
    config: Mapping[str, Any] = field(default_factory=dict)
    links: Mapping[str, str] = field(default_factory=dict)
    from_run: str | None = None
    # When the command was given, in nanoseconds. It tells two uses of one `launch` name apart.
    started: int = 0
    # Its number in a sweep, and the jobs that the sweep has, or 0 if a tuner decides that.
    number: int | None = None
    jobs: int = 0
    # The keys that tell this job from the others of its sweep, with its values for them.
    swept: Mapping[str, str] = field(default_factory=dict)

    @property
    def in_sweep(self) -> bool:
        return self.number is not None

    def differences(self, without: Sequence[str] = ()) -> list[str]:
        """The swept values for a run's name. A key is cut to its last part, if that is unique."""
        last = {key: key.rpartition(".")[2] for key in self.swept}
        uses = Counter(last.values())
        return [
            f"{last[key] if uses[last[key]] == 1 else key}={_brief(value)}"
            for key, value in self.swept.items()
            if key not in without
        ]


def _brief(value: str) -> str:
    """A tuner's numbers have many more digits than a name needs."""
    return f"{float(value):.4g}" if re.fullmatch(r"-?\d+\.\d{10,}(e-\d+)?", value) else value


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")
