import numpy as np
import pytest
from scipy.stats import ttest_rel

from alfred_ext.report.comparison import compute_clustered_interval


def test_singleton_clusters_give_paired_t_interval():
    first_sample, second_sample = np.random.default_rng(0).random((2, 12))
    expected = ttest_rel(first_sample, second_sample).confidence_interval()
    assert compute_clustered_interval(first_sample - second_sample, [1] * 12) == pytest.approx(
        tuple(expected)
    )


def test_interval_has_nominal_coverage_with_correlated_episodes():
    rng, clustered_coverage, naive_coverage = np.random.default_rng(0), [], []
    for _ in range(1000):
        sizes, differences = rng.integers(1, 7, 60), rng.choice([-1, 0, 1], 60, p=[0.15, 0.6, 0.25])
        lower_bound, upper_bound = compute_clustered_interval(differences * sizes, sizes)
        clustered_coverage.append(lower_bound < 0.1 < upper_bound)
        lower_bound, upper_bound = compute_clustered_interval(differences.repeat(sizes), np.ones(sizes.sum()))
        naive_coverage.append(lower_bound < 0.1 < upper_bound)
    assert np.mean(clustered_coverage) == pytest.approx(0.95, abs=0.02)
    assert np.mean(naive_coverage) < 0.75


def test_single_cluster_gives_no_interval():
    assert compute_clustered_interval([3], [7]) is None
