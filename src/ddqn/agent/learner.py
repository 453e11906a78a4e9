"""The learner: when to update, and what one update is."""

import math

from ddqn.agent import optimizers, schedules, td
from ddqn.agent.batch import CHUNK, Batch
from ddqn.agent.engine import Engine
from ddqn.agent.replay import Replay
from ddqn.errors import UserError
from ddqn.settings import Settings


class Learner:
    def __init__(self, settings: Settings, engine: Engine, replay: Replay) -> None:
        self.settings, self.engine, self.replay = settings, engine, replay
        self.updates = 0
        self.target_copies = 0
        self.loss_sum = 0.0  # over all updates, of the batch's mean loss
        self._knee = td.LOSS_KNEE[settings.loss]
        self._unsettled = 0  # updates whose errors have not been read yet

    def update(self, batch: Batch) -> None:
        """One gradient step. On a GPU this is captured in a graph, so it reads nothing back."""
        values, online_next, target_next = self.engine.values(batch)
        if self.settings.algorithm == "dqn":  # noqa: SIM108
            chooser = target_next
        else:
            chooser = online_next
        targets = td.target(batch.reward, batch.discount, chooser, target_next, batch.mask)
        batch.error[:] = td.value_of(values, batch.action) - targets
        self.engine.apply_gradients(batch, td.slope(batch.error, self._knee) * batch.weight)

    def update_until(self, step: int) -> None:
        """Make the updates and target copies that are due by `step`, in their order."""
        while (copy_step := (self.target_copies + 1) * self.settings.target_period) <= step:
            self._update_until(copy_step)
            self.engine.copy_target()
            self.target_copies += 1
        self._update_until(step)

    def synchronize(self) -> None:
        """Wait for the updates under way and take in their errors, before replay changes."""
        if not self._unsettled:
            return
        errors, self._unsettled = self.engine.errors(self._unsettled), 0
        self.loss_sum += td.total_loss(errors, self._knee) / errors.shape[1]
        if not math.isfinite(self.loss_sum):
            raise UserError(
                "The loss is no longer finite. Lower learning_rate, or scale the env's rewards "
                "and observations down."
            )
        if self.settings.prioritized:
            self.replay.reprioritize(errors)

    def _update_until(self, step: int) -> None:
        due = schedules.updates_by(self.settings, step)
        while self.updates < due and self.replay.ready:
            self.synchronize()
            count = min(due - self.updates, CHUNK)
            correction = schedules.priority_correction(self.settings, step)
            chunk = self.replay.sample(self.updates, count, correction)
            for i in range(count):
                chunk.coefficients[i] = optimizers.coefficients(self.settings, self.updates + i + 1)
            self.engine.run(self.update, count)
            self.updates += count
            self._unsettled = count
