"""The command line. Each verb imports what it needs, so that --help is instant."""

import argparse
import errno
import logging
import os
import sys
from collections import defaultdict
from collections.abc import Sequence
from importlib import import_module
from typing import get_args

from disrouter import __version__
from disrouter.errors import DisrouterError
from disrouter.types import Kind

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_HYDRA_VERBS = {
    "run": "train what is missing, route the benchmarks and log to MLflow; -m sweeps",
    "train": "make one new self-aware agent: model=ID_OR_FOLDER [method=KIND_OF_AGENT]",
    "replay": "fit and score routers on recorded outcomes: table=FILE 'costs={a:0.1,b:0.9}'",
    "plan": "what `run` with these overrides still has to do, and for how long; loads no model",
    "mirror": "download all that a run needs offline: dir=FOLDER, and the run's overrides",
}
_ASK_USAGE = """disrouter ask QUESTION [key=value ...]
       disrouter ask [key=value ...] -- QUESTION   (for a question that looks like an option)"""
# The options of `ask` whose values hold no space. With one, the word is the question.
_ONE_WORD_KEYS = {"run", "router", "alpha", "budget", "keep", "kind"}


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    try:
        if arguments and arguments[0] in _HYDRA_VERBS:
            from disrouter.cli.launch import launch

            launch(arguments[0], arguments[1:])
        else:
            options = _parse(arguments)
            logging.basicConfig(format="%(message)s")
            module = "live" if options.verb in ("ask", "serve", "export") else "commands"
            getattr(import_module(f"disrouter.cli.{module}"), options.verb)(options)
    except DisrouterError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("\nInterrupted. The same command goes on from here.", file=sys.stderr)
        sys.exit(130)
    except Exception as error:
        # Several libraries wrap the system's error in their own, keeping only its text.
        if any(os.strerror(code) in str(error) for code in _DISK_FULL):
            sys.exit(
                "error: The disk is full. Free some space (`disrouter store prune` may help), then "
                "run the same command; finished work is kept."
            )
        if isinstance(error, OSError) and error.filename:
            sys.exit(f"error: Cannot use {error.filename} ({error.strerror}). Check the path.")
        raise


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="disrouter",
        description="Distributed self-routing for pools of language models.",
        epilog="Any option may be written key=value: disrouter ask 'Who wrote Emma?' alpha=0.2",
    )
    parser.add_argument("--version", action="version", version=__version__)
    verbs = parser.add_subparsers(dest="verb", required=True, metavar="VERB")
    for name, purpose in _HYDRA_VERBS.items():
        verbs.add_parser(name, help=purpose)
    ask = verbs.add_parser("ask", help="put one question to a run's cascade", usage=_ASK_USAGE)
    serve = verbs.add_parser("serve", help="offer a run's cascade as an OpenAI-compatible endpoint")
    report = verbs.add_parser(
        "report", help="write one HTML page and the paper-style table for a sweep"
    )
    export = verbs.add_parser("export", help="write a run's cascade as one folder, to hand over")
    ui = verbs.add_parser("ui", help="open MLflow on the tracking store")
    store = verbs.add_parser("store", help="list, prune or repair stored work")
    keys: dict[argparse.ArgumentParser, set[str]] = defaultdict(set)

    def option(
        owners: Sequence[argparse.ArgumentParser], key: str, purpose: str, **more: object
    ) -> None:
        for owner in owners:
            keys[owner].add(key)
            owner.add_argument(f"--{key}", dest=key.replace(".", "_"), help=purpose, **more)  # type: ignore[arg-type]

    ask.add_argument("question")
    store.add_argument("action", nargs="?", default="list", choices=["list", "prune", "repair"])
    live = [ask, serve, export]
    option(live, "run", "a parent or child run's id (default: your latest with agents)")
    option([ask, serve], "folder", "what `disrouter export` wrote, in place of a run")
    option(live, "router", "best_single, or one of the run's cascades (default: the first)")
    option(live, "alpha", "from 0 to 1 (default: the run's middle one)", type=float)
    option(live, "budget", "in place of alpha: a mean cost not to exceed", type=float)
    option(live, "keep", "in place of alpha: a share of the best accuracy", type=float)
    option([export], "pool.use", "only these members, as [small,large]")
    option([export], "to", "the folder to write", required=True)
    option(
        [export],
        "copy_models",
        "whether models in local folders go along (default: true)",
        default="true",
        choices=["true", "false"],
    )
    option([*live, report], "tracking.experiment", "where to look for your latest run")
    option([ask], "choices", "options, as 'red|green|blue'")
    option([ask], "context", "a passage that the question is about", default="")
    option([ask], "kind", "the answer wanted", choices=[*get_args(Kind), "chat"])
    option([ask], "task", "the benchmark whose instruction and system prompt to use")
    option([serve], "member", "hold only this member")
    option([serve], "successor", "the next member's `disrouter serve`, as http://host:port/v1")
    option([serve], "log", "a JSON Lines file that gets each request's text and route")
    traces = "whether each request's text and route go to MLflow (default: false)"
    option([serve], "trace", traces, default="false", choices=["true", "false"])
    queue = "the most requests at one member (default: 64)"
    option([serve], "queue", queue, type=int, default=64)
    option([serve, ui], "host", "the address to bind (default: 127.0.0.1)", default="127.0.0.1")
    option([serve], "port", "default: 8000", type=int, default=8000)
    option([ui], "port", "default: 5000", type=int, default=5000)
    option([report], "sweep", "a sweep's tag or output folder (default: the latest)")
    option([report], "routers", "only these, in this order, as [best_single,disrouter_rl]")
    option([report], "alpha", "only these values, as [0.2,0.5]")
    option([report], "out", "the folder to write (default: report)", default="report")
    option(
        [*live, report, ui], "tracking.uri", "default: $MLFLOW_TRACKING_URI, or mlruns/mlflow.db"
    )
    option([*live, store], "store.dir", "default: store", default="store")
    option(
        [store],
        "what",
        "what to prune (default: states, a cache); failed is the refused and empty replies",
        choices=["states", "graded", "fits", "checkpoints", "failed"],
    )
    option([store], "model", "prune all of this model's work or, with what=failed, only that")
    option([store], "adapter", "prune only this adapter, as `disrouter store` lists it")
    verb = verbs.choices.get(arguments[0]) if arguments else None
    if verb is None:
        return parser.parse_args(arguments)
    one_word_keys = _ONE_WORD_KEYS if verb is ask else set()
    return parser.parse_args(_with_dashes(arguments, keys[verb], one_word_keys))


def _with_dashes(words: list[str], keys: set[str], one_word_keys: set[str]) -> list[str]:
    """The words as argparse takes them, with each key=value as --key=value."""
    dashed = [words[0]]
    for place, word in enumerate(words[1:], 1):
        if word == "--":
            return dashed + words[place:]
        key, equals, value = word.partition("=")
        is_a_value = words[place - 1] in {f"--{name}" for name in keys}
        is_a_sentence = key in one_word_keys and len(value.split()) > 1
        if equals and key in keys and not is_a_value and not is_a_sentence:
            word = f"--{word}"
        dashed.append(word)
    return dashed
