"""A call's result as the JSON that the table of replies holds, and back."""

from base64 import b64decode, b64encode
from typing import Any

import numpy as np

from disrouter.types import Finish, Reply, Result, Verdict

Values = dict[str, Any]
_REPLY_FIELDS = ("text", "finish", "prompt_tokens", "new_tokens", "shortened")
# Set on a server's result, to tell it from those of early releases, which may have broken off.
VETTED = "vetted"
UNREAD = "unread"


class NoVerdict(Verdict):
    """What stands for a verdict that a server would not give. Its probability is 0."""


def values_of(result: Result) -> Values:
    """The result as JSON values. A reply's follow-up is left out: it is stored as its own call."""
    if isinstance(result, Verdict):
        values = dict(vars(result))
        if isinstance(result, NoVerdict):
            values[UNREAD] = True
        return values
    values = {name: vars(result)[name] for name in _REPLY_FIELDS}
    if result.logprobs is not None:
        values["logprobs"] = result.logprobs
    if result.hidden_state is not None:
        layers = result.hidden_state.astype("<f2")
        values["hidden_state"] = [b64encode(layer.tobytes()).decode() for layer in layers]
    if result.resumable:
        values["resumable"] = True
    if result.candidate_probabilities:
        values["candidate_probabilities"] = result.candidate_probabilities
    return values


def result_of(values: Values) -> Result:
    """The inverse of `values_of`. Only a reply has a `finish`."""
    fields = {name: value for name, value in values.items() if name not in (VETTED, UNREAD)}
    if "finish" not in values:
        if UNREAD in values:
            return NoVerdict(**fields)
        return Verdict(**fields)
    fields["finish"] = Finish(values["finish"])
    for name in ("logprobs", "candidate_probabilities"):
        if name in values:
            fields[name] = tuple(values[name])
    if "hidden_state" in values:
        layers = [np.frombuffer(b64decode(layer), "<f2") for layer in values["hidden_state"]]
        fields["hidden_state"] = np.stack(layers)
    return Reply(**fields)
