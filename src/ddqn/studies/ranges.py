"""What a search may choose from. It imports nothing slow, so mistakes show at once."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from ddqn.errors import UserError
from ddqn.settings import Settings, Tag, tagged
from ddqn.studies import grid

MOST_TRIALS = 10_000
LOG_SCALE_FROM = 100  # times the lower end
DEFAULT: dict[str, Any] = {
    "learning_rate": (3e-5, 1e-2),
    "gamma": [0.9, 0.97, 0.99, 0.997],
    "n_step": [1, 3, 5],
    "epsilon_steps": ["5%", "20%", "50%"],
}


class Range(BaseModel):
    low: int | float
    high: int | float

    @property
    def is_log(self) -> bool:
        return self.low > 0 and self.high / self.low >= LOG_SCALE_FROM * (1 - 1e-9)


type Space = dict[str, Range | list[Any]]


def space(search: Mapping[str, Any]) -> Space:
    """A pair or "LOW..HIGH" is a range, and a list holds choices."""
    if not isinstance(search, Mapping):
        raise UserError('search maps settings to ranges or choices, as in {"gamma": (0.9, 1)}.')
    return {name: _dimension(name, search[name]) for name in sorted(search)}


def _dimension(name: str, given: Any) -> Range | list[Any]:
    fixed = name in ("steps", "preset", "stop_at_score", *tagged(Tag.INCIDENTAL))
    if fixed or name.startswith(("eval_", "env_kwargs")):
        raise UserError(
            f"{name} cannot be searched: all trials have the same length, env and evaluation, "
            "and differ in how they learn. Give it one value."
        )
    ends = tuple(given.split("..")) if isinstance(given, str) else given
    if not isinstance(ends, tuple):
        choices = grid.axis(name, given)
        if len(choices) < 2:
            raise UserError(f"To search {name}, give LOW..HIGH or at least two values.")
        return choices
    numbers = [getattr(Settings().changed({name: end}), name) for end in ends]
    if len(ends) != 2 or any(type(end) not in (int, float) for end in numbers):
        raise UserError(f"To search {name}, give two numbers as LOW..HIGH, or list its values.")
    if numbers[0] >= numbers[1]:
        raise UserError(f"The range of {name} must rise; got {numbers[0]}..{numbers[1]}.")
    return Range(low=numbers[0], high=numbers[1])


def check_fits(space: Space, start: Settings) -> None:
    """Each choice, and each end of a range, must make a run with the other starting settings."""
    for name, each in space.items():
        for value in (each.low, each.high) if isinstance(each, Range) else each:
            try:
                start.changed({name: value}).check()
            except UserError as error:
                raise UserError(f"The search cannot try {name}={value}. {error}") from None


def trial_count(trials: Any) -> int:
    if type(trials) is not int or not 2 <= trials <= MOST_TRIALS:
        raise UserError(
            f"trials is the total, with the starting settings: from 2 to {MOST_TRIALS:,}; got "
            f"{trials!r}."
        )
    return trials
