"""Making the units of observations and rewards not matter.

The statistics are buffers of the networks, which engines only apply. They are refreshed here,
between updates, less and less often.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ddqn.agent import schedules
from ddqn.agent.engine import Engine
from ddqn.agent.networks import QNetwork, unpack
from ddqn.agent.replay import Replay
from ddqn.settings import Settings

SHORTEST_PERIOD, LONGEST_PERIOD = 32, 2500  # updates; between them, a tenth of those so far
BYTES_AT_ONCE = 2**20


class Normalizer:
    def __init__(self, replay: Replay, settings: Settings) -> None:
        self._replay, self._settings = replay, settings
        self._is_on = settings.normalize_observations or settings.normalize_values
        self.due_at = 0 if self._is_on else math.inf  # an update's number
        self.value_scale = 1.0
        self._has_seen_rewards = False
        self._last: dict[str, float] = {"updates": 0, "entries": 0}  # at the last refresh
        # For each part: the count, mean and variance of each number, or of all an image's pixels.
        self._inputs = [
            np.zeros((3, 1 if part.kind == "image" else part.size // replay.spaces.stack))
            for part in replay.spaces.parts
            if settings.normalize_observations
        ]

    def refresh(self, engine: Engine, updates: int, totals: Mapping[str, float]) -> None:
        settings = self._settings
        with engine.editing() as ensembles, torch.no_grad():
            networks: list[Any] = [member for ensemble in ensembles for member in ensemble.members]
            # Later on, the rate is too low for the weights to follow their inputs.
            is_early = schedules.step_of(settings, updates) < settings.learning_rate_steps / 2
            if settings.normalize_observations and (is_early or not updates):
                self._refresh_inputs(networks)
            if settings.normalize_values:
                self._refresh_values(networks, updates, totals)
        self._last = {"updates": updates, "entries": self._replay.count, **totals}
        period = min(max(updates // 10, SHORTEST_PERIOD), LONGEST_PERIOD)
        self.due_at = updates + period

    def state_dict(self) -> dict[str, Any]:
        if not self._is_on:
            return {}
        return {
            "due_at": self.due_at,
            "value_scale": self.value_scale,
            "has_seen_rewards": self._has_seen_rewards,
            "last": dict(self._last),
            "inputs": [moments.copy() for moments in self._inputs],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._is_on:
            self.due_at, self._last = state["due_at"], dict(state["last"])
            self._has_seen_rewards = state["has_seen_rewards"]
            self._inputs = [np.array(moments) for moments in state["inputs"]]
            self._set_value_scale(state["value_scale"])

    def _refresh_inputs(self, networks: list[QNetwork]) -> None:
        replay = self._replay
        numbers = np.arange(max(int(self._last["entries"]), replay.oldest), replay.count)
        at_once = max(BYTES_AT_ONCE // replay.spaces.row_bytes, 1)
        for start in range(0, len(numbers), at_once):
            frames = replay.frames[numbers[start : start + at_once] % replay.capacity].cpu()
            parts = unpack(replay.spaces, frames.repeat(1, replay.spaces.stack))
            for moments, values in zip(self._inputs, parts, strict=True):
                _merge(moments, values.numpy().reshape(-1, moments.shape[1]))
        for index, (part, (_, mean, variance)) in enumerate(
            zip(replay.spaces.parts, self._inputs, strict=True)
        ):
            if not part.counts:  # one-hot columns have no units
                deviation = np.sqrt(variance)
                # What has not varied yet keeps the scale that its space gave it.
                varies = deviation > np.maximum(1e-7 * abs(mean), 1e-30)
                scale = np.divide(1, deviation, np.resize(part.scale, len(mean)), where=varies)
                for network in networks:
                    network.encoders[index].normalize(mean, scale)

    def _refresh_values(
        self, networks: list[QNetwork], updates: int, totals: Mapping[str, float]
    ) -> None:
        """PopArt (van Hasselt et al., 2016): learn targets less their mean, over their spread."""
        rewards = self._replay.rewards[: self._replay.count]
        reward_size = math.sqrt(np.square(rewards, dtype=np.float64).mean())
        if not reward_size:
            return
        mean, scale = 0.0, reward_size
        if self._has_seen_rewards:
            mean, square = (
                (totals[name] - self._last[name]) / (updates - self._last["updates"])
                for name in ("target", "target_square")
            )
            # Targets may all be alike for a while, and one reward must not then be a vast error.
            scale = max(math.sqrt(max(square - mean**2, 0)), reward_size)
        for network in networks:
            # Before any reward, the outputs were noise in no unit, and not worth keeping.
            network.normalize_values(mean, scale, keep_outputs=self._has_seen_rewards)
        self._has_seen_rewards = True
        self._set_value_scale(scale)

    def _set_value_scale(self, scale: float) -> None:
        self.value_scale = self._replay.chunk.value_scale[:] = scale


def _merge(moments: np.ndarray, values: np.ndarray) -> None:
    """Add (rows, numbers) values to a count, mean and variance (Chan, Golub and LeVeque, 1979)."""
    count, mean, variance = moments
    count += len(values)
    share, shift = len(values) / count, values.mean(0, np.float64) - mean
    variance += share * (values.var(0, np.float64) - variance + (1 - share) * shift**2)
    mean += share * shift
