"""Seeded properties of the tests, the intervals and the splits."""

import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binom, binomtest

from benchmarks.simulated import search
from benchmarks.simulated.world import REPORTED, World
from evaltune.spec.case_files.rows import parse_cases
from evaltune.spec.splits import clustered, split_by_shares
from evaltune.stats import macro_f1
from evaltune.stats.intervals import estimate_gain, estimate_loss
from evaltune.stats.sign_flip import p_positive

BARREN = REPORTED["typical"].barren(knobs=0)


def pass_fail(wins, losses, clusters):
    return np.array([1.0] * wins + [-1.0] * losses + [0.0] * (clusters - wins - losses))


@pytest.mark.parametrize("clusters", [4, 6, 18, 45])
def test_the_pass_fail_test_never_exceeds_alpha_and_nearly_spends_it(clusters):
    """Exactly, over every outcome, however often the two sides disagree."""
    rejects = [
        sum(
            binom.pmf(w, changed, 0.5)
            for w in range(changed + 1)
            if p_positive(pass_fail(w, changed - w, clusters)) <= 0.05
        )
        for changed in range(clusters + 1)
    ]
    sizes = [binom.pmf(range(clusters + 1), clusters, rate) @ rejects for rate in np.linspace(0, 1, 50)]

    assert max(sizes) <= 0.05 and (clusters < 18 or max(sizes) > 0.04)


@pytest.mark.parametrize("clusters", [8, 40, 1500])
def test_graded_p_values_are_calibrated(clusters):
    chance = np.random.default_rng(clusters)
    p_values = [p_positive(chance.beta(2, 1, clusters) - chance.beta(2, 1, clusters)) for _ in range(600)]

    assert 0.025 < np.mean(np.array(p_values) <= 0.05) < 0.075


@pytest.mark.parametrize("clusters", [4, 12, 60, 300])
@pytest.mark.parametrize(("up", "down"), [(0.0, 0.0), (0.04, 0.0), (0.2, 0.1), (0.5, 0.05), (0.95, 0.0)])
def test_the_gain_interval_covers_also_when_all_differences_are_equal(clusters, up, down):
    chance = np.random.default_rng(clusters)
    samples = chance.choice([1.0, -1.0, 0.0], (400, clusters), p=[up, down, 1 - up - down])
    intervals = [estimate_gain(sample, np.ones(clusters)).interval(-1, 1) for sample in samples]

    assert np.mean([low <= up - down <= high for low, high in intervals]) >= 0.93


def test_a_perfect_score_on_few_cases_is_not_certain():
    low, high = estimate_loss(np.zeros(10), np.ones(10)).interval(0, 1)
    assert low == 0 and 0.25 < high < 0.4


def test_macro_f1_shares_add_up_to_it():
    chance = random.Random(0)
    rows = [(n % 20, chance.choice("abc"), chance.choice("abcx"), 1.0) for n in range(50)]
    counts, sizes = macro_f1.tally(rows, 20, {"a": 0, "b": 1, "c": 2}), np.bincount([row[0] for row in rows])

    assert macro_f1.shares(counts, sizes).sum() / 50 == pytest.approx(macro_f1.macro_f1(counts.sum(axis=0)))


def split(rows, seed=0):
    splits = split_by_shares(clustered(parse_cases(rows, "rows", base=Path())), [0.5, 0.3, 0.2], seed)
    return {name: [case.input for case in cases] for name, cases in vars(splits).items()}


@pytest.mark.parametrize("seed", range(20))
def test_splits_ignore_order_and_names_and_keep_linked_cases_together(seed):
    chance = random.Random(seed)
    rows = [
        {
            "input": f"i{chance.randrange(90)}",
            "ground_truth": chance.choice("ab"),
            "group": chance.choice([None, f"g{n // 4}"]),
        }
        for n in range(chance.randint(30, 100))
    ]
    shuffled = [row | {"name": f"n{n}"} for n, row in enumerate(chance.sample(rows, len(rows)))]

    parts = split(rows, seed)

    assert parts == split(shuffled, seed) and sum(map(len, parts.values())) == len(rows)
    homes = {
        (link, name)
        for name, inputs in parts.items()
        for row in rows
        if row["input"] in inputs
        for link in (row["input"], row["group"])
        if link
    }
    assert set(Counter(link for link, _ in homes).values()) == {1}


def test_splits_are_stratified_and_an_edit_hardly_moves_them():
    rows = [
        {"input": f"{label}{n}", "ground_truth": label}
        for label, size in (("a", 150), ("b", 40), ("c", 10))
        for n in range(size)
    ]

    parts, edited = split(rows), split([{"input": "a-new", "ground_truth": "a"}, *rows[1:]])

    assert Counter(text[0] for text in parts["test"]) == {"a": 30, "b": 8, "c": 2}
    assert len(set(parts["test"]) - set(edited["test"])) <= 2
    assert parts != split(rows, seed=1)


@pytest.mark.parametrize(
    ("rules", "size", "settings"),
    [
        (BARREN, 60, {}),
        (replace(BARREN, memorises=True), 300, {}),
        (replace(BARREN, siblings=4), 300, {"acceptance": {"repeats": 2}}),
        (BARREN, 60, {"f1": True}),
    ],
)
def test_when_nothing_helps_few_runs_ship(rules, size, settings):
    findings = [
        search.optimize(World(rules, size, seed), budget={"max_calls": 300}, **settings).finding for seed in range(80)
    ]

    assert sum(bool(finding.looks) for finding in findings) > 40
    assert binomtest(sum(bool(finding.best.patch) for finding in findings), 80, 0.05, "greater").pvalue > 0.01


@pytest.mark.parametrize(("exact_only", "ships"), [(False, range(3)), (True, range(6, 11))])
def test_memorised_near_copies_ship_only_if_they_count_as_separate_cases(exact_only, ships):
    rules = replace(BARREN, siblings=10, near_copies=True, memorises=True)
    outcomes = [
        search.optimize(World(rules, 300, seed), exact_only=exact_only, budget={"max_calls": 400}) for seed in range(10)
    ]
    assert sum(bool(outcome.finding.best.patch) for outcome in outcomes) in ships


def test_the_raw_rule_ships_noise_in_the_same_world():
    outcomes = [search.optimize(World(BARREN, 60, seed), acceptance={"rule": "raw"}) for seed in range(20)]
    assert sum(bool(outcome.finding.best.patch) for outcome in outcomes) >= 10


def test_a_search_that_only_luck_moves_does_not_burn_a_huge_budget():
    calls = [search.optimize(World(BARREN, 60, seed), budget={"max_calls": 10**6}).calls for seed in range(5)]
    assert max(calls) < 10_000


@pytest.mark.parametrize("tolerance", [0.02, 0.05, 0.1, 0.2])
@pytest.mark.parametrize("win_rate", [0, 0.01])
def test_a_loss_of_the_whole_tolerance_passes_at_most_alpha_when_nearly_all_cases_tie(tolerance, win_rate):
    """Exactly. Two sides that share their steps differ by chance on few cases or none."""
    for clusters in (20, 45, 90, 120, 200):
        size = sum(
            binom.pmf(wins, clusters, win_rate)
            * binom.pmf(losses, clusters - wins, (win_rate + tolerance) / (1 - win_rate))
            for wins in range(10 if win_rate else 1)
            for losses in range(min(clusters - wins, int(clusters * tolerance) + wins) + 1)
            if estimate_gain(pass_fail(wins, losses, clusters), np.ones(clusters)).p_above(-tolerance) <= 0.05
        )
        assert size <= 0.051
