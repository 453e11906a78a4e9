import numpy as np
import pytest
from scipy import stats

from ddqn.pages.statistics import (
    estimate_iqm,
    held_out_best,
    holm,
    interquartile_mean,
    iqm_p_value,
    probability_of_improvement,
    rank_p_value,
    seeds_needed,
    trailing_p_values,
)
from ddqn.pages.verdicts import Sample, compare

SHAPES = {
    "normal": lambda rng, n: rng.normal(size=n),
    "skewed": lambda rng, n: rng.lognormal(size=n),
    "capped": lambda rng, n: np.minimum(rng.normal(size=n), 0),
}


def test_iqm_ignores_the_outer_quarters():
    assert interquartile_mean(np.array([-1e9, 0, 1, 2, 3, 6, 7, 1e9])) == 3


def test_a_task_weighs_the_same_however_many_of_its_runs_finished():
    assert interquartile_mean(np.zeros(4), np.full(12, 10.0)) == pytest.approx(5)
    low, high = np.arange(4.0), np.arange(4.0) ** 3
    doubled = interquartile_mean(low, np.repeat(high, 2))
    assert doubled == pytest.approx(stats.trim_mean(np.r_[low, high], 0.25))


def test_the_bootstrap_keeps_runs_within_their_task():
    assert estimate_iqm([np.zeros(3), np.full(3, 100.0)]).interval == (50, 50)


def test_too_few_runs_give_no_interval():
    assert estimate_iqm([np.arange(4.0)]).interval is None
    assert estimate_iqm([np.arange(9.0), np.arange(2.0)]).interval is None


@pytest.mark.parametrize(
    ("shape", "tasks", "seeds"), [("normal", 1, 5), ("skewed", 1, 10), ("capped", 6, 3)]
)
def test_iqm_intervals_cover_the_truth(shape, tasks, seeds):
    rng = np.random.default_rng(0)

    def sample(n):
        return [SHAPES[shape](rng, n) + task / 2 for task in range(tasks)]

    truth = interquartile_mean(*sample(100_000))
    intervals = [estimate_iqm(sample(seeds), resamples=499).interval for _ in range(400)]
    assert 0.93 <= np.mean([low <= truth <= high for low, high in intervals]) <= 0.995


def test_probability_of_improvement_counts_ties_as_half_and_averages_tasks():
    ours, theirs = np.array([1.0, 2.0]), np.array([0.0, 2.0])
    assert probability_of_improvement([ours], [theirs]).value == 2.5 / 4
    assert probability_of_improvement([ours, ours + 9], [theirs, theirs]).value == 6.5 / 8


def test_five_runs_that_do_not_overlap_are_not_certainty():
    chance = probability_of_improvement([np.arange(5.0) + 9], [np.arange(5.0)])
    assert chance.value == chance.interval[1] == 1
    assert 0.5 < chance.interval[0] < 0.8


def test_probability_intervals_cover_the_truth():
    rng, truth = np.random.default_rng(0), stats.norm.cdf(1 / np.sqrt(2))
    intervals = [
        probability_of_improvement([rng.normal(1, size=10)], [rng.normal(size=10)]).interval
        for _ in range(400)
    ]
    assert 0.93 <= np.mean([low <= truth <= high for low, high in intervals]) <= 0.99


def test_on_one_task_the_rank_test_is_mann_and_whitneys():
    rng = np.random.default_rng(1)
    ours, theirs = rng.normal(1, size=7), rng.normal(size=9)
    exact = stats.mannwhitneyu(ours, theirs, method="exact").pvalue
    assert rank_p_value([ours], [theirs]) == pytest.approx(exact, abs=0.01)


@pytest.mark.parametrize("test", [rank_p_value, iqm_p_value])
def test_equal_scores_are_no_evidence(test):
    assert test([np.full(10, 499.7)], [np.full(7, 499.7)]) == 1


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("test", "tasks", "seeds"), [(rank_p_value, 1, 10), (iqm_p_value, 4, 4)])
def test_one_distribution_gives_false_verdicts_at_the_stated_rate(shape, test, tasks, seeds):
    rng = np.random.default_rng(0)

    def sample():
        return [SHAPES[shape](rng, seeds) * (task + 1) for task in range(tasks)]

    p_values = np.array([test(sample(), sample(), resamples=199) for _ in range(500)])
    assert 0.02 <= np.mean(p_values <= 0.05) <= 0.075


def test_more_variants_do_not_bring_more_false_verdicts():
    rng = np.random.default_rng(0)
    false = []
    for _ in range(100):
        baseline, *others = (Sample(str(i), [rng.normal(size=7)], None) for i in range(6))
        verdicts = compare("bias", [(other, baseline) for other in others])
        false.append(any(verdict.outcome != "inconclusive" for verdict in verdicts))
    assert np.mean(false) <= 0.08


def test_the_luckiest_of_many_equals_is_seldom_ahead_of_any():
    rng, false, plain = np.random.default_rng(0), [], []
    for _ in range(200):
        ranked = [[runs] for runs in sorted(rng.normal(size=(8, 6)), key=np.mean, reverse=True)]
        false.append(min(trailing_p_values(ranked, resamples=199)) <= 0.05)
        plain.append(rank_p_value(ranked[0], ranked[-1], resamples=199) <= 0.05)
    assert np.mean(false) <= 0.08 < 0.3 < np.mean(plain)


@pytest.mark.parametrize(("test", "tasks"), [(rank_p_value, 1), (iqm_p_value, 3)])
def test_between_two_variants_the_ranking_and_the_verdict_agree(test, tasks):
    rng = np.random.default_rng(0)
    leader, other = [*rng.normal(1, size=(tasks, 7))], [*rng.normal(size=(tasks, 5))]
    assert trailing_p_values([leader, other]) == [test(leader, other)] == [test(other, leader)]


def test_the_held_out_score_of_the_best_does_not_lean_high():
    grids = np.random.default_rng(0).normal(size=(100, 6, 4))
    assert interquartile_mean(grids).max(axis=1).mean() > 0.5
    assert abs(np.mean([held_out_best(grid) for grid in grids])) < 0.2


def test_holm():
    assert holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])


@pytest.mark.parametrize("comparisons", [1, 2, 10])
def test_the_seeds_needed_are_just_enough_for_the_clearest_result(comparisons):
    def clearest(seeds):
        return comparisons * rank_p_value([np.arange(seeds) + 99.0], [np.arange(seeds)])

    needed = seeds_needed(comparisons)
    assert clearest(needed) <= 0.05 < clearest(needed - 1)
