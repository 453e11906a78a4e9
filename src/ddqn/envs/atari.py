"""Atari games, on ale-py's native vector env.

An emulator cannot be saved, so its state is kept as its last seed and the actions since.
"""

import zlib
from array import array
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np
from ale_py import Action, ALEInterface, LoggerMode, roms
from ale_py.vector_env import AtariVectorEnv

from ddqn import seeds
from ddqn.envs.interface import Step
from ddqn.envs.names import Source, title
from ddqn.errors import UserError
from ddqn.spaces import VERSION, Part, Spaces

if TYPE_CHECKING:  # an env worker does without pydantic
    from ddqn.settings import Settings

Screen = Callable[[ALEInterface], np.ndarray]

FRAME_SKIP = 4
FRAME_LIMIT = 108_000  # half an hour of play
SCREENS = Part((), "image", (4, 84, 84), "uint8", scale=(1 / 255,), height_axis=1)
WAITS_FOR_FIRE = {"breakout", "tennis", "yars_revenge"}  # by scripts/games_that_wait.py
# An emulator is seeded afresh at its first game over after this many steps. That takes a tenth
# of a second, and bounds how much a resume must play again.
RESEED_AFTER = 10_000
# What an id may be registered with, besides `USED_OPTIONS`: the values that change nothing.
PLAIN_OPTIONS: dict[str, list[Any]] = {
    "difficulty": [0],
    "obs_type": ["rgb", "grayscale"],
    "frameskip": [FRAME_SKIP],
    "max_num_frames_per_episode": [FRAME_LIMIT],
    "continuous": [False],
    "continuous_action_threshold": [0.5],
    "render_mode": ["rgb_array"],
    "sound_obs": [False],
    "additional_wrappers": [()],
}
USED_OPTIONS = "game", "repeat_action_probability", "full_action_space"

ALEInterface.setLoggerMode(LoggerMode.Error)


class AtariEnvs:
    releases_gil = True
    action_mask: np.ndarray | None = None
    has_time_limit = overtime = False
    steps_a_second: float | None = 60 / FRAME_SKIP

    def __init__(
        self,
        source: Source,
        settings: Settings,
        env_seeds: list[int],
        play_on: bool,
        threads: int,
        saved: Spaces | None,
    ) -> None:
        assert source.game is not None
        if settings.env_kwargs:
            raise UserError(
                "env_kwargs is for Gymnasium envs. A game takes the settings sticky_actions, "
                "noop_max, press_fire and life_loss_terminal."
            )
        self._game, self._settings, self._seeds = source.game, settings, list(env_seeds)
        self._sticky = source.sticky if settings.sticky_actions is None else settings.sticky_actions
        version = saved.version if saved else VERSION
        options = _options(source) if version > 1 else {}
        depth = settings.frame_stack or SCREENS.shape[0]
        self._emulators = AtariVectorEnv(
            source.game,
            len(env_seeds),
            num_threads=min(threads, len(env_seeds)),
            max_num_frames_per_episode=2**31 - 1 if play_on else FRAME_LIMIT,
            repeat_action_probability=self._sticky,
            full_action_space=bool(options.get("full_action_space")),
            autoreset_mode="SameStep",
            frameskip=FRAME_SKIP,
            stack_num=depth,
            noop_max=settings.noop_max,
            # Its clipping would hide the score, and its FIRE never comes after a lost life.
            reward_clipping=False,
            use_fire_reset=False,
        )
        self._action_set = self._emulators.ale.get_action_set()
        screens = replace(SCREENS, shape=(depth, *SCREENS.shape[1:]))
        self.spaces = Spaces((screens,), len(self._action_set), stack=depth, version=version)
        self.action_names = [action.name for action in self._action_set]
        helped = settings.press_fire and source.game in WAITS_FOR_FIRE
        self._fire = self._action_set.index(Action.FIRE) if helped else None
        self._actions = [array("b") for _ in env_seeds]
        self._new_life = np.ones(len(env_seeds), bool)
        self._observe(*self._emulators.reset(seed=np.array(env_seeds)))

    def start_step(self, actions: np.ndarray) -> Callable[[], Step]:
        return partial(self.step, actions)

    def step(self, actions: np.ndarray) -> Step:
        if self._fire is not None:
            actions = np.where(self._new_life, self._fire, actions)
        for past, action in zip(self._actions, actions.tolist(), strict=True):
            if not 0 <= action < len(self._action_set):  # the emulator would hang
                raise ValueError(f"{self._game} has no action {action}")
            past.append(action)
        step = self._emulate(actions)
        for env in step.last.nonzero()[0].tolist():
            if len(self._actions[env]) >= RESEED_AFTER:
                self.restart(env)
        return step

    def restart(self, env: int, seed: int | None = None) -> None:
        self._reseed(env, (self._seeds[env] + 1 if seed is None else seed) % seeds.LIMIT)
        self._actions[env] = array("b")

    def state_dict(self) -> list[dict[str, Any]]:
        return [
            {
                "seed": seed,
                "actions": np.array(actions, np.int8),
                "digest": zlib.crc32(screens.data),
            }
            for seed, actions, screens in zip(
                self._seeds, self._actions, self.observations, strict=True
            )
        ]

    def load_state_dict(
        self, history: list[dict[str, Any]], played: Callable[[int], None] = lambda steps: None
    ) -> list[int]:
        # All emulators must step together, so each starts just in time to finish with the rest.
        lengths = np.array([len(past["actions"]) for past in history])
        actions = np.zeros((lengths.max(), len(history)), np.int64)
        for env, past in enumerate(history):
            actions[len(actions) - lengths[env] :, env] = past["actions"] % len(self._action_set)
            self._actions[env] = array("b", past["actions"].tolist())
        for remaining in range(len(actions), -1, -1):
            for env in np.flatnonzero(lengths == remaining).tolist():
                self._reseed(env, history[env]["seed"])
            if remaining:
                self._emulate(actions[-remaining])
                played(int((lengths >= remaining).sum()))
        now = self.state_dict()
        diverged = [env for env, past in enumerate(history) if past["digest"] != now[env]["digest"]]
        for env in diverged:
            self.restart(env)
        return diverged

    def render_frames(self, screen: Screen = ALEInterface.getScreenRGB) -> Iterator[np.ndarray]:
        """The vector env has no colour, so a plain emulator plays the same game beside it."""
        twin = ALEInterface()
        twin.setInt("random_seed", self._seeds[0])
        twin.setFloat("repeat_action_probability", self._sticky)
        # As a Path: on Windows, ale-py reads a str in the system's code page, and exits if it
        # then finds no file.
        rom = roms.get_rom_path(self._game)
        assert rom is not None
        twin.loadROM(rom)
        twin.reset_game()
        # The no-ops at the start. Some games spend frames of their own on a reset.
        for _ in range(self._frames_played[0] - twin.getEpisodeFrameNumber()):
            twin.act(Action.NOOP)
        actions = self._actions[0]  # it grows, and outlasts a reseed at the game's end
        yield screen(twin)
        for t in count():
            action = self._action_set[actions[t]]
            for _ in range(FRAME_SKIP - 1):
                twin.act(action)
            before = screen(twin)
            twin.act(action)
            yield np.maximum(before, screen(twin))  # many sprites show every other frame

    def lent(self) -> AbstractContextManager[list[int]]:
        return nullcontext([])

    def close(self) -> None:
        vars(self).pop("_emulators", None)  # only this stops its threads

    def _emulate(self, actions: np.ndarray) -> Step:
        screens, score, terminated, truncated, info = self._emulators.step(actions)
        last, lives_before = terminated | truncated, self._lives
        self._observe(screens, info)
        reached = self.observations
        if last.any():  # `screens` and `lives` already belong to the next game
            reached = np.where(last[:, None], info["final_obs"].reshape(len(last), -1), reached)
        lost_life = (self._lives < lives_before) & ~last
        self._new_life = lost_life | last
        terminal = terminated | lost_life if self._settings.life_loss_terminal else terminated
        reward = score.clip(-1, 1) if self._settings.clip_rewards else score
        return Step(
            actions, reward.astype(np.float32), terminal, last, reached, None, score.tolist()
        )

    def _reseed(self, env: int, seed: int) -> None:
        self._seeds[env], self._new_life[env] = seed, True
        only = {"reset_mask": np.arange(len(self._seeds)) == env}
        self._observe(*self._emulators.reset(seed=np.array([seed]), options=only))

    def _observe(self, screens: np.ndarray, info: dict[str, np.ndarray]) -> None:
        self.observations = screens.reshape(len(screens), -1)
        self._lives, self._frames_played = info["lives"], info["episode_frame_number"]


def _options(source: Source) -> dict[str, Any]:
    """What the game's id is registered with. Options that the vector env lacks are refused."""
    if (spec := source.spec) is None:
        return {}
    options = spec.kwargs | {
        "max_episode_steps": spec.max_episode_steps,
        "additional_wrappers": tuple(wrapper.name for wrapper in spec.additional_wrappers),
    }
    # These ids leave the skipping to the agent, or name a game in the way of older papers.
    leaves_it = "NoFrameskip" in spec.name and options.get("frameskip") == 1
    is_classic = spec.id in (f"{title(spec.kwargs['game'])}-v{version}" for version in (0, 4))
    if leaves_it or (is_classic and options.get("frameskip") == (2, 5)):
        del options["frameskip"]
    if refused := [
        f"{name}={value!r}"
        for name, value in options.items()
        if name not in USED_OPTIONS and value not in [None, *PLAIN_OPTIONS.get(name, [])]
    ]:
        raise UserError(
            f"{source.name} is registered with {', '.join(refused)}, which ddqn's emulators do not "
            f"offer: they play a game's default mode from its screen, {FRAME_SKIP} frames a step. "
            "Register it without, or train it as any Gymnasium env, with wrappers of your own: "
            f"ddqn.train(lambda: gymnasium.make({spec.id!r}))."
        )
    return options
