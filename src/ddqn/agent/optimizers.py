"""Adam and DeepMind's centred RMSProp, as one rule for whole tensors or single numbers."""

import math
from collections.abc import Callable
from typing import Any

from ddqn.agent import schedules
from ddqn.settings import Settings

# Moments of unused weights decay for ever, and denormal floats slow many CPUs a hundredfold.
# Engines set moments below these to zero.
SMALLEST_MEAN, SMALLEST_SQUARE = 1e-18, 1e-36
COEFFICIENT_COUNT = 4


def coefficients(settings: Settings, update: int) -> tuple[float, float, float, float]:
    """The two moments' rates, the step size and epsilon, for the `update`-th update from 1."""
    rate, epsilon = schedules.learning_rate(settings, update), settings.optimizer_epsilon
    if settings.optimizer == "rmsprop":
        return 0.05, 0.05, rate, epsilon
    # Adam's two bias corrections fold into the step size and epsilon.
    root = math.sqrt(1 - 0.999**update)
    return 0.1, 0.001, rate * root / (1 - 0.9**update), epsilon * root


def step(
    gradient: Any, mean: Any, square: Any, coefficients: Any, centred: bool, sqrt: Callable
) -> tuple[Any, Any, Any]:
    """What to take from the weights, and the new running mean and mean square."""
    mean_rate, square_rate, size, epsilon = coefficients
    mean = mean + mean_rate * (gradient - mean)
    square = square + square_rate * (gradient * gradient - square)
    if centred:
        return size * gradient / sqrt(abs(square - mean * mean) + epsilon), mean, square
    return size * mean / (sqrt(square) + epsilon), mean, square


def norm_scale(norm: Any, limit: float) -> Any:
    """The factor that brings a gradient of this norm within the limit."""
    return (limit / (norm + 1e-6)).clip(max=1.0)
