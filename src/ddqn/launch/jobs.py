"""One run to do, and the one function that does it, here or on a cluster."""

import pickle
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ddqn.digits import number_text
from ddqn.display import ProgressReporter
from ddqn.errors import UserError
from ddqn.settings import Settings
from ddqn.storage import layout, metadata

# A worker imports this file before it can shield itself from Ctrl-C, so it has to be quick.
if TYPE_CHECKING:
    from gymnasium.envs.registration import EnvSpec

    from ddqn.agent.custom_network import OwnNetwork
    from ddqn.envs.names import EnvFunction


class Code(NamedTuple):
    """The user's own code. It goes to workers, and is never saved."""

    env: str | EnvFunction
    registration: EnvSpec | None  # what a script registered, a new process does not know
    network: OwnNetwork | None
    objective: object = None


class Needs(NamedTuple):
    """What a job asks of the machine that runs it."""

    memory: int  # bytes, with replay
    replay_bytes: int
    prefers_gpu: bool


@dataclass(frozen=True, eq=False)
class Job:
    name: str
    folder: Path
    settings: Settings
    code: bytes  # left pickled, so that a failure to load it is the job's and not the worker's
    needs: Needs
    callback: Callable[[Any], object] | None = None

    @property
    def is_finished(self) -> bool:
        try:
            return metadata.read_result(self.folder) is not None
        except UserError:  # the job will write it again, or say why it cannot
            return False

    @property
    def can_resume(self) -> bool:
        return (self.folder / layout.STATE).exists()

    def with_threads(self, threads: int) -> Job:
        """With so many threads, unless its settings give a number."""
        threads = self.settings.threads or threads
        return replace(self, settings=self.settings.changed({"threads": threads}))


class Outcome(NamedTuple):
    kind: Literal["finished", "failed", "stopped"]
    message: str = ""
    traceback: str = ""


def run_job(job: Job, reporter: ProgressReporter) -> Outcome:
    import gymnasium as gym

    import ddqn.envs  # it registers envs too, and Gymnasium would warn if that came second
    from ddqn.storage.folder import holds_work

    try:
        env, registration, network, objective = pickle.loads(job.code)
        if registration:
            gym.registry[registration.id] = registration
        settings = job.settings.model_dump()
        given = {"network": network, "objective": objective, "progress": reporter}
        given["callback"] = job.callback
        if job.can_resume and holds_work(job.folder):
            place = {name: settings[name] for name in ("device", "threads", "env_workers")}
            run = ddqn.resume(job.folder, env=env, **given, **place)
        else:
            run = ddqn.train(env, out=job.folder, **given, **settings)
    except KeyboardInterrupt:
        return Outcome("stopped", "Something outside the study stopped its process")
    except (Exception, SystemExit) as error:
        cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        return Outcome("failed", cause, traceback.format_exc())
    early = f", stopped at step {run.step:,}" * (run.stop_reason != "steps")
    score = f", score {number_text(run.evaluation.score_mean)}" if run.evaluation else ""
    return Outcome("finished", f"{run.seconds:,.1f} s{early}{score}")
