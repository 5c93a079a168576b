"""Typed, validated settings. conf/config.yaml holds their defaults."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self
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
from disrouter.types import Formula, Method, PromptStyle

Count = Annotated[int, Field(gt=0, strict=True)]
Seed = Annotated[int, Field(ge=0, lt=2**32, strict=True)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False, strict=True)]
Cost = Annotated[float, Field(ge=0, allow_inf_nan=False, strict=True)]
# Rounded, since Hydra's range() yields values such as 0.30000000000000004.
Alpha = Annotated[float, Field(ge=0, le=1, strict=True), AfterValidator(lambda a: round(a, 9))]
# Names become parts of MLflow's metric names.
Name = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*$")]
Location = Annotated[Path, AfterValidator(Path.expanduser)]
STRICT = ConfigDict(extra="forbid")


def _distinct(values: list[Any]) -> list[Any]:
    if not values:
        raise ValueError("list at least one")
    if repeated := [value for value, count in Counter(values).items() if count > 1]:
        raise ValueError(f"{repeated[0]} is listed twice")
    return values


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


Names = Annotated[list[Name], BeforeValidator(_listed), AfterValidator(_distinct)]
Alphas = Annotated[list[Alpha], BeforeValidator(_listed), AfterValidator(_distinct)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Server(Section):
    url: str
    key_env: str = "DISROUTER_SERVER_KEY"
    concurrency: Count = 8
    timeout: Positive = 120.0
    retries: Annotated[int, Field(ge=0, strict=True)] = 5

    @model_validator(mode="before")
    @classmethod
    def _url_alone(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _holds_no_secret(self) -> Self:
        parts = urlsplit(self.url)
        if parts.scheme not in ("http", "https") or "@" in parts.netloc or parts.query:
            raise ValueError(
                f"write the address as http://host:port/v1, and put any key in ${self.key_env}"
            )
        return self


class Member(Section):
    model: str
    cost: Cost
    revision: str | None = None
    adapter: str | None = None
    server: Server | None = None
    parameters: Positive | None = None


class Pool(Section):
    name: Name
    members: Annotated[dict[Name, Member], Field(min_length=1)]
    use: Annotated[list[str], BeforeValidator(_listed), AfterValidator(_distinct)] | None = None

    @property
    def chosen(self) -> dict[str, Member]:
        """The members in use, cheapest first."""
        used = [item for item in self.members.items() if item[0] in (self.use or self.members)]
        return dict(sorted(used, key=lambda item: item[1].cost))

    @property
    def label(self) -> str:
        return f"{self.name}:{'+'.join(self.chosen)}"


class Data(Section):
    root: Location | None
    file: Location | None
    seed: Seed
    train_size: Count | None
    calibration_size: Count | None
    eval_size: Count | None
    forced_size: Count | None = None


class Generation(Section):
    max_new_tokens: Count
    direct_max_new_tokens: Count

    def limit(self, style: PromptStyle) -> int:
        return self.direct_max_new_tokens if style == "direct" else self.max_new_tokens


class Labels(Section):
    samples: Count
    temperature: Positive


class Lora(Section):
    rank: Count
    layers: Literal["all", "decoder"]


class Schedule(Section):
    learning_rate: Positive
    batch_size: Count


class Sft(Schedule):
    examples: Count


class Rl(Schedule):
    examples: Count
    rollouts: Annotated[int, Field(ge=2, strict=True)] | None
    kl: Cost


class Calibrated(Schedule):
    epochs: Count


class Training(Section):
    checkpoint_every: Count
    gradient_checkpointing: bool | None


class EngineSettings(Section):
    device: Literal["auto", "cpu", "cuda"]
    dtype: Literal["auto", "float32", "bfloat16"]
    max_prompt_tokens: Count | None
    batch_tokens: Count | None


class StoreSettings(Section):
    dir: Location
    encoder_states: bool


class Tracking(Section):
    uri: str | None
    experiment: Annotated[str, StringConstraints(min_length=1)]


class Settings(Section):
    pool: Pool
    alpha: Alphas
    utility: Formula
    prompt: PromptStyle
    routers: Names
    rule: Literal["fitted", "local"]
    gamma: Positive
    benchmarks: Annotated[list[Name], BeforeValidator(_listed)] | None
    seed: Seed
    data: Data
    generation: Generation
    labels: Labels
    lora: Lora
    sft: Sft
    rl: Rl
    calibrated: Calibrated
    training: Training
    control: bool
    engine: EngineSettings
    store: StoreSettings
    tracking: Tracking
    scorer: dict[str, Any]
    router: dict[Name, dict[str, Any]]
    launch: str
    # For `train`.
    model: str | None
    revision: str | None
    server: Server | None
    method: Method
    # For `replay`.
    table: Location | None
    costs: dict[Annotated[str, BeforeValidator(str)], Cost] | None
    # For `mirror`.
    dir: Location | None = None

    @model_validator(mode="after")
    def _names_exist(self) -> Self:
        members = self.costs or self.pool.members
        if unknown := [name for name in self.pool.use or [] if name not in members]:
            raise ValueError(f"pool.use names {unknown[0]!r}; choose from {', '.join(members)}")
        if unknown := [name for name in self.routers if name not in self.router]:
            raise ValueError(f"routers names {unknown[0]!r}; choose from {', '.join(self.router)}")
        return self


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
        return f"{key}: {problem['ctx']['error']}.".removeprefix(": ")
    return f"{key}={problem['input']!r}: {problem['msg']}."
