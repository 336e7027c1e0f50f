"""Seeded properties of the race's estimators and of the gate's evidence."""

import math
import random
from statistics import fmean, stdev

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evaltune.metrics.loss import Loss
from evaltune.metrics.scored import Pair, Scored
from evaltune.search.estimates import GainDistribution, PhaseHistory, SelectionBias
from evaltune.search.evidence import Evidence
from evaltune.search.expense import saving
from evaltune.search.savings import _saving_error
from evaltune.search.window import CaseWindow
from evaltune.spec.cases import Case, Turn
from evaltune.spec.schema.search import SearchSpec

LOSS, HISTORY = Loss({"score": 1.0}), PhaseHistory()
QUALITY, COST = SearchSpec(), SearchSpec(goal="cost", tolerance=0.1)
CASES = [Case(str(n), str(n), (Turn(str(n)),), group=str(n)) for n in range(200)]
SCORE_PAIRS = st.lists(st.tuples(*[st.sampled_from([0.0, 0.25, 0.5, 1.0])] * 2), min_size=1, max_size=30)
quick = settings(max_examples=40)


def scored(case, score, usd=0.0):
    return Scored(case, (), {"score": float(score)}, usd=usd)


def window_of(lead, train=CASES):
    window = CaseWindow(train, LOSS)
    window.learn(map(scored, train, lead))
    return window


def pairs_of(scores, cases=CASES):
    return [
        Pair(scored(case, before), scored(case, after)) for case, (before, after) in zip(cases, scores, strict=False)
    ]


def measured(scores, run, turn=0):
    """The estimate and the plain mean after the first `run` cases, in the order that a race takes them."""
    window = window_of(before for before, _ in scores)
    order = window.order(len(scores), len(scores), (), turn)
    gains = {case.id: scores[int(case.id)][1] - scores[int(case.id)][0] for case in order[:run]}
    return window.measure(gains, order, HISTORY), fmean(gains.values())


def pass_fail(chance, size, skill, fixes, breaks):
    leads = [chance.random() < skill for _ in range(size)]
    return [(lead, chance.random() < (1 - breaks if lead else fixes)) for lead in leads]


def is_centred_on(values, truth):
    return abs(fmean(values) - truth) < 3.5 * stdev(values) / math.sqrt(len(values))


@pytest.mark.parametrize("run", [12, 24, 48])
@pytest.mark.parametrize(("skill", "fixes", "breaks"), [(0.8, 0.4, 0.1), (0.85, 0.6, 0.02), (0.3, 0.1, 0.5)])
def test_the_gain_is_unbiased_and_its_interval_covers_though_failures_run_first(skill, fixes, breaks, run):
    chance, truth = random.Random(run), (1 - skill) * fixes - skill * breaks
    estimates, plain = zip(
        *(measured(pass_fail(chance, 48, skill, fixes, breaks), run, turn) for turn in range(400)), strict=True
    )

    assert is_centred_on([estimate.gain for estimate in estimates], truth)
    assert is_centred_on(plain, truth) == (run == 48)
    assert fmean(abs(estimate.gain - truth) <= 1.96 * estimate.error for estimate in estimates) >= 0.92
    assert fmean(estimate.error for estimate in estimates) < 2 * stdev(estimate.gain for estimate in estimates)


def test_graded_scores_that_regress_to_the_mean_show_no_gain():
    chance = random.Random(0)
    worlds = [[(chance.random(), chance.random()) for _ in range(32)] for _ in range(400)]
    estimates = [measured(scores, 12, turn)[0] for turn, scores in enumerate(worlds)]

    assert is_centred_on([estimate.gain for estimate in estimates], 0)
    assert fmean(abs(estimate.gain) <= 1.96 * estimate.error for estimate in estimates) >= 0.92


@quick
@given(SCORE_PAIRS, st.integers(1, 30), st.randoms())
def test_the_estimate_ignores_the_order_of_arrival_and_ends_as_the_plain_mean(scores, run, chance):
    window, sample = window_of(before for before, _ in scores), CASES[: len(scores)]
    gains = [(case.id, after - before) for case, (before, after) in zip(sample, scores, strict=True)]
    part = gains[:run]

    shuffled = window.measure(dict(chance.sample(part, len(part))), chance.sample(sample, len(sample)), HISTORY)

    assert shuffled == pytest.approx(window.measure(dict(part), sample, HISTORY)) and shuffled.error > 0
    assert window.measure(dict(gains), sample, HISTORY).gain == pytest.approx(fmean(gain for _, gain in gains))


@pytest.mark.parametrize("lead", [[1] * 12, [0] * 12, [0, 1] * 6, [0.5]])
def test_ties_and_missing_verdicts_do_not_prove_that_there_is_no_gain(lead):
    window, sample = window_of(lead), CASES[: len(lead)]

    ties, missing = (window.measure(gains, sample, HISTORY) for gains in ({c.id: 0.0 for c in sample}, {}))

    assert ties.gain == missing.gain == 0 and missing.error >= ties.error > 0.05


@quick
@given(st.lists(st.booleans(), max_size=40), st.integers(1, 40), st.sets(st.integers(0, 49)), st.integers(0, 99))
def test_a_race_runs_no_case_twice_and_no_barred_one(lead, min_sample, barred, turn):
    groups = {str(number) for number in barred}

    order = [case.id for case in window_of(lead, CASES[:50]).order(min_sample, 4 * min_sample, groups, turn)]

    assert len(set(order)) == len(order) == min(4 * min_sample, 50 - len(barred)) and not groups & set(order)
    newest = [str(number) for number in reversed(range(len(lead))) if number not in barred][:min_sample]
    assert set(order[: len(newest)]) == set(newest)


def test_the_window_visits_every_case_before_it_repeats_one():
    window, seen = CaseWindow(CASES[:40], LOSS), []
    for _ in range(6):
        scores = [scored(case, 1) for case in window.fresh(10)]
        window.learn(scores)
        window.replace_lead(scores)
        seen += [score.case for score in scores]

    assert seen == CASES[:40] + CASES[:20]


def test_the_posterior_is_calibrated_and_the_value_of_information_is_what_measuring_gains():
    chance, prior, error = np.random.default_rng(0), GainDistribution(-0.02, 0.06), 0.05
    truths = chance.normal(prior.mean, prior.spread, 20_000)
    posteriors = [prior.posterior(gain, error) for gain in truths + chance.normal(0, error, len(truths))]
    means = np.array([posterior.mean for posterior in posteriors])

    assert np.mean(abs(truths - means) <= 1.96 * posteriors[0].spread) == pytest.approx(0.95, abs=0.01)
    assert np.mean(truths * (means > 0)) == pytest.approx(prior.value_of_information(error), rel=0.05)
    assert GainDistribution(0.1, 0).value_of_information(error) == 0


@quick
@given(st.lists(st.tuples(st.floats(-1, 1), st.floats(0.01, 1)), min_size=2, max_size=4))
def test_the_posterior_ignores_the_order_of_the_measurements(measurements):
    forward = backward = HISTORY.prior
    for first, last in zip(measurements, reversed(measurements), strict=True):
        forward, backward = forward.posterior(*first), backward.posterior(*last)

    assert vars(forward) == pytest.approx(vars(backward), abs=1e-9) and forward.spread < HISTORY.prior.spread


@pytest.mark.parametrize(("mean", "spread"), [(-0.04, 0.03), (0.02, 0.12)])
def test_a_phase_learns_the_spread_of_true_gains_apart_from_the_noise(mean, spread):
    chance, histories = random.Random(0), [PhaseHistory() for _ in range(10)]
    for history in histories:
        for _ in range(60):
            history.record(chance.gauss(mean, math.hypot(spread, 0.05)), 0.05, 0.1, 40)

    assert fmean(history.prior.mean for history in histories) == pytest.approx(mean, abs=0.02)
    assert fmean(history.prior.spread for history in histories) == pytest.approx(spread, abs=0.02)
    assert histories[0].variance == pytest.approx(0.1, abs=0.001)


@pytest.mark.parametrize("gain", [-1.0, 0.0, 1.0])
def test_extreme_results_leave_a_usable_prior(gain):
    history = PhaseHistory()
    for _ in range(100):
        history.record(gain, 1e-3, 0.0, 512)

    assert history.variance > 0 and history.prior.spread > 0 and 0 <= history.gain_of_trial(32) < 1


@pytest.mark.parametrize("losers", [0, 4])
def test_the_estimated_bias_of_a_lead_is_its_mean_luck(losers):
    """A lead that was chosen for its result, and trials that are then compared with that same result."""
    chance, spread, noise, cases = random.Random(losers), 0.04, 0.05, {"a", "b"}
    weight, estimates, lucks = noise**2 / (spread**2 + 2 * noise**2), [], []
    while len(lucks) < 4000:
        bias, luck = SelectionBias(), chance.gauss(0, noise)
        if (residual := chance.gauss(0, math.hypot(spread, noise)) + luck) > 0:
            bias.update(cases, residual, weight, new_lead=True)
            for _ in range(losers):
                residual = chance.gauss(0, math.hypot(spread, noise)) - luck
                bias.update(cases, residual + bias.on(cases), weight, new_lead=False)
            estimates.append(bias.on(cases))
            lucks.append(luck)

    misses = [luck - estimate for luck, estimate in zip(lucks, estimates, strict=True)]
    assert fmean(lucks) > 0.02 and is_centred_on(misses, 0)
    assert stdev(misses) < (0.6 if losers else 1) * stdev(lucks)
    assert (bias.on({"c"}), bias.on({"a", "c"})) == (0, bias.on(cases) / 2)


@quick
@given(SCORE_PAIRS, st.randoms())
def test_evidence_ignores_the_order_of_cases_and_is_mirrored_when_the_sides_swap(scores, chance):
    pairs = pairs_of(scores)
    mirrored = [Pair(after, before) for before, after in pairs]
    plain, shuffled, swapped = (Evidence(p, LOSS, QUALITY) for p in (pairs, chance.sample(pairs, len(pairs)), mirrored))
    low, high = plain.contrast.interval

    assert (shuffled.p_value, *shuffled.contrast.interval) == pytest.approx((plain.p_value, low, high))
    assert (swapped.gain, *swapped.contrast.interval) == pytest.approx((-plain.gain, -high, -low))
    assert low <= plain.gain <= high and not (plain.proves(0.05, 0) and swapped.proves(0.05, 0))


def test_copies_of_a_case_add_no_evidence():
    scores = [(0, 1), (0, 1), (1, 1), (0, 1), (1, 0)]
    copies = [Case(str(n), str(n), (), group=str(n % 5)) for n in range(50)]

    once, tenfold = Evidence(pairs_of(scores), LOSS, QUALITY), Evidence(pairs_of(scores * 10, copies), LOSS, QUALITY)

    assert (tenfold.p_value, *tenfold.contrast.interval) == pytest.approx((once.p_value, *once.contrast.interval))
    assert not tenfold.proves(0.05, 0) and Evidence(pairs_of(scores * 10), LOSS, QUALITY).proves(0.05, 0)


def priced(scores, costs):
    rows = zip(CASES, scores, costs, strict=False)
    return [Pair(scored(case, score[0], usd[0]), scored(case, score[1], usd[1])) for case, score, usd in rows]


@pytest.mark.parametrize(
    ("breaks", "rises", "ships"), [(0.15, 0, (0, 0.07)), (0.025, 0.5, (0, 0.07)), (0.025, 0, (0.8, 1))]
)
def test_a_saving_is_proven_only_if_it_is_real_and_within_the_tolerance(breaks, rises, ships):
    """Breaking 0.15 loses exactly the tolerance, and 0.025 nothing. `rises` is the share of changed costs that rise."""
    chance, proven = random.Random(0), []
    for _ in range(200):
        # Most costs tie, which keeps the test of the saving exact and quick.
        costs = [(2, 2) if chance.random() < 0.7 else (2, 1 + 2 * (chance.random() < rises)) for _ in range(80)]
        proven.append(Evidence(priced(pass_fail(chance, 80, 0.8, 0.1, breaks), costs), LOSS, COST).proves(0.05, 0))

    assert ships[0] <= fmean(proven) <= ships[1]


def test_the_saving_is_unbiased_and_its_error_covers():
    chance, found = random.Random(0), []
    for _ in range(400):
        sizes = [chance.lognormvariate(0, 0.5) for _ in range(32)]
        pairs = priced([(1, 1)] * 32, [(size, size * chance.uniform(0.4, 1.0)) for size in sizes])
        found.append((saving(pairs, COST), _saving_error(pairs, COST)))

    assert is_centred_on([value for value, _ in found], 0.3)
    assert 0.92 <= fmean(abs(value - 0.3) <= 2 * error for value, error in found) <= 0.98


@pytest.mark.parametrize("costs", [[], [(0, 0)], [(0, 1), (0, 2)]])
def test_nothing_is_saved_on_an_agent_that_is_free(costs):
    pairs = priced([(1, 1)] * 2, costs)
    assert saving(pairs, COST) == _saving_error(pairs, COST) == 0


@pytest.mark.parametrize("spec", [QUALITY, COST])
def test_cases_without_a_verdict_prove_nothing(spec):
    pairs = [Pair(Scored(case, (), {}, usd=2), Scored(case, (), {}, usd=1)) for case in CASES[:20]]
    evidence = Evidence(pairs, LOSS, spec)

    assert (evidence.gain, evidence.contrast.interval) == (0, (-1, 1)) and not evidence.proves(0.05, 0)
