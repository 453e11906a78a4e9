"""Adam and DeepMind's centred RMSProp, as one rule for whole tensors or single numbers."""

import math
from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from ddqn.agent import schedules
from ddqn.agent.arrays import Array, clip, sqrt
from ddqn.settings import Settings

# Moments of unused weights decay for ever, and denormal floats slow many CPUs a hundredfold.
SMALLEST_MEAN, SMALLEST_SQUARE = np.float32(1e-18), np.float32(1e-36)
COEFFICIENT_COUNT = 4
ADAM_RATES, RMSPROP_RATES = (0.1, 0.001), (0.05, 0.05)  # of the running mean and mean square


class Rule(NamedTuple):
    """What stays the same at every update. A limit that is off is infinite."""

    centred: bool
    value_limit: float
    norm_limit: float
    target_rate: float  # how far the target network then moves towards the online one

    @classmethod
    def of(cls, settings: Settings) -> Rule:
        limit = settings.gradient_clip if 0 < settings.gradient_clip < 1e38 else math.inf
        limits = (limit, math.inf) if settings.clip_by == "value" else (math.inf, limit)
        rate = 0.0 if settings.target_period else settings.target_rate
        return cls(settings.optimizer == "rmsprop", *limits, rate)


def coefficients(settings: Settings, update: int) -> tuple[float, float, float, float]:
    """The two moments' rates, the step size and epsilon, for the `update`-th update from 1."""
    rate, epsilon = schedules.learning_rate(settings, update), settings.optimizer_epsilon
    if settings.optimizer == "rmsprop":
        return *RMSPROP_RATES, rate, epsilon
    # Adam's two bias corrections fold into the step size and epsilon.
    root = math.sqrt(1 - (1 - ADAM_RATES[1]) ** update)
    return *ADAM_RATES, rate * root / (1 - (1 - ADAM_RATES[0]) ** update), epsilon * root


@register_jitable(inline="always")
def step(
    gradient: Array, mean: Array, square: Array, coefficients: Array, centred: bool, limit: float
) -> tuple[Array, Array, Array]:
    """What to take from the weights, and the new running mean and mean square."""
    mean_rate, square_rate, step_size, epsilon = coefficients
    gradient = clip(gradient, limit)
    mean = mean + mean_rate * (gradient - mean)
    square = square + square_rate * (gradient * gradient - square)
    if centred:
        change = step_size * gradient / sqrt(abs(square - mean * mean) + epsilon)
    else:
        change = step_size * mean / (sqrt(square) + epsilon)
    return change, mean * (abs(mean) > SMALLEST_MEAN), square * (square > SMALLEST_SQUARE)


def norm_scale(norm: Array, limit: float) -> Array:
    """The factor that brings a gradient of this norm within the limit."""
    return (limit / (norm + 1e-6)).clip(max=1.0)


def gradient_norm(settings: Settings, squares: np.ndarray, updates: int) -> float:
    """The root mean square of recent gradients' norms, after clipping, from the second moments."""
    rate = coefficients(settings, updates)[1]
    return math.sqrt(squares.sum() / (1 - (1 - rate) ** updates))
