"""Double DQN that is fast, and shows whether its Q-values can be believed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ddqn.errors import Interrupted, UserError

if TYPE_CHECKING:
    from ddqn.inference.evaluate import evaluate
    from ddqn.inference.evaluation import Evaluation
    from ddqn.inference.export import export
    from ddqn.inference.policy import Policy, load
    from ddqn.inference.q_function import audit
    from ddqn.recording.record import record
    from ddqn.recording.watch import watch
    from ddqn.studies.conduct import Study
    from ddqn.studies.entry import study, tune
    from ddqn.studies.search import Search
    from ddqn.training.events import Event
    from ddqn.training.run import Run
    from ddqn.training.train import resume, train
    from ddqn.training.trainer import Trainer

__all__ = [
    "Evaluation",
    "Event",
    "Interrupted",
    "Policy",
    "Run",
    "Search",
    "Study",
    "Trainer",
    "UserError",
    "audit",
    "evaluate",
    "export",
    "load",
    "record",
    "resume",
    "study",
    "train",
    "tune",
    "watch",
]

# Imported at first use: PyTorch takes a second, and `ddqn --help` must not wait for it.
_HOMES = {
    "inference.evaluate": ("evaluate",),
    "inference.evaluation": ("Evaluation",),
    "inference.export": ("export",),
    "inference.q_function": ("audit",),
    "inference.policy": ("Policy", "load"),
    "recording.record": ("record",),
    "recording.watch": ("watch",),
    "training.events": ("Event",),
    "training.run": ("Run",),
    "training.train": ("resume", "train"),
    "training.trainer": ("Trainer",),
    "studies.conduct": ("Study",),
    "studies.entry": ("study", "tune"),
    "studies.search": ("Search",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"ddqn.{module}"), name)
    raise AttributeError(f"module 'ddqn' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
