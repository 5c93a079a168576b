"""Times the engine beside its peers, on the same model, prompts, dtype and token limit.

Contenders take turns, each run in a new process, and the ratio is that of their median times.
Loading a model is not timed. Overrides choose the rows: `data.root=<mirror>` for the ten
benchmarks, and otherwise the built-in synthetic tasks.
"""

import argparse
import math
import multiprocessing
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import chain, zip_longest
from statistics import median

import contenders

from disrouter.cli.composition import compose
from disrouter.errors import DisrouterError
from disrouter.tasks import synthetic
from disrouter.tasks.load import load_splits
from disrouter.types import Finish

MODELS = ["google/flan-t5-base", "HuggingFaceTB/SmolLM2-135M-Instruct"]
LEAST_AGREEMENT = 0.9


def main():
    works = {"answers": answers, "labelling": labelling, "verdicts": verdicts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--work", nargs="+", choices=list(works), default=list(works))
    parser.add_argument("--rows", type=int, default=20, help="a fifth of them are labelled")
    parser.add_argument("--new-tokens", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--batch-rows", type=int, default=128, help="the peers' largest batch")
    options = parser.parse_args()
    rows = alone(partial(mixed, options.overrides))
    for model in options.models:
        queries = alone(partial(contenders.fitting, model, rows))[: options.rows]
        print(f"\n{model}, on rows of {len({query.benchmark for query in queries})} benchmarks")
        for work in options.work:
            works[work](model, queries, options)


def mixed(overrides):
    """Evaluation rows, taken from each benchmark in turn."""
    settings = compose(["data.eval_size=100", *overrides])
    names = settings.benchmarks or (None if settings.data.root else list(synthetic.TASKS))
    rows = load_splits(names, settings.data).evaluation
    columns = [[q for q in rows if q.benchmark == name] for name in {q.benchmark: 0 for q in rows}]
    return [query for query in chain(*zip_longest(*columns)) if query]


def answers(model, queries, options):
    given = (model, queries, options.new_tokens)
    most = min(len(queries), options.batch_rows)
    print(f"  Greedy chain of thought, {len(queries)} queries, against lm-eval")
    ours, theirs = race(contenders.our_answers, contenders.lm_eval_answers, given, most, options)
    # Our stop rule may end a reply sooner, so theirs need only start with ours.
    stopped = (Finish.ANSWER, Finish.LOOP, Finish.REJECTION)
    equal = [
        text.startswith(reply.text) if reply.finish in stopped else text == reply.text
        for reply, text in zip(ours.result, theirs.result, strict=True)
    ]
    endings = ", ".join(f"{n} {f}" for f, n in Counter(r.finish for r in ours.result).items())
    print(f"    {sum(equal)} of {len(equal)} replies agree; ours ended by: {endings}")
    if sum(equal) < LEAST_AGREEMENT * len(equal):
        sys.exit("The two did not write the same replies, so their times cannot be compared.")


def labelling(model, queries, options):
    queries = queries[: max(1, len(queries) // 5)]
    given = (model, queries, options.new_tokens)
    most = min(len(queries), max(1, options.batch_rows // contenders.SAMPLES))
    print(f"  Labelling, {len(queries)} queries by {contenders.SAMPLES} samples, against generate")
    ours, theirs = race(contenders.our_samples, contenders.generate_samples, given, most, options)
    print(f"    tokens written: ours {ours.result:,}, theirs {theirs.result:,}")


def verdicts(model, queries, options):
    print(f"  Verdicts, {len(queries)} queries, against large matrix products")
    plain, done = alone(partial(contenders.verdict_operations, model, queries))
    pairs = alone(partial(contenders.verdicts_and_products, model, queries, options.rounds + 1))
    ours = [run for run, _ in pairs]
    rates = [products.result / products.seconds for _, products in pairs]
    possible = median(run.seconds * rate for run, rate in zip(ours, rates, strict=True))
    tokens = sum(verdict.prompt_tokens for verdict in ours[0].result)
    print(
        f"    {plain / possible:.0%} by a plain pass's operations, {done / possible:.0%} by those "
        f"done, of {' / '.join(f'{rate / 1e9:.0f}' for rate in rates)} GFLOP/s\n"
        f"    {tokens:,} prompt tokens in {summary(ours)}"
    )


def race(ours, theirs, given, size, options):
    """Halves the peer's batch until that slows it down, then alternates at its best size."""
    tried = {}
    while size not in tried:
        tried[size] = alone(partial(theirs, *given, size))
        print(f"    peer in batches of {size}: {tried[size].seconds:.1f} s", flush=True)
        best = min(tried, key=lambda size: tried[size].seconds)
        size = math.ceil(best / 2)
    # The peer's best run so far counts as its first round.
    our_runs, their_runs = [alone(partial(ours, *given))], [tried[best]]
    for _ in range(options.rounds - 1):
        their_runs.append(alone(partial(theirs, *given, best)))
        our_runs.append(alone(partial(ours, *given)))
    ratio = median(r.seconds for r in their_runs) / median(r.seconds for r in our_runs)
    print(f"    {ratio:.2f}×: ours {summary(our_runs)}; theirs {summary(their_runs)}", flush=True)
    return our_runs[0], their_runs[0]


def alone(work):
    """Forks, which is safe since this process never computes with torch, and saves the imports."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(work).result()


def summary(runs):
    times = " / ".join(f"{run.seconds:.1f}" for run in runs)
    return f"{times} s, peak {max(run.peak_bytes for run in runs) / 1e9:.1f} GB"


if __name__ == "__main__":
    try:
        main()
    except DisrouterError as error:
        sys.exit(f"error: {error}")
