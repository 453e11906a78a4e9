"""All that a run writes as it goes: logs, models, graphs, GIFs and checkpoints."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from ddqn import files, seeds
from ddqn.display import ProgressReporter
from ddqn.envs.names import Source
from ddqn.errors import UserError
from ddqn.inference.policy import Policy
from ddqn.recording import record
from ddqn.storage import archive, checkpoint, folder, layout
from ddqn.storage.logs import Logs
from ddqn.training.background import Background, Task, snapshot
from ddqn.training.events import Event
from ddqn.training.loop import Loop
from ddqn.training.planning import Plan

CHECKPOINT_SECONDS = 300
TIE = 2 * math.sqrt(2)  # in standard errors of one score: two of a difference
DIAGNOSTICS_SECONDS = 30  # between their graphs, whose many panels are slow to draw


class Writer:
    """As a callback, it writes each event's row."""

    def __init__(
        self,
        path: Path,
        plan: Plan,
        loop: Loop,
        progress: checkpoint.Progress,
        reporter: ProgressReporter,
        background: Background,
    ) -> None:
        self.path, self._plan, self._blueprint, self._loop = path, plan, plan.blueprint, loop
        self._progress, self._reporter, self._background = progress, reporter, background
        self._best, self._saved_step = path / layout.BEST_MODEL, progress.step
        self._can_record = True
        self._next_diagnostics = time.monotonic() + DIAGNOSTICS_SECONDS
        self._logs: Logs

    def begin(self) -> None:
        """In this order, a crash leaves a run to resume, with result.json only if it has ended
        and with a config.toml that is at least as new as the checkpoint."""
        if is_new := not (self.path / layout.STATE).exists():
            self._save_state()
        self._highest()  # a damaged file is refused now, before any work
        files.remove(self.path / layout.RESULT)
        if not self._blueprint.settings.eval_episodes:  # it is the last model, soon outdated
            files.remove(self._best)
        folder.sweep(self.path)
        self._logs = Logs(self.path, self._progress.log_sizes, step=self._progress.step)
        for name in self._logs.missing_rows:
            self._reporter.say(f"Rows were removed from {self.path / name}. New ones follow.")
        self._logs.flush()
        folder.describe(self.path, self._blueprint)
        self._next_checkpoint = time.monotonic() + CHECKPOINT_SECONDS
        if not is_new:
            self.checkpoint()

    def __call__(self, event: Event) -> None:
        if event.kind == "episode":
            self._logs.episode(event.values)
        else:
            self._logs.row("progress" if event.kind == "progress" else "evaluations", event.values)

    def keep_if_best(self, policy: Policy, error: float = 0.0, anyway: bool = False) -> None:
        """`error` is its score's standard error. A score within chance of the highest is a tie, and
        goes to the later model, whose values have had longer to settle."""
        score = -math.inf if policy.score is None else policy.score
        highest, its_error = max(self._highest(), (score, error), key=lambda pair: pair[0])
        # By the smaller error, so that an erratic model never ties with a steady one.
        if anyway or score >= highest - TIE * min(error, its_error):
            known = {} if policy.score is None else {"highest": (highest, its_error)}
            policy.save(self._best, **known)

    def _highest(self) -> tuple[float, float]:
        """So far, and its error. The file knows it, for it may be newer than the checkpoint."""
        try:
            header = archive.read(self._best, "model")[0] if self._best.exists() else {}
        except UserError as error:
            mend = "Delete it and resume: the next model that is evaluated takes its place."
            raise UserError(f"{str(error).rstrip('.')}. {mend}") from error
        score = header.get("score")
        return header.get("highest", (-math.inf if score is None else score, 0.0))

    def refresh(self) -> None:
        self._logs.flush()
        if time.monotonic() >= self._next_checkpoint:
            self.checkpoint()

    def checkpoint(self) -> None:
        self._progress.log_sizes = self._logs.flush(to_disk=True)
        self._save_state()
        self._policy().save(self.path / layout.LAST_MODEL)
        self._next_checkpoint = time.monotonic() + CHECKPOINT_SECONDS

    def keep_model(self, episode: int) -> None:
        self._policy().save(self.path / layout.episode_model(episode))

    def plot(self, episode: int) -> None:
        self._logs.flush()
        # Only a run's end asks out of turn, before a further `plot_every` episodes are over.
        every, before = self._blueprint.settings.plot_every, self._progress.done_at.get("graphs", 0)
        in_full = episode // every == before // every or time.monotonic() >= self._next_diagnostics
        self._background.start("graphs", Task(partial(_plot, self.path, in_full), lambda _: None))
        if in_full:
            self._next_diagnostics = time.monotonic() + DIAGNOSTICS_SECONDS

    def record(self, episode: int, policy: Policy | None = None) -> None:
        def recorded(refusal: str) -> None:
            if refusal:
                self._can_record = False
                self._reporter.say(f"Training goes on without recordings. {refusal}")

        if self._can_record:
            policy = policy or self._policy()
            work = partial(_record, policy, self._plan.source, self.path, episode)
            with self._loop.lending_envs():
                self._background.start("recording", Task(work, recorded, snapshot(episode, policy)))

    def note_failure(self, step: int, cause: str) -> str:
        """Returns what the user should know of what is saved."""
        if not (self.path / layout.STATE).exists():
            return ""
        with suppress(OSError, AttributeError):  # the failure may be the disk's, before any log
            self._logs.flush()
        folder.note_failure(self.path, step, cause)
        return f" The checkpoint at step {self._saved_step:,} is intact: {self.resume_command}"

    @property
    def resume_command(self) -> str:
        return self._blueprint.command("resume", self.path)

    def _save_state(self) -> None:
        state = self._loop.state_dict() | {"unfinished": self._background.unfinished}
        checkpoint.save(self.path, self._blueprint, self._progress, state, self._loop.replay)
        self._saved_step = self._progress.step

    def _policy(self) -> Policy:
        return Policy(self._blueprint, self._loop.learner.engine.network(), self._loop.step)


def _plot(folder: Path, with_diagnostics: bool, check_stop: Callable[[], None]) -> None:
    from ddqn.pages import plots  # matplotlib takes half a second to import

    plots.plot_run(folder)
    if with_diagnostics:
        plots.plot_diagnostics(folder)


def _record(
    policy: Policy, source: Source, folder: Path, episode: int, check_stop: Callable[[], None]
) -> str:
    """Returns why it could not, if so."""
    seed = seeds.derive(policy.settings.seed, "recording", episode)
    out = folder / layout.recording(episode)
    try:
        record.write_episode(policy, source, policy.settings, seed, out, False, check_stop)
    except UserError as error:
        return str(error)
    return ""
