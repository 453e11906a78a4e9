"""Progress on standard error: a live bar in a terminal or notebook, plain lines elsewhere."""

import time
from collections import deque
from datetime import timedelta
from html import escape
from typing import Any, NamedTuple, Protocol

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from ddqn.digits import number_text
from ddqn.errors import UserError

SECONDS_BETWEEN_LINES = 10


class Status(NamedTuple):
    step: int
    steps: int
    steps_per_second: float
    epsilon: float
    recent_score: float | None

    @property
    def pace(self) -> str:
        rate = self.steps_per_second
        done = f"{self.step:,}/{self.steps:,} steps"
        if not rate:
            return done
        left = timedelta(seconds=round((self.steps - self.step) / rate))
        return f"{done}  {rate:,.0f}/s  {left} left"

    def __str__(self) -> str:
        score = "-" if self.recent_score is None else number_text(self.recent_score)
        return f"{self.pace}  epsilon {self.epsilon:.2f}  score {score}"


class Speedometer:
    """Steps a second over the last fifth of the time, which takes in evaluations and GIFs."""

    def __init__(self) -> None:
        self._marks: deque[tuple[float, int]] = deque()
        self._first: float | None = None

    def steps_per_second(self, seconds: float, step: int) -> float:
        """0 at the first call: the time before it went to starting up."""
        self._first = seconds if self._first is None else self._first
        self._marks.append((seconds, step))
        window = max((seconds - self._first) / 5, 10)
        while len(self._marks) > 2 and self._marks[1][0] < seconds - window:
            self._marks.popleft()
        return (step - self._marks[0][1]) / max(seconds - self._marks[0][0], 1e-9)


class ProgressReporter(Protocol):
    def say(self, message: str) -> None: ...

    def show(self, status: Status) -> None: ...

    def close(self) -> None: ...


class Silence:
    def say(self, message: str) -> None: ...

    def show(self, status: Status) -> None: ...

    def close(self) -> None: ...


class _Console(Console):
    """A closed terminal or pipe silences it. An error here would cost a run its last save."""

    def on_broken_pipe(self) -> None:
        self.quiet = True

    def __exit__(self, *error: Any) -> None:  # rich writes as it leaves a block on the console
        try:
            super().__exit__(*error)
        except OSError:
            self.quiet = True


class Display:
    def __init__(self) -> None:
        self._console = _Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._bar: Progress | None = None
        self._output: Any = None  # a notebook's
        self._next_line, self._shown_step = 0.0, 0

    def say(self, message: str) -> None:
        self._console.print(message, soft_wrap=True)

    def show(self, status: Status) -> None:
        if self._console.is_jupyter:
            self._show_in_notebook(status)
        elif self._console.is_interactive:
            self._show_bar(status)
        elif time.monotonic() >= self._next_line or self._shown_step < status.step == status.steps:
            self._next_line, self._shown_step = (
                time.monotonic() + SECONDS_BETWEEN_LINES,
                status.step,
            )
            self.say(str(status))

    def close(self) -> None:
        if self._bar:
            self._bar.stop()

    def _show_in_notebook(self, status: Status) -> None:
        """Rich's live bar would need ipywidgets, which many kernels lack."""
        from IPython.display import DisplayHandle

        bar = f'<progress value="{status.step}" max="{status.steps}"></progress>'
        views = {
            "text/html": f"{bar} <code>{escape(str(status))}</code>",
            "text/plain": str(status),
        }
        if self._output is None:
            self._output = DisplayHandle()
            self._output.display(views, raw=True)
        else:
            self._output.update(views, raw=True)

    def _show_bar(self, status: Status) -> None:
        if self._bar is None:
            columns = BarColumn(bar_width=None), TextColumn("{task.description}", markup=False)
            self._bar = Progress(
                *columns, console=self._console, auto_refresh=False, redirect_stdout=False
            )
            self._task = self._bar.add_task("", total=status.steps)
            self._bar.start()
        self._bar.update(self._task, completed=status.step, description=str(status), refresh=True)


def reporter_for(progress: bool | ProgressReporter) -> ProgressReporter:
    if not (progress in (None, False, True) or hasattr(progress, "say")):
        raise UserError(
            f"progress is True or False; got {progress!r}. To follow a run from a function of "
            "your own, give it as callback."
        )
    return Display() if progress is True else progress or Silence()
