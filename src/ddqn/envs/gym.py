"""Any Gymnasium envs, stepped one after another.

Every episode starts from a seed of its own, so an env's whole state is that seed and the
actions since. Resuming plays them again.
"""

import traceback
import zlib
from array import array
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from ddqn import seeds
from ddqn.envs.interface import EnvError, Step
from ddqn.envs.names import Source, make_env
from ddqn.envs.spaces import Checked, actions_of, parts_of
from ddqn.errors import UserError
from ddqn.jit import kernel
from ddqn.settings import Settings
from ddqn.spaces import LARGEST_FLOAT, Spaces

LARGEST_REWARD = float(LARGEST_FLOAT)
RETURNS = {
    "reset": "(observation, info)",
    "step": "(observation, reward, terminated, truncated, info)",
}


class GymEnvs:
    releases_gil = False

    def __init__(
        self, source: Source, settings: Settings, env_seeds: list[int], play_on: bool, render: bool
    ) -> None:
        self._source = source
        self._envs = [make_env(source, settings.env_kwargs, render) for _ in env_seeds]
        first = self._envs[0]
        action_count, self._action_start = actions_of(first.action_space)
        # Gymnasium's own envs can leave their boxes far behind, as LunarLander does when it flies
        # off. That does no harm, and is not the user's to mend.
        homes = (kind.__module__ for kind in type(first.unwrapped).__mro__)
        bounded = not any(home.startswith("gymnasium.envs.") for home in homes)
        self._checks = parts_of(first.observation_space, settings.scale_observations, bounded)
        parts = tuple(check.part for check in self._checks)
        self.spaces = Spaces(parts, action_count, self._action_start)
        self._limits = {timer: timer._max_episode_steps for timer in _time_limits(first)}
        self.has_time_limit, self._play_on = bool(self._limits), play_on
        self.steps_a_second = first.metadata.get("render_fps")
        self._clip_rewards = settings.clip_rewards
        self._seeds = list(env_seeds)  # of the episodes under way
        self._actions = [array("h") for _ in env_seeds]
        self._digests = [0] * len(env_seeds)
        self._no = np.zeros(len(env_seeds), bool)  # shared by the steps in which nothing ends
        starts = [self._reset(env) for env in range(len(env_seeds))]
        if "action_mask" in starts[0][1]:
            self.spaces = Spaces(parts, action_count, self._action_start, masked=True)
        self.observations = self._pack([observation for observation, _ in starts])
        self.action_mask = self._masks([info for _, info in starts])

    def step(self, actions: np.ndarray) -> Step:
        results = [self._step(env, action) for env, action in enumerate(actions.tolist())]
        observations, scores, terminal, last, infos = zip(*results, strict=True)
        reward = np.array(scores, np.float32)
        if self._clip_rewards:
            reward = reward.clip(-1, 1)
        self.observations, self.action_mask = self._pack(observations), self._masks(infos)
        for env, score in enumerate(scores):
            self._digest(env, self.observations[env], score)
        if True not in last:
            return Step(
                actions, reward, self._no, self._no, self.observations, self.action_mask, scores
            )
        ended, over = np.array(terminal), np.array(last)
        step = Step(actions, reward, ended, over, self.observations, self.action_mask, scores)
        for env in over.nonzero()[0].tolist():
            self.restart(env)
        return step

    def restart(self, env: int) -> None:
        self._seeds[env] = (self._seeds[env] + 1) % seeds.LIMIT
        self._show(env, *self._reset(env))

    def state_dict(self) -> list[dict[str, Any]]:
        return [
            {
                "seed": self._seeds[env],
                "actions": np.array(self._actions[env], np.int16),
                "digest": zlib.crc32(self.observations[env].data, self._digests[env]),
            }
            for env in range(len(self._envs))
        ]

    def load_state_dict(self, history: list[dict[str, Any]]) -> list[int]:
        diverged = [env for env, past in enumerate(history) if not self._retrace(env, past)]
        for env in diverged:
            self.restart(env)
        return diverged

    def render_frames(self) -> Iterator[np.ndarray]:
        while True:
            try:
                frame = self._envs[0].render() if self._envs[0].render_mode == "rgb_array" else None
            except Exception as error:
                raise _failure("render", error) from error
            if not isinstance(frame, np.ndarray) or frame.ndim != 3:
                raise EnvError('The env draws no RGB frames with render_mode="rgb_array".')
            full = 255 if frame.dtype.kind == "f" and frame.max(initial=0) <= 1 else 1
            yield (frame[..., :3] * full).astype(np.uint8)

    def lent(self) -> AbstractContextManager[None]:
        return nullcontext()

    def close(self) -> None:
        for env in self._envs:
            env.close()
            self._source.in_use.pop(id(env.unwrapped), None)

    def _reset(self, env: int) -> tuple[Any, dict]:
        self._actions[env], self._digests[env] = array("h"), 0
        self._set_overtime(False)
        try:
            observation, info = self._envs[env].reset(seed=self._seeds[env])
            return observation, dict(info)
        except Exception as error:
            raise _failure("reset", error) from error

    def _step(self, env: int, action: int) -> tuple[Any, float, bool, bool, dict]:
        self._actions[env].append(action)
        try:
            observation, reward, ended, cut, info = self._envs[env].step(
                action + self._action_start
            )
            score = reward if type(reward) is float else float(np.asarray(reward).item())
            if cut and self._play_on and not (ended or self.overtime):
                # A limit counts the steps of the env inside it, so only it knows when it is met.
                self._set_overtime(any(t._elapsed_steps == n for t, n in self._limits.items()))
                cut = not self.overtime
            result = observation, score, bool(ended), bool(ended or cut), {**info}
        except Exception as error:
            raise _failure("step", error) from error
        if not abs(score) <= LARGEST_REWARD:
            raise EnvError(f"The env returned a reward of {score}, which is not finite.")
        return result

    def _set_overtime(self, overtime: bool) -> None:
        self.overtime = overtime
        for timer, limit in self._limits.items():
            timer._max_episode_steps = 2**62 if overtime else limit

    def _retrace(self, env: int, past: dict[str, Any]) -> bool:
        self._seeds[env] = past["seed"]
        self._show(env, *self._reset(env))
        try:
            for action in past["actions"].tolist():
                observation, score, _, last, info = self._step(env, action)
                if last:
                    return False
                self._show(env, observation, info)
                self._digest(env, self.observations[env], score)
        except EnvError:  # an env that has diverged may refuse the old actions
            return False
        return zlib.crc32(self.observations[env].data, self._digests[env]) == past["digest"]

    def _digest(self, env: int, observation: Any, score: float) -> None:
        self._digests[env] = zlib.crc32(observation, hash((self._digests[env], score)) & 0xFFFFFFFF)

    def _show(self, env: int, observation: Any, info: dict) -> None:
        """Change one env's row, in a copy: the last `Step` still holds the old arrays."""
        self.observations = self.observations.copy()
        self.observations[env] = self._pack([observation])[0]
        if self.action_mask is not None:
            self.action_mask = self.action_mask.copy()
            self.action_mask[env] = self._masks([info])

    def _pack(self, observations: Any) -> np.ndarray:
        return self.spaces.pack([_stacked(check, observations) for check in self._checks])

    def _masks(self, infos: Any) -> np.ndarray | None:
        if not self.spaces.masked:
            if "action_mask" in infos[0]:
                raise EnvError('The env gives info["action_mask"] in step, but not in reset.')
            return None
        action_mask = np.ones((len(infos), self.spaces.action_count), bool)
        for row, info in zip(action_mask, infos, strict=True):
            mask = np.asarray(info.get("action_mask", row))
            if mask.shape != row.shape:
                raise EnvError(f'info["action_mask"] has shape {mask.shape}, not {row.shape}.')
            if mask.any():  # many envs allow nothing once the episode is over
                row[:] = mask
        return action_mask


def _stacked(check: Checked, observations: Any) -> np.ndarray:
    part = check.part
    try:
        values = np.array([part.find(one) for one in observations] if part.path else observations)
        if values.shape[1:] != part.shape:
            raise ValueError(f"it has shape {values.shape[1:]}, not {part.shape}")
        if values.dtype == part.stored and not part.counts and _inside(values, *check[1:]):
            return values
        inside = (check.low <= values) & (values <= check.high)
    except (ValueError, TypeError, LookupError) as error:
        raise EnvError(f"The env's {part.name} does not fit its space: {error!r}.") from None
    if values.dtype.kind == "f" and (part.counts or part.stored == np.uint8):
        inside &= values == values.round()
    if not inside.all():
        value = values[~inside].flat[0]
        fault = "outside its space" if np.isfinite(value) else "not finite"
        if part.stored == np.uint8 and np.isfinite(value):
            fault += " of whole numbers"
        raise EnvError(f"The env's {part.name} holds {value}, which is {fault}.")
    return values


@kernel
def _inside(values: np.ndarray, low: np.ndarray, high: np.ndarray) -> bool:
    """For the usual case. NumPy's overhead would be a twentieth of a small network's step."""
    inside = True
    for row in values:
        for i in range(low.size):
            inside &= (low.flat[i] <= row.flat[i]) & (row.flat[i] <= high.flat[i])
    return inside


def _time_limits(env: gym.Env) -> Iterator[gym.wrappers.TimeLimit]:
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.wrappers.TimeLimit):
            yield env
        env = env.env


def _failure(method: str, error: Exception) -> UserError:
    place = traceback.extract_tb(error.__traceback__)[-1]
    if method in RETURNS and place.filename in (__file__, gym.wrappers.common.__file__):
        return EnvError(
            f"The env's {method} did not return what Gymnasium specifies, which is "
            f"{RETURNS[method]}: {error}."
        )
    where = f"{Path(place.filename).name}, line {place.lineno}"
    return EnvError(f"The env's {method} raised {type(error).__name__}: {error} ({where}).")
