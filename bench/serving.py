"""Serves a finished run as one process, and as one process for each member, and compares them.

Run it where the run was made. It puts the run's own evaluation queries to both, checks every
decision against the evaluation's, and reports the latency that rejections and hops add.
"""

import argparse
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import openai
import pandas as pd
from commands import DISROUTER

from disrouter.artifacts.job import FinishedJob
from disrouter.cli.composition import compose
from disrouter.tasks.load import load_splits

CLIENTS = 32


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=Path, help="the run's folder under outputs/")
    parser.add_argument("--router", default="disrouter_calibrated")
    parser.add_argument("--alpha", type=float, default=0.5)
    parser.add_argument("--rows", type=int, default=CLIENTS)
    options = parser.parse_args()
    job = FinishedJob.open(options.job)
    settings = compose(job.overrides)
    queries = load_splits(settings.benchmarks, settings.data).evaluation
    queries = queries[:: max(1, len(queries) // options.rows)][: options.rows]
    wanted = [("router", "==", options.router), ("alpha", "==", options.alpha)]
    decisions = pd.read_parquet(job.folder / "decisions.parquet", filters=wanted)
    decisions = decisions.set_index("query_id").loc[[query.id for query in queries]]
    expected = [(list(row.path), row.response) for row in decisions.itertuples()]
    run = [f"run={job.run_id}", f"router={options.router}", f"alpha={options.alpha}"]

    with ExitStack() as servers:
        whole, each, successor = servers.enter_context(served(*run)), {}, []
        for member in reversed(settings.pool.chosen):
            each[member] = servers.enter_context(served(*run, f"member={member}", *successor))
            successor = [f"successor={each[member].base_url}"]
        first = each[next(iter(settings.pool.chosen))]
        for client in (whole, *each.values()):
            ask(client, queries[0])  # Warms it up.
        timings, agreed = [], {"one process": 0, f"{len(each)} processes": 0}
        for query, (path, text) in zip(queries, expected, strict=True):
            replies = [ask(client, query) for client in (whole, first, each[path[-1]])]
            for name, (answer, _) in zip(agreed, replies, strict=False):
                agreed[name] += answer == (path, text)
            timings.append([len(path) - 1, *(1000 * seconds for _, seconds in replies)])
        with ThreadPoolExecutor(CLIENTS) as clients:
            answers = [answer for answer, _ in clients.map(lambda q: ask(whole, q), queries)]
        agreed[f"{CLIENTS} clients"] = sum(a == e for a, e in zip(answers, expected, strict=True))

    for name, count in agreed.items():
        print(f"{name}: {count} of {len(queries)} paths and replies are the evaluation's")
    print(latencies(timings).round().astype(int).to_string())
    if min(agreed.values()) < len(queries):
        sys.exit("Serving and evaluation disagree.")


def latencies(timings):
    """Median milliseconds. `direct` asks the process that answers, with no rejection before it."""
    table = pd.DataFrame(timings, columns=["rejections", "together", "apart", "direct"])
    table["added by rejections"] = table["apart"] - table["direct"]
    table["added by hops"] = table["apart"] - table["together"]
    groups = table.groupby("rejections")
    return groups.median().assign(queries=groups.size())


@contextmanager
def served(*options):
    command = [*DISROUTER, "serve", "port=0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not (announcement := server.stdout.readline()):
                sys.exit("The server did not start.")
            yield openai.OpenAI(base_url=announcement.split()[-1], api_key="none", max_retries=0)
        finally:
            server.terminate()


def ask(client, query):
    started = time.perf_counter()
    reply = client.chat.completions.create(
        model="disrouter",
        messages=[{"role": "user", "content": query.question}],
        extra_body={"context": query.context, "kind": query.kind, "choices": query.choices or None},
    )
    answer = reply.disrouter["path"], reply.choices[0].message.content
    return answer, time.perf_counter() - started


if __name__ == "__main__":
    main()
