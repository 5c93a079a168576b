"""Inspects a model's files before any of its replies is written, or read from the store.

The store remembers each finding, so a job whose replies are all stored does not import torch.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from disrouter.engines.identity import ModelIdentity, files_at_hand, is_downloaded
from disrouter.store import Store
from disrouter.store.store import Arrays
from disrouter.support.hashing import digest

# Raise it when a check is added, so that every model is inspected again.
_VERSION = 2


def inspect_model(
    identity: ModelIdentity, template: Mapping[str, Any], store: Store
) -> tuple[Any, ...]:
    """Refuses a model that would give wrong replies. Returns what its replies' keys must add.

    That is nothing for most models. It sets apart those whose template has an end token of its own,
    takes lists or opens a reasoning block, since a reply stored without regard to that is wrong.
    """
    work = f"inspecting {identity.name}"
    if is_downloaded(identity):  # If not, they are checked as they load.
        names = sorted(path.name for path in files_at_hand(identity))
        key = digest("weights", _VERSION, identity.key, names)
        store.arrays(key, work, partial(_inspect_weights, identity))
    key = digest("codec", _VERSION, identity.key, template)
    findings = store.arrays(key, work, partial(_inspect_codec, identity, template))
    quirks = {name: value.tolist() for name, value in findings.items() if value.size}
    if not quirks:
        return ()
    return (quirks,)


def _inspect_weights(identity: ModelIdentity) -> Arrays:
    from disrouter.engines.hf.checks import check_no_adapter, check_weights
    from disrouter.engines.hf.loading import check_against_config

    check_no_adapter(identity)
    check_weights(identity)
    check_against_config(identity)
    return {"sound": np.ones(1)}


def _inspect_codec(identity: ModelIdentity, template: Mapping[str, Any]) -> Arrays:
    from disrouter.engines.hf.checks import check_tokenizer
    from disrouter.engines.hf.codec import Tokens
    from disrouter.engines.hf.loading import load_codec

    codec = load_codec(identity, None, template)
    check_tokenizer(identity.name, codec.tokenizer, codec.config, codec.declared_ends, codec.frame)
    takes_lists = codec.chat is not None and bool(codec.chat.listed_roles)
    opens_a_block = bool(codec.opening(Tokens(tuple(codec.frame), lead=())))
    # An empty array stands for a quirk that the model does not have.
    return {
        "turn_ends": np.array(codec.turn_ends, int),
        "takes_lists": np.ones(int(takes_lists), int),
        "opens_a_block": np.ones(int(opens_a_block), int),
    }
