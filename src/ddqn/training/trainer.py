"""The Trainer: it advances the loop until something is due, and tells its callbacks."""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from types import EllipsisType
from typing import Any, Self

from ddqn.agent import schedules
from ddqn.agent.custom_network import OwnNetwork
from ddqn.agent.custom_objective import ObjectiveFunction
from ddqn.digits import number_text
from ddqn.display import SECONDS_BETWEEN_LINES, ProgressReporter, Speedometer, Status, reporter_for
from ddqn.engines import machine
from ddqn.envs import kept_open
from ddqn.envs.interface import WorkerError
from ddqn.envs.names import EnvFunction, resolve
from ddqn.errors import Interrupted, UserError
from ddqn.inference import evaluate
from ddqn.inference.evaluation import Evaluation
from ddqn.inference.policy import Policy, load
from ddqn.settings import Settings, parse_count
from ddqn.storage import folder, layout
from ddqn.storage.checkpoint import Checkpoint, Progress
from ddqn.storage.tables import COLUMNS
from ddqn.training import planning, stopping
from ddqn.training.background import LEAST_THREADS, Background
from ddqn.training.diagnose import diagnose
from ddqn.training.evaluator import Evaluator
from ddqn.training.events import Callback, Event, Kind, StopReason
from ddqn.training.periodic import Periodic
from ddqn.training.progress_rows import ProgressRows
from ddqn.training.run import Run
from ddqn.training.writer import Writer

REFRESH_SECONDS = 0.5
RECENT_EPISODES = 100
NEVER = 2**62


class Trainer:
    """A run that you advance in pieces. It takes `train`'s arguments, and without `out` it writes
    nothing. Leaving its `with` block, or `close`, saves as the end of `train` does."""

    run: Run | None = None  # once it is closed, if it has a folder
    stop_reason: StopReason | None = None

    _stack: ExitStack
    _reporter: ProgressReporter
    _writer: Writer | None
    _signals: stopping.StopRequest
    _goal: int  # the step at which `advance` returns
    _callback_error: Exception | None = None
    _is_open, _is_working, _is_saved = True, False, False
    _is_whole = True  # no failure has left the loop in the middle of a step

    def __init__(
        self,
        env: str | EnvFunction,
        *,
        preset: str | None = None,
        config: str | os.PathLike | None = None,
        out: str | os.PathLike | EllipsisType | None = None,  # ... is a new folder in runs/
        init_from: str | os.PathLike | None = None,
        eval_env: str | EnvFunction | None = None,
        network: OwnNetwork | None = None,
        objective: ObjectiveFunction | None = None,
        callback: Callback | None = None,
        progress: bool | ProgressReporter = True,
        **changes: Any,
    ) -> None:
        with self._opening(callback, progress) as stack:
            stack.enter_context(kept_open(source := resolve(env)))
            eval_source = None if eval_env is None else resolve(eval_env)
            self._plan = planning.new_run(
                source, eval_source, preset, config, init_from, network, objective, changes
            )
            path = None if out is None or out is ... else Path(out).expanduser()
            if path:
                folder.check_free(path, self._plan.blueprint)
            summary = self._open_loop(stack)
            self._loop.start()
            if path := folder.make_new(self._plan.source.name) if out is ... else path:
                stack.enter_context(folder.locked(path))
                folder.check_free(path, self._plan.blueprint)  # another process may be quicker
            self._reporter.say(f"{summary}, into {path}" if path else summary)
            self._begin(stack, path, Progress(), {})

    @classmethod
    def resume(
        cls,
        run: str | os.PathLike,
        *,
        env: str | EnvFunction | None = None,
        eval_env: str | EnvFunction | None = None,
        network: OwnNetwork | None = None,
        objective: ObjectiveFunction | None = None,
        callback: Callback | None = None,
        progress: bool | ProgressReporter = True,
        **changes: Any,
    ) -> Self:
        """From a run's last checkpoint. It takes `ddqn.resume`'s arguments."""
        self, path = cls.__new__(cls), Path(run).expanduser()
        if not (path / layout.STATE).exists():
            raise UserError(f"{path} holds no checkpoint. Give the folder that ddqn train made.")
        with self._opening(callback, progress) as stack:
            stack.enter_context(folder.locked(path))
            saved = Checkpoint.read(path)
            self._plan = planning.resumed_run(
                path, saved, env, eval_env, network, objective, changes
            )
            summary = self._open_loop(stack)
            self._reporter.say(f"{summary}, from step {saved.progress.step:,} in {path}")
            saved.restore_replay(self._loop.replay)
            with saved.blamed():
                steps = sum(len(past["actions"]) for past in saved.state["envs"])
                diverged = self._loop.load_state_dict(
                    saved.state, _replaying(self._reporter, steps)
                )
            if diverged:
                self._reporter.say(
                    f"{len(diverged)} of {self.settings.num_envs} envs could not be replayed: the "
                    "same seed and actions led elsewhere. Each starts a new episode; nothing else "
                    "is lost."
                )
            if not saved.is_ended_under(self.settings):
                saved.progress.reached_score = False
            self._begin(stack, path, saved.progress, saved.state.get("unfinished", {}))
        return self

    @property
    def settings(self) -> Settings:
        return self._plan.blueprint.settings

    @property
    def step(self) -> int:
        return self._progress.step

    @property
    def policy(self) -> Policy:
        """A copy of the agent as it is now."""
        return Policy(self._plan.blueprint, self._loop.learner.engine.network(), self.step)

    def advance(self, steps: int | None = None) -> None:
        """Take so many more steps, or all that are left. It returns early once there is a
        `stop_reason`. The envs step together, so it may run up to `num_envs` - 1 steps ahead."""
        if not (self._is_open and self._is_whole) or self._is_working:
            raise UserError("This Trainer is closed, has failed, or is already advancing.")
        try:
            if (more := self.settings.steps if steps is None else parse_count(steps)) < 0:
                raise ValueError("should not be negative")
        except ValueError as error:
            raise UserError(f"advance cannot take {steps!r} steps: it {error}.") from None
        self._goal = min(self._goal + more, self.settings.steps)
        with self._working():
            self._do_what_was_cut_short()
            self._do_what_is_due()
            while self.step < self._goal and not self.stop_reason:
                self._round()
            self._background.wait_for_all()
        if self.step == self.settings.steps:
            self.stop_reason = self.stop_reason or "steps"

    def evaluate(self, **options: Any) -> Evaluation:
        """The agent as it is now, with `ddqn.evaluate`'s options. It changes nothing learned."""
        with self._loop.lending_envs() if self._is_open else ExitStack():
            source = self._plan.eval_source or self._plan.source
            env = source if self._is_open else source.given  # its workers have ended
            return evaluate.evaluate(self.policy, **{"env": env, **options})

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that decides what is learned from here on, except replay's entries."""
        return {"step": self.step, **self._loop.state_dict()}

    def close(self) -> None:
        """Save, score the best model, and set `run`."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if not self._is_open:
            return
        with self._stack:
            try:
                if self._writer and self._is_whole and not (kind and self._is_saved):
                    with self._working():
                        if self.step < self.settings.steps:  # the last step has had one
                            self._checkpoint()
                        if kind is None:
                            self._finish(self._writer)
            finally:
                self._is_open = False

    @contextmanager
    def _opening(
        self, callback: Callback | None, progress: bool | ProgressReporter
    ) -> Iterator[ExitStack]:
        if not (callback is None or callable(callback)):
            raise UserError(f"callback must be a function that takes an event; got {callback!r}.")
        self._callback = callback
        with machine.borrowed_torch(), ExitStack() as stack:
            self._reporter = stack.enter_context(closing(reporter_for(progress)))
            yield stack
            self._stack = stack.pop_all()

    def _open_loop(self, stack: ExitStack) -> str:
        self._plan = plan = self._plan.with_workers(stack)
        self._loop, summary = plan.open_loop(stack)
        for source in (plan.source, plan.eval_source):
            if source and source.workers:  # Ctrl-C need not wait for an env that hangs
                source.workers.check_stop = lambda: (
                    self._signals.check() if self._is_working else None
                )
        return summary

    def _open_background(self, stack: ExitStack, has_folder: bool) -> Background:
        """Only games: the user's code stays in this process. An evaluation that may stop the run
        must be over before the next step."""
        plan, settings = self._plan, self.settings
        is_free = plan.source.game and not (plan.network or plan.eval_source)
        may_stop = self._callback or settings.stop_at_score is not None
        wanted = {"graphs": settings.plot_every, "recording": settings.record_every}
        wanted["evaluation"] = settings.eval_episodes and settings.eval_period and not may_stop
        has_room = has_folder and self._loop.pool.threads >= LEAST_THREADS
        kinds = [kind for kind in wanted if wanted[kind] and is_free and has_room]
        return stack.enter_context(closing(Background(kinds, self._check_stop)))

    def _begin(
        self, stack: ExitStack, path: Path | None, progress: Progress, unfinished: dict[str, Any]
    ) -> None:
        self._background = self._open_background(stack, path is not None)
        self._background.unfinished = unfinished
        source = self._plan.eval_source or self._plan.source
        self._evaluator = Evaluator(
            source, self._loop, self._background, self._check_stop, self._evaluated
        )
        self._progress, self._goal, settings = progress, progress.step, self.settings
        self._step_under_way, self._speed = progress.step, Speedometer()
        self._rows = ProgressRows(self._loop, progress)
        self.stop_reason = "score" if progress.reached_score else None
        self._by_step, self._by_episode = Periodic(progress.done_at), Periodic(progress.done_at)
        self._by_step.add("progress", settings.log_period, self._log_progress)
        if settings.eval_episodes:
            period = settings.eval_period or NEVER
            self._by_step.add("evaluation", period, lambda _: self._evaluator.start(self.policy))
        parts = self._plan, self._loop, progress, self._reporter, self._background
        self._writer = Writer(path, *parts) if path else None
        if writer := self._writer:
            self._by_step.add("checkpoint", settings.checkpoint_period, self._checkpoint_in_turn)
            self._by_episode.add("model", settings.save_every, writer.keep_model)
            self._by_episode.add("graphs", settings.plot_every, writer.plot)
            self._by_episode.add("recording", settings.record_every, writer.record)
            with self._working():
                writer.begin()

    @contextmanager
    def _working(self) -> Iterator[None]:
        """Signals and a callback's error save the run. Other failures say what is intact."""
        writer, threads = (
            self._writer,
            machine.torch_threads(self._loop.learner.engine, self._loop.pool),
        )
        self._is_working, self._is_whole, self._is_saved = True, False, False
        self._started = time.monotonic() - self._progress.seconds
        self._next_refresh = time.monotonic() + REFRESH_SECONDS
        try:
            with machine.borrowed_torch(threads), stopping.listening() as self._signals:
                try:
                    yield
                    self._signals.check()
                except WorkerError:
                    self._checkpoint()
                    raise
                except Interrupted:
                    self._checkpoint()
                    self._is_whole = self._is_saved = True
                    self._goal = self.step
                    saved = writer and f"Saved at step {self.step:,}. Go on with: "
                    message = f"{saved}{writer.resume_command}" if writer else "Stopped."
                    raise Interrupted(message, self._signals.signal) from None
        except (UserError, OSError) as error:
            cause = str(error)
            if isinstance(error, OSError) and writer:
                cause = f"Cannot write to {error.filename or writer.path}: {error.strerror}."
            intact = writer.note_failure(self._step_under_way, cause) if writer else ""
            raise UserError(f"Stopped at step {self._step_under_way:,}. {cause}{intact}") from error
        finally:
            self._is_working = False
        self._is_whole = True
        self._tick()
        raised, self._callback_error = self._callback_error, None
        if raised:
            raise raised

    def _round(self) -> None:
        progress = self._progress
        self._step_under_way = progress.step + self._loop.settings.num_envs
        ended = self._loop.round()
        progress.step = self._step_under_way
        for score, length, info in ended:
            progress.episodes += 1
            progress.recent_scores = [*progress.recent_scores[1 - RECENT_EPISODES :], score]
            row: dict[str, float] = {"step": self.step, "episode": progress.episodes}
            row |= {"score": score, "length": length}
            self._emit("episode", **row | {"info_" * (k in row) + k: v for k, v in info.items()})
        if ended or progress.step >= min(self._by_step.next_due, self._goal):
            self._do_what_is_due()
        if time.monotonic() >= self._next_refresh:
            self._refresh()
        self._signals.check()

    def _do_what_was_cut_short(self) -> None:
        """By an interrupt, or by whatever came before a resume."""
        for kind, task in self._background.cut_short.items():
            assert self._writer
            policy = Policy(self._plan.blueprint, self.policy.network, task["step"])
            policy.network.load_state_dict(task["weights"])
            if kind == "evaluation":
                self._evaluator.start(policy)
            else:
                self._writer.record(task["number"], policy)

    def _do_what_is_due(self) -> None:
        is_last = self.step == self.settings.steps
        if is_last or self.step >= self._by_step.next_due:
            self._by_step.run(self.step, is_last)
        if self._progress.episodes >= self._by_episode.next_due:
            self._by_episode.run(self._progress.episodes)

    def _emit(self, kind: Kind, /, **values: Any) -> None:
        values = {"step": self.step, **values}
        event = Event(kind, values["step"], values, self)
        if self._writer:
            self._writer(event)
        if self._callback and not self._callback_error:
            try:
                self._callback(event)
            except Exception as error:  # it is raised once this step is complete, and so savable
                self._callback_error, self._goal = error, self.step

    def _check_stop(self) -> None:
        self._signals.check()

    def _tick(self) -> float:
        self._progress.seconds = time.monotonic() - self._started
        return self._progress.seconds

    def _checkpoint_in_turn(self, _: int) -> None:
        if self.step == self.settings.steps:
            self._background.wait("evaluation", "recording")
        self._checkpoint()

    def _checkpoint(self) -> None:
        if self._writer:
            self._tick()
            self._writer.checkpoint()

    def _refresh(self) -> None:
        self._next_refresh, settings = time.monotonic() + REFRESH_SECONDS, self.settings
        rate = self._speed.steps_per_second(self._tick(), self.step)
        epsilon, score = schedules.epsilon(settings, self.step), self._rows.recent_score
        self._reporter.show(Status(self.step, settings.steps, rate, epsilon, score))
        self._background.poll()
        if self._writer:
            self._writer.refresh()

    def _log_progress(self, _: int) -> None:
        self._emit("progress", **self._rows.next(self._tick()))

    def _evaluated(self, policy: Policy, result: Evaluation, has_reached_score: bool) -> None:
        if has_reached_score:
            self._progress.reached_score, self.stop_reason = True, "score"
        bias = result.value_bias
        self._reporter.say(
            f"Step {policy.step:,}: evaluation {result.score_in_words()}, value bias "
            f"{'not measurable' if bias is None else number_text(bias, 2, signed=True)}"
        )
        if self._writer:
            is_auto = self.settings.eval_episodes == "auto"  # a number keeps the highest, exactly
            error = result.score_std / math.sqrt(result.episodes) if is_auto else 0.0
            self._writer.keep_if_best(policy, error, anyway=self._progress.reached_score)
        row = result.as_dict() | {"step": policy.step}
        self._emit(
            "evaluation", **{n: row[n] for n in COLUMNS[layout.EVALUATIONS].split(",") if n in row}
        )

    def _finish(self, writer: Writer) -> None:
        self._do_what_was_cut_short()
        self._background.wait("evaluation")
        self._refresh()
        self._by_episode.run_all(self._progress.episodes)
        writer.keep_if_best(self.policy)  # if none has been evaluated
        best = load(writer.path, self._plan.network)
        # The score that made it the best was partly luck, so it plays again.
        evaluation = self._evaluator.score(best, "final") if self.settings.eval_episodes else None
        plan, source = self._plan, self._evaluator.source
        diagnosis = diagnose(self._loop, writer.path, best, evaluation, source, self._check_stop)
        self._background.wait_for_all()
        self._check_stop()
        outcome = self.step, round(self._tick(), 3), best.step, evaluation
        reason = self.stop_reason or "steps"
        self.run = Run(writer.path, *outcome, plan.blueprint, plan.network, reason, diagnosis)
        self.run.write()


def _replaying(reporter: ProgressReporter, steps: int) -> Callable[[int], None]:
    """Takes the steps that a resume has played again, and says so if that is not soon over."""
    done, next_line = 0, time.monotonic() + 2 * REFRESH_SECONDS

    def played(more: int) -> None:
        nonlocal done, next_line
        done += more
        if time.monotonic() >= next_line:
            next_line = time.monotonic() + SECONDS_BETWEEN_LINES / 2
            reporter.say(f"Playing the episodes under way again: {done:,} of {steps:,} steps")

    return played
