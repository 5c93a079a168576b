"""Asks math-verify whether two expressions are equal, in a subprocess with a time limit.

math-verify limits its time by an alarm signal, which works only in the main thread and cannot
interrupt a long calculation on big integers. Run as a program, this file is that subprocess.
"""

import atexit
import json
import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import lru_cache
from typing import Any

# The limit is on processor time, so that a busy machine grades as an idle one does.
SECONDS = 3
_LONGEST = 500
_lock = threading.Lock()
# By process id, since a forked child must not share its parent's.
_workers: dict[int, "subprocess.Popen[str]"] = {}


@lru_cache(maxsize=1 << 16)
def equivalent(answer: str, gold: str) -> bool:
    """Whether the expressions are equal. False if the answer is too long or too slow to compare."""
    if len(answer) > max(_LONGEST, 2 * len(gold)):
        return False
    with _lock:
        worker: Any = _workers.pop(os.getpid(), None) or _start()
        try:
            with suppress(BrokenPipeError):
                print(json.dumps([answer, gold]), file=worker.stdin, flush=True)
            said = worker.stdout.readline()
        except BaseException:  # The worker's late reply would be read as the next comparison's.
            _stop(worker)
            raise
        if said:
            _workers[os.getpid()] = worker
            return bool(json.loads(said))
        status = worker.wait()
        _stop(worker)
    if status != -signal.SIGPROF:
        raise RuntimeError(f"math-verify's process ended with status {status}")
    return False


def _start() -> "subprocess.Popen[str]":
    # -P keeps this folder, whose numbers.py has the name of a standard module, off the path.
    command = [sys.executable, "-P", __file__]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
    )


def _stop(worker: "subprocess.Popen[str]") -> None:
    worker.kill()
    with suppress(BrokenPipeError):
        worker.communicate()


@atexit.register
def _stop_at_exit() -> None:
    worker = _workers.pop(os.getpid(), None)
    if worker:
        _stop(worker)


def _serve() -> None:
    import logging

    from math_verify import LatexExtractionConfig, parse, verify
    from sympy.parsing import sympy_parser

    logging.disable()
    # Whatever a library prints must not be read as a reply.
    replies = sys.stdout
    sys.stdout = sys.stderr
    evaluate = sympy_parser.parse_expr

    def atoms_only(text: str, *arguments: Any, **options: Any) -> Any:
        """SymPy's `parse_expr` calls `eval`, so allow it only numbers and names."""
        if not re.fullmatch(r"[-+\d.eE/ ]+|[A-Za-z]\w*", text):
            raise ValueError("neither a number nor a name")
        return evaluate(text, *arguments, **options)

    sympy_parser.parse_expr = atoms_only

    def read(text: str) -> Any:
        # Only the LaTeX parser, since the one for plain expressions evaluates them.
        return parse(
            rf"$\boxed{{{text}}}$", [LatexExtractionConfig()], "first_match", "first_match", 0
        )

    # An untimed warm-up, since SymPy imports much on its first simplification.
    if not verify(read("x^2 - 1"), read("(x - 1)(x + 1)"), timeout_seconds=None):
        sys.exit("math-verify cannot simplify. Install the versions in constraints.txt.")
    for line in sys.stdin:
        answer, gold = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        equal = verify(read(gold), read(answer), timeout_seconds=None)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(bool(equal)), file=replies, flush=True)


if __name__ == "__main__":
    _serve()
