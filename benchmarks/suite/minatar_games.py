"""The default preset on MinAtar's five games, with all six actions and sticky actions.

    python benchmarks/suite/minatar_games.py [GAME ...] [--change SETTING=VALUE ...]

Runs are kept in --out, and go on from where they were.
"""

import argparse
from pathlib import Path

import minatar.gym

import ddqn
from ddqn.cli.flags import env_kwargs as parse_pairs

# The better of DQN and Rainbow at 1M steps, in Obando-Ceron and Castro (2021).
PUBLISHED = {"Freeway": 46, "SpaceInvaders": 26, "Breakout": 4.5, "Asterix": 6, "Seaquest": 1}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("games", nargs="*", default=list(PUBLISHED))
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--change", nargs="+", default=[], metavar="SETTING=VALUE")
    parser.add_argument("--out", type=Path, default=Path("runs/minatar"))
    options = parser.parse_args()
    minatar.gym.register_envs()
    print("| Game | Score | Published |\n|---|--:|--:|")
    for game in options.games:
        out = options.out / "-".join([game, str(options.seed), *options.change])
        quiet = {"threads": 1, "progress": False}
        if out.exists():
            run = ddqn.resume(out, **quiet)
        else:
            env = f"MinAtar/{game}-v0"
            settings = {"steps": "1M", "seed": options.seed, "record_every": 0}
            run = ddqn.train(env, out=out, **settings | parse_pairs(options.change), **quiet)
        score = ddqn.evaluate(run, episodes=30).score_in_words()
        print(f"| {game} | {score} | {PUBLISHED[game]} |", flush=True)
