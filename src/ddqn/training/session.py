"""All that happens around the loop: logs, evaluations, models, graphs, GIFs and checkpoints.

None of it touches what is learned. Each chore is due by counts that the checkpoint keeps, so one
that was cut short is done again after a resume.
"""

import json
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from ddqn import seeds
from ddqn.agent import schedules
from ddqn.agent.learner import Learner
from ddqn.agent.networks import OwnNetwork
from ddqn.display import ProgressReporter, Status, score_text
from ddqn.engines.threads import ThreadPool
from ddqn.envs.interface import Envs
from ddqn.envs.names import Source
from ddqn.errors import Interrupted, UserError
from ddqn.files import write_whole
from ddqn.inference import evaluate
from ddqn.inference.policy import Policy, load
from ddqn.recording import record
from ddqn.storage import archive, checkpoint, folder
from ddqn.storage.blueprint import Blueprint
from ddqn.storage.logs import Logs
from ddqn.training import loop
from ddqn.training.stopping import StopRequest

CHECKPOINT_SECONDS = 300
REFRESH_SECONDS = 0.5
RECENT_EPISODES = 100
RATE_WINDOW = 60  # refreshes over which the shown speed is averaged


@dataclass
class Session:
    folder: Path
    blueprint: Blueprint
    source: Source
    own_network: OwnNetwork | None
    envs: Envs
    learner: Learner
    workers: ThreadPool
    progress: checkpoint.Progress
    reporter: ProgressReporter

    def __post_init__(self) -> None:
        self.settings = self.blueprint.settings
        self._models = self.folder / "models"
        self._recent = deque(self.progress.recent_scores, maxlen=RECENT_EPISODES)
        self._can_record = True
        self._saved_step = self._step_under_way = self.progress.step

    def run(self, stop: StopRequest) -> None:
        self._stop, progress = stop, self.progress
        self._started = time.monotonic() - progress.seconds
        self._next_refresh, self._next_step = time.monotonic() + REFRESH_SECONDS, 0
        self._marks = deque([(time.monotonic(), progress.step)], maxlen=RATE_WINDOW)
        resume = self.blueprint.command("resume", self.folder)
        try:
            self._begin()
            try:
                self._train()
                self._finish()
            except Interrupted:
                self._checkpoint()
                message = f"Saved at step {progress.step:,}. Go on with: {resume}"
                raise Interrupted(message, stop.signal) from None
        except (UserError, OSError) as error:
            cause = str(error)
            if isinstance(error, OSError):
                cause = f"Cannot write to {error.filename or self.folder}: {error.strerror}."
            if (self.folder / checkpoint.STATE).exists():
                cause += f" The checkpoint at step {self._saved_step:,} is intact: {resume}"
            raise UserError(f"Stopped at step {self._step_under_way:,}. {cause}") from error

    def _begin(self) -> None:
        """In this order, a crash leaves a run to resume, with result.json only if it is finished
        and with a config.toml that is at least as new as the checkpoint."""
        is_new = not (self.folder / checkpoint.STATE).exists()
        if is_new:
            checkpoint.save(self.folder, self.blueprint, self.progress, self.learner, self.envs)
        (self.folder / "result.json").unlink(missing_ok=True)
        if not self.settings.eval_episodes:  # it is the last model, and about to fall behind
            (self._models / "best.safetensors").unlink(missing_ok=True)
        folder.sweep(self.folder)
        self._logs = Logs(self.folder, self.progress.log_sizes)
        for name in self._logs.missing_rows:
            self.reporter.say(f"Rows were removed from {self.folder / name}. New ones follow.")
        self._logs.flush()
        folder.describe(self.folder, self.blueprint)
        self._next_checkpoint = time.monotonic() + CHECKPOINT_SECONDS
        if not is_new:
            self._checkpoint()

    def _train(self) -> None:
        progress = self.progress
        self._step_chores()
        self._episode_chores()
        self._step_under_way = progress.step + self.settings.num_envs
        for step, taken in loop.rounds(self.envs, self.learner, self.workers):
            progress.step, finished = step, progress.tally.add(taken)
            for score, length in finished:
                progress.episodes += 1
                self._recent.append(score)
                self._logs.episode(progress.step, progress.episodes, score, length)
            if progress.step >= self._next_step:
                self._step_chores()
            if finished:
                self._episode_chores()
            if time.monotonic() >= self._next_refresh:
                self._refresh()
            self._stop.check()
            self._step_under_way = step + self.settings.num_envs
        self._step_under_way = progress.step

    def _step_chores(self) -> None:
        settings, step = self.settings, self.progress.step
        chores = [("progress", self._log_progress, settings.log_period)]
        if settings.eval_episodes:
            chores.append(("evaluation", self._evaluate, settings.eval_period or 2**62))
        chores.append(("checkpoint", self._checkpoint, settings.checkpoint_period))
        for name, chore, period in chores:
            done_at = self.progress.done_at.get(name, 0)
            if step // period > done_at // period or done_at < step == settings.steps:
                chore()
                self.progress.done_at[name] = step
        self._next_step = min(
            settings.steps, *((step // period + 1) * period for *_, period in chores)
        )

    def _episode_chores(self, at_end: bool = False) -> None:
        settings, episodes, done_at = self.settings, self.progress.episodes, self.progress.done_at
        for name, chore, every in (
            ("model", self._keep_model, settings.save_every),
            ("graphs", self._plot, settings.plot_every),
            ("recording", self._record, settings.record_every),
        ):
            if every and at_end:
                chore(episodes)
            elif every and episodes // every > done_at.get(name, 0) // every:
                chore(episodes - episodes % every)
                done_at[name] = episodes

    def _refresh(self) -> None:
        now, step = time.monotonic(), self.progress.step
        self._next_refresh = now + REFRESH_SECONDS
        self._marks.append((now, step))
        rate = (step - self._marks[0][1]) / max(now - self._marks[0][0], 1e-9)
        epsilon = schedules.epsilon(self.settings, step)
        self._logs.flush()
        self.reporter.show(Status(step, self.settings.steps, rate, epsilon, self._recent_score()))
        if now >= self._next_checkpoint:
            self._checkpoint()

    def _log_progress(self) -> None:
        progress, learner = self.progress, self.learner
        now = {
            "step": progress.step,
            "updates": learner.updates,
            "loss_sum": learner.loss_sum,
            "seconds": time.monotonic() - self._started,
        }
        since = {name: value - progress.last_row.get(name, 0) for name, value in now.items()}
        row = {
            "target_copies": learner.target_copies,
            "epsilon": schedules.epsilon(self.settings, progress.step),
            "loss": since["loss_sum"] / since["updates"] if since["updates"] else None,
            "recent_score": self._recent_score(),
            "steps_per_second": round(since["step"] / max(since["seconds"], 1e-9), 1),
            "seconds": round(now["seconds"], 3),
        }
        self._logs.row("progress", now | row)
        progress.last_row = now

    def _evaluate(self) -> None:
        policy, best = self._policy(), self._models / "best.safetensors"
        result = self._score(policy, "evaluation", policy.step)
        # The file, not the checkpoint, knows the score to beat: it may be the newer of the two.
        to_beat = archive.read(best, "model")[0]["score"] if best.exists() else None
        if to_beat is None or result.score_mean >= to_beat:
            policy.score = result.score_mean
            policy.save(best)
        self._logs.row("evaluations", {"step": policy.step, **result.as_dict()})
        bias = "not measurable" if result.value_bias is None else f"{result.value_bias:+.2f}"
        self.reporter.say(
            f"Step {policy.step:,}: evaluation {score_text(result.score_mean)}, value bias {bias}"
        )

    def _checkpoint(self) -> None:
        progress = self.progress
        progress.log_sizes = self._logs.flush(to_disk=True)
        progress.seconds, progress.recent_scores = time.monotonic() - self._started, [*self._recent]
        weights = checkpoint.save(self.folder, self.blueprint, progress, self.learner, self.envs)
        self._saved_step = progress.step
        Policy(self.blueprint, weights.online, progress.step).save(
            self._models / "last.safetensors"
        )
        self._next_checkpoint = time.monotonic() + CHECKPOINT_SECONDS

    def _keep_model(self, episode: int) -> None:
        self._policy().save(self._models / f"episode_{episode}.safetensors")

    def _plot(self, episode: int) -> None:
        from ddqn.pages.plots import plot_run  # matplotlib takes half a second to import

        self._logs.flush()
        plot_run(self.folder)

    def _record(self, episode: int) -> None:
        if not self._can_record:
            return
        out = self.folder / "recordings" / f"episode_{episode}.gif"
        seed = seeds.derive(self.settings.seed, "recording", episode)
        try:
            record.write_episode(
                self._policy(), self.source, self.settings, seed, out, False, self._stop.check
            )
        except UserError as error:
            self._can_record = False
            self.reporter.say(f"Training goes on without recordings. {error}")

    def _finish(self) -> None:
        self._refresh()
        self._episode_chores(at_end=True)
        best = self._models / "best.safetensors"
        if not best.exists():
            self._policy().save(best)
        policy = load(best, self.own_network)
        # The score that made it the best was partly luck, so it plays again.
        evaluation = self._score(policy, "final").as_dict() if self.settings.eval_episodes else None
        self._stop.check()  # or a Ctrl-C since the last step would never reach the caller
        result = {
            "step": self.progress.step,
            "seconds": round(time.monotonic() - self._started, 3),
            "best_step": policy.step,
            "evaluation": evaluation,
        }
        write_whole(self.folder / "result.json", json.dumps(result) + "\n")

    def _policy(self) -> Policy:
        return Policy(self.blueprint, self.learner.engine.network(), self.progress.step)

    def _score(self, policy: Policy, purpose: str, *numbers: int) -> evaluate.Evaluation:
        seed = seeds.derive(self.settings.seed, purpose, *numbers)
        return evaluate.score(
            policy, self.source, self.settings, seed, self.workers, self._stop.check
        )

    def _recent_score(self) -> float | None:
        return fmean(self._recent) if self._recent else None
