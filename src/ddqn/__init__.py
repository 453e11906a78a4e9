"""Double DQN that is fast, and shows whether its Q-values can be believed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ddqn.errors import Interrupted, UserError

if TYPE_CHECKING:
    from ddqn.runs.evaluate import Evaluation, evaluate
    from ddqn.runs.export import export
    from ddqn.runs.policy import Policy, load
    from ddqn.runs.record import record
    from ddqn.runs.train import Run, resume, train
    from ddqn.studies.conduct import Study
    from ddqn.studies.entry import study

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
    "runs.evaluate": ("Evaluation", "evaluate"),
    "runs.export": ("export",),
    "runs.policy": ("Policy", "load"),
    "runs.record": ("record",),
    "runs.train": ("Run", "resume", "train"),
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
