"""A log as a pool member: the join, its grades, and whole jobs before one."""

import json
from random import Random

import numpy as np
import pandas as pd
import pytest
import world
from harness import plan, work_of
from remote_model import saying

from disrouter import Cascade
from disrouter.config import Member
from disrouter.errors import InputError
from disrouter.outcomes.join import Logged, OtherQuestion, in_our_order, join
from disrouter.outcomes.recorded_member import RecordedMember
from disrouter.tasks.prompts import answering, routed_text
from disrouter.tasks.splits import Splits
from disrouter.types import Query

OPTIONS = ("Bb", "bb", "Both (A) and (B)", "1.5 m")
BIG = "+pool.members.big={recorded:log.csv,model:hosted,cost:0.9}"


def chooser(number, context="", options=OPTIONS):
    return Query(
        f"q{number}", "quiz", f"Which fits pen {number}?", "choice", ("B",), options, context
    )


def lettered(form, options, gap="\n"):
    return gap.join(form.format(letter, text) for letter, text in zip("ABCD", options, strict=True))


def member_of(rows, queries, tmp_path, use_logged_grades=True, **splits):
    pd.DataFrame(rows).assign(model="hosted").to_csv(tmp_path / "log.csv", index=False)
    config = Member(model="hosted", cost=1, recorded=str(tmp_path / "log.csv"))
    return RecordedMember("big", config, Splits(evaluation=queries, **splits), use_logged_grades)


@pytest.mark.parametrize(
    "written",
    [
        lambda q, options: Logged("", q.question, options),
        lambda q, options: Logged("", f"{q.question}\n{lettered('{}. {}', options)}"),
        lambda q, options: Logged(
            "", f" {q.question}\r\n{lettered('({}) {}', options, chr(10))}\n"
        ),
        lambda q, options: Logged("", "\n".join([q.question, *options])),
        lambda q, options: Logged(
            "", f"Pick one.\n\nQuestion: {q.question}\n{lettered('{}) {}', options)}\nAnswer:"
        ),
    ],
)
def test_a_question_is_found_however_a_log_lists_and_orders_its_options(written):
    rng, queries = Random(0), [chooser(number) for number in range(12)]
    orders = [tuple(rng.sample(OPTIONS, 4)) for _ in queries]
    log = [written(query, order) for query, order in zip(queries, orders, strict=True)][::-1]
    other_options = chooser(3, options=("a", "b", "c", "d"))
    assert not join([other_options], log)
    matches = join(queries, log)
    for number, (query, order) in enumerate(zip(queries, orders, strict=True)):
        row, options = matches[query.id]
        assert row == 11 - number
        ours = [in_our_order(letter, options, query) for letter in "ABCD"]
        assert [OPTIONS["ABCD".index(letter)] for letter in ours] == list(order)


def test_questions_on_different_passages_are_not_mistaken_for_each_other():
    here, there = (
        Query(name, "quiz", "Who won?", "span", (), context=f"A race in {name}.")
        for name in ("Oslo", "Lima")
    )
    for text in (routed_text(here), answering(here, "cot").text):
        assert list(join([here, there], [Logged("", text)])) == ["Oslo"]
        assert not join([there], [Logged("", text)])
    assert not join([here, there], [Logged("", "Who won?")])
    assert not join([here], [Logged("", "Who won?")] * 2)
    assert list(join([here], [Logged("", "Who won?")])) == ["Oslo"]


def test_an_id_comes_first_and_must_be_the_same_question():
    query = Query("7", "sums", "What is 1 + 1", "number", ("2",))
    assert join([query], [Logged("6", query.question), Logged("7", "")])["7"].row == 1
    assert join([query], [Logged("maps/7", ""), Logged("sums/7", "")])["7"].row == 1
    with pytest.raises(OtherQuestion):
        join([query], [Logged("7", "What is 1 + 12")])
    with pytest.raises(OtherQuestion):
        join([chooser(1)], [Logged("q1", chooser(1).question, ("a", "b", "c", "d"))])


def test_grades_come_from_the_log_or_else_its_answers_or_else_its_responses(tmp_path):
    queries, backwards = [chooser(number) for number in range(3)], OPTIONS[::-1]
    rows = {
        "question": [f"{query.question}\n{lettered('{}. {}', backwards)}" for query in queries],
        "correct": [1, 0, 0],
        "answer": ["B", "C", "A"],
        "response": ["Answer: B", "I wonder.", "So the answer is C."],
    }

    def graded(**options):
        answers = member_of(rows, queries, tmp_path, **options).answers(queries)
        assert list(answers["response"]) == rows["response"]
        return list(answers["correct"]), list(answers["answer"].fillna(""))

    # The right option is ours at B, and the log's at C.
    assert graded() == ([True, False, False], ["C", "B", "D"])
    assert graded(use_logged_grades=False) == ([False, True, False], ["C", "B", "D"])
    del rows["correct"], rows["answer"]
    assert graded() == ([False, False, True], ["C", "", "B"])
    rows["response"][0] = "{'sol': 3}"
    with pytest.raises(InputError, match="No answer can be read in 2 of hosted's 3 replies"):
        graded()


def test_bare_letters_are_refused_where_the_run_has_shuffled_the_options(tmp_path):
    queries, rows = [chooser(0)], {"query_id": ["q0"], "answer": ["B"]}
    assert member_of(rows, queries, tmp_path).answers(queries)["correct"].all()
    with pytest.raises(InputError, match="shuffled"):
        member_of(rows, queries, tmp_path, shuffled=True)
    rows["choices"] = [json.dumps(OPTIONS[1:] + OPTIONS[:1])]
    assert not member_of(rows, queries, tmp_path, shuffled=True).answers(queries)["correct"].any()


def write_log(workspace, numbers, **columns):
    """A hosted model that knows all but the trees."""
    queries = [query for query in world.questions(184) if int(query.id) in numbers]
    log = pd.DataFrame(
        {
            "model": "hosted",
            "question": query.question,
            "response": f"Answer: {0 if query.benchmark == 'tree' else query.golds[0]}",
            **columns,
        }
        for query in queries
    )
    log.to_csv(workspace.root / "log.csv", index=False)
    return queries


@pytest.mark.long
def test_a_run_leaves_out_what_the_log_lacks_and_gives_each_members_share(workspace, capsys):
    # No training row, 40 of the 48 calibration rows, and 32 of the 40 to evaluate.
    write_log(workspace, {*range(96, 136), *range(144, 176)})
    overrides = BIG, "pool.use=[middle,big]", "keep=0.95", "budget=0.7", "alpha=0.5"
    overrides += ("routers=[disrouter_calibrated,knn,largest,best_single]",)
    planned, job = plan(workspace, *overrides), workspace.run(*overrides)
    assert planned["model_calls"] == work_of(job)["model_calls"]
    assert [job.facts[f"data.rows.{n}"] for n in ("train", "calibration", "evaluation")] == [
        96,
        40,
        32,
    ]
    printed = capsys.readouterr().out
    assert "lacks 8 of 48 calibration rows and 8 of 40 evaluation rows" in printed
    results = job.table("results").query("scope == 'all'").set_index("router")
    assert results.loc["largest", "accuracy"] == 0.75
    assert results.loc["disrouter_calibrated", "accuracy"] == 0.75

    targets = job.table("targets")
    assert targets["cost"].tolist() == pytest.approx(
        (0.3 * targets["share.middle"] + 0.9 * targets["share.big"]).tolist()
    )
    assert (targets["share.middle"] + targets["share.big"]).tolist() == pytest.approx([1] * 8)
    assert " 0/100" in printed
    workspace.command("report")
    for advice in json.loads((workspace.root / "report/recommendations.json").read_text()):
        shares = advice["shares"]
        assert advice["cost"] == pytest.approx(0.3 * shares["middle"] + 0.9 * shares["big"])
    with pytest.raises(SystemExit, match=r"big is recorded.*pool\.members\.big\.server=URL"):
        workspace.command("export", "to=cascade")
    assert not (workspace.root / "cascade").exists()


@pytest.mark.long
def test_a_recorded_member_scores_as_the_live_one_that_wrote_its_log(workspace, mock):
    routers = "routers=[disrouter_calibrated,disrouter_sft,knn,frugalgpt,oracle,best_single]"
    live = workspace.run(routers, "pool.use=[middle,large]")
    log = live.rows("outcomes", ["model", "question", "response"]).query("model == 'large'")
    log.assign(model="hosted").sample(frac=1, random_state=0).to_csv(workspace.root / "log.csv")
    job = workspace.run(routers, BIG, "pool.use=[middle,big]")
    figures = ["router", "alpha", "scope", "accuracy", "cost", "utility", "utility_low"]
    pd.testing.assert_frame_equal(job.table("results")[figures], live.table("results")[figures])

    mock.reply = lambda body, message: saying("Answer: 5")
    served = f"from_run={job.run_id}", f"++pool.members.big.server='{mock.url}'"
    (again,) = workspace.jobs("run", *served)
    assert work_of(again)["model_calls"] == 0 and not mock.bodies
    workspace.command("export", "to=cascade")
    answer = Cascade.from_folder(workspace.root / "cascade").ask("Box 1: which digit is iron?", 0.2)
    assert (answer.model, mock.bodies[-1]["model"]) == ("big", "hosted")


@pytest.mark.long
def test_a_log_gives_golds_and_dollars_in_a_sweep(workspace):
    write_log(workspace, range(8, 184), tokens_in=1000, tokens_out=500, correct=0)
    prices = "+pool.members.middle.price={input:1,output:1}", "cost_by=dollars"
    overrides = BIG, "pool.use=[middle,big]", "routers=[largest,smallest,disrouter_calibrated]"
    with pytest.raises(SystemExit, match="cannot price 176 of big's replies"):
        workspace.run(*overrides, *prices)
    assert not (workspace.root / "store/replies.sqlite").exists() or not workspace.runs("")
    prices += ("+pool.members.big.price={input:2,output:4}",)
    for job in workspace.sweep(*overrides, *prices, "reference=big", "alpha=0.2,0.8"):
        assert job.facts["data.rows.train"] == 88
        decisions = job.rows("decisions").groupby("router")
        # Both say 0 for a tree, so they differ on the metals alone.
        assert decisions["correct"].mean()[["largest", "smallest"]].tolist() == [1, 0.75]
        assert np.allclose(decisions.get_group("largest")["cost_usd"], 0.004)


@pytest.mark.parametrize(
    ("numbers", "override", "message"),
    [
        (range(96), "pool.use=[middle,big]", "none of the 40 evaluation questions"),
        (range(144, 184), "pool.use=[middle,big]", "none of the 48 calibration questions"),
        (range(184), "pool.members.big.cost=0.05", "big is recorded, and so gives no confidence"),
        (range(184), "pool.members.big.model=other", "no rows for 'other'. Its models: hosted"),
    ],
)
def test_a_log_that_cannot_serve_is_refused_before_any_model_works(
    workspace, numbers, override, message
):
    write_log(workspace, numbers)
    with pytest.raises(SystemExit, match=message):
        plan(workspace, BIG, override, "routers=[disrouter_calibrated]")


def test_a_token_count_with_a_point_between_thousands_is_refused(tmp_path):
    queries, rows = [chooser(0)], {"query_id": ["q0"], "correct": [1], "tokens_in": ["1.200"]}
    with pytest.raises(InputError, match=r"row 2: tokens_in is '1\.200'"):
        member_of(rows, queries, tmp_path).usage(queries)
