"""Many tests at once."""

from collections.abc import Iterable

from evaltune.stats.power import fewest_clusters


def corrected_level(alpha: float, clusters: Iterable[int]) -> float:
    """The level for each of many sign tests, from the number of clusters that each has.

    Tarone's form of Bonferroni's correction: a test with too few clusters to reach the level cannot be a
    false alarm, so it takes no share of `alpha`.
    """
    sizes, tests = sorted(clusters, reverse=True), 1
    while tests < len(sizes) and sizes[tests] >= fewest_clusters(alpha / tests):
        tests += 1
    return alpha / tests
