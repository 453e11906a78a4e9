"""A run's logs among spreadsheets, scanners, odd drives and an open TensorBoard."""

import csv
import errno
import io
import os
import shutil
import stat
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
from run_tools import resume, rows, train
from synthetic_runs import write_run
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import ddqn
from ddqn import files
from ddqn.pages.run_logs import read_runs
from ddqn.storage import folder
from ddqn.storage.logs import Logs
from ddqn.storage.tables import read_table

FORMAT_1_RUN = Path(__file__).parent / "fixtures" / "format_1" / "run"


def saved(table, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(table)
    return text.getvalue().encode()


def with_commas(table):
    return [[cell.replace(".", ",") for cell in row] for row in table]


def grouped(table):
    return [table[0], *([f"{int(row[0]):,}", *row[1:]] for row in table[1:])]


SPREADSHEETS = {
    "sorted by score": lambda t: saved([t[0], *sorted(t[1:], key=lambda row: -float(row[2]))]),
    "no final newline": lambda t: saved(t).rstrip(),
    "bom and quotes": lambda t: b"\xef\xbb\xbf" + saved(t, quoting=csv.QUOTE_ALL),
    "decimal commas": lambda t: saved(with_commas(t), delimiter=";"),
    "quoted decimal commas": lambda t: saved(with_commas(t)),
    "tabs and old line ends": lambda t: saved(t, delimiter="\t", lineterminator="\r"),
    "thousands": lambda t: saved(grouped(t)),
    "columns reversed": lambda t: saved([row[::-1] for row in t]),
    "empty rows": lambda t: saved([[], t[0], [""] * 4, *t[1:], [], [""] * 4]),
    "empty cells trimmed": lambda t: b"\n".join(saved([row]).rstrip(b",\r\n") for row in t),
}


def save_logs(run, how):
    for log in run.glob("*.csv"):
        log.write_bytes(how(list(csv.reader(log.read_text().splitlines()))))


def evaluate(logs, *steps):
    for step in steps:
        logs.row("evaluations", {"step": step, "score_mean": step / 8})
    return logs.flush(to_disk=True)


def steps_in(run):
    return read_table(run / "evaluations.csv")["step"].tolist()


@pytest.mark.parametrize("how", SPREADSHEETS.values(), ids=SPREADSHEETS)
def test_a_log_saved_by_a_spreadsheet_reads_and_goes_on_as_the_clean_one(tmp_path, how):
    clean, edited = (shutil.copytree(FORMAT_1_RUN, tmp_path / name) for name in "ab")
    for run in (clean, edited):
        evaluate(Logs(run, {}, step=300), 1250)
    save_logs(edited, how)
    for log in clean.glob("*.csv"):
        np.testing.assert_equal(dict(read_table(edited / log.name)), dict(read_table(log)))
    for run in (clean, edited):
        evaluate(Logs(run, {}, step=200), 300)
    assert steps_in(edited) == [100, 200, 300]
    for log in clean.glob("*.csv"):
        assert (edited / log.name).read_bytes() == log.read_bytes()


def test_resume_keeps_every_row_and_all_that_the_user_added(tmp_path):
    run = shutil.copytree(FORMAT_1_RUN, tmp_path / "run")

    def annotated(table):
        noted = [["note", *table[0]], *([f"at {row[0]}", *row] for row in reversed(table[1:]))]
        return saved([["My run"], *noted, ["caf?"]]).replace(b"?", b"\xe9")

    save_logs(run, annotated)
    resume(run, steps=400)
    title, header, *lines = (run / "evaluations.csv").read_text("cp1252").splitlines()
    assert title == "My run"
    assert [(row["step"], row["note"]) for row in csv.DictReader([header, *lines])] == [
        *((f"{step}", f"at {step}") for step in (100, 200, 300)),
        *(("", "café"), ("400", "")),
    ]
    before = [float(row["score"]) for row in rows(FORMAT_1_RUN, "episodes")]
    assert read_table(run / "episodes.csv")["score"][: len(before)].tolist() == before


def test_a_column_that_a_log_lacks_is_added(tmp_path):
    (tmp_path / "evaluations.csv").write_text("capped,step\n3,8\n")
    evaluate(Logs(tmp_path, {}, step=8), 16)
    table = read_table(tmp_path / "evaluations.csv")
    np.testing.assert_equal([table["capped"], table["score_mean"]], [[3, np.nan], [np.nan, 2]])


@pytest.mark.parametrize("tail", ["3", "30,3,1", "30,3,-", "\0\0"])
def test_a_half_written_row_is_skipped(tmp_path, tail):
    (tmp_path / "episodes.csv").write_text(f"step,episode,score,length\n10,1,,\n20,2,inf,7\n{tail}")
    table = read_table(tmp_path / "episodes.csv")
    np.testing.assert_equal([table["step"], table["score"]], [[10, 20], [np.nan] * 2])
    Logs(tmp_path, {}, step=20).flush()
    assert len(rows(tmp_path, "episodes")) == 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"step,score\n1,oops\n", "row 2, the score 'oops' is not a number"),
        (b"step;score\n1;1.125\n", "'1.125' can be read as two numbers"),
        (b"step,score\n1,2,5\n", "row 2 has more cells"),
        (b"step,score\n1,2\n,2\n", "row 3 has no step"),
        (b"step,score,score\n1,2,3\n", "two columns are called score"),
        ("step,score\n1,2\n".encode("utf-16"), "Save it as CSV UTF-8"),
    ],
)
def test_a_log_that_cannot_be_read_is_named_and_untouched(tmp_path, content, cause):
    (tmp_path / "episodes.csv").write_bytes(content)
    with pytest.raises(ddqn.UserError, match=rf"episodes\.csv cannot be read: .*{cause}"):
        Logs(tmp_path, {}, step=0)
    assert (tmp_path / "episodes.csv").read_bytes() == content


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        (lambda t: saved(t[:-1]), "ends at step 40,000"),
        (lambda t: saved(t).replace(b"value_bias,", b"Bias,"), "no column called value_bias"),
    ],
)
def test_a_report_takes_no_other_cell_for_the_last_bias(tmp_path, how, cause):
    save_logs(write_run(tmp_path / "run"), how)
    with pytest.raises(ddqn.UserError, match=rf"evaluations\.csv .*{cause}"):
        read_runs([tmp_path])


@contextmanager
def open_in_excel(path):
    """On Windows it can then be read, but neither written nor replaced."""
    path_open, replace = Path.open, Path.replace

    def refuse(file):
        if file == path:
            raise PermissionError(errno.EACCES, "Permission denied", str(file))

    def opened(file, mode="r", *arguments, **options):
        refuse(None if mode in ("r", "rb") else file)
        return path_open(file, mode, *arguments, **options)

    with (
        mock.patch.object(Path, "open", opened),
        mock.patch.object(Path, "replace", lambda old, new: refuse(new) or replace(old, new)),
    ):
        yield


def test_rows_outlive_a_log_that_is_open_in_excel(tmp_path):
    evaluate(logs := Logs(tmp_path, {}, step=0), 1)
    with open_in_excel(tmp_path / "evaluations.csv"):
        sizes = evaluate(logs, 2)
        evaluate(logs, 3)  # and a crash
        evaluate(logs := Logs(tmp_path, sizes, step=2), 3, 4)
        assert (steps_in(tmp_path), logs.missing_rows) == ([1, 2, 3, 4], [])
    save_logs(tmp_path, lambda t: saved(with_commas([[*r, "0.5"] for r in t]), delimiter=";"))
    evaluate(logs, 5)
    assert [row["step"] for row in rows(tmp_path, "evaluations")] == [*"12345"]
    assert not list(tmp_path.glob("*pending*"))


def test_a_column_can_begin_while_its_log_is_open_in_excel(tmp_path):
    def play(logs, step, **info):
        logs.episode({"step": step, "episode": step, "score": 1, "length": 1, **info})
        logs.flush()

    play(logs := Logs(tmp_path, {}, step=0), 1, fuel=0.5)
    with open_in_excel(tmp_path / "episodes.csv"):
        play(logs, 2, fuel=1.5)
        play(logs, 3, speed=3)
        play(logs := Logs(tmp_path, {}, step=3), 4, won=1, fuel=2.5)
    (log := tmp_path / "episodes.csv").write_text(
        log.read_text().translate(str.maketrans(",.", ";,"))
    )
    play(logs, 5, speed=5)
    table, nan = read_table(log), np.nan
    np.testing.assert_equal(
        [table[name] for name in ("fuel", "speed", "won")],
        [[0.5, 1.5, nan, 2.5, nan], [nan, nan, 3, nan, 5], [nan, nan, nan, 1, nan]],
    )


def test_a_run_trains_beside_excel_and_a_scanner_on_a_drive_that_syncs_no_folder(
    tmp_path, monkeypatch
):
    expected, run = rows(train(tmp_path / "plain", steps=200), "episodes"), tmp_path / "run"
    replace, scanned = os.replace, set()

    def held_at_first(old, new):
        if new not in scanned:
            scanned.add(new)
            raise PermissionError(errno.EACCES, "The file is being used by another process")
        replace(old, new)

    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(files, "PAUSES", [0])
    monkeypatch.setattr(os, "replace", held_at_first)
    monkeypatch.setattr(os, "fsync", fsync)
    train(run, steps=100)
    with open_in_excel(run / "episodes.csv"):
        assert resume(run, steps=200).step == 200
    assert read_table(run / "episodes.csv")["step"].tolist() == [int(r["step"]) for r in expected]


def test_an_open_tensorboard_goes_on_after_a_crash(tmp_path):
    evaluate(Logs(tmp_path, {}, step=0), 1, 2, 3, 4)
    stayed_open = EventAccumulator(str(tmp_path / "tensorboard"), tensor_size_guidance={}).Reload()
    evaluate(Logs(tmp_path, {}, step=2), 2, 3)
    for board in (stayed_open, EventAccumulator(str(tmp_path / "tensorboard"))):
        assert [event.step for event in board.Reload().Tensors("evaluations/score_mean")] == [
            1,
            2,
            3,
        ]
    assert steps_in(tmp_path) == [1, 2, 3]


def test_a_corrected_command_can_use_the_folder_of_a_run_that_never_got_going(tmp_path):
    def broken():
        return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: np.nan)

    with pytest.raises(ddqn.UserError, match="Stopped at step"):
        train(tmp_path, broken)
    (tmp_path / "checkpoint" / "notes.txt").write_text("mine")
    with folder.locked(tmp_path), pytest.raises(ddqn.UserError, match="Another process"):
        train(tmp_path)
    assert (tmp_path / "run.json").exists()
    assert train(tmp_path, steps=100, hidden=(5,)).settings.hidden == (5,)
    assert (tmp_path / "checkpoint" / "notes.txt").read_text() == "mine"


def test_a_report_gives_the_step_and_cause_of_a_run_that_diverged(tmp_path):
    with pytest.raises(ddqn.UserError, match="finite") as failure:
        train(tmp_path, learning_rate=1e30, gradient_clip=0)
    (run,) = read_runs([tmp_path])
    assert run.status == "failed" and run.step > 40
    assert "finite" in run.note and str(failure.value).startswith(run.note)
