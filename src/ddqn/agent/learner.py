"""The learner: what one update is, and when updates are due."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ddqn.agent import optimizers, schedules
from ddqn.agent.engine import Engine
from ddqn.agent.normalization import Normalizer
from ddqn.agent.objectives import Objective
from ddqn.agent.replay import CHUNK, ERROR, LOSS, VALUE, Batch, Replay
from ddqn.errors import UserError
from ddqn.jit import kernel
from ddqn.settings import Settings

# Of each batch's mean, in the rewards' units, summed over all updates.
TOTALS = ("loss", "q_value", "td_error", "target", "target_square")


class Learner:
    def __init__(
        self, settings: Settings, objective: Objective, engine: Engine, replay: Replay
    ) -> None:
        self.settings, self.objective = settings, objective
        self.engine, self.replay = engine, replay
        self.normalizer = Normalizer(replay, settings)
        self.updates = 0
        self.target_copies = 0
        self._totals = np.zeros(len(TOTALS))
        self._pending = 0  # updates whose results have not been read yet

    def update(self, batch: Batch) -> None:
        """One gradient step. On a GPU this is captured in a graph, so it reads nothing back."""
        outputs = self.engine.forward(batch, self.objective.passes)
        self.engine.apply_gradients(batch, self.objective.gradient(batch, outputs))

    def update_until(self, step: int) -> None:
        """Make the updates and target copies that are due by `step`, in their order."""
        period = self.settings.target_period
        while period and (copy_step := (self.target_copies + 1) * period) <= step:
            self._start_updates(copy_step)
            self.engine.copy_target()
            self.target_copies += 1
        self._start_updates(step)

    def synchronize(self) -> None:
        """Wait for the updates under way and take in their results, before replay changes."""
        if not self._pending:
            return
        results, self._pending = self.engine.results(self._pending), 0
        scale = self.normalizer.value_scale
        if not math.isfinite(_add_means(results, scale, self._totals)):
            raise UserError(
                "The loss is no longer finite. Lower learning_rate, or scale the env's rewards "
                "and observations down."
            )
        if self.settings.prioritized:
            self.replay.reprioritize(results[:, ERROR] / scale)

    @property
    def totals(self) -> dict[str, float]:
        return dict(zip(TOTALS, self._totals.tolist(), strict=True))

    def state_dict(self) -> dict[str, Any]:
        counts = {"updates": self.updates, "target_copies": self.target_copies}
        return {**counts, "totals": self.totals, "normalizer": self.normalizer.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.updates, self.target_copies = state["updates"], state["target_copies"]
        self._totals[:] = [state["totals"].get(name, 0.0) for name in TOTALS]
        self.normalizer.load_state_dict(state["normalizer"])

    def _start_updates(self, step: int) -> None:
        due = schedules.updates_by(self.settings, step)
        while self.updates < due and self.replay.ready:
            self.synchronize()
            if self.updates >= self.normalizer.due_at:
                self.normalizer.refresh(self.engine, self.updates, self.totals)
            count = min(due - self.updates, CHUNK)
            correction = schedules.priority_correction(self.settings, step)
            chunk = self.replay.sample(self.updates, count, correction)
            for i in range(count):
                chunk.coefficients[i] = optimizers.coefficients(self.settings, self.updates + i + 1)
            self.engine.run(self.update, count)
            self.updates += count
            self._pending = count


@kernel
def _add_means(results: np.ndarray, value_scale: float, totals: np.ndarray) -> float:
    """Returns the total loss. Compiled, since NumPy's overhead would rival a small update."""
    size = results.shape[2]
    for batch in results:
        loss = value = error = target = square = 0.0
        for i in range(size):
            td_target = np.float64(batch[VALUE, i]) - batch[ERROR, i]
            loss, value = loss + batch[LOSS, i], value + batch[VALUE, i]
            error += abs(batch[ERROR, i])
            target, square = target + td_target, square + td_target * td_target
        for k, total in enumerate((loss * value_scale**2, value, error, target, square)):
            totals[k] += total / size
    return totals[0]
