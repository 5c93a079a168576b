"""Grades open-ended answers by a model's verdict, which goes through the store like any other."""

from collections.abc import Sequence

from disrouter.engines.stored import StoredModel
from disrouter.grading import Grade, grade_all
from disrouter.grading.open_ended import judging
from disrouter.types import Query

# No member can have this name.
JUDGE = "(judge)"


class Judge:
    """A call that fails stops the job, so no answer is ever marked wrong for it."""

    def __init__(self, model: StoredModel) -> None:
        self.model = model

    def __call__(self, responses: Sequence[str], queries: Sequence[Query]) -> list[Grade]:
        grades = grade_all(responses, queries)
        asked = {
            row: judging(query, answer)
            for row, (query, (answer, right)) in enumerate(zip(queries, grades, strict=True))
            if query.is_judged and answer is not None and not right
        }
        verdicts = self.model.verdicts("grading", list(asked.values()))
        for row, verdict in zip(asked, verdicts, strict=True):
            grades[row] = grades[row][0], verdict.probability > 0.5
        return grades
