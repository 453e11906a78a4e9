"""Named recipes. Each lists where it differs from `_PINNED`, or from the defaults in `Settings`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ddqn.errors import UserError, suggestion
from ddqn.settings import FORMAT_1_BEHAVIOUR, Settings, read_toml


@dataclass(frozen=True)
class Preset:
    summary: str
    settings: Settings
    default_for: str | None = None  # a Gymnasium id


# Published figures rest on the Atari presets and on noise, so they take nothing from the defaults.
_PINNED = Settings(
    algorithm="double",
    steps=100000,
    seed=0,
    device="auto",
    threads=0,
    num_envs=0,
    fast=True,
    gamma=0.99,
    n_step=1,
    loss="squared",
    optimizer="adam",
    learning_rate=0.001,
    optimizer_epsilon=1e-08,
    gradient_clip=10.0,
    clip_by="value",
    clip_rewards=False,
    batch_size=64,
    update_period=4,
    update_count=1,
    target_period=250,
    replay_capacity=100000,
    warmup_steps=500,
    prioritized=False,
    priority_exponent=0.6,
    priority_correction=0.4,
    priority_steps=100000,
    epsilon_start=1.0,
    epsilon_end=0.05,
    epsilon_steps=20000,
    epsilon_delay=0,
    epsilon_repeat=1,
    hidden=(128, 128),
    channels=(32, 64, 64),
    initial_weights="torch",
    dueling=False,
    shared_bias=False,
    scale_observations=False,
    env_kwargs={},
    noop_max=30,
    press_fire=True,
    life_loss_terminal=True,
    eval_period=20000,
    eval_episodes=10,
    eval_epsilon=0.0,
    eval_max_steps=10000,
    checkpoint_period=250000,
    log_period=1000,
    save_every=10000,
    plot_every=10000,
    record_every=10000,
    record_epsilon=0.0,
    record_scale=1,
    **FORMAT_1_BEHAVIOUR,
)
_ATARI = _PINNED.changed(
    {
        "steps": 5_000_000,
        "loss": "huber",
        "learning_rate": 1e-4,
        "gradient_clip": 1,
        "clip_rewards": True,
        "batch_size": 32,
        "target_period": 1000,
        "warmup_steps": 10_000,
        "priority_steps": 5_000_000,
        "epsilon_end": 0.01,
        "epsilon_steps": 1_000_000,
        "hidden": (512,),
        "eval_period": 250_000,
        "eval_epsilon": 0.01,
        "eval_max_steps": 27_000,
        "log_period": 10_000,
        "save_every": 100,
        "plot_every": 100,
        "record_every": 50,
        "record_epsilon": 0.01,
        "record_scale": 3,
    }
)
_ATARI_QUICK = {
    "steps": 1_200_000,
    "num_envs": 16,
    "n_step": 3,
    "loss": "squared",
    "learning_rate": 5e-4,
    "learning_rate_decay": 0.9,
    "learning_rate_steps": "100%",
    "optimizer_epsilon": 1e-5,
    "gradient_clip": 10,
    "update_period": 8,
    "target_period": 0,
    "replay_capacity": 300_000,
    "warmup_steps": 5000,
    "prioritized": True,
    "priority_exponent": 0.5,
    "priority_correction": 0.5,
    "priority_steps": 100_000_000,  # so the correction stays near its start
    "epsilon_steps": 40_000,
    "hidden": (256,),
    "channels": (32, 64, 32),
    "convolutions": "compact",
    "initial_weights": "orthogonal",
    "dueling": True,
    "layer_norm": True,
    "normalize_values": True,
    "eval_period": 200_000,
    "eval_episodes": "auto",
    "eval_epsilon": 0.001,
    "save_every": 1000,
    "plot_every": 200,
    "record_every": 1000,
}
_PAPER = {
    "steps": 50_000_000,
    "replay_capacity": 1_000_000,
    "warmup_steps": 50_000,
    "optimizer": "rmsprop",
    "learning_rate": 2.5e-4,
    "optimizer_epsilon": 0.01 / 32**2,  # the paper's 0.01 is for a summed loss; ours is a mean
    "gradient_clip": 0,
    "target_period": 10_000,
    "priority_steps": 50_000_000,
    "epsilon_end": 0.1,
    "epsilon_delay": 50_000,
    "press_fire": False,
    "eval_period": 1_000_000,
    "eval_episodes": 100,
    "eval_epsilon": 0.05,
    "eval_max_steps": 4500,  # 18,000 frames
    "save_every": 5000,
    "plot_every": 1000,
    "record_every": 5000,
}
_PAPER_TUNED = _PAPER | {
    "target_period": 30_000,
    "epsilon_end": 0.01,
    "shared_bias": True,
    "eval_epsilon": 0.001,
    "eval_max_steps": 27_000,  # 108,000 frames
}
_NOISE = {
    "steps": 5000,
    "loss": "huber",
    "learning_rate": 3e-3,
    "batch_size": 32,
    "update_period": 1,
    "target_period": 100,
    "warmup_steps": 100,
    "epsilon_end": 1,
    "hidden": (64,),
    "eval_period": 500,
    "eval_episodes": 100,
    "record_every": 0,
}

PRESETS = {
    "atari": Preset("the Nature network for 5M steps; the default for games", _ATARI),
    "atari-quick": Preset(
        "a smaller network, for short runs on a CPU", _ATARI.changed(_ATARI_QUICK)
    ),
    "paper": Preset("van Hasselt, Guez and Silver (2016)", _ATARI.changed(_PAPER)),
    "paper-tuned": Preset("the same paper's tuned agent", _ATARI.changed(_PAPER_TUNED)),
    "control": Preset("the default for any other env", Settings()),
    "cartpole": Preset("balance a pole", Settings(steps=50_000), "CartPole-v1"),
    "acrobot": Preset("swing two links up", Settings(steps=100_000), "Acrobot-v1"),
    "mountaincar": Preset("rock a car out of a valley", Settings(steps=100_000), "MountainCar-v0"),
    "lunarlander": Preset("land between the flags", Settings(steps=300_000), "LunarLander-v3"),
    "noise": Preset(
        "every true value is 0, so all that is learned is bias",
        _PINNED.changed(_NOISE),
        "ddqn/Noise-v0",
    ),
}


def named(name: str) -> Settings:
    if name not in PRESETS:
        raise UserError(
            f"There is no preset called {name}.{suggestion(name, PRESETS)} "
            f"The presets are {', '.join(PRESETS)}."
        )
    return PRESETS[name].settings


def default_for(env_name: str, is_game: bool) -> str:
    matching = (name for name, preset in PRESETS.items() if preset.default_for == env_name)
    return "atari" if is_game else next(matching, "control")


def layered(preset: str, config: str | os.PathLike | None, changes: Mapping[str, Any]) -> Settings:
    """Later wins: the preset, the file, the changes. `env_kwargs` are merged by key."""
    from_file = named(preset).changed(read_config(config) if config else {})
    settings = from_file.changed(changes)
    return settings.changed({"env_kwargs": from_file.env_kwargs | settings.env_kwargs})


def read_config(path: str | os.PathLike) -> dict[str, Any]:
    """A file with every setting of format 1 is an old run's config.toml, and repeats that run."""
    values = read_toml(path)
    if Settings.model_fields.keys() - values.keys() <= FORMAT_1_BEHAVIOUR.keys():
        return {name: old for name, old in FORMAT_1_BEHAVIOUR.items() if old is not None} | values
    return values
