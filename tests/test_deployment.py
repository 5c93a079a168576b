"""From a sweep's report to an answer: what is shipped is what was measured, and nothing else."""

import json
import re
import shlex
import shutil
import sqlite3
from contextlib import closing

import pandas as pd
import pytest
import world
from harness import work_of
from live_cascade import QUESTIONS, load

from disrouter import Cascade
from disrouter.engines import identity
from disrouter.errors import InputError
from disrouter.report.examples import examples_of
from disrouter.report.groups import JobGroup
from disrouter.serving.wording import with_options_apart, with_passage_apart, worded
from disrouter.types import Query


@pytest.mark.long
def test_each_recommendations_command_exports_what_the_report_measured(finished, capsys):
    own = "routers=[disrouter_calibrated,knn]", "alpha=[0.0,0.5]", "budget=0.45", "keep=0.9"
    jobs = finished.sweep(*own, "pool.use=[small,middle,large],[small,middle]")
    capsys.readouterr()
    finished.command("report", "out=advised")
    printed, folder = capsys.readouterr().out, finished.root / "advised"
    every = json.loads((folder / "recommendations.json").read_text())
    assert [next(iter(own.items())) for own in every] == [
        *(("alpha", 0), ("alpha", 0.5), ("budget", 0.45), ("keep", 0.9))
    ]
    assert {own["router"] for own in every} == {"best_single", "disrouter_calibrated"}
    assert every[0]["members"] == ["large"] and every[3]["run"] == jobs[0].run_id
    queries = world.questions(40, 144)
    for own in every:
        assert own["command"] in printed
        assert own["command"].replace("'", "&#39;") in (folder / "report.html").read_text()
        _, *words = shlex.split(own["command"])
        finished.command(*words)
        cascade = Cascade.from_folder(finished.root / words[1].removeprefix("to="))
        answers = [cascade.ask(query.question) for query in queries]
        right = [a.answer == q.golds[0] for a, q in zip(answers, queries, strict=True)]
        # A mix is measured by its expectation, and served by a draw.
        near = 1e-9 if "alpha" in own else 0.08
        assert list(cascade.members) == own["members"]
        assert sum(right) / 40 == pytest.approx(own["accuracy"], abs=near)
        assert sum(a.cost for a in answers) / 40 == pytest.approx(own["cost"], abs=near)


@pytest.mark.parametrize("router", ["disrouter_calibrated", "disrouter_rl"])
@pytest.mark.long
def test_a_subset_is_exported_as_a_run_of_those_members_decides(finished, router):
    use, to = "pool.use=[small,middle]", f"to=subset-{router}"
    (job,) = finished.sweep(use, f"routers=[{router}]", "alpha=0.5", "member_worth=false")
    finished.command("export", to, use, f"run={finished.first.run_id}", f"router={router}")
    cascade = Cascade.from_folder(finished.root / to.removeprefix("to="))
    for row in job.rows("decisions")[:8].itertuples():
        answer = cascade.ask(row.question, 0.5)
        assert (answer.path, answer.text) == (list(row.path), row.response)


@pytest.mark.long
def test_ask_says_what_it_took_and_what_it_passed_over(finished, capsys):
    taken = finished.sweep("routers=[disrouter_calibrated]", "alpha=0.2,0.5")[-1]
    (newer,) = finished.sweep("routers=[best_single]", "alpha=0.5")
    capsys.readouterr()
    finished.command("ask", QUESTIONS[0])
    said = capsys.readouterr().err
    assert f"run {taken.run_id}: pool tiny:small+middle+large, router disrouter_calibrated" in said
    assert f"Passed over the newer job {newer.run_id}" in said and "last job of its sweep" in said


def test_a_question_takes_the_runs_only_kind_and_a_budget_must_be_possible(finished):
    cascade = load(finished)
    assert cascade.ask(QUESTIONS[1], 0.2) == cascade.ask(QUESTIONS[1], 0.2, kind="number")
    kinds = {"tasks": dict.fromkeys("ab", cascade.config.tasks["digits"])}
    kinds |= {"kinds": {"a": "number", "b": "choice"}, "open_kinds": {"a": ["number"], "b": []}}
    mixed, query = cascade.config.model_copy(update=kinds), Query("", "", "Why?", "span", ())
    assert [worded(mixed, query, None, task).kind for task in (None, "a")] == ["span", "number"]
    with pytest.raises(InputError, match=r"cheapest member, small, costs 0\.1"):
        cascade.ask(QUESTIONS[0], budget=0.09)
    with pytest.raises(SystemExit, match="cheapest member"):
        finished.command("export", "to=poor", "budget=0.09", f"run={finished.first.run_id}")


PASSAGE, ASKED = "Ann lives in Oslo. Is Bo there? He is not.", "Where does Ann live?"


@pytest.mark.parametrize(
    "form",
    [
        *("{p}\n\n{q}", "{q}\n\n{p}", "{p}\n\nQuestion: {q}"),
        *("Context: {p}\nQuestion: {q}", "Question: {q}\n\nPassage:\n{p}", "{q}\ncontext: {p}"),
    ],
)
def test_a_passage_in_the_message_goes_where_the_run_had_its_passages(finished, form):
    config = load(finished).config
    query = Query("", "", form.format(p=PASSAGE, q=ASKED), "number", ())
    assert with_passage_apart(config, query, None) == query  # This run's questions have none.
    reading = config.model_copy(update={"passage_shares": {"digits": 1.0}})
    apart = with_passage_apart(reading, query, None)
    assert (apart.context, apart.question) == (PASSAGE, ASKED)


def test_a_message_is_divided_only_where_its_caller_marked_it(finished):
    reading = load(finished).config.model_copy(update={"passage_shares": {"digits": 1.0}})
    for text in ("Where did Dr. Ng see Mt. Etna?", "What is 4! over 2?", f"{PASSAGE}\n{ASKED}"):
        query = Query("", "", text, "number", ())
        assert with_passage_apart(reading, query, None) == query


def test_options_and_an_instruction_in_the_message_stay_with_the_question(finished):
    changes = {"kinds": {"digits": "choice"}, "open_kinds": {"digits": []}}
    config = load(finished).config.model_copy(update=changes | {"passage_shares": {"digits": 1.0}})
    for options in ("Options:\n(A) Oslo\n(B) Rome", "A. Oslo\nB. Rome"):
        query = Query("", "", f"{PASSAGE}\n\n{ASKED} Be brief.\n{options}", "span", ())
        apart = with_passage_apart(config, with_options_apart(config, query), None)
        assert (apart.context, apart.question) == (PASSAGE, f"{ASKED} Be brief.")
        assert apart.choices == ("Oslo", "Rome")


@pytest.mark.long
def test_only_files_that_loading_reads_count_and_older_work_is_found(workspace, monkeypatch):
    model = shutil.copytree(workspace.models["large"], workspace.root / "mine")
    (model / "train.json").write_text('["private"]')
    own = (
        f"pool.members.large.model={model}",
        "pool.use=[large]",
        "routers=[best_single]",
        "alpha=0.5",
    )
    with monkeypatch.context() as patch:  # As earlier releases did.
        patch.setattr(identity, "model_files", lambda folder: list(folder.iterdir()))
        (old,) = workspace.sweep(*own)
    assert work_of(workspace.sweep(*own)[0])["model_calls"] == 0
    workspace.command("export", "to=handed", f"run={old.run_id}")
    (model / "train.json").unlink()
    (model / "notes.txt").write_text("Tried on Monday.")
    assert work_of(workspace.sweep(*own)[0])["model_calls"] == 0
    assert load(workspace, run_id=old.run_id, store="store").ask(QUESTIONS[2]).text == "5"
    assert not list(workspace.root.glob("**/train.json"))
    (copy,) = workspace.root.glob("handed/models/*/mine")
    (copy / "._config.json").write_bytes(b"\0\5\x16\7")
    assert Cascade.from_folder(workspace.root / "handed").ask(QUESTIONS[2]).text == "5"
    (copy / "config.json").write_text('{"arch')
    with pytest.raises(InputError, match=r"config\.json is truncated or damaged"):
        Cascade.from_folder(workspace.root / "handed")


def test_an_export_refuses_a_swapped_adapter(finished):
    finished.command("export", "to=swapped", f"run={finished.first.run_id}")
    adapters = finished.root / "swapped/adapters/small"
    shutil.copytree(adapters / "sft", adapters / "calibrated", dirs_exist_ok=True)
    with pytest.raises(InputError, match="is not the adapter that small had"):
        Cascade.from_folder(finished.root / "swapped")


def test_finding_the_latest_run_reads_one_page_of_jobs(finished, tmp_path, monkeypatch):
    database = shutil.copytree(finished.root / "mlruns", tmp_path / "mlruns") / "mlflow.db"
    with closing(sqlite3.connect(database)) as db, db:
        for number, table in ((n, t) for n in range(200) for t in ("runs", "tags")):
            names = [row[1] for row in db.execute(f"PRAGMA table_info({table})")]
            changed = {"run_uuid": f"'{number:032}'", "start_time": "1"}
            values = ",".join(changed.get(name, f'"{name}"') for name in names)
            copying = f"INSERT INTO {table} SELECT {values} FROM {table} WHERE run_uuid = ?"
            db.execute(copying, [finished.first.run_id])
    kind, read = type(finished.mlflow), []
    search = kind.search_runs
    monkeypatch.setattr(
        kind, "search_runs", lambda *a, **k: read.append(search(*a, **k)) or read[-1]
    )
    Cascade.from_run(tracking_uri=f"sqlite:///{database}", store_dir=tmp_path / "store")
    assert 0 < sum(map(len, read)) <= 40


@pytest.mark.long
def test_the_recorded_thresholds_give_the_recorded_paths(finished):
    (job,) = finished.sweep("routers=[disrouter_calibrated,disrouter_sft]", "alpha=[0.0,0.5]")
    rules = job.table("thresholds").query("rule != 'no_fixed_threshold'")
    said = job.rows("confidences").set_index(["agent", "model", "query_id"])["confidence"].to_dict()
    decisions = job.rows("decisions").set_index(["router", "alpha"]).sort_index()
    assert set(rules["rule"]) == {"gate", "always_answers", "left_out"}
    for key, own in rules.groupby(["router", "alpha"]):
        for row in decisions.loc[key].itertuples():
            path = []
            for rule in own[own["rule"] != "left_out"].itertuples():
                path.append(rule.model)
                confidence = said.get((rule.agent, rule.model, row.query_id), 0.5)
                if confidence >= rule.answers_from or confidence < rule.answers_below:
                    break
            assert path == list(row.path)
    texts = "\n".join(examples_of(JobGroup("", [job]))[0]["texts"])
    assert re.search(r"small: answers, confidence 0\.\d+, needs at least 0\.500", texts)
    assert "left out by the rule" in texts


@pytest.mark.long
def test_a_wrong_answer_is_put_down_to_its_cause_by_the_agents_own_answers(finished):
    rows = finished.first.rows("decisions")
    assert not (rows["correct"] & (rows["loss"] == "no_one_could")).any()
    assert all(row.model in row.right_models for row in rows[rows["correct"]].itertuples())
    table = pd.DataFrame(
        {"query_id": n, "split": "train" if n < 4 else "test", "model": model}
        | {"correct": int(right), "confidence": said}
        for n in range(6)
        for model, right, said in (("a", n % 2, 0.1 if n % 2 else 0.9), ("b", 1 - n % 2, 0.5))
    )
    table.to_csv(finished.root / "causes.csv", index=False)
    (finished.root / "halfway.py").write_text(
        "from disrouter.routers.chain import Chain, at_least\n"
        "from disrouter.routers.self_routing import SelfRouter\n"
        "class Halfway(SelfRouter):\n"
        "    def chain(self, weights): return Chain(((0, at_least(0.5)),), 1)\n"
    )
    own = (
        "+router.mine._target_=halfway.Halfway",
        "routers=[mine,largest]",
        "alpha=0.5",
        "member_worth=false",
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(finished.root)
        (job,) = finished.jobs("replay", "-m", "table=causes.csv", "costs={a:0.1,b:0.2}", *own)
    causes = ["overconfident", "right_member_passed_on", "", "right_member_not_asked"]
    assert list(job.rows("decisions")["cause"]) == causes
