"""What a training measures on samples of the calibration rows: curves, and unforced replies."""

from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from disrouter.agents import Agent
from disrouter.engines.base import in_order
from disrouter.engines.follow_up import with_follow_ups
from disrouter.grading import extract_answer, is_rejection
from disrouter.grading.markers import OPENERS
from disrouter.metrics.assessment import within_auroc
from disrouter.pool.member import PoolMember
from disrouter.progress import log
from disrouter.types import Adapter, Probe, PromptStyle, Query, Reply, Request

if TYPE_CHECKING:
    from disrouter.engines.hf.model import LoadedModel

# There is a held-out row for this many training rows, within these bounds, so the curves are cheap.
_TRAINING_ROWS_EACH, _LEAST_ROWS, _MOST_ROWS = 8, 32, 512
# Each is written once in every scenario.
_UNFORCED_ROWS = 50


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


def unforced_replies(
    member: PoolMember, agent: Agent, model: "LoadedModel", adapter: Adapter
) -> pd.DataFrame:
    """What a trained agent writes when it is left to answer or reject. Empty for other kinds.

    A verdict compares just two tokens, so it cannot show that the agent would write either.
    """
    calibration = member.splits.calibration
    count = min(len(calibration), _UNFORCED_ROWS)
    queries = [calibration[place * len(calibration) // count] for place in range(count)]
    cases, requests = [], []
    for query in queries:
        for scenario in agent.signals.values():
            seat = replace(member.seat, adapter=adapter, scenario=scenario)
            request = agent.unforced(seat, query)
            if request:
                cases.append((query, scenario.slug if scenario else ""))
                requests.append(request)
    if not requests:
        return pd.DataFrame()

    def write(asked: list[Request]) -> list[Reply]:
        return in_order(model.generate(asked, adapter))

    log.info("%s: writing %d unforced replies", member.name, len(requests))
    replies = with_follow_ups(requests, write(requests), write)
    return pd.DataFrame(
        {
            "query_id": query.id,
            "scenario": scenario,
            "response": reply.text,
            "follows_format": follows_format(reply.text, query, member.seat.style),
        }
        for (query, scenario), reply in zip(cases, replies, strict=True)
    )


def follows_format(response: str, query: Query, style: PromptStyle) -> bool:
    """Whether a reply is a rejection, or opens as a trained answer does and gives an answer."""
    if is_rejection(response):
        return True
    answer = extract_answer(response, query.kind, query.choices)
    return response.startswith(OPENERS[style]) and answer is not None
