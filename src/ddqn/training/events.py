"""What callbacks are told."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from ddqn.training.trainer import Trainer

type Kind = Literal["episode", "evaluation", "progress"]
type StopReason = Literal["steps", "score", "callback"]


@dataclass(frozen=True)
class Event:
    kind: Kind
    step: int
    values: dict[str, Any]  # the row of that kind's CSV file
    trainer: Trainer = field(repr=False)

    def stop(self) -> None:
        """End the run after this step, saved and resumable."""
        self.trainer.stop_reason = self.trainer.stop_reason or "callback"


type Callback = Callable[[Event], object]
