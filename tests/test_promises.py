"""The safeguard, budgets and accuracy to keep, over many simulated splits."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from harness import compose
from simulation import simulated

from disrouter.routers import Router, Signal, Weights
from disrouter.routers.factory import build_router
from disrouter.routers.fitted import FittedRouter
from disrouter.routers.mesh import Mesh
from disrouter.routers.relay import Relay
from disrouter.routers.self_routing import SelfRouter
from disrouter.routers.simple import BestSingle, Largest
from disrouter.routers.tradeoff import Tradeoff, at_price

WEIGHTS = Weights.of("paper", 0.4)


def fitted(kind, rows, context, safeguard=True):
    return FittedRouter("it", kind, rows, rows, context, safeguard)


def gain(fit, test):
    earned = test.score(fit.route(test, fit.guarded(WEIGHTS))).utility(WEIGHTS)
    return (earned - test.utilities(WEIGHTS)[:, fit.calibration.best_single(WEIGHTS)]).mean()


def uninformed(seed, count):
    noise = np.random.default_rng([seed, 1]).random((count, 3))
    return replace(simulated(seed, count), signals={"confidence": Signal(noise)})


def reached(fit, mix, test):
    pair = (test.score(fit.route(test, at_price(fit, *side))) for side in mix.sides)
    return mix.of(*map(np.array, pair)).mean(1)


@pytest.mark.parametrize("kind", [Mesh, SelfRouter])
@pytest.mark.long
def test_the_safeguard_stops_losses_to_noise_and_keeps_a_real_gain(context, kind):
    test, losses = uninformed(99, 4000), {True: 0, False: 0}
    for seed in range(20):
        fit = fitted(kind, uninformed(seed, 120), context)
        for fit.safeguard in losses:
            losses[fit.safeguard] += gain(fit, test) < -0.005
    assert losses[True] <= 1 and losses[False] >= 4
    rows, test = simulated(0, 2000), simulated(1)
    assert gain(fitted(kind, rows, context), test) == gain(fitted(kind, rows, context, False), test)
    assert gain(fitted(kind, rows, context), test) > 0.05


@pytest.mark.long
def test_targets_hold_on_new_rows_and_are_not_far_overshot(context):
    found = []
    for seed in range(100):
        fit, test = fitted(SelfRouter, simulated(seed, 200), context), simulated(100 + seed, 1000)
        tradeoff = Tradeoff(fit, 0.9, len(test), [])
        cost = reached(fit, tradeoff.mix("budget", 0.4), test)[1]
        accuracy = reached(fit, tradeoff.mix("keep", 0.9), test)[0]
        found.append((cost, accuracy / test.correct.mean(0).max()))
    costs, kept = np.transpose(found)
    assert (costs > 0.4).mean() <= 0.1 and (kept < 0.9).mean() <= 0.1
    assert costs.mean() > 0.35 and kept.mean() < 0.98


@pytest.mark.parametrize("name", ["disrouter_calibrated", "disrouter_relay", "disrouter_mesh"])
@pytest.mark.long
def test_a_budget_buys_no_less_than_a_random_mix_of_two_members_does(context, name):
    """The confidences are noise, so the margin of a router's own settings is paid for nothing."""
    settings, test = compose(), uninformed(99, 10_000)
    build = partial(build_router, name, settings.router_spec(name), settings.agent)
    leads = {True: [], False: []}
    for seed in range(5):
        rows = uninformed(seed, 100)
        single, fit = fitted(BestSingle, rows, context), fitted(build, rows, context)
        plain = reached(single, Tradeoff(single, 0.9, len(test), []).mix("budget", 0.6), test)
        for with_members, found in leads.items():
            mix = Tradeoff(fit, 0.9, len(test), [], with_members).mix("budget", 0.6)
            found.append(reached(fit, mix, test)[0] - plain[0])
    assert np.mean(leads[True]) > -0.01 > min(leads[False])
    assert np.mean(leads[True]) > np.mean(leads[False])


def test_a_router_that_beats_the_mix_keeps_its_settings_and_a_reference_point_is_not_mixed(context):
    rows, test = simulated(0, 2000), simulated(1)
    fit = fitted(SelfRouter, rows, context)
    mix = Tradeoff(fit, 0.9, len(test), []).mix("budget", 0.5)
    assert not mix.cheaper_member and not mix.dearer_member
    assert reached(fit, mix, test)[0] > np.interp(0.5, test.costs, test.correct.mean(0)) + 0.05
    fit = fitted(Largest, rows, context)
    mix = Tradeoff(fit, 0.9, len(test), []).mix("budget", 0.5)
    assert not mix.holds and reached(fit, mix, test)[1] == pytest.approx(0.9)


def test_a_mix_of_members_spends_its_budget_and_is_cheapened_among_members(context):
    test = replace(simulated(0, 1000), signals={"confidence": Signal(np.full((1000, 3), 0.5))})
    fit = fitted(Relay, test, context)
    tradeoff = Tradeoff(fit, 0.9, len(test), [])
    mix = tradeoff.mix("budget", 0.5)
    assert (mix.cheaper_member, mix.dearer_member) == ("middle", "large")
    spent = [reached(fit, tradeoff.cheapened(mix, by), test)[1] for by in (0, 0.75, 1)]
    assert spent == pytest.approx([0.5, 0.2, 0.1])


class Memoriser(Router):
    """It knows who was right on its own rows, keeps that under one key, and else takes small."""

    def fit(self, train, calibration, context):
        def learn():
            best = calibration.utilities(WEIGHTS).argmax(1)
            return {"ids": calibration.questions.to_numpy(dtype=int), "best": best}

        kept = context.store.arrays("mine", "mine", learn)
        self.known = dict(zip(kept["ids"].tolist(), kept["best"], strict=True))

    def route(self, queries, weights):
        return np.array([self.known.get(int(question), 0) for question in queries.questions])


def test_held_out_outcomes_come_from_fits_that_saw_no_copy_of_the_row(context):
    rows = replace(simulated(0, 100), questions=pd.Series(list(map(str, range(100)))))
    rows = rows.take(np.repeat(np.arange(100), 3))
    fit = fitted(Memoriser, rows, context)
    assert list(rows.score(fit.route(rows, WEIGHTS)).correct) == list(rows.correct.any(1))
    assert list(fit.held_out(WEIGHTS).correct) == list(rows.correct[:, 0])


def test_too_few_rows_are_named_with_a_number_that_is_enough(context):
    def mix(count, value=0.95):
        rows = simulated(0, 40, skills=(-3, -2, 2)).take(np.arange(count) % 40)
        fit = fitted(BestSingle, replace(rows, group_ids=None), context)
        return Tradeoff(fit, 0.9, count, []).mix("keep", value)

    few = mix(40)
    assert not few.holds and few.cheaper == few.dearer <= 0.5
    assert f"About {few.rows_needed} would do" in few.warning("keep", 0.95, 40)
    assert 40 < few.rows_needed < 1000 and mix(few.rows_needed).holds
    assert mix(40, 0.5).holds


def test_a_relays_gate_is_the_one_worked_out_by_hand(context):
    rows = simulated(0, 20_000).only([0, 2])
    relay, p = fitted(Relay, rows, context).router, rows.signals["confidence"].values[:, 0]
    heard = rows.correct[:, 1].mean() - 0.4 * 0.9
    answering, passing = p - 0.4 * 0.1, heard + (p - p.mean()) / 2
    assert relay.chain_and_utility(WEIGHTS)[1] == pytest.approx(
        np.maximum(answering, passing).mean(), abs=0.005
    )
    clear = abs(answering - passing) > 0.01
    assert ((relay.route(rows, WEIGHTS).model == 0) == (answering > passing))[clear].all()
    # It steps aside for a successor that promises much, and answers all if it promises little.
    assert [relay.chain_and_utility(WEIGHTS, v)[0].label("ab") for v in (0.95, -0.5)] == ["b", "a"]


def test_a_relay_reads_no_other_members_rows_and_gains_as_the_chain_does(context):
    rows, test = simulated(0), simulated(1, 20_000)
    order = np.random.default_rng(0).permutation(len(rows))
    correct, said = rows.correct.copy(), rows.signals["confidence"].values.copy()
    correct[:, 1], said[:, 1] = correct[order, 1], said[order, 1]
    apart = replace(rows, correct=correct, signals={"confidence": Signal(said)})
    relay, chain = (gain(fitted(kind, rows, context), test) for kind in (Relay, SelfRouter))
    assert gain(fitted(Relay, apart, context), test) == pytest.approx(relay, abs=1e-4)
    assert relay == pytest.approx(chain, abs=0.01) and relay > 0.05
