"""The value audit for Q-values from anywhere."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch

from ddqn import presets, seeds
from ddqn.engines.threads import ThreadPool
from ddqn.envs.names import EnvFunction, resolve
from ddqn.errors import UserError
from ddqn.inference.evaluate import score, with_given
from ddqn.inference.evaluation import Evaluation
from ddqn.spaces import Spaces

QFunction = Callable[[Any], Any]


def audit(
    q_function: QFunction,
    env: str | EnvFunction,
    *,
    gamma: float = 0.99,
    episodes: int = 20,
    seed: int = 0,
    epsilon: float = 0.0,
    max_steps: int | None = None,
    env_kwargs: dict[str, Any] | None = None,
    frame_stack: int | None = None,
) -> Evaluation:
    """Play greedily by `q_function`, and compare what it predicts with what it collects.

    It maps a NumPy batch of raw observations to (batch, actions). For a Dict or Tuple space, the
    batch is a dict or tuple of arrays. `gamma` is the discount that it was trained with. With
    `frame_stack`, an observation is so many of the env's last ones, oldest first.
    """
    if not callable(q_function):
        raise UserError(
            "q_function must be a function from a batch of observations to Q-values; got "
            f"{type(q_function).__name__}. For a ddqn model, use ddqn.evaluate."
        )
    source = resolve(env)
    settings = with_given(
        presets.named("atari" if source.game else "control"),
        env_kwargs,
        gamma=gamma,
        eval_episodes=episodes,
        seed=seed,
        eval_epsilon=epsilon,
        eval_max_steps=max_steps,
        frame_stack=frame_stack,
    )
    if not settings.eval_episodes:
        raise UserError("episodes must be at least 1.")
    values, seed = partial(_values, q_function), seeds.derive(settings.seed, "asked")
    with closing(ThreadPool(1)) as workers, torch.no_grad():
        return score(values, source, settings, seed, workers, asked=True)


def _values(q_function: QFunction, spaces: Spaces, rows: np.ndarray) -> np.ndarray:
    observations = spaces.nested(spaces.unpack(rows))
    try:
        given = q_function(observations)
    except Exception as error:
        raise UserError(
            f"q_function raised {type(error).__name__}: {error}. It gets NumPy arrays with a batch "
            f"axis first, for an env with: {spaces.outline()}."
        ) from error
    shape = len(rows), spaces.action_count
    try:
        values = np.asarray(given.detach().cpu() if torch.is_tensor(given) else given, np.float64)
    except TypeError, ValueError, RuntimeError:
        raise UserError(
            f"q_function returned {type(given).__name__}, not one array of Q-values."
        ) from None
    if values.shape != shape:
        found = "None" if given is None else f"shape {values.shape}"
        raise UserError(f"q_function returned {found}, where (batch, actions) is {shape}.")
    if not (values < np.inf).all() or values.max() == -np.inf:  # -inf may mark an illegal action
        raise UserError(f"q_function returned {values[0]}, which is not finite.")
    return values
