"""The panel that shows who answers, with a row for each router."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection

from disrouter.report.job import JobGroup
from disrouter.report.style import Badge, title, wrapped

_NAME_CHARACTERS = 24


def who_answers(axes: Axes, group: JobGroup, badges: Mapping[str, Badge]) -> float:
    details = group.table("details", "all")
    varying = details[~details["router"].isin(["smallest", "largest", "random"])]
    details = (varying if len(varying) else details).sort_values("alpha", kind="stable")
    routers, alphas = list(details["router"].unique()), list(details["alpha"].unique())
    step = 0.84 / len(alphas)
    within_router = details["alpha"].map(alphas.index) * step
    top = (details["router"].map(routers.index) + within_router - 0.42).to_numpy()
    left, bottom = np.zeros(len(details)), top + 0.9 * step
    for model, badge in badges.items():
        if f"share.{model}" in details:
            # One patch for all of a member's bars, since a sweep has hundreds.
            right = left + details[f"share.{model}"].to_numpy()
            corners = np.transpose(
                [(left, top), (right, top), (right, bottom), (left, bottom)], (2, 0, 1)
            )
            axes.add_collection(
                PolyCollection(list(corners), facecolor=badge.colour, label=badge.label)
            )
            left = right
    axes.set(xlabel="share of queries", ylabel="router", xlim=(0, 1))
    listed = ", ".join(f"{alpha:g}" for alpha in alphas)
    title(axes, f"Who answers at α = {listed} (top to bottom)", group)
    labels = [wrapped(name, _NAME_CHARACTERS) for name in routers]
    axes.set_yticks(range(len(routers)), labels)
    axes.set_ylim(len(routers) - 0.5, -0.5)
    lines = max(label.count("\n") + 1 for label in labels)
    return 1.8 + len(routers) * max(0.3, 0.07 * len(alphas), 0.19 * lines)
