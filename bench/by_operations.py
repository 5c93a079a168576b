"""A baseline for the synthetic pool that reads only the question: it counts its operations."""

import numpy as np
import pandas as pd

from disrouter.routers import Router


class ByOperations(Router):
    """The best model on the calibration rows that have as many sums and as many products."""

    needs = frozenset({"calibration", "questions"})

    def route(self, queries, weights):
        rows = self.calibration
        best = pd.DataFrame(rows.utilities(weights)).groupby(kinds(rows)).mean().idxmax(axis=1)
        return np.asarray(
            pd.Series(kinds(queries)).map(best).fillna(rows.best_single(weights)), int
        )


def kinds(rows):
    return (100 * rows.questions.str.count(r"\+") + rows.questions.str.count(r"\*")).to_numpy()
