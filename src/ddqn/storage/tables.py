"""The one reader of a run's CSV logs, as ddqn writes them or as a spreadsheet saves them again."""

import csv
import io
import math
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path

import numpy as np

from ddqn.errors import UserError
from ddqn.storage import layout

# The columns that every run has. After them come those that depend on the env, and the user's.
COLUMNS = {
    layout.EPISODES: "step,episode,score,length",
    layout.PROGRESS: "step,updates,target_copies,epsilon,loss,recent_score,steps_per_second,"
    "seconds,q_value,td_error,gradient_norm,dead_units,actions_used,top_action,top_action_share",
    layout.EVALUATIONS: "step,episodes,score_mean,score_std,capped,value_estimate,value_realised,"
    "value_bias,value_bias_low,value_bias_high,human_normalised",
}
ACTION_SHARE = "action_share_"  # and the action's number
MOST_TITLE_ROWS = 50
LONGEST_NAME = 64

# Column name to values, all of one length. NaN stands for "not measured".
Table = dict[str, np.ndarray]


@dataclass
class Sheet:
    """A log's cells, with all that the user added. The log's own columns hold plain numbers."""

    titles: list[list[str]]  # the rows above the header
    header: list[str]
    rows: list[list[str]]  # as wide as the header
    is_torn: bool = False  # the last row was still being written

    def numbers(self, name: str) -> np.ndarray:
        if name not in self.header:
            return np.full(len(self.rows), np.nan)
        index = self.header.index(name)
        return np.array([row[index] or "nan" for row in self.rows], float)

    def further_numbers(self, columns: Sequence[str]) -> Table:
        """The other named columns that hold only numbers, with either decimal mark."""
        table = {}
        for index, name in enumerate(self.header):
            if name and name not in columns:
                with suppress(ValueError):
                    cells = [row[index].replace(",", ".") or "nan" for row in self.rows]
                    table[name] = np.array(cells, float)
        return table

    def keys(self) -> np.ndarray:
        """For each row, a number by which it sorts as it was logged. A note's is infinite."""
        steps, episodes = self.numbers("step"), np.nan_to_num(self.numbers("episode"))
        return np.where(np.isnan(steps), np.inf, steps) + 1j * episodes  # real parts sort first

    def with_columns(self, columns: Sequence[str]) -> Sheet:
        """These columns first, added where they lack, and then the others."""
        if self.header[: len(columns)] == list(columns):
            return Sheet(self.titles, self.header, self.rows)
        places = [self.header.index(name) if name in self.header else -1 for name in columns]
        others = [place for place in range(len(self.header)) if place not in places]
        rows = [[row[i] if i >= 0 else "" for i in (*places, *others)] for row in self.rows]
        return Sheet(self.titles, [*columns, *(self.header[i] for i in others)], rows)

    def extended(self, names: Iterable[str]) -> Sheet:
        """With those of these columns that it lacks, last."""
        if not (lacking := [name for name in names if name not in self.header]):
            return self
        rows = [row + [""] * len(lacking) for row in self.rows]
        return Sheet(self.titles, [*self.header, *lacking], rows)


def csv_bytes(rows: Iterable[Sequence[str]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode(errors="surrogateescape")


@lru_cache(1024)
def info_column(key: str) -> str:
    """The column for a key of an env's `info`: on one line, no formula, and not the log's own."""
    name = "".join(c if c.isprintable() and c != ";" else f"%{ord(c):02X}" for c in key)
    if not re.match(r"\w", name) or _name(name) in COLUMNS[layout.EPISODES].split(","):
        name = f"info_{name}"
    if len(name) > LONGEST_NAME:
        name = f"{name[: LONGEST_NAME - 9]}~{zlib.crc32(name.encode()):08x}"
    return name


def read_table(path: Path, needed: Sequence[str] = ()) -> Table:
    """The whole rows of a log, in order of step. An absent column is NaN, unless it is `needed`."""
    columns = COLUMNS[path.name].split(",")
    if (table := read_untouched(path)) is None:
        sheet = read_sheet(path)
        if lacking := [name for name in needed if name not in sheet.header]:
            raise UserError(f"{path} has no column called {lacking[0]}. Give it that name again.")
        if sheet.is_torn:
            sheet.rows.pop()
        pending = read_sheet(path.with_name(layout.pending(path.name)), columns)
        sheet = merged(sheet, pending, columns)
        table = {name: sheet.numbers(name) for name in columns} | sheet.further_numbers(columns)
    is_row = np.isfinite(table["step"])
    table = {name: np.where(np.isinf(each), np.nan, each)[is_row] for name, each in table.items()}
    return defaultdict(lambda: np.full(is_row.sum(), np.nan), table)


def read_untouched(path: Path) -> Table | None:
    """The log, if it is as ddqn wrote it and has no empty cell. So is the one log that gets long,
    and NumPy reads that several times as fast as `read_sheet`."""
    columns = COLUMNS[path.name].split(",")
    with suppress(OSError, ValueError):
        heading, *lines = path.read_bytes().decode().splitlines(keepends=True)
        names = heading.removesuffix("\n").split(",")
        is_plain = names[: len(columns)] == columns and not re.search(r'["\r]', heading)
        is_plain &= all(names) and len({*map(_name, names)}) == len(names)
        if is_plain and lines and lines[0] != "\n" and lines[-1][-1] == "\n":
            rows = np.loadtxt(lines, delimiter=",", ndmin=2, comments=None)
            is_whole = not path.with_name(layout.pending(path.name)).exists()
            if is_whole and rows.shape[1] == len(names) and _is_in_order(rows):
                return dict(zip(names, rows.T, strict=True))
    return None


def _is_in_order(rows: np.ndarray) -> bool:
    """By step, and then by the count in the second column."""
    steps, counts = np.diff(rows[:, :2], axis=0).T
    return bool(np.all((steps > 0) | ((steps == 0) & (counts > 0))))


def merged(older: Sheet, newer: Sheet, columns: Sequence[str]) -> Sheet:
    """Both sheets' rows in order. Over the steps that `newer` spans, it takes the other's place."""
    sheet = older.with_columns(columns).extended(newer.header)
    if newer.rows:
        keys, (first, last) = sheet.keys(), np.sort(newer.keys())[[0, -1]]
        sheet.rows = [sheet.rows[i] for i in np.flatnonzero((keys < first) | (keys > last))]
        sheet.rows += [row[: len(sheet.header)] for row in newer.with_columns(sheet.header).rows]
    sheet.rows = [sheet.rows[i] for i in np.argsort(sheet.keys(), kind="stable")]
    return sheet


def read_sheet(path: Path, columns: Sequence[str] = ()) -> Sheet:
    """`columns` are the log's own, where its name does not tell. An absent log is empty."""
    columns, text = columns or COLUMNS[path.name].split(","), ""
    with suppress(FileNotFoundError):
        # Bytes that are not UTF-8 can only be in the user's notes, and are written back unchanged.
        text = path.read_bytes().decode("utf-8-sig", "surrogateescape").rstrip("\0")
    if ",".join(columns).startswith(text.strip()):  # a full disk may have cut the header short
        return Sheet([], [*columns], [])
    try:
        return _parse(text, columns)
    except (ValueError, csv.Error) as error:
        raise UserError(f"{path} cannot be read: {error}.") from None


def _parse(text: str, columns: Sequence[str]) -> Sheet:
    delimiter, above = _find_header(text, columns)
    lines = list(csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, strict=True))
    titles = [row for row in lines[:above] if any(row) and not row[0].startswith("sep=")]
    header = [name if (name := _name(cell)) in columns else cell for cell in lines[above]]
    if twice := [name for name in columns if header.count(name) > 1]:
        raise ValueError(f"two columns are called {twice[0]}. Rename the one that you added")
    rows = [row for row in lines[above + 1 :] if "".join(row).strip()]
    # A spreadsheet may leave out the last newline too, but empty cells only in all rows alike.
    is_open = bool(rows) and rows[-1] is lines[-1] and text[-1] not in "\r\n"
    is_torn = is_open and [row for row in rows if len(row) < len(header)] == rows[-1:]
    if is_torn:
        rows[-1][-1] = rows[-1][-1].rstrip("e+-")
        if len(rows[-1]) == 1:  # not even its step is whole
            rows, is_torn = rows[:-1], False

    def line(row: list[str]) -> str:
        return f"row {next(n for n, other in enumerate(lines, start=1) if other is row)}"

    own, step = [i for i, name in enumerate(header) if name in columns], header.index("step")
    for row in rows:
        if len(row) > len(header) and any(row[len(header) :]):
            raise ValueError(f"{line(row)} has more cells than the header. Name every column")
        if len(row) != len(header):
            row[:] = (row + [""] * len(header))[: len(header)]
        if not row[step].strip() and any(row[i].strip() for i in own):
            raise ValueError(f"{line(row)} has no step. Keep totals in a sheet of their own")
    sheet = Sheet(titles, header, rows, is_torn)
    if delimiter == ",":
        with suppress(ValueError):
            for i in own:
                sheet.numbers(header[i])
            return sheet

    cells = [(row, i) for row in rows for i in own]
    by_point, by_comma = ([_plain(row[i], mark) for row, i in cells] for mark in ".,")
    best = min(by_point, by_comma, key=lambda reading: reading.count(None))
    is_tie = by_point.count(None) == by_comma.count(None)
    for (row, i), plain, other in zip(cells, best, by_comma, strict=True):
        if plain is None or (is_tie and plain != other):
            cause = "is not a number" if plain is None else "can be read as two numbers"
            raise ValueError(
                f"in {line(row)}, the {header[i]} {row[i]!r} {cause}. Write it as in 1234.5"
            )
        row[i] = plain
    return sheet


def _find_header(text: str, columns: Sequence[str]) -> tuple[str, int]:
    """The delimiter with which a row holds the log's names, and how many rows come before it."""
    for delimiter in ",;\t|":
        with suppress(csv.Error):
            rows = csv.reader(io.StringIO(text[:100_000], newline=None), delimiter=delimiter)
            for above, row in enumerate(islice(rows, MOST_TITLE_ROWS)):
                names = {*map(_name, row)}.intersection(columns)
                if "step" in names and len(names) > 1:
                    return delimiter, above
    raise ValueError(f"no row names its columns ({', '.join(columns)}). Save it as CSV UTF-8")


def _name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def _plain(cell: str, mark: str) -> str | None:
    """The cell as Python writes numbers, if `mark` is its decimal mark and it is one."""
    cell, other = cell.strip(), "," if mark == "." else "."
    if re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}([{other}\s']\d{{3}})+([{mark}]\d*)?", cell):
        cell = re.sub(rf"[{other}\s']", "", cell)
    if other in cell:
        return None
    with suppress(ValueError):
        float((cell := cell.replace(",", ".")) or math.nan)
        return cell
    return None
