"""One run of a study, and the one function that does it, here or on a cluster."""

import pickle
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from ddqn.display import ProgressReporter, score_text
from ddqn.errors import UserError
from ddqn.settings import Settings

# A worker imports this file before it can shield itself from Ctrl-C, so it has to be quick.
if TYPE_CHECKING:
    from gymnasium.envs.registration import EnvSpec

    from ddqn.agent.networks import OwnNetwork
    from ddqn.envs.names import EnvFunction


class Code(NamedTuple):
    """The user's own code. It goes to workers, and is never saved."""

    env: str | EnvFunction
    registration: EnvSpec | None  # what a script registered, a new process does not know
    network: OwnNetwork | None


@dataclass(frozen=True, eq=False)
class Job:
    name: str
    folder: Path
    settings: Settings
    code: bytes  # left pickled, so that a failure to load it is the job's and not the worker's

    @property
    def is_finished(self) -> bool:
        return (self.folder / "result.json").exists()

    @property
    def can_resume(self) -> bool:
        from ddqn.storage.checkpoint import STATE

        return (self.folder / STATE).exists()


class Outcome(NamedTuple):
    kind: Literal["finished", "failed", "stopped"]
    message: str = ""
    traceback: str = ""


def run_job(job: Job, reporter: ProgressReporter) -> Outcome:
    import gymnasium as gym

    import ddqn.envs  # it registers envs too, and Gymnasium would warn if that came second

    try:
        env, registration, network = pickle.loads(job.code)
        if registration:
            gym.registry[registration.id] = registration
        settings = job.settings.model_dump()
        if job.can_resume:
            place = {name: settings[name] for name in ("device", "threads")}
            run = ddqn.resume(job.folder, env=env, network=network, progress=reporter, **place)
        else:
            run = ddqn.train(env, out=job.folder, network=network, progress=reporter, **settings)
    except KeyboardInterrupt:
        return Outcome("stopped", "Something outside the study stopped its process")
    except (Exception, SystemExit) as error:
        cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        return Outcome("failed", cause, traceback.format_exc())
    score = f", score {score_text(run.evaluation.score_mean)}" if run.evaluation else ""
    return Outcome("finished", f"{run.seconds:,.1f} s{score}")
