"""The order of members under `cost_by=compute` or `dollars`, which their replies decide."""

import numpy as np
import pandas as pd

from disrouter.config import Settings
from disrouter.engines.executor import is_placeholder
from disrouter.memo import memoised
from disrouter.metrics.scopes import scored_weights
from disrouter.pool.member import PoolMember
from disrouter.progress import log
from disrouter.routers.costs import MEASURES, usage_of
from disrouter.stages.context import JobContext
from disrouter.stages.load import Pool
from disrouter.types import tokens_of


def by_measured_cost(job: JobContext, pool: Pool) -> Settings | None:
    """Settings whose `cost`s put the members in order of their real costs; None if they are so.

    It comes before any training, since the last member needs none. The replies that it measures
    are ones that the run needs anyway.
    """
    settings = job.settings
    if (measure := MEASURES.get(settings.cost_by)) is None or len(pool.names) == 1:
        return None
    rows = pool.splits.calibration
    amounts = {member.name: _amounts(job, member, measure) for member in pool.members}
    amounts |= {name: logged.usage(rows)[measure] for name, logged in pool.recorded.items()}
    # The rows are weighted as routers will weigh them.
    benchmarks = pd.Series([query.benchmark for query in rows])
    weights = scored_weights(benchmarks, sorted(set(benchmarks) - set(pool.splits.scored_split)))
    means = np.array([weights @ amounts[name] for name in pool.names])
    if np.isnan(means).any() or (np.diff(means) >= 0).all():
        return None
    members = dict(settings.pool.members)
    for name, mean in zip(pool.names, means / means.max(), strict=True):
        members[name] = members[name].model_copy(update={"cost": float(mean)})
    ordered = settings.pool.model_copy(update={"members": members})
    log.info(
        "By %s, members are asked in the order %s.", settings.cost_by, ", ".join(ordered.chosen)
    )
    return settings.model_copy(update={"pool": ordered})


def _amounts(job: JobContext, member: PoolMember, measure: str) -> np.ndarray:
    """What each of its base answers to the calibration rows came to."""
    rows, model = member.splits.calibration, member.model
    requests = list(map(member.seat.request, rows))

    def tokens() -> np.ndarray:
        with job.using(member), job.stats.stage("replies"):
            replies = model.generate("base answers on calibration rows", requests)
        # A plan takes a reply that is not yet written to be as long as any member's.
        guess = len(requests[0].prompt.text) / 4, requests[0].max_new_tokens / 2
        return np.array([guess if is_placeholder(r) else tokens_of(r) for r in replies], float).T

    inputs = ["tokens", model.keys.current, requests, model.executor.dry_run]
    read, written = memoised(inputs, tokens)
    return np.asarray(usage_of(read, written, model.engine.parameters, model.member.price)[measure])
