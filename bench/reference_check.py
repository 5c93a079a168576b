"""How near a cascade that is fitted to its last member's answers comes to one fitted to golds.

    reference_check.py FOLDER [--splits N]

FOLDER is as for repeated_splits.py. Both cascades are scored against the golds, on the same random
splits of the recorded option questions.
"""

import argparse
import contextlib
import io
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from recorded_pools import FIVE, FRESH, costs_of

import disrouter

POOLS, ROUTER, FIT_ROWS = ("llama3", "gpt4o", "mmlu_pro"), "disrouter_mesh", 1000
SETTINGS = f"routers=[{ROUTER},best_single] keep=0.95 budget=0.5 fit_repeats=0 member_worth=false"


def with_agreement(path, members):
    """The rows that the last member gave a letter to, with whether each member gave the same."""
    table = pd.read_parquet(path)
    table = table[table["gold"].str.fullmatch("[A-J]") & table["model"].isin(members)]
    if "answer" not in table:
        table["answer"] = [disrouter.extract_answer(text, "choice") for text in table["response"]]
    last = table[table["model"] == members[-1]].set_index("query_id")["answer"]
    reference = table["query_id"].map(last).fillna("")
    return table.assign(agrees=(table["answer"] == reference) * 1)[reference != ""]


def figures(table, costs):
    """The mesh's utility at each α, and what it reaches for each target."""
    pool = ",".join(f"{name}:{cost}" for name, cost in costs.items())
    with contextlib.redirect_stdout(io.StringIO()):
        done = disrouter.replay(table, [f"costs={{{pool}}}", *SETTINGS.split()])
    results = done.results.query("scope == 'all'").set_index(["router", "alpha"])["utility"]
    found = {f"α={alpha}": value for alpha, value in results[ROUTER].items()}
    for row in pd.read_csv(done.folder / "targets.csv").query("router == @ROUTER").itertuples():
        found |= {
            f"{row.target} {name}": getattr(row, name) for name in ("accuracy", "cost", "met")
        }
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--splits", type=int, default=10)
    options, found = parser.parse_args(), []
    with TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for name in POOLS:
            stem, members = (FIVE | FRESH)[name]
            table = with_agreement(options.folder / f"{stem}.parquet", members.split())
            for seed in range(options.splits):
                ids = np.random.default_rng(seed).permutation(table["query_id"].unique())
                fitted = table["query_id"].isin(ids[:FIT_ROWS])
                table["split"] = np.where(fitted, "train", "test")
                agreed = table.assign(correct=table["agrees"].where(fitted, table["correct"]))
                for source, rows in (("golds", table), ("reference", agreed)):
                    labels = {"pool": name, "fitted to": source}
                    found.append(labels | figures(rows, costs_of(members)))
    means = pd.DataFrame(found).groupby(["pool", "fitted to"], sort=False).mean()
    print(means.round(3).to_string())


if __name__ == "__main__":
    main()
