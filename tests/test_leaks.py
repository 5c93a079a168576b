"""No question or passage is on both sides of a split, a fold or a resample."""

import numpy as np
import pandas as pd
import pytest

from disrouter.errors import InputError
from disrouter.metrics.resampling import bootstrap, folds, hold_out
from disrouter.outcomes.replay import ReplayTable
from disrouter.routers import Weights
from disrouter.routers.baselines.knn import Knn

COSTS = {"small": 0.1, "large": 0.3}


def repeated(questions=120, times=5):
    """Coin flips, which are the same each time that a question comes up, however it is typed."""
    flips = np.random.default_rng(0).random((questions, 2)) < 0.5
    forms = "Box {}: red?", "box {}: RED", " Box  {}: red ?", "Box {}: red?", "Box {}: red."
    return pd.DataFrame(
        {
            "query_id": f"{q}-{t}",
            "question": forms[t].format(q),
            "model": name,
            "correct": int(flip),
        }
        for q in range(questions)
        for t in range(times)
        for name, flip in zip(COSTS, flips[q], strict=True)
    )


def evidence_of(table, folder, seed=0):
    table.to_csv(folder / "t.csv", index=False)
    return ReplayTable(folder / "t.csv", COSTS).evidence(seed, set())


def boxes(rows):
    return set(rows.questions.str.extract(r"(\d+)")[0])


@pytest.mark.parametrize("seed", range(5))
def test_every_division_keeps_a_group_whole(seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(40, size=300)
    held, rest = hold_out(groups, 0.3, seed)
    assert sorted([*held, *rest]) == list(range(300)) and not set(groups[held]) & set(groups[rest])
    assert abs(len(held) - 90) <= np.bincount(groups).max() / 2
    assert pd.Series(folds(groups, 5)).groupby(groups).nunique().max() == 1
    times = np.bincount(bootstrap(groups, groups % 3, seed), minlength=300)
    each = pd.Series(times).groupby(groups)
    assert each.nunique().max() == 1 and each.first().sum() == len(set(groups)) and times.max() > 1


def test_a_repeated_question_is_fitted_on_tuned_on_or_scored(tmp_path, models, context):
    found = evidence_of(repeated(), tmp_path)
    router = Knn(str(models["encoder"]))
    router.fit(found.train, found.calibration, context)
    parts = list(map(boxes, (router.train, router.calibration, found.evaluation)))
    assert list(map(len, parts)) == [25, 11, 84] and len(set.union(*parts)) == 120
    assert found.passages.nunique() == 84  # Intervals count it once too.
    weights, rows = Weights.of("paper", 0), found.evaluation
    assert rows.mean_utility(router.route(rows.blinded(), weights).model, weights) < 0.62


def test_a_passage_stays_whole_and_tells_equal_questions_apart(tmp_path):
    table = repeated()
    table["passage"] = "On box " + table["query_id"].str.partition("-")[0]
    table["question"] = "What is the main idea of part " + table["query_id"].str[-1]
    scored = evidence_of(table, tmp_path).query_ids.str.partition("-")[0]
    assert set(scored.value_counts()) == {5} and scored.nunique() == 84


def test_the_order_of_the_rows_does_not_change_the_split(tmp_path):
    first, second = (
        evidence_of(repeated().sample(frac=1, random_state=n), tmp_path) for n in (0, 1)
    )
    assert set(first.query_ids) == set(second.query_ids)


def test_a_users_own_split_loses_the_fitting_rows_that_leak(tmp_path, caplog):
    table = repeated(30, 2)
    box, second = table["query_id"].str[:-2].astype(int), table["query_id"].str.endswith("1")
    table["split"] = np.select(
        [(box < 5) | (second & (box < 10)), second & (box < 14)], ["test", "validation"], "train"
    )
    found = evidence_of(table, tmp_path)
    assert list(map(len, (found.train, found.calibration, found.evaluation))) == [32, 4, 15]
    assert "9 of 45" in caplog.text
    with pytest.raises(InputError, match="split column"):
        evidence_of(table.assign(split=np.where(second, "test", "train")), tmp_path)
