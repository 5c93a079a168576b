"""The report's single queries: each router's path, with confidences beside their thresholds."""

from collections import defaultdict
from typing import Any

import pandas as pd

from disrouter.report.groups import JobGroup

Row = dict[Any, Any]
_SHOWN_CHARACTERS = 1500


def examples_of(group: JobGroup) -> list[Row]:
    """Those of the first seed, as the page's script reads them."""
    jobs = [job for job in group.jobs if job.facts["seed"] == group.seeds[0]]
    rows = group.shown.of(pd.concat([job.rows("examples") for job in jobs]))
    rows = rows.drop_duplicates(["router", "alpha", "query_id"], keep="last")
    rows = rows.fillna(dict.fromkeys(["response", "gold", "cause"], ""))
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
        stops = zip(row["path"], row.get("confidences", []), strict=False)
        said = {model: confidence for model, confidence in stops if not pd.isna(confidence)}
        path_alone = [{"model": model, "rule": ""} for model in dict.fromkeys(row["path"])]
        steps = [
            _step(rule, row, said) for rule in rules[row["router"], row["alpha"]] or path_alone
        ]
        right = ", ".join(row.get("right_models", ["not recorded"])) or "no one"
        texts = "\n".join(steps), right, _clipped(row["response"], at_start=True)
        route = [row["alpha"], row["router"], round(row["cost"], 4), row["correct"]]
        route += [row.get("loss", "none"), row.get("cause", "")]
        for text in texts:  # Most routers share these, so each is written once.
            route.append(query["texts"].setdefault(text, len(query["texts"])))
        query["routes"].append(route)
    for query in queries.values():
        query["texts"] = list(query["texts"])
        query["routes"].sort(key=lambda route: route[0])  # A cluster's jobs start in any order.
    return list(queries.values())


def _step(rule: Row, row: Row, said: dict[str, float]) -> str:
    """What one member did, and why. `said` has only the confidences that the router read."""
    model = rule["model"]
    path = list(row["path"])
    did = "passes" if model in path else "not asked"
    if model == row["model"]:
        did = "answers"
    if rule["rule"] == "left_out":
        did = "left out by the rule"
    elif rule["rule"] == "no_fixed_threshold" and model in path and len(path) > 1:
        did += f" (stop {path.index(model) + 1})"
    facts = [f"confidence {said[model]:.3f}"] if model in said else []
    if rule["rule"] == "gate":
        bounds = {"at least": rule["answers_from"], "under": rule["answers_below"]}
        needed = [f"{side} {value:.3f}" for side, value in bounds.items() if not pd.isna(value)]
        facts.append(f"needs {' or '.join(needed)}" if needed else "no confidence is enough")
    elif rule["rule"] == "always_answers":
        facts.append("no threshold")
    return f"{model}: {', '.join([did, *facts])}"


def _clipped(text: str, at_start: bool) -> str:
    """A response loses its start, since its end holds the answer."""
    extra = len(text) - _SHOWN_CHARACTERS
    if extra <= 0:
        return text
    if at_start:
        return f"[{extra:,} earlier characters …] {text[extra:]}"
    return f"{text[:-extra]} [… {extra:,} more characters]"
