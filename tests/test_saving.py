"""What a run writes and when, and that no failure while writing loses it."""

import dataclasses
import errno
import itertools
import os
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image
from run_tools import (
    TINY,
    at_step,
    column,
    crashed_at,
    events,
    outcome,
    resume,
    rows,
    stopped_at,
    train,
)

import ddqn
from ddqn import files
from ddqn.inference import evaluate
from ddqn.storage import folder
from ddqn.storage.checkpoint import STATE, Checkpoint
from ddqn.training import trainer, writer


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return train(tmp_path_factory.mktemp("finished"), steps=650, eval_episodes=2, save_every=10)


@pytest.fixture
def run(finished, tmp_path):
    return Path(shutil.copytree(finished, tmp_path / "run"))


def test_the_logs_add_up(finished):
    lengths = column(finished, "episodes", "length")
    assert column(finished, "episodes", "episode") == list(range(1, len(lengths) + 1))
    assert column(finished, "episodes") == np.cumsum(lengths).tolist()
    assert column(finished, "episodes", "score") == lengths
    assert column(finished, "progress") == [100, 200, 300, 400, 500, 600, 650]
    assert column(finished, "progress", "updates")[-1] == (650 - 40) // 4
    assert column(finished, "evaluations") == [200, 400, 600, 650]


@pytest.mark.parametrize(
    "tag", ["progress/loss", "progress/epsilon", "evaluations/score_mean", "evaluations/value_bias"]
)
def test_tensorboard_reads_what_the_csv_holds(finished, tag):
    table, name = tag.split("/")
    expected = [column(finished, table), column(finished, table, name)]
    np.testing.assert_allclose(np.transpose(events(finished)[tag]), expected, rtol=1e-6)


def test_the_logs_can_be_read_during_the_run(tmp_path, monkeypatch, finished):
    monkeypatch.setattr(trainer, "REFRESH_SECONDS", 0)
    with crashed_at(300):
        train(tmp_path)
    expected = [row for row in rows(finished, "episodes") if int(row["step"]) < 300]
    assert rows(tmp_path, "episodes") == expected


def test_models_come_at_their_interval_and_at_the_end(finished):
    ends = column(finished, "episodes")
    expected = {f"episode_{n}": ends[n - 1] for n in range(10, len(ends) + 1, 10)}
    expected |= {f"episode_{len(ends)}": 650, "last": 650, "best": finished.best_step}
    models = (finished.folder / "models").iterdir()
    assert {path.stem: ddqn.load(path).step for path in models} == expected


@pytest.mark.slow
def test_graphs_and_gifs_come_at_their_intervals_and_at_the_end(tmp_path, monkeypatch):
    from ddqn.pages import plots

    plot_run, plotted = plots.plot_run, []

    def watched(path):
        plotted.append(len(rows(path, "episodes")))
        plot_run(path)

    monkeypatch.setattr(plots, "plot_run", watched)
    train(tmp_path, steps=400, plot_every=15, record_every=10, eval_episodes=1)
    total = len(rows(tmp_path, "episodes"))
    assert plotted == [*range(15, total + 1, 15), total]
    gifs = {f"episode_{n}.gif" for n in (*range(10, total, 10), total)}
    assert {path.name for path in (tmp_path / "recordings").iterdir()} == gifs
    with Image.open(tmp_path / "graphs" / "scores.png") as graph:
        assert graph.format == "PNG"


def test_the_best_model_is_kept_and_scored_again_on_fresh_seeds(tmp_path, monkeypatch):
    score, seeds = evaluate.score, {}

    def scripted(policy, source, settings, seed, *rest, **options):
        seeds[seed] = policy.step
        mean = {200: 100, 400: 500, 600: 20}[policy.step] if len(seeds) < 4 else 450
        result = score(policy, source, settings, seed, *rest, **options)
        return dataclasses.replace(result, score_mean=mean)

    monkeypatch.setattr(evaluate, "score", scripted)
    with crashed_at(500):
        train(tmp_path, eval_episodes=1)
    with crashed_at(300):  # it has gone back to step 0, and scored 100 again
        resume(tmp_path)
    assert ddqn.load(tmp_path).step == 400
    run = resume(tmp_path)
    assert column(run, "evaluations", "score_mean") == [100, 500, 20]
    assert list(seeds.values()) == [200, 400, 600, 400]
    assert (run.best_step, run.evaluation.score_mean) == (400, 450)
    assert ddqn.load(tmp_path / "models" / "last.safetensors").step == 600


def test_checkpoints_also_come_by_the_clock(tmp_path, monkeypatch):
    assert writer.CHECKPOINT_SECONDS <= 300
    monkeypatch.setattr(writer, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(trainer, "REFRESH_SECONDS", 0)
    with crashed_at(6):
        train(tmp_path)
    assert Checkpoint.read(tmp_path).progress.step == 5


def test_a_checkpoint_writes_what_is_new_and_disk_use_is_bounded(tmp_path, monkeypatch):
    written, write_whole = [], files.write_whole

    def watched(path, content):
        if path.suffix == ".zst":
            start, stop = map(int, path.stem.split("-")[1:])
            written.append(stop - start)
        write_whole(path, content)

    monkeypatch.setattr(files, "write_whole", watched)
    train(tmp_path, steps=3000, replay_capacity=800, checkpoint_period=200)
    blocks = Checkpoint.read(tmp_path).progress.blocks
    assert sum(written) < 1.5 * blocks[-1].stop  # all of replay each time would be 3.5
    assert blocks[-1].stop - blocks[0].start <= 900
    kept = {path.name for path in (tmp_path / "checkpoint").iterdir()}
    assert kept == {Path(STATE).name, *(block.name for block in blocks)}


class FillingDisk:
    """Full from the nth write or sync on. The write that meets the limit is left half done."""

    def __init__(self, patch, room):
        self.room = room
        path_open = Path.open

        def opened(path, mode="r", *arguments, **options):
            file = path_open(path, mode, *arguments, **options)
            if mode in ("wb", "ab"):
                write = file.write
                file.write = lambda content: self.write(write, content)
            return file

        patch.setattr(Path, "open", opened)
        patch.setattr(os, "fsync", lambda _: self.use())

    def write(self, write, content):
        write(content[: len(content) // 2])
        self.use()
        write(content[len(content) // 2 :])

    def use(self):
        self.room -= 1
        if self.room < 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.slow
@pytest.mark.parametrize("extending", [False, True], ids=["new", "extended"])
def test_a_full_disk_at_each_write(tmp_path, monkeypatch, extending):
    monkeypatch.setattr(trainer, "REFRESH_SECONDS", 3600)  # the same writes in every attempt
    monkeypatch.setattr(os, "fsync", lambda _: None)
    options = {"eval_episodes": 1, "eval_period": 60, "checkpoint_period": 60, "save_every": 4}
    options |= {"replay_capacity": 1000, "log_period": 30}
    start = train(tmp_path / "start", steps=60, **options)

    def go(path):
        return resume(path, steps=120) if (path / STATE).exists() else new(path)

    def new(path):
        return train(path, steps=120, **options)

    def prepared(path):
        return Path(shutil.copytree(start, path)) if extending else path

    expected = outcome(go(prepared(tmp_path / "whole")))
    for room in itertools.count():
        path = prepared(tmp_path / str(room))
        with monkeypatch.context() as patch:
            disk = FillingDisk(patch, room)
            try:
                go(path)
            except ddqn.UserError as error:
                assert os.strerror(errno.ENOSPC) in str(error)
                assert ("ddqn resume" in str(error)) == (path / STATE).exists()
        assert not list(path.rglob("*.partial"))
        assert outcome(go(path)) == expected, room
        if disk.room >= 0:
            break
    assert room > 40


@pytest.mark.skipif(os.name != "posix", reason="only POSIX syncs folders")
def test_a_file_is_on_the_disk_before_it_takes_the_old_ones_name(tmp_path, monkeypatch):
    path, seen = tmp_path / "file", []
    path.write_text("old")
    monkeypatch.setattr(
        os, "fsync", lambda fd: seen.append((os.fstat(fd).st_ino, path.read_text()))
    )
    files.write_whole(path, "new")
    assert seen == [(path.stat().st_ino, "old"), (tmp_path.stat().st_ino, "new")]


def test_what_a_kill_left_half_written_is_removed(run):
    left = ["checkpoint/replay-7-9.zst", "checkpoint/state.safetensors", "models/episode_9", "mine"]
    for name in left:
        (run / f"{name}.partial").write_text("half")
    resume(run, steps=700)
    assert list(run.rglob("*.partial")) == [run / "mine.partial"]


@pytest.mark.parametrize(
    ("good_steps", "step"), [(180, 181), (200, 200)], ids=["training", "evaluation"]
)
def test_a_failure_names_its_step_and_the_checkpoint(tmp_path, good_steps, step):
    steps = itertools.count(1)  # of all envs together

    def make():
        env = gym.make("CartPole-v1")
        return gym.wrappers.TransformReward(
            env, lambda r: np.nan if next(steps) > good_steps else r
        )

    with pytest.raises(ddqn.UserError, match=f"Stopped at step {step}.* at step 150 is intact"):
        train(tmp_path, make, checkpoint_period=150, eval_episodes=1)
    assert resume(tmp_path, env="CartPole-v1").step == 600


def test_an_existing_run_is_never_overwritten(run):
    before = outcome(run)
    with pytest.raises(ddqn.UserError, match=r"already holds a run.*ddqn resume"):
        train(run, seed=1)
    assert outcome(run) == before
    shutil.rmtree(run / "checkpoint")
    with pytest.raises(ddqn.UserError, match="which a run would overwrite"):
        train(run)
    with pytest.raises(ddqn.UserError, match="holds no checkpoint"):
        resume(run)


def test_default_folders_are_claimed_at_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert folder.make_new("CartPole-v1") == Path("runs/CartPole-v1")
    assert train(None, steps=50).folder == Path("runs/CartPole-v1-2")
    assert folder.make_new("ALE/Pong-v5") == Path("runs/ALE-Pong-v5")


def test_a_checkpoint_folder_that_is_deleted_during_a_run_is_written_again_whole(tmp_path):
    broken = tmp_path / "broken"
    with at_step(350, lambda: shutil.rmtree(broken / "checkpoint")), stopped_at(360):
        train(broken, checkpoint_period=100)
    assert outcome(resume(broken)) == outcome(train(tmp_path / "whole", checkpoint_period=100))


def test_an_empty_result_is_made_again(run, finished):
    (run / "result.json").write_text("")
    assert resume(run).evaluation == finished.evaluation


def test_a_best_model_that_is_cut_short_is_named_with_the_mend(run):
    best = run / "models" / "best.safetensors"
    best.write_bytes(best.read_bytes()[:100])
    with pytest.raises(ddqn.UserError, match=r"best.safetensors is damaged.*Delete it and resume"):
        resume(run, steps=700)
    best.unlink()
    assert resume(run, steps=700).best_step == 700


@pytest.mark.parametrize(
    ("scores", "errors", "best"),
    [
        ([10, 9, 8, 7], [1, 1, 1, 1], 2),  # ties are with the highest, so they do not drift down
        ([10, 8], [0, 3], 0),
        ([10, 8], [3, 0], 0),
        ([8, 10, 10], [0, 0, 0], 2),
    ],
)
def test_the_best_model_is_the_last_within_chance_of_the_highest(tmp_path, scores, errors, best):
    with ddqn.Trainer("CartPole-v1", out=tmp_path, progress=False, **TINY) as trainer:
        for step, (score, error) in enumerate(zip(scores, errors, strict=True)):
            policy = trainer.policy
            policy.step, policy.score = step, score
            trainer._writer.keep_if_best(policy, error)
    assert trainer.run.best_step == best
