"""Measures grading: its agreement with labels, its speed, what follow-ups do, and a judge.

grading_check.py agreement RESPONSES.jsonl        # rows with response, kind, choices and expected
grading_check.py speed RESPONSES.jsonl            # the same rows
grading_check.py follow-up experiment=cpu_cot ... # a run's overrides; uses its calibration rows
grading_check.py judge PAIRS.jsonl judge.model=ID # rows with question, gold, response and correct
"""

import json
import sys
import time
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import pandas as pd

from disrouter import extract_answer, is_correct


def agreement(path):
    """Rules are developed on the even-numbered rows, counted from 0. The odd ones are held out."""

    def agrees(row):
        choices = row.choices if row.kind == "choice" else None
        if pd.isna(row.expected):
            return extract_answer(row.response, row.kind, choices) is None
        return is_correct(row.response, row.expected, row.kind, choices)

    rows = pd.read_json(path, lines=True, dtype=False).query("kind in ['choice', 'number']")
    rows = rows.assign(agrees=list(map(agrees, rows.itertuples())), held_out=rows.index % 2 == 1)
    print(rows.groupby(["kind", "held_out"])["agrees"].agg(["sum", "size", "mean"]).round(3))


def speed(path):
    rows = [json.loads(line) for line in Path(path).read_text().splitlines()]
    started = time.perf_counter()
    for number, row in enumerate(islice(cycle(rows), 100_000)):
        # No two are alike, so no cache helps.
        response = row["response"] + " " * (number // len(rows))
        is_correct(response, row["expected"] or "A", row["kind"], row.get("choices"))
    print(f"100,000 replies in {time.perf_counter() - started:.1f} s")


def stored_model(name, member, settings):
    from disrouter.engines.cached import CachedModel
    from disrouter.engines.stats import RunStats
    from disrouter.store import Store

    return CachedModel(name, member, settings.engine, Store(settings.store.dir), RunStats())


def follow_up(*overrides):
    from disrouter.agents import Seat
    from disrouter.cli.composition import compose
    from disrouter.tasks.load import load_splits

    settings = compose([*overrides, "generation.follow_up=true"])
    queries = load_splits(settings.benchmarks, settings.data, settings.task).calibration
    frames = []
    for name, member in settings.pool.chosen.items():
        model = stored_model(name, member, settings)
        requests = list(map(Seat.of(settings, model.identity.encoder_decoder).request, queries))
        plain = model.generate("answers", [replace(r, follow_up=0) for r in requests])
        followed = model.generate("answers", requests)
        before, after = (model.grade([r.text for r in rs], queries) for rs in (plain, followed))
        columns = {
            "followed_up": [reply.followed_up for reply in followed],
            "unreadable_before": [answer is None for answer, _ in before],
            "unreadable_after": [answer is None for answer, _ in after],
            "right_before": [right for _, right in before],
            "right_after": [right for _, right in after],
            "tokens_before": [reply.prompt_tokens + reply.new_tokens for reply in plain],
            "tokens_after": [reply.prompt_tokens + reply.new_tokens for reply in followed],
        }
        frames.append(pd.DataFrame(columns).assign(model=name))
        model.engine.unload()
    table = pd.concat(frames)
    print(table.groupby("model", sort=False).mean().round(3).to_string())
    change = table["right_after"].astype(int) - table["right_before"]
    print(f"Of {len(table)} replies, {sum(change > 0)} became right and {sum(change < 0)} wrong")


def judge(path, *overrides):
    from disrouter.cli.composition import compose
    from disrouter.engines.judge import Judge
    from disrouter.types import Query

    settings, rows = compose(overrides), pd.read_json(path, lines=True, dtype=False)
    queries = [Query("", "", r.question, "judge", (r.gold,)) for r in rows.itertuples()]
    grades = Judge(stored_model("judge", settings.judge.member, settings))(
        rows["response"], queries
    )
    rows["judge"] = [right for _, right in grades]
    rows["exact"] = [is_correct(r.response, r.gold, "span") for r in rows.itertuples()]
    groups = rows.groupby(["group", "correct"] if "group" in rows else "correct")
    print("The share marked right:")
    print(groups[["judge", "exact"]].mean().round(3).assign(n=groups.size()).to_string())


if __name__ == "__main__":
    works = {"agreement": agreement, "speed": speed, "follow-up": follow_up, "judge": judge}
    if len(sys.argv) < 3 or sys.argv[1] not in works:
        sys.exit(__doc__)
    works[sys.argv[1]](*sys.argv[2:])
