"""A call's result as the JSON that the table of replies holds, and back."""

from base64 import b64decode, b64encode
from typing import Any

import numpy as np

from disrouter.types import Finish, Reply, Result, Verdict

Values = dict[str, Any]
_ALWAYS = ("text", "finish", "prompt_tokens", "new_tokens", "shortened")


def values_of(result: Result) -> Values:
    """The result as JSON values. A reply's follow-up is left out: it is stored as its own call."""
    if isinstance(result, Verdict):
        return dict(vars(result))
    values = {name: vars(result)[name] for name in _ALWAYS}
    if result.logprobs is not None:
        values["logprobs"] = result.logprobs
    if result.hidden_state is not None:
        layers = result.hidden_state.astype("<f2")
        values["hidden_state"] = [b64encode(layer.tobytes()).decode() for layer in layers]
    if result.resumable:
        values["resumable"] = True
    return values


def result_of(values: Values) -> Result:
    if "finish" not in values:
        return Verdict(**values)
    fields: Values = values | {"finish": Finish(values["finish"])}
    if "logprobs" in values:
        fields["logprobs"] = tuple(values["logprobs"])
    if "hidden_state" in values:
        layers = [np.frombuffer(b64decode(layer), "<f2") for layer in values["hidden_state"]]
        fields["hidden_state"] = np.stack(layers)
    return Reply(**fields)
