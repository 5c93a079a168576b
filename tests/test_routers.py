"""Each router on a problem with planted structure."""

from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
import world
from shared_forc import SharedForc
from simulation import COSTS, earned, simulated
from transformers import AutoModel, AutoTokenizer

from disrouter.outcomes.replay import ReplayTable
from disrouter.routers import Outcomes, Signal, Weights
from disrouter.routers.baselines import scorer_network
from disrouter.routers.baselines.automix import AutoMix
from disrouter.routers.baselines.cluster import Cluster
from disrouter.routers.baselines.forc import Forc
from disrouter.routers.baselines.frugalgpt import FrugalGpt
from disrouter.routers.baselines.graphrouter import GraphRouter
from disrouter.routers.baselines.knn import Knn
from disrouter.routers.baselines.prefill import Prefill
from disrouter.routers.baselines.routellm import RouteLlm
from disrouter.routers.baselines.scorer import Scorer
from disrouter.routers.chain import Chain, at_least
from disrouter.routers.self_routing import SelfRouter
from disrouter.routers.simple import BestPerBenchmark, BestSingle, Oracle, Uniform
from disrouter.store.store import Store


def brute_force(rows, weights, charge):
    """The best of every subset of gates and every pair of thresholds, found on the scored rows."""
    p, best = rows.signals["confidence"].values, -np.inf
    for cuts in product([None, "always", *np.linspace(0.05, 0.95, 19)], repeat=2):
        right, cost = rows.correct[:, 2], np.full(len(rows), COSTS[2])
        for index in (1, 0):
            if cuts[index] == "always":
                right, cost = rows.correct[:, index], np.full(len(rows), COSTS[index])
            elif cuts[index] is not None:
                answers = p[:, index] >= cuts[index]
                right = np.where(answers, rows.correct[:, index], right)
                cost = np.where(answers, COSTS[index], cost + charge * COSTS[index])
        best = max(best, weights.utility(right, cost).mean())
    return best


@pytest.mark.parametrize("charge", [0.0, 1.0])
@pytest.mark.parametrize(
    ("formula", "alpha"), [("paper", 0.1), ("paper", 0.4), ("paper", 0.9), ("blend", 0.75)]
)
def test_the_fitted_rule_matches_brute_force(context, formula, alpha, charge):
    router, weights, test = SelfRouter(), Weights.of(formula, alpha), simulated(1, 20_000, charge)
    rows = simulated(0, 20_000, charge)
    router.fit(rows, rows, context)
    assert earned(router.route(test.blinded(), weights), test, weights) == pytest.approx(
        brute_force(test, weights, charge), abs=0.006
    )


def test_an_agent_that_does_not_pay_for_itself_is_left_out(context):
    router = SelfRouter()
    rows = simulated(0, charge=1.0, skills=(0.5, -4, 2.5))
    router.fit(rows, rows, context)
    assert router.describe(Weights.of("paper", 0.3))["chain"] == "small > large"


def test_the_local_rule_is_the_papers_threshold(context):
    router = SelfRouter(rule="local")
    rows = simulated(0, 20_000)
    router.fit(rows, rows, context)
    p = rows.signals["confidence"].values[:, 0]
    clear = abs(p - 0.8) > 0.02
    for weights in (Weights.of("paper", 0.36), Weights.of("blend", 0.64)):
        assert ((router.route(rows, weights).model == 0) == (p > 0.8))[clear].all()


def test_a_chain_charges_answers_and_counts_the_compute_of_rejections():
    values, compute = (
        np.array([[0.9, 0, 0], [0.1, 0.9, 0], [0.1, 0.1, 0]]),
        np.full((3, 3), [1, 10, 100]),
    )
    chain = Chain(((0, at_least(0.5)), (1, at_least(0.5))), 2)
    free = chain.route(Signal(values, 0.0, compute, np.array([True, False, False])))
    assert (list(free.model), list(free.overhead)) == ([0, 1, 2], [0, 11, 11])
    assert free.charged @ COSTS == pytest.approx([0.1, 0.3, 0.9])
    assert chain.route(Signal(values, 2.0)).charged @ COSTS == pytest.approx([0.2, 0.8, 1.7])


@pytest.mark.parametrize(
    ("terms", "compute", "on_branch", "passing", "answering"),
    [
        ({"charge": 0}, 110, 0, (0, 110), (1, 250)),
        (
            {"charge": 0.1, "includes_answer": False, "prepays": True, "shared": True},
            104,
            0,
            (0.1, 104),
            (1, 140),
        ),
        ({"charge": 0.1, "includes_answer": False, "shared": True}, 104, 4, (0.1, 104), (1.1, 144)),
        ({"charge": 1, "includes_answer": True}, 0, 0, (1, 140), (1, 140)),
    ],
    ids=["verdict", "started answer", "branch", "whole answer"],
)
def test_the_worked_examples_of_a_signal(terms, compute, on_branch, passing, answering):
    """The first model passes one query on, and answers another. The second model uses nothing."""
    both_queries = np.array([[1.0, 0.0], [1.0, 0.0]])
    usage = {"branch_compute": on_branch * both_queries}
    signal = Signal(both_queries, compute=compute * both_queries, usage=usage, **terms)
    routes = signal.routes(np.array([1, 0]), both_queries > 0, "base")
    charged = routes.charged[:, 0]
    used = routes.used("compute", 140 * both_queries)
    assert (charged[0], used[0]) == pytest.approx(passing)
    assert (charged[1], used[1]) == pytest.approx(answering)


def test_the_simplest_routers(context):
    rows, weights = simulated(0), Weights.of("paper", 0.5)
    cheapest_right = np.where(rows.correct.any(1), rows.correct.argmax(1), 0)
    assert (Oracle().route(rows, weights) == cheapest_right).all()
    single, uniform = BestSingle(), Uniform()
    single.fit(simulated(1, skills=(3, -3, -3)), rows, context)
    uniform.fit(rows, rows, context)
    assert [single.route(rows, Weights.of("paper", a))[0] for a in (0, 0.5, 1)] == [2, 1, 0]
    assert np.bincount(uniform.route(rows, weights)) / len(rows) == pytest.approx(
        [1 / 3] * 3, abs=0.03
    )
    assert not hasattr(rows.blinded(), "correct")


def test_automix_escalates_where_the_check_shows_that_it_pays(context):
    router, weights = AutoMix(), Weights.of("paper", 0.3)
    rows, test = (
        simulated(seed, charge=2.0, skills=(1, -5, 4), name="self_check") for seed in (0, 1)
    )
    router.fit(rows, rows, context)
    routes, check = router.route(test.blinded(), weights), test.signals["self_check"].values[:, 0]
    assert set(routes.model[check > 0.85]) == {0}
    assert set(routes.model[check < 0.35]) == {2}
    assert set((routes.charged @ COSTS).round(6)) == {0.2, 1.1}


def digits(count, start):
    queries = world.questions(count, start)
    correct = np.array([[q.benchmark in known for known in world.KNOWS.values()] for q in queries])
    responses = np.where(correct, [[q.golds[0]] for q in queries], "0")
    return Outcomes(
        tuple(world.COSTS),
        COSTS,
        pd.Series(["digits"] * count),
        pd.Series([q.question for q in queries]),
        pd.DataFrame(responses, columns=list(world.COSTS)),
        correct=correct,
    )


def unnumbered(rows):
    return replace(rows, questions=rows.questions.str.partition(":")[2])


def learned(name, models):
    encoder = str(models["encoder"])
    scorer = {"model": encoder, "trained_layers": 1, "epochs": 12, "learning_rate": 3e-3}
    return {
        "routellm": lambda: RouteLlm(encoder),
        "graphrouter": lambda: GraphRouter(encoder),
        "knn": lambda: Knn(encoder),
        "cluster": lambda: Cluster(encoder),
        "prefill": lambda: Prefill(str(models["large"])),
        "forc": lambda: Forc(scorer),
        "frugalgpt": lambda: FrugalGpt(scorer),
    }[name]()


@pytest.mark.parametrize(
    "name", ["routellm", "knn", "cluster", "prefill", "forc", "frugalgpt", "graphrouter"]
)
def test_a_learned_baseline_finds_the_topics_and_stores_its_fit(models, context, name):
    weights, test = Weights.of("paper", 0.3), digits(80, 300)
    fit_on = digits(160, 0), digits(80, 200)
    if name == "cluster":  # The tiny encoder is untrained, and would cluster by the box's number.
        test, *fit_on = map(unnumbered, (test, *fit_on))
    router = learned(name, models)
    router.fit(*fit_on, context)
    routes = router.route(test.blinded(), weights)
    # The best single model earns 0.48 and the oracle 0.645. RouteLLM has two models to choose from,
    # and can reach 0.555 at best. FrugalGPT pays for what it discards, and can reach 0.525.
    reachable = {"routellm": 0.555, "frugalgpt": 0.525}.get(name, 0.645)
    # The tiny encoder is untrained, so a few of a query's neighbours share only its number.
    assert earned(routes, test, weights) > reachable - (0.04 if name == "knn" else 0.02)

    stored = {path: path.stat().st_mtime_ns for path in context.store.root.glob("fits/*/*")}
    again = learned(name, models)
    again.fit(*fit_on, context)
    assert (again.route(test.blinded(), weights).model == routes.model).all()
    if name != "graphrouter":
        again.route(test.blinded(), Weights.of("paper", 1.0))  # Another α refits nothing.
    assert {path: path.stat().st_mtime_ns for path in context.store.root.glob("fits/*/*")} == stored


@pytest.mark.parametrize("name", ["routellm", "knn", "cluster", "prefill", "forc", "graphrouter"])
@pytest.mark.long
def test_a_baseline_learns_from_soft_labels_and_without_a_signal_is_the_best_single(
    models, context, name
):
    rng, weights, test = np.random.default_rng(0), Weights.of("paper", 0.3), digits(80, 300)
    train = digits(160, 0)
    misleading = replace(train, correct=~train.correct, labels=train.correct.astype(float))
    router = learned(name, models)
    router.fit(misleading, digits(80, 200), context)
    assert earned(router.route(test.blinded(), weights), test, weights) > 0.53

    # The cheapest right model is most often small, but large is the best in expectation.
    noise = [
        replace(digits(300, n), correct=rng.random((300, 3)) < [0.55, 0.55, 0.95]) for n in (0, 300)
    ]
    router = learned(name, models)
    router.fit(*noise, context)
    assert (router.route(test.blinded(), Weights.of("paper", 0.2)).model == 2).mean() > 0.85


def test_the_prefill_routers_pass_counts_towards_spend(models, context):
    router = learned("prefill", models)
    router.fit(digits(160, 0), digits(80, 200), context)
    test, weights = digits(8, 300), Weights.of("paper", 0.3)
    tokens = AutoTokenizer.from_pretrained(models["large"])(list(test.questions))["input_ids"]
    size = AutoModel.from_pretrained(models["large"]).num_parameters()
    assert list(router.route(test.blinded(), weights).overhead) == [size * len(t) for t in tokens]
    with pytest.raises(ValueError, match="decoder-only"):
        Prefill(str(models["small"]))


def test_a_cluster_goes_by_what_its_answers_really_cost(models, context):
    """Both models are always right. Small is cheaper on average, but wordy about colours."""

    def priced(count, start):
        rows = digits(count, start).only([0, 2])
        real = np.where(rows.correct[:, :1], [1.0, 0.5], [0.1, 0.5])
        return replace(unnumbered(rows), correct=np.ones_like(rows.correct), real_costs=real)

    router = learned("cluster", models)
    router.fit(priced(160, 0), priced(80, 200), context)
    chosen = router.route(priced(80, 300).blinded(), Weights.of("paper", 0.5)).model
    assert list(chosen) == list(digits(80, 300).correct[:, 0])


def test_an_interrupted_scorer_goes_on_and_ends_as_an_unbroken_one(
    models, context, tmp_path, monkeypatch
):
    rows, saved_steps, save = digits(48, 0), [], scorer_network.save_checkpoint
    settings, texts = learned("forc", models).scorer, list(rows.questions)

    def scores(context):
        return Scorer(settings, context, texts, rows.targets, "forc").score(texts)[0]

    def save_and_stop_once(path, optimiser, history):
        save(path, optimiser, history)
        saved_steps.append(len(history))
        if len(saved_steps) == 5:
            raise KeyboardInterrupt

    unbroken = scores(replace(context, store=Store(tmp_path / "unbroken")))
    monkeypatch.setattr(scorer_network, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(scorer_network, "save_checkpoint", save_and_stop_once)
    with pytest.raises(KeyboardInterrupt):
        scores(context)
    assert (scores(context) == unbroken).all()
    assert saved_steps[:8] == [1, 2, 3, 4, 5, 6, 7, 8]
    assert not list(context.store.root.glob("checkpoints/*"))


def test_the_benchmarks_forc_serves_every_pool_of_a_table_from_one_fit(models, context, tmp_path):
    rows, table, weights = digits(320, 0), tmp_path / "table.csv", Weights.of("paper", 0.3)
    pd.DataFrame(
        {"query_id": i, "split": "train" if i < 240 else "test", "question": question}
        | {"model": name, "correct": int(correct)}
        for i, question in enumerate(rows.questions)
        for name, correct in zip(rows.models, rows.correct[i], strict=True)
    ).to_csv(table)

    def routed(router, members):
        found = ReplayTable(table, world.COSTS, members).evidence(0, router.needs)
        router.fit(found.train, found.calibration, context)
        routes = router.route(found.evaluation.blinded(), weights)
        oracle = found.evaluation.utilities(weights).max(1).mean()
        assert earned(routes, found.evaluation, weights) > oracle - 0.02
        return list(routes.model)

    plain, everyone = learned("forc", models), list(rows.models)
    expected, stored = routed(plain, everyone), set(context.store.root.glob("fits/*/*"))
    assert routed(SharedForc(plain.scorer, str(table), everyone), everyone) == expected
    routed(SharedForc(plain.scorer, str(table), everyone), everyone[1:])
    assert stored
    assert set(context.store.root.glob("fits/*/*")) == stored


def test_automix_tells_a_rare_no_from_a_sure_yes_and_its_check_can_be_free(context):
    correct = np.random.default_rng(0).random((2000, 3)) < [0.88, 0, 1]
    signals = {"self_check": Signal(correct.astype(float), 2.0)}
    rows = replace(simulated(0, 2000), correct=correct, signals=signals)
    for router, paid in ((AutoMix(), {0.2, 1.1}), (AutoMix(free_check=True), {0.1, 1.0})):
        router.fit(rows, rows, context)
        routes = router.route(rows.blinded(), Weights.of("paper", 0.2))
        assert list(routes.model) == list(2 * ~correct[:, 0])
        assert set((routes.charged @ COSTS).round(6)) == paid


def test_a_verdict_can_be_charged_as_a_whole_answer(context):
    router, rows = SelfRouter(verdict_cost=1), simulated(0, skills=(1, -5, 4))
    router.fit(rows, rows, context)
    routes = router.route(rows.blinded(), Weights.of("paper", 0.3))
    assert set((routes.charged @ COSTS).round(6)) == {0.2, 1.0}
    assert (routes.written.sum(1) == 1).all()


def test_a_hopeless_query_is_left_with_the_cheap_model(context):
    rng = np.random.default_rng(0)
    level = rng.choice(3, 3000, p=[0.15, 0.45, 0.4])
    p = np.array([[0.02, 0, 0.03], [0.3, 0, 0.95], [0.9, 0, 0.95]])[level]
    said = Signal((p + rng.normal(0, 0.005, p.shape)).clip(0, 1))
    rows = replace(
        simulated(0, 3000), correct=rng.random(p.shape) < p, signals={"confidence": said}
    )
    for two_sided, wanted in ((True, [0, 2, 0]), (False, [2, 2, 0])):
        router = SelfRouter(two_sided=two_sided)
        router.fit(rows, rows, context)
        chosen = router.route(rows.blinded(), Weights.of("paper", 0.3)).model
        assert [np.median(chosen[level == place]) for place in range(3)] == wanted


def test_best_per_benchmark_falls_back_on_the_best_single_model(context):
    correct = np.array([[1, 0, 1], [0, 0, 1], [0, 0, 1]], dtype=bool)
    rows = Outcomes(tuple("xyz"), COSTS, pd.Series(list("abb")), correct=correct)
    router = BestPerBenchmark()
    router.fit(rows, rows, context)
    unseen = replace(rows, benchmarks=pd.Series(list("bac"))).blinded()
    assert list(router.route(unseen, Weights.of("paper", 0.1))) == [2, 0, 2]
