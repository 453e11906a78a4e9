"""Writing a run's CSV logs and TensorBoard events."""

import codecs
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ddqn import files
from ddqn.errors import UserError
from ddqn.storage import layout
from ddqn.storage.events import EventFile
from ddqn.storage.tables import COLUMNS, Sheet, csv_bytes, merged, read_sheet, read_untouched


class Logs:
    def __init__(self, folder: Path, sizes: Mapping[str, int], *, step: int) -> None:
        """Go on from the checkpoint at `step`, for which `flush` gave `sizes`.

        Rows of later steps are dropped: they will come again.
        """
        self._logs = {name: _Log(folder / name, step) for name in COLUMNS}
        self._events = EventFile(folder / layout.events(0), step)
        self.missing_rows = [n for n, log in self._logs.items() if log.lines < sizes.get(n, 0)]

    def episode(self, step: int, number: int, score: float, length: int) -> None:
        values = {"step": step, "episode": number, "score": score, "length": length}
        self._logs[layout.EPISODES].add(values)

    def row(self, table: str, values: Mapping[str, Any]) -> None:
        """Add to `progress` or `evaluations`, and to TensorBoard. None leaves a cell empty."""
        log = self._logs[f"{table}.csv"]
        if values["step"] != log.resumed_after:  # a crash can part a row from its checkpoint
            log.add(values)
        self._events.add(table, values["step"], {n: values.get(n) for n in log.columns[1:]})

    def flush(self, to_disk: bool = False) -> dict[str, int]:
        """Write whole rows, so that the files can be read at any time. Returns their lines."""
        for log in self._logs.values():
            log.flush(to_disk)
        self._events.flush(to_disk)
        return {name: log.lines for name, log in self._logs.items()}


class _Log:
    """One CSV file, which its user may save again or, on Windows, lock by looking at it.

    Rows are appended only to a file that is as this class left it. Any other is first read, and
    put in order with the user's columns last. While that cannot be done, rows go to a file beside.
    """

    def __init__(self, path: Path, step: int) -> None:
        self.columns, self._path = COLUMNS[path.name].split(","), path
        self._beside = path.with_name(layout.pending(path.name))
        self._waiting: list[list[str]] = []
        self._stamp: tuple[int, int] | None = None
        self._width = len(self.columns)
        self._cut_at: int | None = step  # until the file has been cut

        if (rows := read_untouched(path)) is not None and rows[-1, 0] <= step:
            steps, self._stamp, self._cut_at = rows[:, 0], _stamp(path), None
        else:
            beside = _until(step, read_sheet(self._beside, self.columns)).with_columns(self.columns)
            steps = merged(_until(step, read_sheet(path)), beside, self.columns).numbers("step")
            if self._beside.exists():
                files.write_whole(self._beside, csv_bytes([beside.header, *beside.rows]))
        self.lines = 1 + len(steps)
        self.resumed_after = step if step in steps else None

    def add(self, values: Mapping[str, Any]) -> None:
        self._waiting.append([_cell(values.get(name)) for name in self.columns])
        self.lines += 1

    def flush(self, to_disk: bool) -> None:
        heading = csv_bytes([self.columns])
        try:
            if not self._path.exists() or self._stamp != _stamp(self._path):
                self._put_in_order()
            rows = [row + [""] * (self._width - len(row)) for row in self._waiting]
            files.append(self._path, heading, csv_bytes(rows), to_disk)
            self._stamp = _stamp(self._path)
        except PermissionError, UserError:
            self._stamp = None
            files.append(self._beside, heading, csv_bytes(self._waiting), to_disk)
        self._waiting = []

    def _put_in_order(self) -> None:
        files.append(self._path, b"", b"")  # raises at once if it is locked
        before, sheet = self._path.read_bytes(), read_sheet(self._path)
        if self._cut_at is not None:
            sheet = _until(self._cut_at, sheet)
        sheet = merged(sheet, read_sheet(self._beside, self.columns), self.columns)
        content = csv_bytes([*sheet.titles, sheet.header, *sheet.rows])
        if before.startswith(codecs.BOM_UTF8) and not content.isascii():
            content = codecs.BOM_UTF8 + content  # or Excel garbles the user's notes
        if content != before:
            files.write_whole(self._path, content)
        self._cut_at, self._width = None, len(sheet.header)
        with suppress(PermissionError):  # its rows would only replace themselves
            files.remove(self._beside)


def _until(step: int, sheet: Sheet) -> Sheet:
    is_later = sheet.numbers("step") > step
    sheet.rows = [row for row, later in zip(sheet.rows, is_later, strict=True) if not later]
    return sheet


def _cell(value: Any) -> str:
    return f"{value:.10g}" if isinstance(value, float) else "" if value is None else str(value)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
