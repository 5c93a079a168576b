"""The one in-memory cache, by which the jobs of a sweep share work that does not depend on α."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar, cast

from disrouter.support.hashing import digest

Value = TypeVar("Value")
_MOST_VALUES = 24
_values: OrderedDict[str, Any] = OrderedDict()


def memoised(inputs: Any, compute: Callable[[], Value]) -> Value:
    """What `compute` gives, which `inputs` must determine. Callers must not change the value."""
    key = digest(inputs)
    value = recall(key)
    if value is None:
        value = compute()
        remember(key, value)
    return cast(Value, value)


def recall(key: str) -> Any:
    """The value that is remembered under the key, or None."""
    if key in _values:
        _values.move_to_end(key)
    return _values.get(key)


def remember(key: str, value: Any) -> None:
    """Keeps the value, and drops the least recently used one if there are too many."""
    _values[key] = value
    if len(_values) > _MOST_VALUES:
        _values.popitem(last=False)


def forget() -> None:
    """Empties the cache, as a new process has it."""
    _values.clear()
