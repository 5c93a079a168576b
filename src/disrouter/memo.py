"""The one in-memory cache, by which the jobs of a sweep share work that does not depend on α."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar, cast

from disrouter.hashing import digest

Value = TypeVar("Value")
_MOST_VALUES = 24
_values: OrderedDict[str, Any] = OrderedDict()


def memoised(inputs: Any, compute: Callable[[], Value]) -> Value:
    """What `compute` gives, which `inputs` must determine. Callers must not change the value."""
    key = digest(inputs)
    if key not in _values:
        _values[key] = compute()
        if len(_values) > _MOST_VALUES:
            _values.popitem(last=False)
    _values.move_to_end(key)
    return cast(Value, _values[key])


def forget() -> None:
    """Empties the cache, as a new process has it."""
    _values.clear()
