"""A cache on disk of a frozen encoder's output, so that each text is encoded once."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from disrouter.engines.hf.batching import by_length
from disrouter.support.files import atomic
from disrouter.support.hashing import digest

Ids = tuple[int, ...]


def encoded(
    texts: Sequence[Ids],
    encode: Callable[[Sequence[Ids]], list[torch.Tensor]],
    pass_tokens: int,
    folder: Path | None,
) -> list[torch.Tensor]:
    """One state per text. Equal texts share a pass; with no folder, nothing is kept."""
    paths = {}
    if folder:
        paths = {text: folder / f"{digest(text)}.safetensors" for text in texts}
    states = {}
    for text, path in paths.items():
        with suppress(FileNotFoundError, SafetensorError):
            states[text] = load(path.read_bytes())["state"]
    missing = [text for text in dict.fromkeys(texts) if text not in states]
    for batch in by_length([len(text) for text in missing], pass_tokens):
        group = [missing[index] for index in batch]
        for text, state in zip(group, encode(group), strict=True):
            states[text] = state
            if folder:
                with atomic(paths[text]) as scratch:
                    scratch.write_bytes(save({"state": state.contiguous()}))
    return [states[text] for text in texts]
