"""From what the user calls an env to a source of such envs."""

import importlib
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import ale_py
import gymnasium as gym
from ale_py import roms
from gymnasium.envs.registration import EnvSpec

from ddqn.errors import UserError, suggestion

if TYPE_CHECKING:
    from ddqn.envs.parallel.pool import Workers

EnvFunction = Callable[..., gym.Env]

ATARI_57 = """
    alien amidar assault asterix asteroids atlantis bank_heist battle_zone beam_rider berzerk
    bowling boxing breakout centipede chopper_command crazy_climber defender demon_attack
    double_dunk enduro fishing_derby freeway frostbite gopher gravitar hero ice_hockey jamesbond
    kangaroo krull kung_fu_master montezuma_revenge ms_pacman name_this_game phoenix pitfall pong
    private_eye qbert riverraid road_runner robotank seaquest skiing solaris space_invaders
    star_gunner surround tennis time_pilot tutankham up_n_down venture video_pinball
    wizard_of_wor yars_revenge zaxxon
""".split()  # noqa: SIM905

gym.register_envs(ale_py)
gym.register("ddqn/Noise-v0", "ddqn.envs.noise:Noise")


@dataclass(frozen=True)
class Source:
    """An Atari game (`game` is its ROM), or else a function that makes a Gymnasium env."""

    name: str
    game: str | None = None
    sticky: float = 0.0  # the probability that a game's id is registered with
    make: EnvFunction | None = None
    is_function: bool = False
    spec: EnvSpec | None = field(default=None, compare=False)  # of a game's id
    workers: Workers | None = field(default=None, compare=False)  # that are ready to make it
    has_copies: bool = False  # it is known that several can exist at a time

    @property
    def is_cheap(self) -> bool:
        """Whether it is named by an id of Gymnasium's or ours, and so known to be cheap."""
        spec = None if self.is_function else gym.registry.get(self.name)
        return bool(spec and str(spec.entry_point).startswith(("gymnasium.envs.", "ddqn.")))

    @property
    def given(self) -> str | EnvFunction:
        """What `resolve` turns into this source."""
        return self.make if self.make and self.is_function and ":" not in self.name else self.name


def resolve(env: str | EnvFunction | Source) -> Source:
    if isinstance(env, Source):
        return env
    if callable(env):
        return Source(getattr(env, "__name__", "function"), make=env, is_function=True)
    if not isinstance(env, str):
        raise UserError(
            f"The env must be a name, or a function that returns one, such as lambda: env; got "
            f"{env!r}."
        )
    module, _, env_id = env.strip().rpartition(":")
    members = vars(_import(module)) if module else {}
    if env_id not in gym.registry:
        if callable(members.get(env_id)):
            return Source(env.strip(), make=members[env_id], is_function=True)
        if env_id in members:
            raise UserError(f"{env} is no function or class. Name one that returns a new env.")
        games = {_squeezed(game): game for game in _playable_games()}
        if not module and (game := games.get(_squeezed(env_id))):
            return Source(title(game), game)
        functions = [name for name, member in members.items() if callable(member)]
        hint = suggestion(env_id, functions * env_id.isidentifier()) or _nearest(env_id, games)
        if module:
            hint = hint.replace("Did you mean ", f"Did you mean {module}:")
        raise UserError(f"No env or game is called {env}.{hint}")
    spec = gym.spec(env_id)
    if _is_game(spec):
        sticky = spec.kwargs.get("repeat_action_probability", 0.25)  # ale-py's default
        if (game := spec.kwargs.get("game")) not in _playable_games():
            raise UserError(f"{env} is registered with game={game!r}, and ale-py has no such game.")
        return Source(env.strip(), game, sticky, spec=spec)
    return Source(env.strip(), make=partial(gym.make, env_id, disable_env_checker=True))


def _import(module: str) -> ModuleType:
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)  # last, so that a user's file never hides a library
    importlib.invalidate_caches()  # a notebook may have written the file a moment ago
    try:
        return importlib.import_module(module)
    except Exception as error:
        raise UserError(
            f"Importing {module} raised {type(error).__name__}: {error}. In module:Id-v0 and "
            "module:function, the module is a file in the current folder (without .py) or an "
            "installed package."
        ) from error


def _playable_games() -> list[str]:
    """ale-py also ships ROMs for two players, and ends the process if asked to load one."""
    return [rom for rom in roms.get_all_rom_ids() if f"ALE/{title(rom)}-v5" in gym.registry]


def _is_game(spec: EnvSpec) -> bool:
    return spec.entry_point == "ale_py.env:AtariEnv"


def title(game: str) -> str:
    """SpaceInvaders, for the ROM space_invaders."""
    return game.title().replace("_", "")


def _squeezed(name: str) -> str:
    return re.sub(r"[\s_.'*-]", "", name).lower()


def _nearest(env_id: str, games: Mapping[str, str]) -> str:
    stem = _squeezed(re.sub(r"^ALE/|(NoFrameskip|Deterministic|-ram\w*)?-v\d+$", "", env_id))
    if stem in games:
        name = title(games[stem])
        return f" Use {name}, or ALE/{name}-v5 for sticky actions."
    versions = [spec for spec in gym.registry.values() if _squeezed(spec.name) == stem]
    if versions := [spec for spec in versions if not spec.namespace] or versions:
        return f" Did you mean {max(versions, key=lambda spec: spec.version or 0).id}?"
    titles = [title(game) for game in games.values()]
    own = " Name your own as module:Id-v0 or module:function."
    return suggestion(env_id, [*titles, *gym.registry]) + own
