"""The envs of a study."""

from collections.abc import Iterable

from ddqn.envs.names import ATARI_57, EnvFunction, Source, resolve
from ddqn.errors import UserError
from ddqn.published import PAPER_SCORES

GAME_SETS = {"atari49": sorted(PAPER_SCORES), "atari57": ATARI_57}

Envs = str | EnvFunction | Iterable[str | EnvFunction]


def sources(envs: Envs) -> list[Source]:
    """Each env once, with the names of game sets spelt out."""
    found: dict[str, Source] = {}
    for given in envs if isinstance(envs, Iterable) and not isinstance(envs, str) else [envs]:
        for env in GAME_SETS.get(given.lower(), [given]) if isinstance(given, str) else [given]:
            source = resolve(env)
            first = found.setdefault(source.name, source)
            if (first.is_function or source.is_function) and first.make is not source.make:
                raise UserError(
                    f"Two envs are called {source.name}, and the report tells them apart by "
                    "name. Define each with def, or set its __name__."
                )
    if not found:
        raise UserError("Name at least one env to study.")
    return list(found.values())
