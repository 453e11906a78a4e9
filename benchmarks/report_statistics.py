"""How often the report's intervals hold the truth, and how often its verdicts are false.

python benchmarks/report_statistics.py [--trials 1000]
"""

import argparse
from collections.abc import Callable

import numpy as np
from scipy import stats

from ddqn.pages import statistics

Draw = Callable[[np.random.Generator, int], np.ndarray]
SHAPES: dict[str, Draw] = {
    "normal": lambda rng, n: rng.normal(size=n),
    "skewed": lambda rng, n: rng.lognormal(size=n),
    "two peaks": lambda rng, n: rng.normal(4.0 * (rng.random(n) < 0.4)),
    "capped": lambda rng, n: np.minimum(rng.normal(size=n), 0),  # half reach the top score
}
DESIGNS = [(1, 5), (1, 10), (1, 20), (10, 3)]  # tasks, seeds
GRIDS = [(3, 10), (12, 5)]  # variants, seeds
RESAMPLES = 1_999
POPULATION = 200_000


def measure(draw: Draw, tasks: int, seeds: int, trials: int) -> np.ndarray:
    """One shape's value for each of the table's four rates."""
    rng = np.random.default_rng(0)

    def sample(size: int = seeds, shift: float = 0) -> list[np.ndarray]:
        # Tasks differ in their middle and in their spread.
        return [(draw(rng, size) + shift + task / 2) * (1 + task / 5) for task in range(tasks)]

    def holds(interval: tuple[float, float] | None, truth: float) -> bool:
        return interval is not None and interval[0] <= truth <= interval[1]

    true_iqm = float(statistics.interquartile_mean(*sample(POPULATION)))
    true_chance = float(np.mean(np.greater(sample(POPULATION, 0.7), sample(POPULATION))))
    outcomes = []
    for _ in range(trials):
        runs = sample()
        plain = stats.bootstrap(
            runs, statistics.interquartile_mean, n_resamples=RESAMPLES, method="percentile", rng=rng
        )
        chance = statistics.probability_of_improvement(sample(shift=0.7), runs)
        test = statistics.iqm_p_value if tasks > 1 else statistics.rank_p_value
        p_value = test(sample(), runs, RESAMPLES)
        # No episode is known to lie beyond the runs' own range, which makes the narrowest interval.
        outcomes.append(
            [
                holds(statistics.estimate_iqm(runs, RESAMPLES, possible=()).interval, true_iqm),
                holds(plain.confidence_interval, true_iqm),
                holds(chance.interval, true_chance),
                p_value <= statistics.FALSE_VERDICT_RATE,
            ]
        )
    return np.mean(outcomes, axis=0)


def measure_grid(draw: Draw, variants: int, seeds: int, trials: int) -> np.ndarray:
    """Among equals, how often a best is named, and any is called behind. Then how often
    the true best is called behind, when it is a little ahead."""
    rng = np.random.default_rng(0)

    def behind(lead: float) -> set[int]:
        runs = [draw(rng, seeds) + lead * (each == 0) for each in range(variants)]
        order = np.argsort([-statistics.interquartile_mean(each) for each in runs])
        p_values = statistics.trailing_p_values([[runs[each]] for each in order], RESAMPLES)
        return set(order[1:][np.array(p_values) <= statistics.FALSE_VERDICT_RATE])

    equal = [behind(0) for _ in range(trials)]
    named, any_behind = ([len(each) >= n for each in equal] for n in (variants - 1, 1))
    return np.mean([named, any_behind, [0 in behind(0.3) for _ in range(trials)]], axis=1)


def print_row(first: int, seeds: int, rates: list[np.ndarray]) -> None:
    cells = [f"{column.min():.1%} to {column.max():.1%}" for column in np.array(rates).T]
    print(f"| {first} | {seeds} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1_000)
    trials = parser.parse_args().trials
    print(f"Lowest and highest over the shapes {', '.join(SHAPES)}; {trials} trials each\n")
    print("| Tasks | Seeds | IQM | Plain percentiles | Probability | False verdicts |")
    print("|---|---|---|---|---|---|")
    for tasks, seeds in DESIGNS:
        print_row(tasks, seeds, [measure(draw, tasks, seeds, trials) for draw in SHAPES.values()])
    print("\n| Variants | Seeds | A false best | Any falsely behind | The true best behind |")
    print("|---|---|---|---|---|")
    for variants, seeds in GRIDS:
        rates = [measure_grid(draw, variants, seeds, trials) for draw in SHAPES.values()]
        print_row(variants, seeds, rates)


if __name__ == "__main__":
    main()
