"""What the wrappers around an env mean for training it."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from ddqn.errors import UserError


def layers(env: gym.Env) -> Iterator[gym.Env]:
    """From the outermost wrapper to the env itself."""
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env
    yield env


def time_limits(env: gym.Env) -> list[gym.wrappers.TimeLimit]:
    return [layer for layer in layers(env) if isinstance(layer, gym.wrappers.TimeLimit)]


def is_stock(env: gym.Env) -> bool:
    """Whether only Gymnasium's own code runs in it, as in `gym.make("CartPole-v1")`."""
    homes = "gymnasium.envs.", "gymnasium.wrappers.common"
    return all(type(layer).__module__.startswith(homes) for layer in layers(env))


def refuse_running_observations(env: gym.Env) -> None:
    """By their statistics' name, since Gymnasium's normalising wrappers are often copied."""
    for layer in layers(env):
        is_running = "obs_rms" in vars(layer) and getattr(layer, "update_running_mean", True)
        if is_running and isinstance(layer, gym.Wrapper):
            raise UserError(
                f"The env is wrapped in {type(layer).__name__}, whose running statistics would "
                "be missing from the saved model. Remove that wrapper, and use the setting "
                "normalize_observations, which keeps them in the model."
            )


class RewardMeter(gym.Wrapper):
    """Adds up the rewards that pass through it. A wrapper further out may repeat an action."""

    total = 0.0

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self.total += float(np.asarray(result[1]).item())
        return result


def reward_meter(env: gym.Env) -> RewardMeter | None:
    """A meter just inside the innermost wrapper that scales rewards by running statistics."""
    for layer in reversed(list(layers(env))):
        if isinstance(layer, gym.Wrapper) and "return_rms" in vars(layer):
            if not isinstance(layer.env, RewardMeter):
                layer.env = RewardMeter(layer.env)
            return layer.env
    return None
