"""Kill runs with SIGKILL at random moments, resume them, and compare them with an unbroken run.

Compared are the weights, target, optimizer, replay, envs, every model file, the CSV logs and the
TensorBoard events. Each victim is forked from this process, which has imported and compiled
everything, and checkpoints so often that many kills land inside a save. Needs the dev extra.
"""

import argparse
import multiprocessing
import random
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from run_tools import TINY, TINY_ATARI, at_step, outcome, resume, train

from ddqn.storage.checkpoint import STATE, Checkpoint

CARTPOLE = TINY | {"env": "CartPole-v1", "steps": 1200, "checkpoint_period": 30, "log_period": 20}
CARTPOLE |= {"num_envs": 3, "prioritized": True, "n_step": 3, "eval_episodes": 2, "save_every": 10}
BREAKOUT = TINY_ATARI | {"env": "ALE/Breakout-v5", "steps": 1600, "checkpoint_period": 20}
BREAKOUT |= {"log_period": 20, "save_every": 2}
# The other kills are timed from the first step, or most would meet emulators still catching up.
SHARE_FROM_START = 0.25


def go_on(folder: Path, options: dict, announce: Callable[[], None]) -> None:
    with at_step(1, announce):
        if (folder / STATE).exists():
            resume(folder)
        else:
            train(folder, **options)
    announce()  # it may have had no step left


def was_killed(folder: Path, options: dict, seconds: float | None) -> bool:
    fork = multiprocessing.get_context("fork")
    training = fork.Event()
    victim = fork.Process(target=go_on, args=(folder, options, training.set))
    victim.start()
    if random.random() > SHARE_FROM_START:
        training.wait(60)
    victim.join(seconds)
    victim.kill()
    victim.join()
    if victim.exitcode not in (0, -signal.SIGKILL):
        sys.exit(f"The run in {folder} failed.")
    return victim.exitcode != 0


def half_written(folder: Path) -> set[tuple[Path, int]]:
    return {(path, path.stat().st_mtime_ns) for path in folder.rglob("*.partial")}


def torment(root: Path, options: dict, wanted: int) -> None:
    expected = outcome(train(root / "unbroken", **options))
    longest_life = train(root / "timed", **options).seconds / 3  # now that all is compiled
    kills = mid_write = runs = 0
    while kills < wanted:
        runs += 1
        folder, before = root / f"killed-{runs}", set()
        while was_killed(
            folder, options, random.uniform(0, longest_life) if kills < wanted else None
        ):
            kills += 1
            mid_write += bool((left := half_written(folder)) - before)
            before = left
            if (folder / STATE).exists():
                Checkpoint.read(folder)
        found = outcome(folder)
        if differing := [
            name for name in expected | found if found.get(name) != expected.get(name)
        ]:
            sys.exit(f"{folder} differs from the unbroken run in: {', '.join(differing)}")
    print(
        f"{options['env']}: {kills} kills, {mid_write} of them while a file was half written. "
        f"All {runs} runs ended equal to the unbroken one."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--no-atari", action="store_true", help="or it takes a fifth of the kills")
    arguments = parser.parse_args()
    on_atari = 0 if arguments.no_atari else arguments.kills // 5
    for options, kills in ((CARTPOLE, arguments.kills - on_atari), (BREAKOUT, on_atari)):
        if kills:
            root = Path(tempfile.mkdtemp(prefix="ddqn-kills-"))
            torment(root, options, kills)
            shutil.rmtree(root)  # a failure leaves it to be looked at


if __name__ == "__main__":
    main()
