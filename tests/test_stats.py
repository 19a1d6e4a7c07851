import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from worldprobe import Estimate, InputError, Verdict, stats


def test_the_interval_holds_scipys_t_interval_and_equals_it_on_large_samples():
    sample = np.random.default_rng(0).exponential(size=6000)
    small, large = (scipy.stats.ttest_1samp(sample[:n], 0).confidence_interval() for n in (40, 6000))
    assert stats.mean(sample[:40]).low <= small.low + 1e-12
    assert stats.mean(sample[:40]).high > small.high
    assert (stats.mean(sample).low, stats.mean(sample).high) == pytest.approx(tuple(large))


def test_skewed_means_are_covered():
    rng = np.random.default_rng(1)
    found = [stats.mean(rng.lognormal(size=60)) for _ in range(300)]
    assert np.mean([e.low <= np.exp(0.5) <= e.high for e in found]) > 0.92


def test_paired_rates_are_covered_even_when_pairs_seldom_differ():
    rng = np.random.default_rng(2)
    draws = rng.random((500, 50))
    found = [stats.paired(row < 0.93, row < 0.9) for row in draws]
    assert np.mean([e.low <= 0.03 <= e.high for e in found]) > 0.94


def test_rates_match_scipys_exact_interval():
    assert (stats.rate(3, 20).low, stats.rate(3, 20).high) == pytest.approx(
        scipy.stats.binomtest(3, 20).proportion_ci()
    )


@pytest.mark.parametrize(
    ("estimate", "verdict"),
    [
        (Estimate(3, 2, 4, 100), Verdict.ESTABLISHED),
        (Estimate(-3, -4, -2, 100), Verdict.ESTABLISHED),
        (Estimate(0.3, 0.1, 0.5, 100), Verdict.RULED_OUT),
        (Estimate(0.3, 0.1, 0.5, 29), Verdict.INCONCLUSIVE),
        (Estimate(1, -1, 3, 100), Verdict.INCONCLUSIVE),
    ],
)
def test_verdicts(estimate, verdict):
    assert estimate.verdict(margin=1) is verdict


def test_a_run_of_the_suggested_size_usually_decides():
    rng = np.random.default_rng(3)
    needed = Estimate(0.2, 0.2 - 0.43, 0.2 + 0.43, 24).units_needed(0.05)
    assert np.mean([stats.mean(rng.normal(0.2, 1, needed)).low > 0 for _ in range(60)]) > 0.65


def test_a_crashed_episode_counts_as_the_worst_outcome():
    assert stats.paired([np.nan, 1.0, 1.0], [1.0, 1.0, -5.0]).value == 0


def test_outcomes_of_different_shapes_do_not_broadcast():
    with pytest.raises(InputError, match="one number per episode"):
        stats.paired(np.zeros((5, 1)), np.zeros(5))


@given(st.lists(st.integers(-1000, 1000), min_size=2, max_size=20))
def test_swapping_the_arms_mirrors_the_estimate(values):
    zeros = np.zeros(len(values))
    forward, back = stats.paired(values, zeros), stats.paired(zeros, values)
    assert forward.low <= forward.value <= forward.high
    assert (forward.low, forward.high) == pytest.approx((-back.high, -back.low))


def test_the_median_s_interval_is_the_sign_test_s():
    from scipy.stats import quantile_test

    values = np.random.default_rng(0).lognormal(size=41)
    found, theirs = stats.median(values), quantile_test(values).confidence_interval()
    assert (found.low, found.value, found.high) == (theirs.low, np.median(values), theirs.high)
