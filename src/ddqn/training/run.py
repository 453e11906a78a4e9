"""What a run has come to, which result.json holds."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ddqn.agent.custom_network import OwnNetwork
from ddqn.files import write_whole
from ddqn.inference.evaluation import Evaluation
from ddqn.inference.policy import Policy, load
from ddqn.settings import Settings
from ddqn.storage import archive, layout
from ddqn.storage.blueprint import Blueprint
from ddqn.storage.diagnosis import Diagnosis
from ddqn.training.events import StopReason

_STOPPED = {"steps": "", "score": ", and it reached stop_at_score", "callback": ", until stopped"}


@dataclass(frozen=True)
class Run:
    """A run that has ended. It can stand wherever its folder's path can."""

    folder: Path
    step: int
    seconds: float
    best_step: int
    evaluation: Evaluation | None  # of the best model, on fresh episodes
    blueprint: Blueprint = field(repr=False)
    own_network: OwnNetwork | None = field(repr=False)
    stop_reason: StopReason = "steps"
    diagnosis: Diagnosis | None = None  # against random play

    @classmethod
    def read(cls, folder: Path, blueprint: Blueprint, own_network: OwnNetwork | None) -> Run:
        with archive.refusing(folder / layout.RESULT, "result"):
            result = json.loads((folder / layout.RESULT).read_bytes())
            result["evaluation"] = result["evaluation"] and Evaluation(**result["evaluation"])
            if result.get("diagnosis"):
                result["diagnosis"] = Diagnosis.model_validate(result["diagnosis"])
            return cls(folder, **result, blueprint=blueprint, own_network=own_network)

    def write(self) -> None:
        result = {n: getattr(self, n) for n in ("step", "seconds", "stop_reason", "best_step")}
        result["evaluation"] = self.evaluation and self.evaluation.as_dict()
        result["diagnosis"] = self.diagnosis and self.diagnosis.model_dump()
        write_whole(self.folder / layout.RESULT, json.dumps(result) + "\n")

    @property
    def settings(self) -> Settings:
        return self.blueprint.settings

    @cached_property
    def policy(self) -> Policy:
        """The best model."""
        return load(self.folder, self.own_network)

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        lines = [
            f"Trained {self.blueprint.env} for {self.step:,} steps in {self.seconds:,.1f} s"
            f"{_STOPPED[self.stop_reason]}."
        ]
        if self.evaluation:
            lines += [f"The best model, from step {self.best_step:,}, on fresh episodes:"]
            lines += [f"  {line}" for line in str(self.evaluation).splitlines()]
        lines += self.diagnosis.lines() if self.diagnosis else []
        found = [
            f"{name}/"
            for name in (layout.MODELS, layout.GRAPHS, layout.RECORDINGS)
            if any(self.folder.glob(f"{name}/*"))
        ]
        lines.append(f"In {self.folder}: {', '.join(found)}, CSV logs and {layout.TENSORBOARD}/")
        lines.append(f"Score it again with: {self.blueprint.command('evaluate', self.folder)}")
        return "\n".join(lines)
