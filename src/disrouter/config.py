"""Typed, validated settings. conf/config.yaml holds their defaults."""

from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
    model_validator,
)

from disrouter.errors import InputError
from disrouter.support.credentials import DEFAULT_KEY_ENV, refuse_secrets, refuse_shared_key
from disrouter.support.member_names import read_costs
from disrouter.types import GROUPS, CostBy, Formula, Kind, PromptStyle

Count = Annotated[int, Field(gt=0, strict=True)]
Seed = Annotated[int, Field(ge=0, lt=2**32, strict=True)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False, strict=True)]
Cost = Annotated[float, Field(ge=0, allow_inf_nan=False, strict=True)]
# Rounded, since Hydra's range() yields values such as 0.30000000000000004.
Alpha = Annotated[float, Field(ge=0, le=1, strict=True), AfterValidator(lambda a: round(a, 9))]
# Names become parts of MLflow's metric names.
Name = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*$")]
Location = Annotated[Path, AfterValidator(Path.expanduser)]
Share = Annotated[float, Field(gt=0, le=1, strict=True)]

# A wheel holds conf/ inside the package, and a clone holds it at the top.
CONF_DIR = Path(__file__).parent / "conf"
if not CONF_DIR.is_dir():
    CONF_DIR = Path(__file__).parents[2] / "conf"

DEFAULT_KEEP = ("keep", 0.95)
STRICT = ConfigDict(extra="forbid")
PACKAGED_AGENTS = {
    "calibrated": {"_target_": "disrouter.agents.calibrated.CalibratedAgent"},
    "probe": {"_target_": "disrouter.agents.probe.ProbeAgent"},
    "early_exit": {"_target_": "disrouter.agents.early_exit.EarlyExitAgent"},
    "logprob": {"_target_": "disrouter.agents.logprob.LogprobAgent"},
    "sft": {"_target_": "disrouter.agents.paper.SftAgent"},
    "peek": {"_target_": "disrouter.agents.peek.PeekAgent"},
    "rl": {"_target_": "disrouter.agents.paper.RlAgent"},
    "self_check": {"_target_": "disrouter.agents.self_check.SelfCheckAgent"},
}
# Names that no agent may take: `needs`, the tables and the store's timings use them already.
_RESERVED_NAMES = {
    "train",
    "calibration",
    "questions",
    "responses",
    "confidence",
    "labels",
    "base",
    "control",
    "recorded",
    "replies",
    "verdicts",
}


def _distinct(values: list[Any]) -> list[Any]:
    if not values:
        raise ValueError("list at least one")
    for value, count in Counter(values).items():
        if count > 1:
            raise ValueError(f"{value} is listed twice")
    return values


def _not_one(repeats: int) -> int:
    if repeats == 1:
        raise ValueError("one refit has no spread. Give at least 2, or 0 for none")
    return repeats


def _as_list(value: Any) -> Any:
    if isinstance(value, list):
        return value
    return [value]


def _costs_from_text(value: Any) -> Any:
    """The command line passes `costs` as text if it has a name that cannot be a key in Hydra."""
    if not isinstance(value, str):
        return value
    entries = read_costs(value)
    if not entries:
        return value
    _distinct([name for name, _ in entries])
    return dict(entries)


def _with_packaged(given: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Merges a user's agents over the packaged ones, so that `_target_` need not be repeated."""
    merged = {}
    for name in PACKAGED_AGENTS | given:
        merged[name] = PACKAGED_AGENTS.get(name, {}) | given.get(name, {})
    for name in ("sft", "rl"):  # The config lists these as null, so that they need no "+".
        if merged[name].get("scenarios") is None:
            merged[name].pop("scenarios", None)
    return merged


Names = Annotated[list[Name], BeforeValidator(_as_list), AfterValidator(_distinct)]
Alphas = Annotated[list[Alpha], BeforeValidator(_as_list), AfterValidator(_distinct)]
Budgets = Annotated[list[Positive], BeforeValidator(_as_list), AfterValidator(_distinct)]
Shares = Annotated[list[Share], BeforeValidator(_as_list), AfterValidator(_distinct)]
Agents = Annotated[dict[Name, dict[str, Any]], AfterValidator(_with_packaged)]


class Section(BaseModel):
    """The base of all settings: immutable, and strict about unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class Server(Section):
    """An OpenAI-compatible server that runs a model."""

    url: str
    key_env: str = DEFAULT_KEY_ENV
    concurrency: Count = 8
    timeout: Positive = 120.0
    retries: Annotated[int, Field(ge=0, strict=True)] = 5
    # Fields for every request. One that is null is left out of them.
    extra: dict[str, Any] = {}
    # How a calibrated agent with no adapter and no weights finds its confidence.
    assess: Literal["learned", "prompt"] = "learned"

    @model_validator(mode="before")
    @classmethod
    def _url_alone(cls, value: Any) -> Any:
        if isinstance(value, str):
            return {"url": value}
        return value

    @model_validator(mode="after")
    def _holds_no_secret(self) -> Self:
        parts = urlsplit(self.url)
        if parts.scheme not in ("http", "https") or "@" in parts.netloc or parts.query:
            raise ValueError(
                f"write the address as http://host:port/v1, and put any key in ${self.key_env}"
            )
        return self


class Price(Section):
    """A model's price, in dollars for a million tokens."""

    input: Cost
    output: Cost

    def of(self, tokens_in: Any, tokens_out: Any) -> Any:
        return (self.input * tokens_in + self.output * tokens_out) / 1e6


class Member(Section):
    """One model of the pool, with its cost for a query."""

    model: str
    cost: Cost
    revision: str | None = None
    adapter: str | None = None
    server: Server | None = None
    parameters: Positive | None = None
    price: Price | None = None
    # For a served member: a model to train adapters on locally. True means `model`; False, none.
    weights: str | bool | None = None
    chat_template_kwargs: dict[str, Any] = {}
    # A log of its past replies, which a run reads in place of calling it. `model` names its rows.
    recorded: str | None = None

    @model_validator(mode="after")
    def _recorded_has_no_agent(self) -> Self:
        if self.recorded and (self.adapter or self.weights):
            raise ValueError("a `recorded` member has no agent. Remove its `adapter` and `weights`")
        return self

    @property
    def weights_here(self) -> str | None:
        """The model to load locally, if any. A served folder of safetensors counts by default."""
        if self.recorded:
            return None
        if not self.server:
            return self.model
        if self.weights is True:
            return self.model
        if self.weights is not None:
            return self.weights or None
        if self.adapter:
            return None
        if any(Path(self.model).expanduser().glob("*.safetensors")):
            return self.model
        return None


class JudgeSettings(Section):
    """The model that grades open-ended answers."""

    model: str | None = None
    revision: str | None = None
    server: Server | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def member(self) -> Member | None:
        if not self.model:
            return None
        return Member(cost=0, **dict(self))


class Pool(Section):
    """The models that may answer. `use` selects some of the `members`; unset, all are used."""

    name: Name
    members: Annotated[dict[Name, Member], Field(min_length=1)]
    use: Annotated[list[str], BeforeValidator(_as_list), AfterValidator(_distinct)] | None = None

    @property
    def chosen(self) -> dict[str, Member]:
        """The members in use, cheapest first."""
        names = list(self.members)
        if self.use:
            names = [name for name in names if name in self.use]
        names.sort(key=lambda name: self.members[name].cost)
        return {name: self.members[name] for name in names}

    @property
    def label(self) -> str:
        return f"{self.name}:{'+'.join(self.chosen)}"


class Data(Section):
    """Where the rows come from, and how many of each benchmark. A size of None means all."""

    root: Location | None
    file: Location | None
    seed: Seed
    train_size: Annotated[int, Field(ge=0, strict=True)] | None
    calibration_size: Count | None
    eval_size: Count | None
    forced_size: Count | None = None  # Evaluation rows on which an sft or rl agent may not reject.


def _integer_as_text(value: Any) -> Any:
    """A name such as 2024 is an integer by the time that Hydra has read it."""
    if type(value) is int:
        return str(value)
    return value


def _by_split(value: Any) -> Any:
    """Puts a file or list of files that names no split under the key `any`."""
    if isinstance(value, dict):
        return value
    return {"any": value}


def _by_style(value: Any) -> Any:
    """Gives an instruction that names no prompt style to every style."""
    if isinstance(value, dict):
        return value
    return dict.fromkeys(get_args(PromptStyle), value)


Split = Literal["train", "calibration", "test"]
Role = Literal["question", "answer", "choices", "context", "split", "id", "benchmark"]
Text = Annotated[str, BeforeValidator(_integer_as_text)]
Texts = Annotated[list[Text], BeforeValidator(_as_list)]
Locations = Annotated[list[Location], BeforeValidator(_as_list)]
Costs = Annotated[
    dict[Annotated[str, BeforeValidator(str)], Cost], BeforeValidator(_costs_from_text)
]


class TaskSettings(Section):
    """A user's own task, or changes to a built-in one. docs/data.md explains the fields."""

    file: Annotated[dict[Split | Literal["any"], Locations], BeforeValidator(_by_split)] = {}
    hub: Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*(/\w[\w.-]*)?$")] | None = None
    subset: Text | None = None
    revision: Text | None = None
    splits: dict[Split, Text] = {}
    columns: dict[Role, Texts | None] = {}
    answer_as: Literal["text", "index0", "index1"] | None = None
    kind: Kind | None = None
    instruction: Annotated[dict[PromptStyle, str], BeforeValidator(_by_style)] = {}
    system: str = ""
    grader: str = ""
    domain: Literal["in", "out"] | None = None

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, value: Any) -> Any:
        if type(value) is not dict:
            return value
        return {name: setting for name, setting in value.items() if setting is not None}

    @model_validator(mode="after")
    def _is_file_or_hub(self) -> Self:
        if self.file and self.hub:
            raise ValueError("give `file` or `hub`, not both")
        hub_fields = self.model_fields_set & {"subset", "revision", "splits"}
        if hub_fields and not self.hub:
            raise ValueError(f"`{min(hub_fields)}` goes with `hub`. Remove it")
        return self


class Generation(Section):
    """The token limits of replies, for chain-of-thought and direct prompts."""

    max_new_tokens: Count
    direct_max_new_tokens: Count
    follow_up: bool = False  # Whether a chain of thought with no answer is asked for one.
    follow_up_tokens: Count = 16

    def follow_up_limit(self, style: PromptStyle) -> int:
        """The tokens allowed for a follow-up; 0 for a direct reply, which is its own answer."""
        if self.follow_up and style == "cot":
            return self.follow_up_tokens
        return 0

    def limit(self, style: PromptStyle) -> int:
        if style == "direct":
            return self.direct_max_new_tokens
        return self.max_new_tokens


class LabelSettings(Section):
    """The sampling of answers to each training question. The share right is its label."""

    samples: Count
    temperature: Positive


class Lora(Section):
    """The shape of the LoRA adapters. The last three are PEFT's; unset, `alpha` is 2 × `rank`."""

    rank: Count
    layers: Literal["all", "decoder"]
    target_modules: Annotated[list[str], AfterValidator(_distinct)] | str | None = None
    alpha: Positive | None = None
    dropout: Annotated[float, Field(ge=0, lt=1, strict=True)] = 0.0

    @property
    def recipe(self) -> dict[str, Any]:
        """What an adapter's key holds. Defaults are left out, so older adapters keep their keys."""
        values = self.model_dump(exclude_defaults=True)
        if self.alpha == 2 * self.rank:
            del values["alpha"]
        return values


class Schedule(Section):
    """The optimiser settings that every training method has."""

    learning_rate: Positive
    batch_size: Count


class SftSettings(Schedule):
    """The settings of the paper's supervised fine-tuning."""

    examples: Count


class RlSettings(Schedule):
    """The settings of the paper's reinforcement learning, which starts from the SFT adapter."""

    examples: Count
    rollouts: Annotated[int, Field(ge=2, strict=True)] | None  # None for the exact policy gradient.
    kl: Cost  # The weight of the KL penalty towards the SFT policy.


class CalibratedSettings(Schedule):
    """The settings for training the calibrated agent."""

    epochs: Count


class Training(Section):
    """The settings of the training loop, whatever the method."""

    checkpoint_every: Count
    gradient_checkpointing: bool | None


class EngineSettings(Section):
    """The device, precision, limits and back end with which local models run."""

    device: Literal["auto", "cpu", "cuda"]
    dtype: Literal["auto", "float32", "bfloat16", "float16"]
    max_prompt_tokens: Count | None
    batch_tokens: Count | None
    backend: Literal["transformers", "vllm"] = "transformers"
    vllm: dict[str, Any] = {}


class StoreSettings(Section):
    """The store's folder, and whether it caches an encoder's output."""

    dir: Location
    encoder_states: bool


class Tracking(Section):
    """The MLflow store and experiment that runs are logged to."""

    uri: str | None
    experiment: Annotated[str, StringConstraints(min_length=1)] | None
    child_metrics: Literal["all", "overall"] = "all"


class Settings(Section):
    """The whole configuration of one job. docs/configuration.md explains every key."""

    pool: Pool
    alpha: Alphas
    budget: Budgets | None = None
    keep: Shares | None = None
    target_confidence: Annotated[float, Field(ge=0.5, lt=1)] = 0.9
    safeguard: bool = True
    fit_repeats: Annotated[int, Field(ge=0, le=1000, strict=True), AfterValidator(_not_one)] = 8
    cost_by: CostBy = "fixed"
    member_worth: bool = True
    utility: Formula
    prompt: PromptStyle
    routers: Names
    objective: Name | None = None
    reference: Name | None = None
    rule: Literal["fitted", "local"]
    gamma: Positive
    benchmarks: Annotated[list[Name], BeforeValidator(_as_list)] | None
    seed: Seed
    data: Data
    generation: Generation
    labels: LabelSettings
    lora: Lora
    sft: SftSettings
    rl: RlSettings
    calibrated: CalibratedSettings
    training: Training
    control: bool
    engine: EngineSettings
    store: StoreSettings
    tracking: Tracking
    scorer: dict[str, Any]
    router: dict[Name, dict[str, Any]]
    agent: Agents = PACKAGED_AGENTS
    task: dict[Name, TaskSettings] = {}
    judge: JudgeSettings = JudgeSettings()
    launch: str
    # For `train`.
    model: str | None
    revision: str | None
    server: Server | None
    method: str
    chat_template_kwargs: dict[str, Any] | None = None
    # For `replay`.
    table: Location | None
    costs: Costs | None
    out_of_domain: Texts | None = None
    # For a recorded member too.
    lm_eval_filter: Texts | None = None
    # For `mirror`.
    dir: Location | None = None

    @model_validator(mode="before")
    @classmethod
    def _costs_from_the_table(cls, values: dict[str, Any]) -> dict[str, Any]:
        """A replay with no `costs` has no fixed ones, so it takes the table's dollars."""
        is_unpriced = values.get("table") and not values.get("costs")
        is_fixed = values.get("cost_by", "fixed") == "fixed"
        if is_unpriced and is_fixed:
            return values | {"cost_by": "dollars"}
        return values

    @model_validator(mode="before")
    @classmethod
    def _holds_no_secret(cls, values: Any) -> Any:
        refuse_secrets(values)  # First, since other errors quote the values.
        return values

    @model_validator(mode="after")
    def _shares_no_key(self) -> Self:
        refuse_shared_key(self.servers)
        return self

    @property
    def servers(self) -> dict[str, Server]:
        """Every server that the settings name, in use or not."""
        named = {name: member.server for name, member in self.pool.members.items()}
        named["judge.server"] = self.judge.server
        named["the labelling server"] = self.server
        return {name: server for name, server in named.items() if server}

    @model_validator(mode="after")
    def _names_exist(self) -> Self:
        # A replay with no `costs` takes its members from the table, which is not read yet.
        if self.costs or not self.table:
            for name in self.pool.use or []:
                _require_one_of("pool.use", name, self.costs or self.pool.members)

        known_routers = list(self.router)
        for agent in self.agent:
            if f"disrouter_{agent}" not in known_routers:
                known_routers.append(f"disrouter_{agent}")
        for name in self.routers:
            _require_one_of("routers", name, known_routers)

        if self.objective is not None:
            _require_one_of("objective", self.objective, self.routers)
        if self.reference is not None and not self.table:
            _require_one_of("reference", self.reference, self.pool.members)
        _require_one_of("method", self.method, self.agent)

        reserved = _RESERVED_NAMES.intersection(self.agent)
        reserved |= set(GROUPS).intersection(self.task)
        if reserved:
            raise ValueError(
                f"{min(reserved)!r} has a meaning of its own here. Choose another name"
            )
        return self

    @property
    def targets(self) -> list[tuple[str, float]]:
        """Each `budget` and `keep`, as a key and a value.

        A run with a `reference` always has one, since agreement flatters it and so misleads α.
        """
        targets = [("budget", value) for value in self.budget or []]
        targets += [("keep", value) for value in self.keep or []]
        if self.reference and not targets:
            return [DEFAULT_KEEP]
        return targets

    def router_spec(self, name: str) -> dict[str, Any]:
        """Hydra's spec for a router. For `disrouter_AGENT`, the default is that agent's cascade."""
        given = self.router.get(name, {})
        method = name.removeprefix("disrouter_")
        if "_target_" in given or method not in self.agent:
            return given
        cascade = {
            "_target_": "disrouter.routers.self_routing.SelfRouter",
            "method": method,
            "rule": self.rule,
            "gamma": self.gamma,
        }
        return cascade | given


def _require_one_of(key: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise ValueError(f"{key} names {name!r}; choose from {', '.join(known)}")


def validate(values: Mapping[str, Any]) -> Settings:
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        raise InputError(describe_problems(error)) from None


def describe_problems(error: ValidationError, prefix: str = "") -> str:
    return "\n".join(_describe(problem, prefix) for problem in error.errors())


def _describe(problem: Mapping[str, Any], prefix: str) -> str:
    key = prefix + ".".join(str(part) for part in problem["loc"] if not isinstance(part, int))
    if problem["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return f"{key} is not a setting. See docs/configuration.md for the keys."
    if problem["type"] == "missing":
        return f"{key} is missing. Give it a value."
    if problem["type"] == "value_error":
        message = str(problem["ctx"]["error"]).removesuffix(".")
        # A problem with the settings as a whole has no key.
        return f"{key}: {message}.".removeprefix(": ")
    if "server" in problem["loc"]:  # The value may be a key in the wrong place.
        return f"{key}: {problem['msg']}."
    return f"{key}={problem['input']!r}: {problem['msg']}."
