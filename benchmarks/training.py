"""Training speed beside Stable-Baselines3, Tianshou and SBX, on equal work.

    python benchmarks/training.py [--model TRAINED_BREAKOUT] [--only WORD]
    python benchmarks/training.py --games

Each figure comes from a process of its own. A peer's figure is the better of one and all of
PyTorch's threads.
"""

import argparse
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import ours
import peers
import torch

from ddqn.engines.machine import cores
from ddqn.envs.names import ATARI_57, title
from ddqn.settings import Settings

PEERS = {
    "Stable-Baselines3": peers.sb3_steps_per_second,
    "Tianshou": peers.tianshou_steps_per_second,
    "SBX": peers.sbx_steps_per_second,
}
FOUR_ENVS = {"num_envs": 4}
WORK = {
    "Breakout": ("BreakoutNoFrameskip-v4", ours.ATARI),
    "Pong": ("PongNoFrameskip-v4", ours.ATARI),
    "Beam Rider": ("BeamRiderNoFrameskip-v4", ours.ATARI),
    "Enduro": ("EnduroNoFrameskip-v4", ours.ATARI),
    "CartPole 64x64, 1 env": ("CartPole-v1", ours.SMALL),
    "CartPole 64x64, 4 envs": ("CartPole-v1", ours.SMALL.changed(FOUR_ENVS)),
    "CartPole 256x256, 1 env": ("CartPole-v1", ours.WIDE),
    "CartPole 256x256, 4 envs": ("CartPole-v1", ours.WIDE.changed(FOUR_ENVS)),
}


def apart(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def peer_rate(
    name: str, env_id: str, settings: Settings, seconds: float, threads: list[int]
) -> float:
    warnings.simplefilter("ignore")
    # Their speed does not depend on what replay holds, so a short warm-up will do.
    settings, rates = settings.changed({"warmup_steps": 256, "replay_capacity": 20_000}), []
    for count in threads:
        torch.set_num_threads(count)
        rates.append(PEERS[name](env_id, settings, settings.num_envs, seconds))
    return max(rates)


def compare(only: str, model: Path | None, seconds: float, repeats: int, names: list[str]) -> None:
    """Ours and the peers take turns, so that a drift in the machine's speed reaches all alike."""
    print("| Work | ddqn |", " | ".join(names), "| Ratio to the fastest |")
    print("|---" + "|--:" * (len(names) + 2) + "|")
    work = {name: (*row, None) for name, row in WORK.items()}
    if model:  # it plays from the start, and so fills replay
        playing = ours.ATARI.changed({"epsilon_delay": 0, "warmup_steps": 30_000})
        work["Breakout, trained agent"] = WORK["Breakout"][0], playing, model
    for row, (env_id, settings, start) in work.items():
        if only.lower() not in row.lower():
            continue
        rates = np.zeros((repeats, 1 + len(names)))
        for turn in rates:
            turn[0] = apart(ours.steps_per_second, env_id, settings, seconds, start)
            for column, name in enumerate(names, 1):
                threads = [1] if name == "SBX" else [1, cores()]
                turn[column] = apart(peer_rate, name, env_id, settings, seconds / 2, threads)
        medians = np.median(rates, axis=0)
        ratios = rates[:, 0] / rates[:, 1 + medians[1:].argmax()]
        cells = " | ".join(f"{rate:,.0f}" for rate in medians)
        spread = f"{ratios.min():.1f} to {ratios.max():.1f}"
        print(f"| {row} | {cells} | {np.median(ratios):.1f}x ({spread}) |", flush=True)


def every_game(seconds: float) -> None:
    """Against Stable-Baselines3 alone, the fastest peer on Atari, and in one process."""
    print("| Game | ddqn | Stable-Baselines3 | Ratio |\n|---|--:|--:|--:|")
    settings = ours.ATARI.changed({"warmup_steps": 3000, "epsilon_delay": 3000})
    ratios = {}
    for game in ATARI_57:
        name = title(game)
        rate = ours.steps_per_second(name, settings, seconds)
        theirs = peer_rate(
            "Stable-Baselines3", peers.id_without_skip(game), settings, seconds, [cores()]
        )
        ratios[name] = rate / theirs
        print(f"| {name} | {rate:,.0f} | {theirs:,.0f} | {ratios[name]:.1f}x |", flush=True)
    worst = min(ratios, key=ratios.__getitem__)
    print(f"\nWorst: {worst}, {ratios[worst]:.1f}x. Median: {sorted(ratios.values())[28]:.1f}x.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", action="store_true", help="a short sample of each of the 57")
    parser.add_argument("--model", type=Path, help="a trained Breakout model, for one more row")
    parser.add_argument("--only", default="", help="only the rows whose titles hold this")
    parser.add_argument("--seconds", type=float, help="timed, for each figure")
    parser.add_argument("--repeats", type=int, default=3, help="turns, whose median is given")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    arguments = parser.parse_args()
    if arguments.games:
        every_game(arguments.seconds or 1.9)
    else:
        compare(
            arguments.only,
            arguments.model,
            arguments.seconds or 8,
            arguments.repeats,
            arguments.peers,
        )
