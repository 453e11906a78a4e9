"""Statistics for a handful of seeds, after Agarwal et al. (2021).

Most functions take `tasks`: one array for each task, with one number for each run. Runs are
resampled and permuted only within their task. Every generator is seeded, so that the same runs
always give the same report.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import optimize, stats

CONFIDENCE = 0.95
FALSE_VERDICT_RATE = 0.05
RESAMPLES = 9_999
# The fewest runs for an interval. Several tasks together need fewer each.
SEEDS_FOR_ONE_TASK = 5
SEEDS_ACROSS_TASKS = 3
# Percentiles cannot leave the range of the runs, and five runs all fall on one side of the true
# middle 6.25% of the time. Only from six on can percentiles alone make a 95% interval.
SEEDS_FOR_PERCENTILES = 6

Tasks = Sequence[np.ndarray]


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: tuple[float, float] | None = None  # None with too few runs


def interquartile_mean(*tasks: np.ndarray, axis: int = -1) -> np.ndarray:
    """The mean of the middle half of all runs, where every task weighs the same."""
    tasks = tuple(np.moveaxis(task, axis, -1) for task in tasks)
    pooled = np.concatenate(tasks, axis=-1)
    sizes = np.array([task.shape[-1] for task in tasks])
    if np.all(sizes == sizes[0]):
        return stats.trim_mean(pooled, 0.25, axis=-1)
    # Plain pooling would tilt the result towards the tasks in which more runs have finished.
    order = np.argsort(pooled, axis=-1)
    shares = np.cumsum(np.repeat(1 / (sizes * len(sizes)), sizes)[order], axis=-1)
    cut = (sizes.sum() // 4) / sizes.sum()  # rounded down, as trim_mean does
    kept = np.diff(np.clip(shares, cut, 1 - cut), axis=-1, prepend=cut)
    return np.average(np.take_along_axis(pooled, order, axis=-1), weights=kept, axis=-1)


def estimate_iqm(
    tasks: Tasks, resamples: int = RESAMPLES, possible: Sequence[float] = (-math.inf, math.inf)
) -> Estimate:
    """The interquartile mean, with a stratified bootstrap interval.

    The interval stays within the values that are known to be `possible`, and the runs' own.
    """
    value = float(interquartile_mean(*tasks))
    fewest = min(map(len, tasks))
    if fewest < (SEEDS_FOR_ONE_TASK if len(tasks) == 1 else SEEDS_ACROSS_TASKS):
        return Estimate(value)
    # Plain percentiles cover too rarely with few runs: resamples vary less than runs do, by
    # sqrt((n - 1) / n), and the spread is itself a guess, which calls for Student's t. So take
    # the wider percentiles that make up for both. The few tasks in the middle decide the spread,
    # so only a quarter count towards the degrees of freedom: a share chosen by simulation.
    freedom = (fewest - 1) * max(1, len(tasks) // 4)
    reach = stats.t.ppf((1 + CONFIDENCE) / 2, freedom) * math.sqrt(fewest / (fewest - 1))
    result = stats.bootstrap(
        tuple(tasks),  # resampled one by one, which is what stratifies the bootstrap
        interquartile_mean,
        n_resamples=resamples,
        batch=2_500,
        confidence_level=2 * stats.norm.cdf(reach) - 1,
        method="percentile",
        rng=np.random.default_rng(0),
    )
    low, high = result.confidence_interval
    if fewest < SEEDS_FOR_PERCENTILES:
        margin = reach * result.standard_error
        low, high = min(low, value - margin), max(high, value + margin)
        known = np.concatenate([*tasks, possible])
        low, high = max(low, known.min()), min(high, known.max())
    return Estimate(value, (float(low), float(high)))


def probability_of_improvement(tasks: Tasks, baseline: Tasks) -> Estimate:
    """The chance that a run is above a baseline run of the same task. A tie counts as half.

    The interval holds every chance that is within 1.96 of its own standard errors of the
    measured one. A bootstrap would claim certainty whenever a few runs happen not to overlap.
    """
    pairs = list(zip(tasks, baseline, strict=True))
    value = float(np.mean([np.sign(ours[:, None] - theirs).mean() for ours, theirs in pairs]))
    value = (value + 1) / 2
    m, n = np.array([(len(ours), len(theirs)) for ours, theirs in pairs]).T
    z = stats.norm.ppf((1 + CONFIDENCE) / 2)

    def excess(chance: float) -> float:
        # Hanley and McNeil's variance of the Mann-Whitney statistic, made symmetric in m and n.
        shared = ((m + n) / 2 - 1) * ((1 - chance) / (2 - chance) + chance / (1 + chance))
        variance = np.mean(chance * (1 - chance) * (1 + shared) / (m * n)) / len(pairs)
        return abs(chance - value) - z * math.sqrt(variance)

    inside = min(max(value, 1e-9), 1 - 1e-9)  # at 0 and 1 themselves the variance vanishes
    low = optimize.brentq(excess, 0, inside) if value > 0 else 0.0
    high = optimize.brentq(excess, inside, 1) if value < 1 else 1.0
    return Estimate(value, (low, high))


def rank_p_value(tasks: Tasks, baseline: Tasks, resamples: int = RESAMPLES) -> float:
    """A two-sided permutation test of the probability of improvement. It needs no common scale."""
    gaps, by_chance = _permute([tasks, baseline], by_rank=True, resamples=resamples)
    return _share_reaching(by_chance, abs(gaps[1]))


def iqm_p_value(tasks: Tasks, baseline: Tasks, resamples: int = RESAMPLES) -> float:
    """A two-sided permutation test of the gap between the two interquartile means."""
    gaps, by_chance = _permute([tasks, baseline], by_rank=False, resamples=resamples)
    return _share_reaching(by_chance, abs(gaps[1]))


def trailing_p_values(variants: Sequence[Tasks], resamples: int = RESAMPLES) -> list[float]:
    """For each variant but the first, the leader: the p-value of its being as good as that.

    The leader was picked by looking, so a gap is held against the widest that chance makes among
    all. The variant furthest behind then drops out, and the rest are tested anew, as in Hansen,
    Lunde and Nason's model confidence set (2011). With two variants, this is `rank_p_value` on
    one task and `iqm_p_value` on several.
    """
    p_values, left, highest = {}, list(range(len(variants))), 0.0
    while len(left) > 1:
        # Large grids take many rounds.
        permutations = resamples if len(left) <= 16 else resamples // 10
        by_rank = len(variants[0]) == 1
        gaps, by_chance = _permute([variants[each] for each in left], by_rank, permutations)
        for each, gap in zip(left[1:], gaps[1:], strict=True):
            p_values[each] = max(highest, _share_reaching(by_chance, gap))
        highest = p_values[left.pop(1 + int(np.argmax(gaps[1:])))]
        if highest > FALSE_VERDICT_RATE:
            break
    return [p_values[each] for each in range(1, len(variants))]


def held_out_best(variants: Sequence[np.ndarray]) -> float:
    """The double estimator of the best variant's IQM: no run both picks it and scores it."""
    scores = []
    for seed in range(max(map(len, variants))):
        others = [interquartile_mean(np.delete(runs, seed % len(runs))) for runs in variants]
        best = variants[int(np.argmax(others))]
        scores.append(best[seed % len(best)])
    return float(interquartile_mean(np.array(scores)))


def _permute(
    variants: Sequence[Tasks], by_rank: bool, resamples: int
) -> tuple[np.ndarray, np.ndarray]:
    """How far each variant trails the first, and the widest gap in each new deal of the runs.

    This holds its rate for any distribution, any ties and any number of runs. SciPy's own test
    cannot keep runs within their task.
    """

    def statistic(tasks: Tasks) -> np.ndarray:
        # Between two variants, the gap in mean rank is the probability of improvement less 1/2.
        return np.sum([t.mean(-1) for t in tasks], 0) if by_rank else interquartile_mean(*tasks)

    rng = np.random.default_rng(0)
    sizes = [[len(runs) for runs in variant] for variant in variants]  # (variants, tasks)
    # Sorted, as are the runs, so that the order of the variants cannot change a p-value.
    ends, sorted_ends = (np.cumsum(each, axis=0)[:-1] for each in (sizes, sorted(sizes)))
    measured, permuted = [], []
    for task, runs in enumerate(zip(*variants, strict=True)):
        pool = np.concatenate(runs)
        pool = stats.rankdata(pool) / len(pool) if by_rank else pool
        permutations = rng.permuted(np.tile(np.sort(pool), (resamples, 1)), axis=1)
        measured.append(np.split(pool, ends[:, task]))
        permuted.append(np.split(permutations, sorted_ends[:, task], axis=1))
    levels, by_chance = (
        np.array([statistic(tasks) for tasks in zip(*each, strict=True)])
        for each in (measured, permuted)
    )
    return levels[0] - levels, np.ptp(by_chance, axis=0)


def _share_reaching(by_chance: np.ndarray, gap: float) -> float:
    """The deal that was measured counts as one."""
    reaching = np.count_nonzero(by_chance >= gap * (1 - 1e-9) - 1e-12)  # equal but for rounding
    return float(1 + reaching) / (1 + len(by_chance))


def holm(p_values: Sequence[float]) -> list[float]:
    """The p-values, raised so that the chance of any false verdict among them stays at the rate."""
    order = np.argsort(p_values)
    raised = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1))
    return np.minimum(raised, 1)[np.argsort(order)].tolist()


def seeds_needed(comparisons: int, tasks: int = 1) -> int:
    """The fewest runs of each variant with which the clearest possible result is a verdict."""
    seeds = SEEDS_ACROSS_TASKS
    while 2 * comparisons / math.comb(2 * seeds, seeds) ** tasks > FALSE_VERDICT_RATE:
        seeds += 1
    return seeds
