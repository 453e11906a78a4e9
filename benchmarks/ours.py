"""The speed of the real `ddqn.train`, logs and checkpoints included."""

import tempfile
from pathlib import Path

from peers import Stopwatch

import ddqn
from ddqn import presets
from ddqn.display import Silence, Status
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
_CONTROL = {"learning_rate": 5e-4, "loss": "huber", "target_period": 500, "num_envs": 1}
SMALL = steady(
    "control", 1024, hidden=(64, 64), batch_size=32, update_period=4, update_count=1, **_CONTROL
)
# The rl-baselines3-zoo recipe for CartPole.
WIDE = SMALL.changed(
    {"hidden": (256, 256), "batch_size": 64, "update_period": 256, "update_count": 128}
    | {"learning_rate": 2.3e-3, "target_period": 256}
)


class TimeIsUp(Exception):
    pass


class Timer(Silence):
    def __init__(self, watch: Stopwatch) -> None:
        self.watch = watch

    def show(self, status: Status) -> None:
        if not self.watch.running(status.step):
            raise TimeIsUp


def steps_per_second(env, settings: Settings, seconds: float, model: Path | None = None) -> float:
    watch = Stopwatch(settings, seconds)
    with tempfile.TemporaryDirectory() as folder:
        try:
            ddqn.train(
                env, out=folder, init_from=model, progress=Timer(watch), **settings.model_dump()
            )
        except TimeIsUp:
            return watch.rate
    raise RuntimeError("the run ended before it was timed")
