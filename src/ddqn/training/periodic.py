"""Work that is due every so many steps or episodes.

What has been done is known by counts that the checkpoint keeps, so work that was cut short is
done again after a resume.
"""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class Periodic:
    done_at: dict[str, int]  # the count at which each task was last done
    next_due: float = 0
    _tasks: list[tuple[str, int, Callable[[int], object]]] = field(default_factory=list)

    def add(self, name: str, period: int, action: Callable[[int], object]) -> None:
        """`action` gets the multiple of `period` that was reached. A period of 0 is never due."""
        if period:
            self._tasks.append((name, period, action))

    def run(self, count: int, is_last: bool = False) -> None:
        """With `is_last`, each task that has not been done at this very count is due."""
        for name, period, action in self._tasks:
            done_at = self.done_at.get(name, 0)
            if count // period > done_at // period or (is_last and done_at < count):
                action(count - count % period)
                self.done_at[name] = count
        self.next_due = min(((count // p + 1) * p for _, p, _ in self._tasks), default=float("inf"))

    def run_all(self, count: int) -> None:
        """Out of turn, which leaves the schedule as it is."""
        for _, _, action in self._tasks:
            action(count)
