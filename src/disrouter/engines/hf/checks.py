"""Refuses a checkpoint that would load without complaint, and then give wrong replies."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers.utils import find_adapter_config_file

from disrouter.engines.identity import ModelIdentity, files_at_hand
from disrouter.errors import InputError, NotFiniteError, first_line
from disrouter.store.adapters import CONFIG, WEIGHTS

# BERT's pooler is absent from many encoders' checkpoints, and nothing here reads it.
_UNUSED = "pooler."
_FLOATS = ("F64", "F32", "F16", "BF16", "F8_E4M3", "F8_E5M2")
# Embeddings are padded to a round size, so a tokenizer may be this much smaller than its model.
_PADDING_ROWS = 1024
_PADDING_SHARE = 0.1


def check_no_adapter(identity: ModelIdentity) -> None:
    """transformers would apply one and vLLM would not, and nothing says whether it is merged."""
    if find_adapter_config_file(identity.name, revision=identity.load_arguments["revision"]):
        raise InputError(
            f"{identity.name} holds an adapter beside its weights, which may already include it. "
            f"If they do, use a copy without {CONFIG} and {WEIGHTS}. If not, merge it with PEFT's "
            "merge_and_unload(), and save the model to a new folder."
        )


def check_weights(identity: ModelIdentity) -> None:
    """Refuses weights that are not finite."""
    for path in files_at_hand(identity):
        if path.suffix != ".safetensors":
            continue
        name = _not_finite(path, identity.revision)
        if name:
            raise NotFiniteError(
                f"The weights of {identity.name} are not finite: {name} holds NaN or infinity. "
                "Download it again, or use a checkpoint from before its training diverged."
            )


@cache
def _not_finite(path: Path, revision: str) -> str | None:
    """The name of a tensor that is not finite. `revision` tells a changed file to the cache."""
    try:
        with safe_open(path, "pt") as file:
            names = set(file.keys())
            for name in sorted(names):
                is_float = file.get_slice(name).get_dtype() in _FLOATS
                # bitsandbytes may pack its 4-bit values into a tensor of floats.
                is_packed = f"{name}.absmax" in names
                if is_float and not is_packed and not _finite(file.get_tensor(name)):
                    return str(name)
    except SafetensorError as error:
        raise InputError(
            f"{path} is truncated or damaged ({first_line(error)}). Copy or download it again."
        ) from error
    return None


def _finite(tensor: torch.Tensor) -> bool:
    if tensor.numel() < 2:  # A lone infinity is a bound or a mask, such as Pythia's masked_bias.
        return not tensor.float().isnan().any()
    if tensor.element_size() == 1:
        tensor = tensor.half()
    return all(bound.isfinite() for bound in tensor.aminmax())


def check_tokenizer(
    name: str, tokenizer: Any, config: Any, ends: Sequence[int] = (), frame: Sequence[int] = ()
) -> None:
    """Refuses a tokenizer that is absent, or is not this model's.

    `ends` are the end tokens that the model declares, and `frame` those put around a question.
    """
    vocabulary = tokenizer.get_vocab()
    added = tokenizer.added_tokens_decoder
    special = {token for token, entry in added.items() if entry.special}
    # Where it finds no files, transformers makes up a tokenizer of control tokens alone.
    if not any(word.strip("▁") and token not in added for word, token in vocabulary.items()):
        raise InputError(
            f"{name} has no tokenizer, or an empty one. Save the model's own there, with "
            "tokenizer.save_pretrained()."
        )
    if not config.is_encoder_decoder:
        config = config.get_text_config()
    size = max(vocabulary.values()) + 1
    rows = getattr(config, "vocab_size", None) or size
    # Text never gives a special token, so a spare one, such as Gemma's for images, does no harm.
    harmless = special - set(frame)
    lacked = [word for word, token in vocabulary.items() if token >= rows and token not in harmless]
    known_ends = set(ends) & set(vocabulary.values())
    control_tokens = set(added) | {tokenizer.eos_token_id}
    if lacked:
        problem = f"the model lacks {len(lacked):,} of its tokens, such as {min(lacked)!r}"
    elif rows - size > max(_PADDING_ROWS, _PADDING_SHARE * rows):
        problem = f"it has {size:,} tokens, and the model {rows:,}"
    elif known_ends and known_ends.isdisjoint(control_tokens):
        end = min(known_ends)
        word = tokenizer.convert_ids_to_tokens(end)
        problem = f"the model's eos_token_id, {end}, is its ordinary token {word!r}"
    else:
        return
    raise InputError(
        f"The tokenizer of {name} is not the model's: {problem}. Save the model together with "
        "the tokenizer that it was trained with."
    )


def check_tensors(name: str, model: Any, report: dict[str, Any]) -> list[str]:
    """Refuses tensors that do not fit the config, and returns the spare ones that do no harm.

    transformers fills in what it lacks at random, and drops what it has no place for.
    """
    faults = {
        "missing": [key for key in report["missing_keys"] if not key.startswith(_UNUSED)],
        "of the wrong shape": [key for key, *_ in report["mismatched_keys"]],
    }
    spare = sorted(report["unexpected_keys"])
    needed = [key for key in spare if _belongs_to_a_layer(model, key)]
    if any(faults.values()) or needed:
        faults["unused"] = needed or spare
        problems = []
        for fault, keys in faults.items():
            if keys:
                problems.append(f"{len(keys)} {fault}, such as {min(keys)}")
        raise InputError(
            f"The tensors of {name} do not fit its config.json: {'; '.join(problems)}. Download it "
            "again, or save it with save_pretrained(), after merging any adapter and undoing "
            "torch.compile."
        )
    return spare


def seems_to_drop_layers(model: Any, identity: ModelIdentity) -> bool:
    """Whether the files name each of the model's tensors, and more that belong to its layers."""
    stored = set()
    for path in files_at_hand(identity):
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                stored |= set(file.keys())
    spare = stored - set(model.state_dict())
    named_alike = stored >= set(dict(model.named_parameters()))
    return named_alike and any(_belongs_to_a_layer(model, key) for key in spare)


def _belongs_to_a_layer(model: Any, key: str) -> bool:
    """Whether the model computes something else without this tensor: a layer, a bias or a scale.

    A value head, a vision tower and an old release's attention mask are not such tensors.
    """
    parts = key.removeprefix(f"{model.base_model_prefix}.").split(".")
    owner = model if hasattr(model, parts[0]) else model.base_model
    in_a_layer = False
    for part in parts[:-1]:
        in_a_layer |= isinstance(owner, torch.nn.ModuleList)
        inner = getattr(owner, part, None)
        if not isinstance(inner, torch.nn.Module):
            break
        owner = inner
    # Layers for multi-token prediction come after the others, and only speed up decoding.
    predicts_ahead = getattr(model.config.get_text_config(), "num_nextn_predict_layers", 0)
    if isinstance(owner, torch.nn.ModuleList) and predicts_ahead:
        return False
    return hasattr(owner, "weight") or (in_a_layer and parts[-1] == "weight")
