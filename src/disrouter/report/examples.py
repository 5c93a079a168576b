"""The report's single queries: each router's path, with confidences beside their thresholds."""

from collections import defaultdict
from typing import Any

import pandas as pd

from disrouter.report.job import Job, JobGroup

Row = dict[Any, Any]
_SHOWN_CHARACTERS = 1500


def examples_of(group: JobGroup) -> list[Row]:
    """Those of the first seed, as the page's script reads them."""
    jobs = [job for job in group.jobs if job.facts["seed"] == group.seeds[0]]
    rows = group.shown.of(pd.concat([job.rows("examples") for job in jobs]))
    rows = rows.drop_duplicates(["router", "alpha", "query_id"], keep="last")
    rows = rows.fillna(dict.fromkeys(["response", "gold", "cause"], ""))
    confidences = _confidences(jobs, set(rows["query_id"]))
    rules: dict[tuple[str, float], list[Row]] = defaultdict(list)
    for rule in JobGroup("", jobs).table("thresholds").to_dict("records"):
        rules[rule["router"], rule["alpha"]].append(rule)
    queries: dict[str, Row] = {}
    for row in rows.to_dict("records"):
        query = queries.setdefault(
            row["query_id"],
            {
                "id": row["query_id"],
                "question": _clipped(row["question"], at_start=False) or "(not recorded)",
                "gold": row["gold"] or "not recorded",
                "texts": {},
                "routes": [],
            },
        )
        own, said = rules[row["router"], row["alpha"]], confidences[row["query_id"]]
        steps = [_step(rule, row, said) for rule in own] or _plain_steps(row)
        right = ", ".join(row.get("right_models", ["not recorded"])) or "no one"
        texts = "\n".join(steps), right, _clipped(row["response"], at_start=True)
        query["routes"].append(
            [
                *(row["alpha"], row["router"], round(row["cost"], 4), row["correct"]),
                *(row.get("loss", "none"), row.get("cause", "")),
                # Most routers share these, so each is written once.
                *(query["texts"].setdefault(text, len(query["texts"])) for text in texts),
            ]
        )
    for query in queries.values():
        query["texts"] = list(query["texts"])
        query["routes"].sort(key=lambda route: route[0])  # A cluster's jobs start in any order.
    return list(queries.values())


def _confidences(jobs: list[Job], ids: set[str]) -> dict[str, dict[tuple[str, str], float]]:
    """By query, and then by agent and member."""
    found: dict[str, dict[tuple[str, str], float]] = defaultdict(dict)
    for job in (job for job in jobs if "confidences.parquet" in job.sizes):
        table = job.rows("confidences")
        for row in table[table["query_id"].isin(ids)].to_dict("records"):
            found[row["query_id"]][row["agent"], row["model"]] = row["confidence"]
    return found


def _step(rule: Row, row: Row, said: dict[tuple[str, str], float]) -> str:
    """What one member did, and why."""
    model, path = rule["model"], list(row["path"])
    did = "answers" if model == row["model"] else "passes" if model in path else "not asked"
    if rule["rule"] == "left_out":
        did = "left out by the rule"
    elif rule["rule"] == "no_fixed_threshold" and model in path and len(path) > 1:
        did += f" (stop {path.index(model) + 1})"
    confidence = said.get((rule["agent"], model))
    facts = [] if confidence is None else [f"confidence {confidence:.3f}"]
    if rule["rule"] == "gate":
        bounds = {"at least": rule["answers_from"], "under": rule["answers_below"]}
        needed = [f"{side} {value:.3f}" for side, value in bounds.items() if not pd.isna(value)]
        facts.append(f"needs {' or '.join(needed)}" if needed else "no confidence is enough")
    elif rule["rule"] == "always_answers":
        facts.append("no threshold")
    return f"{model}: {', '.join([did, *facts])}"


def _plain_steps(row: Row) -> list[str]:
    """The path alone, for a router with no recorded thresholds."""
    confidences = row.get("confidences", [None] * len(row["path"]))
    return [
        f"{model}: {'answers' if stop == len(row['path']) else 'passes'}"
        + ("" if pd.isna(confidence) else f", confidence {confidence:.3f}")
        for stop, (model, confidence) in enumerate(zip(row["path"], confidences, strict=True), 1)
    ]


def _clipped(text: str, at_start: bool) -> str:
    """A response loses its start, since its end holds the answer."""
    if (extra := len(text) - _SHOWN_CHARACTERS) <= 0:
        return text
    if at_start:
        return f"[{extra:,} earlier characters …] {text[extra:]}"
    return f"{text[:-extra]} [… {extra:,} more characters]"
