"""Double DQN that is fast, and shows whether its Q-values can be believed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ddqn.errors import Interrupted, UserError

if TYPE_CHECKING:
    from ddqn.inference.evaluate import Evaluation, evaluate
    from ddqn.inference.export import export
    from ddqn.inference.policy import Policy, load
    from ddqn.recording.record import record
    from ddqn.studies.conduct import Study
    from ddqn.studies.entry import study
    from ddqn.training.train import Run, resume, train

__all__ = [
    "Evaluation",
    "Interrupted",
    "Policy",
    "Run",
    "Study",
    "UserError",
    "evaluate",
    "export",
    "load",
    "record",
    "resume",
    "study",
    "train",
]

# Imported at first use: PyTorch takes a second, and `ddqn --help` must not wait for it.
_HOMES = {
    "inference.evaluate": ("Evaluation", "evaluate"),
    "inference.export": ("export",),
    "inference.policy": ("Policy", "load"),
    "recording.record": ("record",),
    "training.train": ("Run", "resume", "train"),
    "studies.conduct": ("Study",),
    "studies.entry": ("study",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"ddqn.{module}"), name)
    raise AttributeError(f"module 'ddqn' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
