"""What a model is, found without downloading or loading its weights."""

import json
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from disrouter.errors import InputError, first_line
from disrouter.support.hashing import digest_files
from disrouter.support.hub import hub_errors

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
# What loading reads beside the weights, as patterns.
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "quant*_config.json",
    "hf_quant_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tekken.json",
    "target_vocab.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "*.model",
    "*.spm",
)
# transformers would apply an adapter that it finds beside a model, so such a model is refused.
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
# Earlier releases knew a folder by all its files of these types.
_FORMER_SUFFIXES = (".safetensors", ".json", ".model", ".txt", ".jinja")


@dataclass(frozen=True)
class ModelIdentity:
    """A model's name, version and config. `revision` is a hub commit or a digest of a folder."""

    name: str
    revision: str
    config: dict[str, Any]
    is_folder: bool = False
    # A folder's digests as earlier releases took them, where those differ.
    former_revisions: tuple[str, ...] = ()

    def has_revision(self, revision: str) -> bool:
        return revision == self.revision or revision in self.former_revisions

    @property
    def encoder_decoder(self) -> bool:
        return bool(self.config.get("is_encoder_decoder"))

    @property
    def key(self) -> str:
        if self.is_folder:
            return self.revision
        return f"{self.name}@{self.revision}"

    @property
    def load_arguments(self) -> dict[str, Any]:
        revision = None if self.is_folder else self.revision
        return {"revision": revision, "trust_remote_code": False}


def model_files(folder: Path) -> list[Path]:
    """The files that loading reads. Anything else in the folder may be private."""
    patterns = set(_SMALL_FILES + _ADAPTER_FILES)
    if (folder / _WEIGHTS).is_file():
        patterns.add(_WEIGHTS)
    elif (folder / _INDEX).is_file():
        patterns.add(_INDEX)
        patterns.update(_shards(folder / _INDEX))
    else:
        patterns.add("*.safetensors")
    files = []
    for path in folder.iterdir():
        is_visible = path.is_file() and not _is_hidden(path)
        if is_visible and any(fnmatch(path.name, pattern) for pattern in patterns):
            files.append(path)
    return files


def _is_hidden(path: Path) -> bool:
    return path.name.startswith(".")


def _shards(index: Path) -> set[str]:
    """The names of the weight files that an index lists."""
    return set(_read_json(index).get("weight_map", {}).values())


def files_at_hand(identity: ModelIdentity) -> list[Path]:
    """The files that loading reads, in the model's folder or so far in the hub's cache."""
    if identity.is_folder:
        return model_files(Path(identity.name))
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(identity.name, "config.json", revision=identity.revision)
    if not isinstance(config, str):
        return []
    return model_files(Path(config).parent)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise InputError(f"{path} is truncated or damaged. Copy it again.") from None


def identify(model: str, revision: str | None = None) -> ModelIdentity:
    """The identity of a model in a folder or, if there is no such folder, on the hub."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        return _on_hub(model, revision)
    if not (folder / "config.json").is_file() or not any(folder.glob("*.safetensors")):
        raise InputError(
            f"{folder} needs config.json and .safetensors weights (pickled weights are never "
            "loaded). Save the model with save_pretrained(), after merging any adapter."
        )
    config = _read_json(folder / "config.json")
    contents = digest_files(model_files(folder))
    former = _former_digests(folder) - {contents}
    return ModelIdentity(
        name=str(folder.resolve()),
        revision=contents,
        config=config,
        is_folder=True,
        former_revisions=tuple(sorted(former)),
    )


def _former_digests(folder: Path) -> set[str]:
    """The folder's digests as earlier releases took them: with its hidden files, and without."""
    files = [
        path for path in folder.iterdir() if path.suffix in _FORMER_SUFFIXES and path.is_file()
    ]
    visible = [path for path in files if not _is_hidden(path)]
    return {digest_files(files), digest_files(visible)}


@cache
def _on_hub(model: str, revision: str | None) -> ModelIdentity:
    import huggingface_hub as hub
    from huggingface_hub.errors import HfHubHTTPError

    with hub_errors(
        f"Model {model!r} is not a folder and cannot be fetched from the Hugging Face hub",
        "Check its name, revision and your connection; `disrouter mirror` readies an offline run.",
    ):
        # The cached commit comes first, so that a push to the hub cannot change a sweep midway.
        cached = hub.try_to_load_from_cache(model, "config.json", revision=revision)
        if not isinstance(cached, str):
            # The download retries at length, which is worth it only if the hub answers at all.
            with suppress(HfHubHTTPError):
                hub.get_hf_file_metadata(hub.hf_hub_url(model, "config.json", revision=revision))
            cached = hub.hf_hub_download(model, "config.json", revision=revision)
    path = Path(cached)
    commit = path.parent.name
    return ModelIdentity(model, commit, json.loads(path.read_bytes()))


def download(identity: ModelIdentity) -> None:
    """Puts in the hub's cache the files that loading reads, at the identity's commit."""
    if identity.is_folder:
        return
    from huggingface_hub import snapshot_download

    def fetch(names: list[str]) -> Path:
        with hub_errors(
            f"Cannot download {identity.name} from the Hugging Face hub",
            "Check your connection and access, then run the same command; finished files are kept.",
        ):
            return Path(
                snapshot_download(
                    identity.name,
                    revision=identity.revision,
                    allow_patterns=names,
                    ignore_patterns="*/*",  # Folders hold other formats of the same model.
                )
            )

    folder = fetch([_WEIGHTS, _INDEX, *_SMALL_FILES, _ADAPTER_FILES[0]])
    weights = [_WEIGHTS]
    if not (folder / _WEIGHTS).is_file() and (folder / _INDEX).is_file():
        index = json.loads((folder / _INDEX).read_bytes())
        weights = sorted(set(index["weight_map"].values()))
        fetch(weights)
    missing = [name for name in weights if not (folder / name).is_file()]
    if missing:
        raise InputError(
            f"{identity.name} has no {missing[0]} (pickled weights are never loaded). Choose a "
            "model or a revision that has safetensors weights."
        )


def is_downloaded(identity: ModelIdentity) -> bool:
    """Whether all of its weights are at hand."""
    if identity.is_folder:
        return True
    files = {path.name: path for path in files_at_hand(identity)}
    if _INDEX in files:
        return _shards(files[_INDEX]) <= set(files)
    return _WEIGHTS in files


def count_parameters(identity: ModelIdentity) -> int:
    return _counts(identity).total


def count_embedding_parameters(identity: ModelIdentity) -> int:
    """Those of the input embeddings and the output head, which quantisation leaves alone."""
    return _counts(identity).embeddings


class _Counts(NamedTuple):
    """A model's parameters: all of them, and those of its embeddings and output head."""

    total: int
    embeddings: int


def _counts(identity: ModelIdentity) -> _Counts:
    # A T5 that is built from its config ties its head, even if its checkpoint has one, as Flan-T5's
    # does. transformers 5 saves that fact under the second name.
    names = ("tie_word_embeddings", "scale_decoder_outputs")
    has_a_head = any(identity.config.get(name) is False for name in names)
    return _count(identity.name, identity.revision, identity.load_arguments["revision"], has_a_head)


@cache
def _count(name: str, contents: str, revision: str | None, has_a_head: bool) -> _Counts:
    """Counts on a model with no weights. `contents` tells a changed folder to the cache."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

    try:
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        kind: Any = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
        with torch.device("meta"):
            model = kind.from_config(config, trust_remote_code=False)
    except ValueError as error:
        raise InputError(
            f"transformers cannot run {name} as a text generator without remote code "
            f"({first_line(error)}). Choose another model, or reach it through `server`."
        ) from error
    embeddings = model.get_input_embeddings().weight
    head = model.get_output_embeddings().weight
    total = int(model.num_parameters())
    if head is not embeddings:
        return _Counts(total, embeddings.numel() + head.numel())
    if has_a_head:  # It is tied here, so `total` leaves it out.
        return _Counts(total + head.numel(), embeddings.numel() + head.numel())
    return _Counts(total, embeddings.numel())
