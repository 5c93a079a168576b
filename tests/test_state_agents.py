"""The probe, early-exit and log-probability agents, through every verb, on the tiny pool."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import world
from harness import Workspace, plan, serving, work_of
from live_cascade import QUESTIONS, chat
from sklearn.metrics import roc_auc_score
from transformers import AutoTokenizer

from disrouter import Cascade
from disrouter.agents import Features
from disrouter.agents.calibrated import asked_if_able
from disrouter.serving.app import create_app
from disrouter.support import memo
from disrouter.tasks import prompts
from disrouter.training.linear_probe import fit_probe, probe_confidence

pytestmark = pytest.mark.xdist_group("state")
AGENTS = ["disrouter_probe", "disrouter_early_exit", "disrouter_logprob"]
# A reply is a digit and the end token. Qwen's tokenizer has the space before a digit apart.
WRITTEN = {"small": 2, "middle": 3, "large": 3}
COMMON = (
    f"routers=[{','.join(AGENTS)},mesh,largest]",
    "+router.mesh={_target_:disrouter.routers.mesh.Mesh,method:early_exit}",
    *("+agent.early_exit.tokens=1", "alpha=0.2", "member_worth=false"),
)


@pytest.fixture(scope="module")
def ran(models, tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("state"), models)
    workspace.planned = plan(workspace, *COMMON)
    (workspace.job,) = workspace.sweep(*COMMON)
    workspace.command("export", "to=handed", f"run={workspace.job.run_id}")
    return workspace


def decisions(job, router):
    return job.rows("decisions").query("router == @router")


def test_a_probe_finds_the_layer_that_knows_and_claims_nothing_on_noise():
    rng = np.random.default_rng(0)
    states, right = rng.normal(size=(600, 4, 50)), rng.random(600) < 0.4
    noise = fit_probe(list(map(Features, states[:300])), right[:300], range(300))
    assert np.std([probe_confidence(noise, Features(state)) for state in states[300:]]) < 0.05
    states[right, 2, :4] += 0.8
    probe = fit_probe(list(map(Features, states[:300])), right[:300], range(300))
    said = [probe_confidence(probe, Features(state)) for state in states[300:]]
    # The best possible is Φ(1.6 / √2) = 0.87.
    assert probe["layer"] == [2] and roc_auc_score(right[300:], said) > 0.8
    assert np.mean(said) == pytest.approx(0.4, abs=0.05)
    always_right = fit_probe([Features()] * 8, np.ones(8, dtype=bool), range(8))
    assert probe_confidence(always_right, Features()) == pytest.approx(0.9)


@pytest.mark.long
def test_plan_counts_the_calls_and_nothing_is_trained_or_asked_twice(ran):
    assert ran.planned["model_calls"] == work_of(ran.job)["model_calls"]
    assert ran.planned["adapters"] == work_of(ran.job)["adapters_trained"] == 0
    memo.forget()
    assert plan(ran, *COMMON)["model_calls"] == 0


@pytest.mark.parametrize("router", AGENTS[:2])
@pytest.mark.long
def test_a_member_answers_what_it_knows(ran, router):
    for row in decisions(ran.job, router).itertuples():
        knowing = [name for name, own in world.KNOWS.items() if world.topic_of(row.question) in own]
        assert not knowing or (row.model, row.correct) == (knowing[0], True)


def written_to_judge(router, name):
    return dict(zip(AGENTS, (0, 1, WRITTEN[name]), strict=True))[router]


@pytest.mark.parametrize("router", AGENTS)
@pytest.mark.long
def test_a_query_pays_for_the_share_that_was_written(ran, router):
    rows = decisions(ran.job, router)
    fees = {n: cost * written_to_judge(router, n) / WRITTEN[n] for n, cost in world.COSTS.items()}
    by_hand = [sum(map(fees.get, path[:-1])) + world.COSTS[path[-1]] for path in rows["path"]]
    assert list(rows["cost"]) == pytest.approx(by_hand) and max(map(len, rows["path"])) > 1


@pytest.mark.parametrize("router", [*AGENTS, "mesh"])
@pytest.mark.long
def test_an_export_decides_and_charges_as_the_run_did(ran, router):
    cascade = Cascade.from_folder(ran.root / "handed", router=router)
    for row in decisions(ran.job, router)[:8].itertuples():
        answer = cascade.ask(row.question, row.alpha, kind="number")
        assert (answer.text, answer.path) == (row.response, list(row.path))
        assert answer.cost == pytest.approx(row.cost)
        said = {n: p for n, p in zip(row.path, row.confidences, strict=True) if not pd.isna(p)}
        assert {name: answer.confidences[name] for name in said} == pytest.approx(said, abs=2e-3)


@pytest.mark.parametrize("router", AGENTS)
@pytest.mark.long
def test_a_server_reads_the_prompt_of_the_member_that_answers_once(ran, router):
    cascade, read = Cascade.from_folder(ran.root / "handed", router=router), []
    cascade.load()
    embeddings = cascade.members["middle"].model.engine.loaded().model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, ids: read.append(ids[0].numel()))
    row = decisions(ran.job, router).query("model == 'middle' and correct").iloc[0]
    assert row.response == {q.question: q.golds[0] for q in world.questions(184)}[row.question]
    with serving(create_app(cascade)) as url:
        reply = chat(url, row.question)
        assert reply.choices[0].message.content == row.response
        assert reply.disrouter["model"] == "middle"
        assert sum(read) == reply.usage.total_tokens - 1
        deltas = [c.choices[0].delta for c in chat(url, row.question, stream=True) if c.choices]
        assert "".join(delta.content or "" for delta in deltas) == row.response


@pytest.mark.long
def test_a_chat_pays_for_the_reply_that_was_judged_and_for_its_own(ran):
    cascade = Cascade.from_folder(ran.root / "handed", router="disrouter_logprob")
    answer = cascade.ask(QUESTIONS[0], kind="chat", max_new_tokens=2)
    asked = sum(world.COSTS[name] for name in answer.confidences)
    assert answer.cost == pytest.approx(asked + world.COSTS[answer.model]) and asked


@pytest.mark.long
def test_compute_is_parameters_times_the_tokens_that_were_computed(ran):
    routers = [*AGENTS, "disrouter_calibrated"]
    sizes = {"small": 1e6, "middle": 3e6, "large": 2e7}
    given = [f"+pool.members.{name}.parameters={size}" for name, size in sizes.items()]
    more = f"routers=[{','.join(routers)}]", "cost_by=compute", "calibrated.epochs=3"
    (job,) = ran.sweep(*COMMON[1:], *more, *given)
    words = {name: AutoTokenizer.from_pretrained(ran.models[name]) for name in sizes}

    def read(name, prompt):
        text = prompt.text
        if name != "small":
            text = words[name].apply_chat_template(
                prompt.messages, tokenize=False, add_generation_prompt=True
            )
        lead = words[name](prompt.lead, add_special_tokens=False).input_ids
        return len(words[name](text).input_ids) + len(lead)

    def compute(router, question, path):
        query, total = replace(world.questions(1)[0], question=question), 0
        for name in path:
            prompt = read(name, prompts.answering(query, "direct"))
            if name == path[-1]:
                total += sizes[name] * (prompt + WRITTEN[name])
            elif router in AGENTS:
                total += sizes[name] * (prompt + written_to_judge(router, name))
            elif name == "small":  # Its verdict has no lead, and is one token.
                total += sizes[name] * (
                    read(name, replace(prompts.answering(query, "direct"), lead="")) + 1
                )
            # A decoder's verdict has a prompt of its own, so its answer reuses nothing.
            if name == "middle" and router not in AGENTS:
                total += sizes[name] * (read(name, asked_if_able(query).prompt) + 1)
        return total

    for router in routers:
        rows, live = (
            decisions(job, router),
            Cascade.from_run(
                job.run_id, router=router, tracking_uri=ran.uri, store_dir=ran.root / "live"
            ),
        )
        by_hand = np.array([compute(router, r.question, list(r.path)) for r in rows.itertuples()])
        unit = np.mean([compute(router, question, ["large"]) for question in rows["question"]])
        assert list(rows["cost"]) == pytest.approx(by_hand / unit)
        (spend,) = job.table("results").query("router == @router and scope == 'all'")["spend"]
        assert spend == pytest.approx(by_hand.mean() / unit)
        served = [live.ask(q, kind="number").cost for q in rows["question"][:8]]
        assert served == pytest.approx(by_hand[:8] / live.config.cost_unit)
        assert max(map(len, rows["path"])) > 1


@pytest.mark.long
def test_train_assesses_a_probe_from_what_a_run_stored(ran, capsys):
    arguments = ran.arguments("train", f"model={ran.models['middle']}", "method=probe")
    ran.command(*arguments, "control=false", "launch=trained")
    table = pd.read_csv(ran.root / "outputs/trained/self_assessment.csv")
    assert set(table["auroc"]) == {1} and "routers=[disrouter_probe]" in capsys.readouterr().out
    assert '"model_calls": 0' in (ran.root / "outputs/trained/work.json").read_text()
