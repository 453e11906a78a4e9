"""The speed of a real run, logs and checkpoints included."""

import tempfile
from pathlib import Path

from peers import Stopwatch

import ddqn
from ddqn import presets
from ddqn.settings import Settings

# Random play fills replay; then epsilon is 0.05. The peers neither evaluate nor draw.
STEADY = {
    "steps": 10**9,
    "device": "cpu",
    "epsilon_end": 0.05,
    "epsilon_steps": 0,
    "eval_episodes": 0,
    "save_every": 0,
    "plot_every": 0,
    "record_every": 0,
}


def steady(preset: str, warmup: int, **changes: object) -> Settings:
    return presets.named(preset).changed(
        STEADY | {"warmup_steps": warmup, "epsilon_delay": warmup} | changes
    )


ATARI = steady("atari", 10_000, num_envs=4)
# From noise, since that preset has none of the ingredients that the peers lack.
_CONTROL = {"learning_rate": 5e-4, "target_period": 500, "num_envs": 1}
SMALL = steady("noise", 1024, hidden=(64, 64), update_period=4, **_CONTROL)
# The rl-baselines3-zoo recipe for CartPole.
WIDE = SMALL.changed(
    {"hidden": (256, 256), "batch_size": 64, "update_period": 256, "update_count": 128}
    | {"learning_rate": 2.3e-3, "target_period": 256}
)


def steps_per_second(env, settings: Settings, seconds: float, model: Path | None = None) -> float:
    watch, options = Stopwatch(settings, seconds), settings.model_dump()
    with (
        tempfile.TemporaryDirectory() as folder,
        ddqn.Trainer(env, out=folder, init_from=model, progress=False, **options) as trainer,
    ):
        while watch.running(trainer.step):
            trainer.advance(256 * max(int(watch.rate / 2560), 1))  # about a tenth of a second
    return watch.rate
