"""Atari-5 (Aitchison, Sweetser and Hutter, 2023): five games that predict the 57-game median.

    python benchmarks/atari5.py [GAME ...] [--seed N] [--change SETTING=VALUE ...]

Each game trains on one core. Runs are kept in --out, and go on from where they were.
"""

import argparse
import math
from pathlib import Path

import ddqn
from ddqn.cli.flags import env_kwargs as parse_pairs

# Each game's weight in that paper's regression, and the scores of random and human play.
GAMES = {
    "BattleZone": (0.3820, 2360, 37187.5),
    "NameThisGame": (0.3108, 2292.35, 8049),
    "Phoenix": (0.1241, 761.4, 7242.6),
    "Qbert": (0.0805, 163.88, 13455),
    "DoubleDunk": (0.0679, -18.55, -16.4),
}


def percent(game: str, score: float) -> float:
    """Of human play. Double Dunk's range is so narrow that it counts as 100 at most."""
    _, random, human = GAMES[game]
    share = max(100 * (score - random) / (human - random), 0)
    return min(share, 100) if game == "DoubleDunk" else share


def atari5(scores: dict[str, float]) -> float:
    logs = (GAMES[game][0] * math.log10(1 + percent(game, scores[game])) for game in GAMES)
    return 10 ** sum(logs) - 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("games", nargs="*", choices=GAMES, help="only these")
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--change", nargs="+", default=[], metavar="SETTING=VALUE")
    parser.add_argument("--out", type=Path, default=Path("runs/atari5"))
    options, scores = parser.parse_args(), {}
    settings = {"preset": "atari-quick", "seed": options.seed, "threads": 1, "progress": False}
    print(
        "| Game | Score | Of human play | Estimate | Realised | Minutes |\n|---" + "|--:" * 5 + "|"
    )
    for game in options.games or GAMES:
        if (out := options.out / f"{game}-{options.seed}").exists():
            run = ddqn.resume(out, progress=False)
        else:
            run = ddqn.train(game, out=out, **settings | parse_pairs(options.change))
        found = run.evaluation
        scores[game] = score = found.score_mean
        values = f"{found.value_estimate:.2f} | {found.value_realised:.2f}"
        print(
            f"| {game} | {score:,.1f} | {percent(game, score):.0f}% | {values} "
            f"| {run.seconds / 60:.1f} |",
            flush=True,
        )
    if scores.keys() == GAMES.keys():
        print(f"\nAtari-5: {atari5(scores):.0f}")
