"""The interface of a back end. Making an engine is cheap: nothing loads before its first call."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from disrouter.engines.identity import ModelIdentity
from disrouter.types import Adapter, Probe, Reply, Request, Verdict

if TYPE_CHECKING:
    from disrouter.engines.hf.model import LoadedModel


Item = TypeVar("Item")


def in_order(batches: Iterable[Mapping[int, Item]]) -> list[Item]:
    """The results of all of an engine's batches, in the order in which they were asked for."""
    results: dict[int, Item] = {}
    for batch in batches:
        results.update(batch)
    return [results[index] for index in sorted(results)]


class OpenBatch(ABC):
    """A batch of replies under way that new requests can join: continuous batching, for serving."""

    @abstractmethod
    def admit(self, request: Request, adapter: Adapter | None) -> int | None:
        """Adds a request, and returns a ticket for its reply. Returns None if there is no room."""

    @abstractmethod
    def step(self) -> dict[int, Reply]:
        """Writes a little of each reply. Returns those that ended, by ticket."""

    @abstractmethod
    def pause(self) -> None:
        """Leaves the model fit for other calls, until the next `admit` or `step`."""


class Engine(ABC):
    """A way to run one model: in this process, or on a server.

    `generate` and `verdicts` yield finished batches, as results by position in their input.
    """

    # Whether `loaded` gives weights that can be tuned.
    can_train: ClassVar[bool] = False
    # Whether it takes this machine's memory, and so one caller at a time.
    in_process: ClassVar[bool] = False
    gives_hidden_states: ClassVar[bool] = False

    identity: ModelIdentity
    # All else that a reply depends on, for the store's keys.
    key_parts: tuple[Any, ...]
    # Those under which an earlier release stored the same replies.
    former_key_parts: tuple[tuple[Any, ...], ...] = ()
    # Whether an adapter that is not merged, as for a verdict, computes in bf16 and not in fp32.
    lora_in_bf16 = False
    # What its adapters depend on too, where its replies come from elsewhere.
    weights_key: tuple[Any, ...] = ()
    # The arguments of the chat template that have an effect.
    template: dict[str, Any]
    # "cpu" or "cuda".
    device: str
    dtype: str

    @abstractmethod
    def generate(
        self, requests: Sequence[Request], adapter: Adapter | None = None
    ) -> Iterator[dict[int, Reply]]: ...

    @abstractmethod
    def verdicts(
        self, probes: Sequence[Probe], adapter: Adapter | None = None
    ) -> Iterator[dict[int, Verdict]]: ...

    @property
    def stored_as(self) -> ModelIdentity:
        """The model under whose name its replies are kept."""
        return self.identity

    @property
    @abstractmethod
    def parameters(self) -> float:
        """The model's number of parameters; NaN if unknown."""

    @property
    @abstractmethod
    def precision(self) -> str:
        """Its dtype and device in words, for the run's facts."""

    @property
    @abstractmethod
    def place(self) -> str:
        """Where it runs. Timings taken in the same place are comparable."""

    def loaded(self) -> "LoadedModel":
        raise NotImplementedError("this engine holds no weights")

    def try_logprobs(self) -> None:  # noqa: B027
        """Raises a NoLogprobsError if its replies come without log-probabilities."""

    def keep_to_one_model(self, first_reported: Callable[[str], str]) -> None:  # noqa: B027
        """From now on, refuses a reply from any model but the one that its server reported first.

        `first_reported` is given each name that the server reports, and returns that first one.
        """

    def leave_room(self, size: float) -> None:  # noqa: B027
        """Keeps this many bytes of its device free for another model."""

    def hold(self, adapter: Adapter | None) -> None:  # noqa: B027
        """Gets ready for many small calls, with this adapter or with none."""

    def open_batch(self) -> OpenBatch | None:
        """A batch for live requests, after `hold`. With None, they are batched as they wait."""
        return None

    def unload(self) -> None:  # noqa: B027
        """Gives its memory back. A later call loads it again."""
