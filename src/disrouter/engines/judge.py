"""Grades open-ended answers by a model's verdict, which goes through the store like any other."""

from collections.abc import Sequence

from disrouter.engines.cached import CachedModel
from disrouter.engines.executor import PLACEHOLDER
from disrouter.grading import Grade, grade_all
from disrouter.grading.open_ended import judging
from disrouter.types import Query

# No member can have this name.
JUDGE = "(judge)"


class Judge:
    """A grader that asks a model whether an answer agrees with the reference.

    A call that fails stops the job, so no answer is ever marked wrong for it. An answer that the
    judge's server filters keeps its grade by exact match.
    """

    def __init__(self, model: CachedModel) -> None:
        self.model = model

    def __call__(self, responses: Sequence[str], queries: Sequence[Query]) -> list[Grade]:
        grades = grade_all(responses, queries)
        asked = {}
        for row, (query, (answer, right)) in enumerate(zip(queries, grades, strict=True)):
            # In a dry run, any reply that is not yet written may need a verdict.
            answer = PLACEHOLDER if PLACEHOLDER in responses[row] else answer
            if query.is_judged and answer is not None and not right:
                asked[row] = judging(query, answer)
        verdicts = self.model.verdicts("grading", list(asked.values()))
        for row, verdict in zip(asked, verdicts, strict=True):
            grades[row] = grades[row][0], verdict.probability > 0.5
        return grades
