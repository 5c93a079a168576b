from collections import Counter
from dataclasses import replace
from random import Random

import numpy as np
import pytest
import torch
import world
from safetensors.torch import load_file
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from training import fit, labels_with, load

from disrouter.agents import Seat
from disrouter.agents.calibrated import CalibratedAgent, asked_if_able
from disrouter.agents.paper import SCENARIOS, RlAgent, SftAgent, balanced, natural_weights
from disrouter.engines.adapter_check import adapts_the_head
from disrouter.engines.base import in_order
from disrouter.errors import InputError
from disrouter.grading import grade
from disrouter.tasks import prompts
from disrouter.training.labels import Label
from disrouter.training.losses import reply_log_probs
from disrouter.training.readout import fit_readout
from disrouter.training.reinforcement import leave_one_out, reward_surrogate
from disrouter.types import Query


def test_a_query_is_rejected_exactly_below_one_minus_alpha():
    rejected = [
        [label.rejects(s) for s in SCENARIOS] for label in labels_with([0.1, 0.2, 0.5, 0.7, 0.8])
    ]
    assert [sum(row) for row in rejected] == [3, 2, 1, 1, 0]


def test_balance_holds_over_the_whole_mix_and_not_within_scenarios():
    drawn = balanced(labels_with([0.0] * 6 + [0.3, 0.6, 1.0]), SCENARIOS, 600, Random(0))
    answers = Counter(scenario.alpha for label, scenario in drawn if not label.rejects(scenario))
    assert answers == {0.2: 50, 0.5: 100, 0.8: 150}


def test_weights_restore_the_share_of_answers_that_balancing_changed():
    labels = labels_with([1.0] * 8 + [0.0] * 2)
    drawn = balanced(labels, SCENARIOS, 60, Random(0))
    p, weights = [label.p for label, _ in drawn], natural_weights(labels, SCENARIOS, drawn)
    assert (np.mean(p), np.average(p, weights=weights), np.mean(weights)) == pytest.approx(
        (0.5, 0.8, 1)
    )


def test_a_very_rare_class_is_not_blown_up():
    drawn = balanced(labels_with([1.0] + [0.0] * 49), SCENARIOS, 300, Random(0))
    assert sum(not label.rejects(scenario) for label, scenario in drawn) == 6


def test_an_advantage_is_the_lead_over_the_other_rollouts():
    assert leave_one_out(torch.tensor([[1, 0, 0.8]])).tolist() == [pytest.approx([0.6, -0.9, 0.3])]


def test_the_exact_and_the_sampled_policy_gradient_both_climb_the_expected_reward():
    margins = torch.tensor([-1.0, 0.0, 2.0], requires_grad=True)
    gains, p = torch.tensor([0.5, -0.7, 0.1]), margins.detach().sigmoid()
    draws = torch.rand(3, 100_000, generator=torch.Generator().manual_seed(0))
    for given in (None, draws):
        (slope,) = torch.autograd.grad(reward_surrogate(margins, gains, given).sum(), margins)
        assert slope.tolist() == pytest.approx((p * (1 - p) * gains).tolist(), rel=0.03)


@pytest.mark.long
def test_rl_values_the_greedy_answer_and_not_a_sampled_one(models, tmp_path):
    engine, queries = load(models, "large"), world.questions(64)
    known = [query for query in queries if query.benchmark != "tree"]
    # The right digit is by far the likeliest, but has only 36%: below every threshold.
    wavering = [
        Label(query, p, tuple(f"Answer: {digit}" for digit in [*query.golds * 4, *range(10)]))
        for query in known
        for p in (0.0, 1.0)
    ]
    sizes = ("sft.examples=1920", "sft.batch_size=32", "sft.learning_rate=5e-3")
    start, _ = fit(engine, "sft", wavering, tmp_path / "sft", *sizes)
    seat = Seat("direct", 6, False, start, SCENARIOS[1])
    sampled = in_order(
        engine.generate([replace(SftAgent().request(seat, q), temperature=1) for q in known], start)
    )
    assert np.mean([grade(r.text, q)[1] for r, q in zip(sampled, known, strict=True)]) < 0.6

    for rollouts in ("null", "8"):
        sizes = ("rl.examples=320", "rl.learning_rate=2e-3", f"rl.rollouts={rollouts}")
        _, history = fit(engine, "rl", wavering, tmp_path / rollouts, *sizes, start=start)
        last = history[-1]
        assert history[0]["answer_rate"] < last["answer_rate"] == 1
        assert last["reward"] == last["reward_always_answering"] > 0.8
        assert last["cost_first/reward_always_rejecting"] == pytest.approx(0.2**0.5)


def test_an_agent_that_a_fixed_verdict_beats_is_noticed():
    step = {"reward": 0.6, "reward_always_answering": 0.5, "reward_always_rejecting": 0.7}
    step["answer_rate"] = 0.5
    assert RlAgent().training_warning([step] * 10).startswith("earned 0.100 less")
    assert RlAgent().training_warning([step] * 8 + [step | {"reward": 0.75}] * 2) is None


@pytest.mark.parametrize(("rows", "signal"), [(40, 0.0), (300, 0.5), (600, 3.0)])
def test_the_readout_equals_scikit_learns_cross_validated_regression(rows, signal):
    rng = np.random.default_rng(0)
    states = rng.normal(size=(rows, 24)) @ rng.normal(size=(24, 24)) + 20 * rng.normal(size=24)
    p = rng.binomial(4, expit(signal * (states[:, 0] - states[:, 0].mean()) / 5)) / 4
    scaled = states / (states.std(0) + 1e-3 * np.abs(states).mean())

    def margins(fitted, inverse_penalty):
        model = LogisticRegression(
            C=inverse_penalty, fit_intercept=False, solver="newton-cholesky", tol=1e-9
        )
        weights = np.concatenate([p[fitted], 1 - p[fitted]])
        model.fit(np.tile(scaled[fitted], (2, 1)), np.repeat([1, 0], fitted.sum()), weights)
        return model.decision_function(scaled)

    def held_out_loss(inverse_penalty):
        folds = np.random.default_rng(0).permutation(rows) % 5
        held = sum(margins(folds != k, inverse_penalty) * (folds == k) for k in range(5))
        return (np.logaddexp(0, held) - p * held).sum()

    best = min((3e-4, 1e-3, 3e-3, 1e-2, 1e-1, 1.0), key=held_out_loss)
    assert states @ fit_readout(states, p, range(len(p))).numpy() == pytest.approx(
        margins(p >= 0, best), abs=0.01
    )


@pytest.mark.parametrize("name", ["small", "middle"])
def test_reply_log_probs_equal_the_models_own_loss_end_token_included(models, name):
    engine = load(models, name)
    inputs = [engine.codec.encode(prompts.answering(q, "cot")) for q in world.questions(2, start=9)]
    replies = [engine.codec.target("Answer: 1"), engine.codec.target("I don't know at all")]
    for tokens, reply, ours in zip(
        inputs, replies, reply_log_probs(engine, inputs, replies), strict=True
    ):
        ids, wanted = (
            (tokens.prompt, reply)
            if name == "small"
            else (tokens.prompt + reply, (-100,) * len(tokens) + reply)
        )
        loss = engine.model(input_ids=torch.tensor([ids]), labels=torch.tensor([wanted])).loss
        assert ours.item() == pytest.approx(-loss.item() * len(reply), rel=1e-4)


@pytest.mark.long
def test_the_calibrated_agent_learns_soft_labels(models, tmp_path):
    shares = {"colour": 0.9, "animal": 0.6, "metal": 0.3, "tree": 0.1}
    engine, queries = load(models, "large"), world.questions(240)
    labels = [Label(query, shares[query.benchmark], ()) for query in queries]
    adapter, _ = fit(
        engine,
        "calibrated",
        labels,
        tmp_path / "a",
        "calibrated.epochs=6",
        "calibrated.learning_rate=3e-4",
    )
    unseen = world.questions(16, start=200)
    probes = [
        CalibratedAgent().calls(Seat("direct", 6, False, adapter), q, None)[0] for q in unseen
    ]
    verdicts = in_order(engine.verdicts(probes, adapter))
    errors = [
        abs(v.probability - shares[q.benchmark]) for v, q in zip(verdicts, unseen, strict=True)
    ]
    assert np.mean(errors) < 0.05 and max(errors) < 0.15


@pytest.mark.long
def test_rl_moves_the_policy_to_answer_exactly_above_the_threshold(models, tmp_path):
    # The thresholds are 0.89, 0.71 and 0.45. The answer to a word is right on a set share of
    # queries that look alike, so no training can change its competence.
    competence = {"red": ("1", 1.0), "goat": ("3", 0.8), "iron": ("5", 0.6), "wolf": ("4", 0.3)}
    labels = [
        Label(
            Query(
                word,
                "",
                f"Box 1: which digit is {word}?",
                "number",
                (digit if n < 10 * p else str(90 + n),),
            ),
            0.0,
            (f"Answer: {digit}",),
        )
        for word, (digit, p) in competence.items()
        for n in range(10)
    ]
    engine = load(models, "large")
    undecided = labels + [Label(label.query, 1.0, label.targets) for label in labels]
    start, _ = fit(
        engine, "sft", undecided, tmp_path / "sft", "sft.examples=480", "sft.learning_rate=3e-3"
    )
    tuned, _ = fit(
        engine,
        "rl",
        labels,
        tmp_path / "rl",
        "rl.examples=7200",
        "rl.batch_size=120",
        "rl.learning_rate=3e-3",
        "rl.kl=0.03",
        start=start,
    )

    def answering(adapter):
        probes = [
            SftAgent().calls(Seat("direct", 6, False, adapter, s), label.query, None)[0]
            for label in labels[::10]
            for s in SCENARIOS
        ]
        return [verdict.probability for verdict in in_order(engine.verdicts(probes, adapter))]

    assert all(0.3 < chance < 0.7 for chance in answering(start))
    expected = [p > (1 - s.alpha) ** 0.5 for _, p in competence.values() for s in SCENARIOS]
    assert [chance > 0.5 for chance in answering(tuned)] == expected


@pytest.mark.parametrize(
    ("name", "method"),
    [("small", "sft"), ("middle", "rl"), ("small", "rl"), ("middle", "calibrated")],
)
@pytest.mark.long
def test_a_resumed_training_equals_an_unbroken_one(models, tmp_path, name, method):
    labels = labels_with([1.0, 0.0, 0.5] * 8)
    sizes = (
        "sft.examples=96",
        "rl.examples=96",
        "calibrated.epochs=4",
        "training.checkpoint_every=2",
    )
    start = (
        fit(load(models, name), "sft", labels, tmp_path / "start", *sizes)[0]
        if method == "rl"
        else None
    )
    whole, history = fit(
        load(models, name), method, labels, tmp_path / "whole", *sizes, start=start
    )

    def interrupt(step, metrics):
        if step == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(
            load(models, name),
            method,
            labels,
            tmp_path / "broken",
            *sizes,
            start=start,
            report=interrupt,
        )
    assert (tmp_path / "broken.checkpoint").exists()
    resumed, again = fit(
        load(models, name), method, labels, tmp_path / "broken", *sizes, start=start
    )
    assert [step["tokens"] for step in again] == [step["tokens"] for step in history]
    assert (resumed.path / "adapter_model.safetensors").read_bytes() == (
        whole.path / "adapter_model.safetensors"
    ).read_bytes()


@pytest.mark.parametrize("name", ["small", "middle"])
def test_checkpointing_and_accumulation_change_no_gradient(models, tmp_path, name):
    labels, sizes = labels_with([1.0, 0.0] * 8), ("sft.examples=32", "lora.layers=all")
    plain, history = fit(load(models, name), "sft", labels, tmp_path / "plain", *sizes)
    engine = load(models, name)
    engine.network.pass_tokens = 200
    frugal, again = fit(
        engine, "sft", labels, tmp_path / "frugal", *sizes, "training.gradient_checkpointing=true"
    )
    assert [step["loss"] for step in again] == pytest.approx(
        [step["loss"] for step in history], rel=1e-3
    )
    expected, weights = (load_file(a.path / "adapter_model.safetensors") for a in (plain, frugal))
    assert all(weight.abs().sum() > 0 for weight in weights.values())
    assert max((weights[key] - expected[key]).abs().mean() for key in expected) < 1e-5


@pytest.mark.parametrize("method", ["sft", "calibrated"])
def test_running_out_of_memory_repeats_the_step_in_smaller_passes(models, tmp_path, method):
    labels, sizes = labels_with([1.0, 0.0] * 8), ("sft.examples=32",)
    _, expected = fit(load(models, "middle"), method, labels, tmp_path / "roomy", *sizes)

    def on_a_device_for(tokens):
        def check(_, ids):
            if torch.is_grad_enabled() and ids[0].numel() > tokens:
                raise torch.OutOfMemoryError

        engine = load(models, "middle")
        engine.model.get_input_embeddings().register_forward_pre_hook(check)
        return fit(engine, method, labels, tmp_path / str(tokens), *sizes)[1]

    history = on_a_device_for(150)
    assert [step["loss"] for step in history] == pytest.approx(
        [step["loss"] for step in expected], rel=1e-3
    )
    with pytest.raises(InputError, match="One training example does not fit"):
        on_a_device_for(5)


def test_the_readout_alone_gives_the_soft_labels_and_leaves_the_output_head_alone(models, tmp_path):
    engine, queries = load(models, "middle"), world.questions(160)
    shares = {"colour": 0.9, "animal": 0.6, "metal": 0.3, "tree": 0.1}
    labels = labels_with([shares[query.benchmark] for query in queries[:120]])
    untuned = "calibrated.epochs=1", "calibrated.learning_rate=1e-9"
    adapter, _ = fit(engine, "calibrated", labels, tmp_path / "adapter", *untuned)
    said = in_order(engine.verdicts(list(map(asked_if_able, queries[120:])), adapter))
    wanted = [shares[query.benchmark] for query in queries[120:]]
    # It is 0.04 to 0.06, by the CPU that trained the model. Any constant is off by 0.275.
    assert np.abs(np.subtract([verdict.probability for verdict in said], wanted)).mean() < 0.09
    assert not adapts_the_head(adapter)
