"""Any Gymnasium envs, stepped one after another.

Every episode starts from a seed of its own, so an env's whole state is that seed and the
actions since. Resuming plays them again, and so does taking back an env that was lent.
"""

import math
import traceback
import zlib
from array import array
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from ddqn import seeds
from ddqn.envs import masks, wrappers
from ddqn.envs.generators import Generators, watched
from ddqn.envs.instances import Lease
from ddqn.envs.interface import EnvError, Step
from ddqn.envs.names import Source
from ddqn.envs.spaces import actions_of, batched, parts_of, space_of, text_fields
from ddqn.errors import UserError
from ddqn.spaces import LARGEST_FLOAT, VERSION, Spaces

if TYPE_CHECKING:  # an env worker does without pydantic
    from ddqn.settings import Settings

LARGEST_REWARD = float(LARGEST_FLOAT)
# An env that has not drawn from the global generators by then is only watched.
TRIAL_STEPS = 500
RETURNS = {
    "reset": "(observation, info)",
    "step": "(observation, reward, terminated, truncated, info)",
}


class GymEnvs:
    releases_gil = False

    def __init__(
        self,
        source: Source,
        settings: Settings,
        env_seeds: list[int],
        play_on: bool,
        render: bool,
        saved: Spaces | None,
    ) -> None:
        self._play_on, self._clip_rewards = play_on, settings.clip_rewards
        self._seeds = list(env_seeds)  # of the episodes under way
        self._actions = [array("h") for _ in env_seeds]
        self._digests = [0] * len(env_seeds)
        self._no = np.zeros(len(env_seeds), bool)  # shared by the steps in which nothing ends
        self._limits: dict[gym.wrappers.TimeLimit, int] = {}
        self._frames: list[np.ndarray | UserError] | None = None  # drawn, and not yet taken
        self._lease = Lease(source, settings.env_kwargs, render)
        self._envs = self._lease.envs
        try:
            self._lease.open([seeds.derive(settings.seed, "making", seed) for seed in env_seeds])
            self._inspect(settings, saved.version if saved else VERSION)
            self._begin(saved)
        except BaseException:
            self.close()
            raise

    def _inspect(self, settings: Settings, version: int) -> None:
        first = self._envs[0]
        count, start, dials = actions_of(space_of(first, "action_space"))
        # Gymnasium's own envs can leave their boxes far behind, as LunarLander does when it flies
        # off. That does no harm, and is not the user's to mend.
        homes = (kind.__module__ for kind in type(first.unwrapped).__mro__)
        bounded = not any(home.startswith("gymnasium.envs.") for home in homes)
        observed = space_of(first, "observation_space")
        if version > 1:
            wrappers.refuse_running_observations(first)
        self._checks = parts_of(observed, settings.scale_observations, bounded)
        parts, exclusive = tuple(check.part for check in self._checks), self._lease.exclusive
        self.spaces = Spaces(parts, count, start, exclusive=exclusive, version=version, dials=dials)
        self.spaces = replace(self.spaces, left_out=text_fields(observed))
        actions = self.spaces.env_actions.tolist()
        self.action_names = [str(action) if dials else f"action {action}" for action in actions]
        self._limits = {timer: timer._max_episode_steps for timer in wrappers.time_limits(first)}
        self.has_time_limit = bool(self._limits)
        self.steps_a_second, self.spec = first.metadata.get("render_fps"), first.unwrapped.spec
        self._meters = [wrappers.reward_meter(env) for env in self._envs]
        self._maskers = [masks.method_owner(env) if version > 1 else None for env in self._envs]
        self._may_draw = not all(map(wrappers.is_stock, self._envs))
        self._generators = [Generators(seed) for seed in self._seeds if self._may_draw]
        # Evaluation stays with the swap, since a late first draw can cut an episode short.
        self._trial = 0 if self._play_on else TRIAL_STEPS

    def _begin(self, saved: Spaces | None) -> None:
        """Start the first episodes, which show whether there are masks."""
        observations, given = zip(*map(self._reset, range(len(self._envs))), strict=True)
        self.observations = self._pack(observations)
        layout = [(part.path, part.shape) for part in self.spaces.parts]
        known = saved and list(zip([p.path for p in saved.parts], saved.frame_shapes, strict=True))
        if saved and (saved.version == 1 or layout == known):
            # Judged once for an agent: another first observation might tell another story.
            part = saved.mask_part
        else:
            space, sizes = self._envs[0].observation_space, self.spaces.mask_sizes
            part = masks.mask_part(self._checks, space, observations[0], given[0], sizes)
        masked = any(way is not None for way in (given[0], self._maskers[0], part))
        self.spaces = replace(self.spaces, masked=masked, mask_part=part)
        self.action_mask = self._masks(self.observations, given)

    def start_step(self, actions: np.ndarray) -> Callable[[], Step]:
        return partial(self.step, actions)

    def step(self, actions: np.ndarray) -> Step:
        if self._lease.disturbed and self._take_back():
            raise EnvError(
                "The env was used elsewhere in the middle of an episode, and the same seed and "
                "actions do not lead back to where it was."
            )
        if self._generators:
            results = Generators.call_each(self._generators, self._step, actions.tolist())
            if self._trial:
                self._judge()
        elif self._may_draw:
            results, drew = watched(self._step_all, actions)
            if drew:
                results = self._step_again(deepcopy(results))
        else:
            results = self._step_all(actions)
        observations, rewards, scores, terminal, last, given, infos = zip(*results, strict=True)
        reward = np.array(rewards, np.float32)
        if self._clip_rewards:
            reward = reward.clip(-1, 1)
        self.observations = self._pack(observations)
        self.action_mask = self._masks(self.observations, given)
        for env, score in enumerate(scores):
            self._digest(env, self.observations[env], score)
        if self._frames == []:  # now, since a restart or a further step would take it away
            self._frames.append(self._draw())
        if True not in last:
            return Step(
                actions, reward, self._no, self._no, self.observations, self.action_mask, scores
            )
        ended, over = np.array(terminal), np.array(last)
        final = [_numbers(info) for info, is_last in zip(infos, last, strict=True) if is_last]
        reached = self.observations, self.action_mask
        step = Step(actions, reward, ended, over, *reached, scores, final)
        for env in over.nonzero()[0].tolist():
            self.restart(env)
        return step

    def restart(self, env: int, seed: int | None = None) -> None:
        self._seeds[env] = (self._seeds[env] + 1 if seed is None else seed) % seeds.LIMIT
        self._show(env, *self._reset(env))

    def marks(self) -> list[tuple[int, int, int]]:
        """Of each episode under way: its seed, its length, and a digest of all that it showed."""
        return [
            (seed, len(self._actions[env]), zlib.crc32(self.observations[env].data, digest))
            for env, (seed, digest) in enumerate(zip(self._seeds, self._digests, strict=True))
        ]

    def state_dict(self) -> list[dict[str, Any]]:
        return history_of(self.marks(), self._actions)

    def load_state_dict(
        self, history: list[dict[str, Any]], played: Callable[[int], None] = lambda steps: None
    ) -> list[int]:
        if self._may_draw and not self._generators:  # a replay is not watched, so a new trial
            self._give_generators(TRIAL_STEPS)
        diverged = [env for env, past in enumerate(history) if not self._retrace(env, past, played)]
        for env in diverged:
            self.restart(env)
        return diverged

    def render_frames(self) -> Iterator[np.ndarray]:
        self._drawing = Generators(0)  # of its own, so that drawing does not change the episode
        self._frames = [self._draw()]
        while True:
            if isinstance(frame := self._frames.pop(), UserError):
                raise frame
            yield frame

    @contextmanager
    def lent(self) -> Iterator[list[int]]:
        restarted: list[int] = []
        try:
            yield restarted
        finally:
            if self._lease.disturbed:
                restarted += self._take_back()

    def close(self) -> None:
        self._set_overtime(False)  # the env may live on
        self._lease.close()

    def _judge(self) -> None:
        self._trial -= 1
        if any(own.has_drawn() for own in self._generators):
            self._trial = 0
        elif not self._trial:
            self._generators = []

    def _give_generators(self, trial: int = 0) -> None:
        """No episode under way has drawn, so each finds them as its start would have left them."""
        self._generators, self._trial = [Generators(seed) for seed in self._seeds], trial

    def _step_again(self, results: list[tuple]) -> list[tuple]:
        """An env has drawn for the first time. Take the step again, under generators of their own.
        An env that does not come back to where it was keeps its result, and ends its episode."""
        self._give_generators()
        for env, past in enumerate(self.state_dict()):
            action = int(past["actions"][-1])
            if self._retrace(env, past | {"actions": past["actions"][:-1]}):
                results[env] = self._call(self._step, env, action)
            else:
                results[env] = (*results[env][:4], True, *results[env][5:])
        return results

    def _step_all(self, actions: np.ndarray) -> list[tuple]:
        return [self._step(env, action) for env, action in enumerate(actions.tolist())]

    def _take_back(self) -> list[int]:
        self._lease.take_turn()
        return self.load_state_dict(self.state_dict())

    def _draw(self) -> np.ndarray | UserError:
        """A failure counts only if the frame is asked for."""
        env = self._envs[0]
        try:
            frame = self._drawing.call(env.render) if env.render_mode == "rgb_array" else None
        except NotImplementedError:
            frame = None
        except Exception as error:
            return _failure("render", error)
        if not isinstance(frame, np.ndarray) or frame.ndim != 3:
            return EnvError('The env draws no RGB frames with render_mode="rgb_array".')
        full = 255 if frame.dtype.kind == "f" and frame.max(initial=0) <= 1 else 1
        return (frame[..., :3] * full).astype(np.uint8)

    def _call[Result](self, method: Callable[..., Result], env: int, *arguments: Any) -> Result:
        if self._generators:
            return self._generators[env].call(method, env, *arguments)
        return method(env, *arguments)

    def _reset(self, env: int) -> tuple[Any, Any]:
        """The first observation, and the mask given with it."""
        self._actions[env], self._digests[env] = array("h"), 0
        self._set_overtime(False)
        if not self._may_draw:
            return self._start(env)
        if not self._generators:
            start, drew = watched(self._start, env)
            if not drew:
                return start
            self._give_generators()
        self._generators[env].seed(self._seeds[env])
        return self._generators[env].call(self._start, env)

    def _start(self, env: int) -> tuple[Any, Any]:
        try:
            observation, info = self._envs[env].reset(seed=self._seeds[env])
            mask = dict(info).get("action_mask")
        except Exception as error:
            raise _failure("reset", error) from error
        return observation, self._ask_for_mask(env) if mask is None else mask

    def _step(self, env: int, action: int) -> tuple[Any, float, float, bool, bool, Any, Any]:
        """The observation, reward, score, `terminal`, `last`, the mask given, and `info`."""
        self._actions[env].append(action)
        if meter := self._meters[env]:
            meter.total = 0.0
        spaces = self.spaces
        own = spaces.env_actions[action].copy() if spaces.dials else action + spaces.action_start
        try:
            observation, reward, terminated, truncated, info = self._envs[env].step(own)
            score = reward = reward if type(reward) is float else float(np.asarray(reward).item())
            if truncated and self._play_on and not (terminated or self.overtime):
                # A limit counts the steps of the env inside it, so only it knows when it is met.
                self._set_overtime(any(t._elapsed_steps == n for t, n in self._limits.items()))
                truncated = not self.overtime
            terminal, last = bool(terminated), bool(terminated or truncated)
            mask = info.get("action_mask")
        except Exception as error:
            raise _failure("step", error) from error
        if meter:
            # Values learned in a drifting unit could be neither audited nor resumed, and the
            # setting normalize_values does the wrapper's job.
            score = meter.total
            reward = score if self.spaces.version > 1 else reward
        if not abs(reward) <= LARGEST_REWARD:
            raise EnvError(f"The env returned a reward of {reward}, which is not finite.")
        if self._maskers[env] is not None and mask is None and not terminal:
            mask = self._ask_for_mask(env)
        return observation, reward, score, terminal, last, mask, info

    def _ask_for_mask(self, env: int) -> Any:
        if (owner := self._maskers[env]) is None:
            return None
        try:
            return mask() if callable(mask := owner.action_masks) else mask
        except Exception as error:
            raise _failure("action_masks", error) from error

    def _set_overtime(self, overtime: bool) -> None:
        self.overtime = overtime
        for timer, limit in self._limits.items():
            timer._max_episode_steps = 2**62 if overtime else limit

    def _retrace(
        self, env: int, past: dict[str, Any], played: Callable[[int], None] = lambda steps: None
    ) -> bool:
        self._seeds[env] = past["seed"]
        self._show(env, *self._reset(env))
        try:
            for action in past["actions"].tolist():
                observation, _, score, _, last, mask, _ = self._call(self._step, env, action)
                if last:
                    return False
                self._show(env, observation, mask)
                self._digest(env, self.observations[env], score)
                played(1)
        except EnvError:  # an env that has diverged may refuse the old actions
            return False
        return zlib.crc32(self.observations[env].data, self._digests[env]) == past["digest"]

    def _digest(self, env: int, observation: Any, score: float) -> None:
        self._digests[env] = zlib.crc32(observation, hash((self._digests[env], score)) & 0xFFFFFFFF)

    def _show(self, env: int, observation: Any, mask: Any) -> None:
        """Change one env's row, in a copy: the last `Step` still holds the old arrays."""
        self.observations = self.observations.copy()
        self.observations[env] = self._pack([observation])[0]
        if self.action_mask is not None:
            self.action_mask = self.action_mask.copy()
            self.action_mask[env] = self._masks(self.observations[env : env + 1], [mask])

    def _pack(self, observations: Any) -> np.ndarray:
        return self.spaces.pack([batched(check, observations) for check in self._checks])

    def _masks(self, rows: np.ndarray, given: Any) -> np.ndarray | None:
        if not self.spaces.masked:
            if given[0] is not None:
                raise EnvError('The env gives info["action_mask"] in step, but not in reset.')
            return None
        action_mask = self.spaces.observed_mask(rows)
        masks.fill(action_mask, given, self.spaces)
        return action_mask


def history_of(marks: list[tuple[int, int, int]], actions: list[array]) -> list[dict[str, Any]]:
    return [
        {"seed": seed, "actions": np.array(taken, np.int16), "digest": digest}
        for (seed, _, digest), taken in zip(marks, actions, strict=True)
    ]


def _numbers(info: Mapping[Any, Any]) -> dict[str, float]:
    return {
        str(key): float(value)
        for key, value in info.items()
        if isinstance(value, Real | np.bool_) and math.isfinite(value)
    }


def _failure(method: str, error: Exception) -> UserError:
    place = traceback.extract_tb(error.__traceback__)[-1]
    if method in RETURNS and place.filename in (__file__, gym.wrappers.common.__file__):
        return EnvError(
            f"The env's {method} did not return what Gymnasium specifies, which is "
            f"{RETURNS[method]}: {error}."
        )
    where = f"{Path(place.filename).name}, line {place.lineno}"
    return EnvError(f"The env's {method} raised {type(error).__name__}: {error} ({where}).")
