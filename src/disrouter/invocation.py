"""How a job was asked for: its verb, the settings that the verb reads, and its place in a sweep."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

_LONGEST_KEY = 8

# The settings that each verb reads.
_ROUTING = (
    "alpha budget keep target_confidence safeguard fit_repeats cost_by member_worth utility "
    "routers objective rule gamma router scorer pool.use"
)
_ANY_JOB = "seed data.seed engine.device engine.dtype store.dir tracking launch lm_eval_filter"
_AGENTS = (
    "prompt benchmarks task judge agent control gamma data generation labels lora sft rl "
    "calibrated reference training engine store"
)
_RUN = f"{_ROUTING} {_ANY_JOB} {_AGENTS} pool"
_READ = {
    "run": _RUN,
    "plan": _RUN,
    "mirror": f"{_RUN} dir",
    "train": f"{_ANY_JOB} {_AGENTS} pool.name pool.members model revision server method "
    "chat_template_kwargs",
    "replay": f"{_ROUTING} {_ANY_JOB} table costs out_of_domain task",
}
# Keys that belong to one verb. Giving them to another is an error, not just a warning.
KEYS_OF_ONE_VERB = {
    "train": ("model", "revision", "server", "chat_template_kwargs"),
    "replay": ("table", "costs", "out_of_domain"),
    "mirror": ("dir",),
}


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

    def run_name(self) -> str:
        """Its differences, after a short form, since MLflow's list shows about 15 characters."""
        words = self.differences()
        # Numbers go first, since a list of names may fill the column.
        short = " ".join(sorted(map(_shortened, words), key=lambda word: "=" not in word))
        return short if sorted(short.split()) == sorted(words) else f"{short} ({' '.join(words)})"


def _shortened(word: str) -> str:
    """learning_rate=0.1 becomes lr=0.1, and use=[llama-1b,llama-8b] becomes 1b+8b."""
    key, _, value = word.partition("=")
    if len(key) > _LONGEST_KEY:
        key = "".join(part[:1] for part in re.split(r"[._]", key))
    items = "+".join(map(_telling_part, value.strip("[]").split(",")))
    is_names = re.search(r"[a-df-z]", items) and items not in ("true", "false", "null")
    return items if is_names else f"{key}={items}"


def _telling_part(name: str) -> str:
    """A model's size, or else what ends its name. A number stays whole."""
    size = re.search(r"(?<=-)[\d.]+[bm]\b", name, re.IGNORECASE)
    return size[0] if size else re.split(r"/|-(?=[a-zA-Z])|disrouter_", name.rstrip("/"))[-1]


def _brief(value: str) -> str:
    """A tuner's numbers have many more digits than a name needs."""
    return f"{float(value):.4g}" if re.fullmatch(r"-?\d+\.\d{10,}(e-\d+)?", value) else value


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def reads(verb: str, key: str) -> bool:
    """Whether the verb reads this key, or any key under it."""
    for read in _READ[verb].split():
        if f"{key}.".startswith(f"{read}.") or read.startswith(f"{key}."):
            return True
    return False
