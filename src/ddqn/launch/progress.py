"""One display for all of a study's runs."""

import threading
import time
from collections.abc import Sequence

from ddqn.display import ProgressReporter, Status
from ddqn.launch.jobs import Job, Outcome


class StudyStatus(Status):
    """The steps of all runs together."""

    runs = ""

    def __str__(self) -> str:
        return f"{self.runs}  {self.pace}"


class Overview:
    """Any thread may tell it things. Only `refresh` calls the reporter, which so needs no lock."""

    def __init__(self, jobs: Sequence[Job], reporter: ProgressReporter) -> None:
        self._reporter, self._lock = reporter, threading.Lock()
        self._steps = {job: job.settings.steps if job.is_finished else 0 for job in jobs}
        self._total = sum(job.settings.steps for job in jobs)
        self._ended = sum(job.is_finished for job in jobs)
        self._running: set[Job] = set()
        self._resuming: set[Job] = set()  # their first word is of steps taken before now
        self._messages: list[str] = []
        self._trained, self._started = 0, time.monotonic()

    def say(self, message: str) -> None:
        with self._lock:
            self._messages.append(message)

    def begin(self, job: Job) -> None:
        with self._lock:
            self._running.add(job)
            if job.can_resume:
                self._resuming.add(job)

    def advance(self, job: Job, step: int) -> None:
        step = min(step, job.settings.steps)  # a run rounds its steps up
        with self._lock:
            if job not in self._resuming:
                self._trained += step - self._steps[job]
            self._resuming.discard(job)
            self._steps[job] = step

    def end(self, job: Job, outcome: Outcome) -> None:
        if outcome.kind == "finished":
            self.advance(job, job.settings.steps)
        with self._lock:
            self._running.discard(job)
            if outcome.kind != "stopped":
                self._ended += 1
                self._steps[job] = job.settings.steps
            if outcome.message:
                self._messages.append(f"{job.name} {outcome.kind}: {outcome.message}")

    def refresh(self) -> None:
        with self._lock:
            messages, self._messages = self._messages, []
            rate = self._trained / max(time.monotonic() - self._started, 1e-9)
            status = StudyStatus(sum(self._steps.values()), self._total, rate, 0.0, None)
            status.runs = f"{self._ended}/{len(self._steps)} runs, {len(self._running)} going"
            is_over = self._ended == len(self._steps)
        for message in messages:
            self._reporter.say(message)
        if messages or not is_over:
            self._reporter.show(status)
