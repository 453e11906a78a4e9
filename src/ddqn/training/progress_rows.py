"""The rows of progress.csv. All is read from what learning keeps anyway, so none of it costs a
pass through the network or changes what is learned."""

from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np

from ddqn.agent import optimizers, schedules
from ddqn.agent.replay import ACTION, NONE, PREVIOUS, Replay
from ddqn.storage.checkpoint import Progress
from ddqn.storage.tables import ACTION_SHARE
from ddqn.training.loop import Loop

MOST_ACTION_COLUMNS = 32
# Of the mean size of the hidden units' running gradients. Under Adam, a unit's falls so far
# about 100 updates after it was last active.
DEAD_GRADIENT = 1e-5


class ProgressRows:
    def __init__(self, loop: Loop, progress: Progress) -> None:
        self._loop, self._learner, self._progress = loop, loop.learner, progress

    @property
    def recent_score(self) -> float | None:
        return fmean(scores) if (scores := self._progress.recent_scores) else None

    def next(self, seconds: float) -> dict[str, Any]:
        """The row for the steps since the last one, without its step."""
        progress, learner, before = self._progress, self._learner, self._progress.last_row
        now = {"step": progress.step, "updates": learner.updates, "seconds": seconds}
        progress.last_row = now = now | learner.totals
        since = {name: value - before.get(name, 0) for name, value in now.items()}

        def mean(name: str) -> float | None:
            is_whole = name in before or not before  # format 1 summed only the loss
            return since[name] / since["updates"] if since["updates"] and is_whole else None

        return {
            "updates": learner.updates,
            "target_copies": learner.target_copies,
            "epsilon": schedules.epsilon(learner.settings, progress.step),
            "loss": mean("loss"),
            "recent_score": self.recent_score,
            "steps_per_second": round(since["step"] / max(since["seconds"], 1e-9), 1),
            "seconds": round(seconds, 3),
            "q_value": mean("q_value"),
            "td_error": mean("td_error"),
            **self._gradients(),
            **self._actions(int(since["step"])),
        }

    @cached_property
    def _unit_weights(self) -> list[np.ndarray]:
        return self._learner.engine.network().unit_weights()

    def _gradients(self) -> dict[str, float | None]:
        learner, norm, dead = self._learner, None, None
        if learner.updates:
            means, squares = learner.engine.moments().numpy()
            norm = optimizers.gradient_norm(learner.settings, squares, learner.updates)
            if self._unit_weights:
                sizes = np.concatenate([np.abs(means[each]).mean(0) for each in self._unit_weights])
                dead = float(np.mean(sizes <= DEAD_GRADIENT * sizes.mean()))
        return {"gradient_norm": norm, "dead_units": dead}

    def _actions(self, steps: int) -> dict[str, float]:
        replay = self._loop.replay
        actions = replay.links[last_steps(replay, steps), ACTION]
        shares = np.bincount(actions, minlength=replay.spaces.action_count) / max(len(actions), 1)
        each = shares.tolist() if len(shares) <= MOST_ACTION_COLUMNS else []
        return {
            "actions_used": int(np.count_nonzero(shares)),
            "top_action": int(shares.argmax()),
            "top_action_share": float(shares.max()),
            **{f"{ACTION_SHARE}{action}": share for action, share in enumerate(each)},
        }


def last_steps(replay: Replay, steps: int) -> np.ndarray:
    """The slots of so many steps, or of all that are held. An episode's start is no step."""
    first = max(replay.count - 2 * steps - len(replay.newest), replay.oldest)
    slots = np.arange(first, replay.count) % replay.capacity
    return slots[replay.links[slots, PREVIOUS] != NONE][::-1][:steps]
