"""Train, evaluate and record each of the 57 games briefly, or the games named as arguments.

Recordings come from a second emulator that is given the same seed and actions, so this also
checks that it shows the game that was played, with sticky actions and without.
"""

import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
from ale_py import ALEInterface
from PIL import Image

import ddqn
from ddqn.envs import open_envs
from ddqn.envs.names import ATARI_57, resolve
from ddqn.settings import Settings

BRIEF = {
    "steps": 64,
    "num_envs": 1,
    "warmup_steps": 32,
    "batch_size": 8,
    "replay_capacity": 100,
    "hidden": [16],
    "channels": [16, 16, 16],
    "gamma": 0.5,  # so that the audit has little to play on for
    "eval_episodes": 0,
    "eval_max_steps": 20,
    "plot_every": 0,
    "record_every": 0,
    "threads": 1,
}
SCREEN_WIDTH = 160
ROUNDING = 1.5  # grey levels


def _area_weights(size: int) -> np.ndarray:
    """The matrix that shrinks an axis to 84 pixels by averaging."""
    return np.repeat(np.eye(size), 84, axis=0).reshape(84, size, size).mean(1)


def film_error(game: str, sticky: float, steps: int = 150) -> float:
    """The most that a filmed pixel, once shrunk, differs from the one that the agent saw."""
    rng, worst = np.random.default_rng(0), 0.0
    settings = Settings(sticky_actions=sticky)
    with closing(open_envs(resolve(game), settings, [7], play_on=True)) as envs:
        film = envs.render_frames(ALEInterface.getScreenGrayscale)
        frame = next(film)
        rows, columns = map(_area_weights, frame.shape)
        for _ in range(steps):
            if envs.step(rng.integers(envs.spaces.action_count, size=1)).last[0]:
                break
            seen = envs.observations.reshape(4, 84, 84)[-1]
            worst = max(worst, np.abs(rows @ next(film) @ columns.T - seen).max())
    return worst


def faults_of(game: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        run = ddqn.train(game, out=Path(folder, "run"), progress=False, **BRIEF)
        result = ddqn.evaluate(run, episodes=1)
        ddqn.record(run, Path(folder, "game.gif"), scale=1)
        with Image.open(Path(folder, "game.gif")) as gif:
            width = gif.width
    checks = {
        "the audit has no finite result": np.isfinite(np.float64(result.value_bias)),
        "the recording is not of the whole screen": width == SCREEN_WIDTH,
        "the film strays": film_error(game, sticky=0) <= ROUNDING,
        "the film strays with sticky actions": film_error(game, sticky=0.25) <= ROUNDING,
    }
    return [fault for fault, passed in checks.items() if not passed]


def main() -> int:
    games, failed = sys.argv[1:] or ATARI_57, 0
    for game in games:
        started = time.monotonic()
        faults = faults_of(game)
        failed += bool(faults)
        seconds = time.monotonic() - started
        print(f"{game:20} {seconds:4.1f} s  {'; '.join(faults) or 'ok'}", flush=True)
    print(f"{len(games) - failed} of {len(games)} games passed.")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
