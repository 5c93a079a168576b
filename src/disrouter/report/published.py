"""The utilities that the paper reports (arXiv:2510.19208), to set beside a run of its setting."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from disrouter.report.listings import Listing
from disrouter.tasks.catalogue import BENCHMARKS

_COSTS = {"0.5B": 0.1, "1.5B": 0.2, "3B": 0.4, "7B": 0.7, "14B": 0.9}
_IN_DOMAIN = {
    "oracle": (0.87, 0.79, 0.70),
    "disrouter_rl": (0.73, 0.61, 0.52),
    "disrouter_sft": (0.72, 0.57, 0.43),
    "graphrouter": (0.68, 0.53, 0.45),
    "frugalgpt": (0.64, 0.52, 0.43),
    "forc": (0.65, 0.47, 0.37),
    "automix": (0.63, 0.29, 0.18),
    "routellm": (0.41, 0.36, 0.31),
    "random": (0.58, 0.44, 0.30),
    "largest": (0.67, 0.40, 0.13),
    "smallest": (0.36, 0.33, 0.30),
}
_OUT_OF_DOMAIN = {"oracle": 0.72, "disrouter_rl": 0.48, "frugalgpt": 0.42, "graphrouter": 0.39}
# By the sizes in the pool, and then by scope, α and router.
PUBLISHED: dict[tuple[str, ...], dict[tuple[str, float, str], float]] = {
    tuple(_COSTS): {
        ("in_domain", alpha, router): utilities[place]
        for place, alpha in enumerate((0.2, 0.5, 0.8))
        for router, utilities in _IN_DOMAIN.items()
    }
    | {("out_of_domain", 0.5, router): utility for router, utility in _OUT_OF_DOMAIN.items()},
    ("1.5B", "3B", "14B"): {("in_domain", 0.5, "disrouter_rl"): 0.60},
}


def beside_published(facts: Mapping[str, Any], results: pd.DataFrame) -> Listing:
    """Our utilities beside the paper's. Empty unless the pool, tasks and utility are its own."""
    ours = {(r["scope"], r["alpha"], r["router"]): r for r in results.to_dict("records")}
    rows = [
        [
            router,
            f"{alpha:g}",
            scope.replace("_", " "),
            f"{row['utility']:.3f} ({row['utility_low']:.3f}, {row['utility_high']:.3f})",
            f"{theirs:.2f}",
            f"{row['utility'] - theirs:+.2f}",
        ]
        for (scope, alpha, router), theirs in _published_for(facts).items()
        if (row := ours.get((scope, alpha, router)))
    ]
    title = "Our utility, with its 95% interval, and the paper's, whose prompts and rows differ"
    headers = ["router", "α", "benchmarks", "ours", "published", "difference"]
    return Listing(title, headers, rows)


def _published_for(facts: Mapping[str, Any]) -> dict[tuple[str, float, str], float]:
    def under(prefix: str) -> dict[str, Any]:
        return {k.removeprefix(prefix): v for k, v in facts.items() if k.startswith(prefix)}

    held_out = sorted(name for name, own in BENCHMARKS.items() if not own.train_splits)
    setting = facts["utility"], facts.get("cost_by", "fixed"), facts.get("prompt")
    tasks = set(under("scored_split.")), facts.get("out_of_domain")
    if (setting, tasks) != (
        ("paper", "fixed", "cot"),
        (set(BENCHMARKS), held_out),
    ) or "reference" in facts:
        return {}
    # Each value is the model's name, then @, then its revision and precision.
    models = [fact.partition("@")[0] for fact in under("model.").values()]
    for sizes, figures in PUBLISHED.items():
        names = [f"Qwen/Qwen2.5-{size}-Instruct" for size in sizes]
        if models == names and facts["costs"] == ", ".join(f"{_COSTS[size]:g}" for size in sizes):
            return figures
    return {}
