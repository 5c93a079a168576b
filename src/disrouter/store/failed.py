"""Finds the stored results that may stand for a server's failure, and not for a model's answer."""

import re

from disrouter.grading import is_rejection
from disrouter.grading.markers import stated_answers
from disrouter.store.results import UNREAD, VETTED, Values
from disrouter.store.store import Store
from disrouter.types import Finish

# Three words or more, and no mark that closes a sentence. A bare answer is seldom that long.
_ENDS_MID_SENTENCE = re.compile(r"\s*(?:\S+\s+){2}.*[^.!?。\"”')\]}*$`]", re.DOTALL)
# A timing names a server by the digest of its address, and this machine in words.
_A_SERVER = re.compile(r"[0-9a-f]{32}")


def failed_keys(store: Store, model: str) -> list[str]:
    """The keys of a model's refused and empty replies, and of the verdicts that it did not give.

    Formats 1 to 4 did not record a server's failures, so there they are told by their looks.
    """
    timings = store.timings.read()
    was_served = any(own.model == model and _A_SERVER.fullmatch(own.device) for own in timings)
    return [
        key
        for key, values in store.replies.each(model)
        if _is_unanswered(values) or (was_served and VETTED not in values and _is_suspect(values))
    ]


def _is_unanswered(values: Values) -> bool:
    if "finish" not in values:
        return UNREAD in values
    # A reply that was paused for its hidden state may rightly have no text yet.
    is_empty = not values["text"].strip() and values["finish"] != Finish.PAUSED
    return is_empty or Finish(values["finish"]) == Finish.REFUSED


def _is_suspect(values: Values) -> bool:
    # A 5xx that mentioned the context had the passage shortened.
    if values.get("shortened"):
        return True
    # A query that was turned away got a verdict of 0, for which no tokens were read.
    if "finish" not in values:
        return not (values["probability"] or values["prompt_tokens"])
    # A reply that broke off was stored as one that had ended.
    text = values["text"]
    is_concluded = stated_answers(text) or is_rejection(text)
    has_ended = values["finish"] == Finish.END
    return has_ended and not is_concluded and _ENDS_MID_SENTENCE.fullmatch(text) is not None
