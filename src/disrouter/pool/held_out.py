"""The held-out curves of a training: its loss and AUROC on a sample of the calibration rows."""

from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from disrouter.agents import Agent
from disrouter.engines.base import in_order
from disrouter.metrics.assessment import within_auroc
from disrouter.pool.member import PoolMember
from disrouter.types import Adapter, Probe

if TYPE_CHECKING:
    from disrouter.engines.hf.model import LoadedModel

# There is a held-out row for this many training rows, within these bounds, so the curves are cheap.
_TRAINING_ROWS_EACH, _LEAST_ROWS, _MOST_ROWS = 8, 32, 512


class HeldOutCurves:
    """A validation set: some calibration rows, and whether the base model answers each rightly.

    An agent that writes replies to find its confidence gets none, since that would be slow.
    """

    def __init__(self, member: PoolMember, agent: Agent, adapter: Adapter) -> None:
        self.agent, self.settings = agent, member.settings
        scenario = agent.signals[agent.middle_signal]
        self.seat = replace(member.seat, adapter=adapter, scenario=scenario)
        rows = member.splits.calibration
        size = min(max(len(member.splits.train) // _TRAINING_ROWS_EACH, _LEAST_ROWS), _MOST_ROWS)
        self.queries = [] if agent.reads_answer or agent.fits_a_probe else rows
        self.queries = self.queries[:: max(1, len(rows) // size)]
        self.calls: list[Any] = [agent.validated_calls(self.seat, q, None) for q in self.queries]
        if not all(isinstance(call, Probe) for own in self.calls for call in own):
            self.queries = []
        requests = list(map(member.seat.request, self.queries))
        replies = member.model.generate("base answers on held-out rows", requests)
        grades = member.model.grade([reply.text for reply in replies], self.queries)
        self.correct = np.array([right for _, right in grades])

    def measure(self, model: "LoadedModel") -> dict[str, float]:
        """The metrics of the adapter that is attached to `model`."""
        if not self.queries:
            return {}
        verdicts = iter(in_order(model.verdicts([call for own in self.calls for call in own])))
        confidence = np.array(
            [
                self.agent.validated_confidence(query, list(islice(verdicts, len(own))))
                for query, own in zip(self.queries, self.calls, strict=True)
            ]
        )
        loss = self.agent.held_out_loss(self.seat, confidence, self.correct, self.settings)
        area = within_auroc(confidence, self.correct, [query.benchmark for query in self.queries])
        return {"held_out_loss": loss} | ({} if np.isnan(area) else {"held_out_auroc": area})
