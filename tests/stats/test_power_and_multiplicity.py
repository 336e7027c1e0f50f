"""Seeded properties of the sample sizes, and of the correction for many tests."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evaltune.stats.multiple import corrected_level
from evaltune.stats.power import clusters_to_prove, fewest_clusters, smallest_provable_gain
from evaltune.stats.sign_flip import p_positive


@pytest.mark.parametrize("gain", [0.1, 0.15])
def test_the_planned_number_of_cases_proves_the_gain_in_four_runs_of_five(gain):
    chance, clusters, changed = np.random.default_rng(0), clusters_to_prove(gain, 0.05), 0.2 + gain**2
    samples = chance.choice(
        [1.0, -1.0, 0.0], (300, clusters), p=[(changed + gain) / 2, (changed - gain) / 2, 1 - changed]
    )

    assert 0.72 < np.mean([p_positive(sample) <= 0.05 for sample in samples]) < 0.88
    assert smallest_provable_gain(clusters, 0.05) <= gain < smallest_provable_gain(clusters - 1, 0.05)


@pytest.mark.parametrize("alpha", [0.01, 0.05, 0.2])
def test_the_fewest_clusters_are_enough_if_all_of_them_win(alpha):
    fewest = fewest_clusters(alpha)
    assert p_positive(np.linspace(0.5, 1, fewest)) <= alpha < p_positive(np.linspace(0.5, 1, fewest - 1))


@settings(max_examples=50)
@given(st.lists(st.integers(0, 14), max_size=40), st.sampled_from([0.01, 0.05, 0.2]))
def test_the_tests_that_can_reach_the_corrected_level_share_alpha(sizes, alpha):
    level = corrected_level(alpha, sizes)

    assert level * sum(0.5**size <= level for size in sizes) <= alpha + 1e-12
    assert alpha / max(1, len(sizes)) <= level == corrected_level(alpha, [0, *reversed(sizes)])
