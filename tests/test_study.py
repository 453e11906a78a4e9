import csv
import os
import shlex
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import gymnasium as gym
import pytest
import study_rig as rig
import torch
from study_rig import SMALL
from synthetic_runs import write_run

import ddqn
from ddqn import presets
from ddqn.cli import main
from ddqn.cli.study import parse_vary
from ddqn.display import Silence
from ddqn.launch import local
from ddqn.launch.child import News
from ddqn.launch.jobs import Job, Needs, run_job
from ddqn.pages.report import write_report
from ddqn.settings import Settings
from ddqn.studies import design, entry, forecast, grid, manifest
from ddqn.studies.sources import sources


def groups(envs="CartPole-v1", vary=None, config=None, earlier=(), base=SMALL, **changes):
    code = {name: changes.pop(name, None) for name in ("network", "objective")}
    variants = grid.variants(vary, changes.pop("preset", None), config, base | changes)
    return design.groups(sources(envs), variants, earlier, **code)


def claim(folder, seeds=1, **options):
    known = manifest.read(folder)
    with manifest.claimed(known, folder, groups(earlier=known.entries, **options), seeds) as jobs:
        return list(jobs)


def finish(job):
    settings = job.settings
    write_run(job.folder, seed=settings.seed, algorithm=settings.algorithm, evaluations=0)


@pytest.fixture
def in_this_process(monkeypatch):
    """Studies do their jobs here, which saves starting a worker. Lists the jobs."""
    done = []

    class Worker:
        def __init__(self, *_): ...
        def close(self): ...

        def is_ready(self):
            return True

        def start(self, job):
            done.append(job)

        def poll(self):
            return News(outcome=run_job(done[-1], Silence()))

    for module in (entry, local):
        monkeypatch.setattr(module, "LocalWorker", Worker)
    return done


def labels(*words, **changes):
    return [variant.label for variant in grid.variants(parse_vary([*words]), None, None, changes)]


def test_dqn_meets_double_unless_told_otherwise():
    assert labels() == ["algorithm=dqn", "algorithm=double"]
    assert labels(algorithm="independent") == ["algorithm=independent"]
    assert labels("preset=paper,atari") == ["preset=paper", "preset=atari"]


def test_several_settings_make_a_grid_with_one_spelling():
    assert labels("learning-rate=1e-3", "hidden=64x64,[32, 8],16 4,none", "dueling=false") == [
        f"dueling=off,hidden={widths},learning_rate=0.001"
        for widths in ("64x64", "32x8", "16x4", "none")
    ]


def test_an_argument_of_the_env_varies_beside_fixed_ones():
    vary = parse_vary(["env_kwargs.actions=2,5"])
    found = groups("ddqn/Noise-v0", vary, env_kwargs={"features": 3})
    assert [g.settings.env_kwargs for g in found] == [{"features": 3, "actions": n} for n in (2, 5)]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--vary gama=0.9,0.99", "Did you mean gamma"),
        ("--vary gamma=0.9,2", "gamma cannot be '2'"),
        ("--vary gamma", "takes SETTING=A,B"),
        ("--vary gamma=0.9,9e-1", "repeat"),
        ("--vary gamma=0.9 --vary gamma=0.8", "varied twice"),
        ("--vary gamma=0.9,0.8 --gamma 0.5", "both given and varied"),
        ("--vary seed=1,2", "seed cannot be varied"),
        ("--vary preset=paper,papr", "Did you mean paper"),
        ("--vary steps=" + ",".join(map(str, range(1, 300))), "299 variants"),
        ("--seeds 0", "such as 10"),
        ("--seeds 1M", "Lower seeds"),
        ("--workers 0", "workers must be"),
        ("--steps 5", "never learn"),
        ("--replay-capacity 2", "must be at least"),
        ("--device cuda:99", "no such CUDA device"),
        ("Pendulum-v1", "Pendulum-v1, algorithm=dqn"),
        ("Acrobot-v9", "Did you mean Acrobot-v1"),
    ],
)
def test_a_mistake_is_named_and_makes_no_folder(words, message, tmp_path, capsys):
    assert main(["study", "CartPole-v1", *words.split(), "--out", str(tmp_path / "s")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "s").exists()


def test_game_sets_are_spelt_out_and_each_env_counts_once():
    assert len(sources(["atari49", "breakout"])) == 49
    assert len(sources(["atari49", "Atari57"])) == 57
    with pytest.raises(ddqn.UserError, match="Two envs are called <lambda>"):
        sources([lambda: gym.make("CartPole-v1"), lambda: gym.make("Acrobot-v1")])


def test_runs_get_no_pictures_unless_asked(tmp_path):
    settings = groups()[0].settings
    assert (settings.threads, settings.record_every, settings.plot_every) == (0, 0, 0)
    (config := tmp_path / "c.toml").write_text("plot_every = 7")
    settings = groups(config=config, record_every=9, threads=2)[0].settings
    assert (settings.threads, settings.record_every, settings.plot_every) == (2, 9, 7)


def test_folders_are_safe_distinct_and_kept(tmp_path):
    def make(note):
        return gym.make("CartPole-v1")

    notes = ["../../up", "a/b", "a:b", "A b", "x" * 300, "x" * 301]
    jobs = claim(tmp_path, envs=make, vary={"env_kwargs.note": notes})
    assert len({job.name.lower() for job in jobs}) == len(notes)
    assert {job.folder.resolve().parents[2] for job in jobs} == {tmp_path.resolve() / "runs"}
    assert max(len(job.folder.parent.name) for job in jobs) < 255
    again = claim(tmp_path, envs=make, vary={"env_kwargs.note": notes[::-1]})
    assert [job.name for job in again] == [job.name for job in jobs][::-1]


def test_a_study_can_grow_but_not_change(tmp_path):
    claim(tmp_path, gamma=0.9)
    grown = claim(tmp_path, 2, vary={"algorithm": ["independent"]}, gamma=0.9, seed=4, threads=2)
    assert [job.name for job in grown] == [
        f"CartPole-v1/algorithm=independent/seed_{n}" for n in (4, 5)
    ]
    with pytest.raises(ddqn.UserError, match=r"gamma was 0\.9 and is now 0\.8"):
        claim(tmp_path, gamma=0.8)
    with pytest.raises(ddqn.UserError, match=r"env_kwargs\.sutton_barto_reward was None"):
        claim(tmp_path, gamma=0.9, env_kwargs={"sutton_barto_reward": True})
    with pytest.raises(ddqn.UserError, match="varies algorithm, not n_step"):
        claim(tmp_path, gamma=0.9, vary={"n_step": [1, 2]})


@pytest.mark.parametrize(
    ("name", "message"), [("summary.csv", "no study"), ("study.json", "damaged")]
)
def test_other_files_are_left_alone(name, message, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(ddqn.UserError, match=message):
        claim(tmp_path)
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize(
    ("threads", "free_gb", "gpus", "workers", "threads_each"),
    [(0, 999, 0, 32, 1), (4, 999, 0, 8, 4), (0, 35, 0, 3, 1), (0, 1, 0, 1, 1), (0, 999, 2, 6, 5)],
)
def test_workers_fit_cores_memory_and_gpus(
    threads, free_gb, gpus, workers, threads_each, monkeypatch
):
    monkeypatch.setattr("loky.cpu_count", lambda: 32)
    monkeypatch.setattr(local, "memory_available", lambda: free_gb * 10**9)
    monkeypatch.setattr(local, "gpu_memory", lambda: dict.fromkeys(range(gpus), 30 * 10**9))
    large = Job("", Path(), Settings(threads=threads), b"", Needs(8 * 10**9, 7 * 10**9, True))
    with local.pool([large] * 99, None, Path(), []) as pool:
        assert pool.size == workers
        assert large.with_threads(pool.threads).settings.threads == threads_each


def test_a_study_opens_no_gpu_and_small_runs_do_not_wait_for_one(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    for name in ("is_available", "mem_get_info", "get_device_properties", "_lazy_init"):
        monkeypatch.setattr(torch.cuda, name, mock.Mock(side_effect=AssertionError(name)))
    monkeypatch.setattr(local, "gpu_memory", local.gpu_memory.__wrapped__)
    answer = SimpleNamespace(returncode=0, stdout="[[0, 80000000000]]\n")
    monkeypatch.setattr(local, "subprocess", SimpleNamespace(run=lambda *_, **__: answer))
    base = {name: value for name, value in SMALL.items() if name != "hidden"}
    large, small = claim(tmp_path, vary={"hidden": [[600, 600], [8]]}, base=base)
    assert local.batches([large, small]) == [[small], [large]]
    assert local.worker_count([large]) <= local.RUNS_A_GPU


def test_a_study_keeps_its_settings_whatever_becomes_of_its_preset(tmp_path, monkeypatch):
    first, _ = claim(tmp_path, preset="control", gamma=0.9, seed=4, plot_every=7)
    other = presets.Preset("", Settings(learning_rate=0.5, n_step=7))
    monkeypatch.setitem(presets.PRESETS, "control", other)
    for preset in ("control", None):
        jobs = claim(tmp_path, 2, base={}, preset=preset, vary={"algorithm": ["independent"]})
        assert jobs[1].settings == first.settings.changed({"algorithm": "independent", "seed": 5})
    with pytest.raises(ddqn.UserError, match="preset was control and is now noise"):
        claim(tmp_path, preset="noise")


def test_a_share_of_the_steps_stays_a_share_in_a_new_variant(tmp_path):
    claim(tmp_path, base={"epsilon_steps": "20%"}, vary={"steps": [2000]})
    jobs = claim(tmp_path, base={}, vary={"steps": [2000, 5000]})
    assert [job.settings.with_counts().epsilon_steps for job in jobs] == [400, 1000]


def test_an_objective_trains_the_runs_and_is_asked_for_again(tmp_path, in_this_process):
    def toward(goal):
        return lambda q: ((q - goal) ** 2).mean(dim=1)

    def study(**code):
        options = SMALL | {"algorithm": "dqn", "learning_rate": 0.05, "workers": 1, **code}
        return ddqn.study("CartPole-v1", out=tmp_path, seeds=1, progress=False, **options)

    (run,) = study(objective=toward(-7)).runs
    assert ddqn.load(run).q_values([0, 0, 0, 0]) == pytest.approx([-7, -7], abs=1)
    (run / "result.json").unlink()
    for code in ({}, {"objective": toward(3)}):
        with pytest.raises(ddqn.UserError, match="the objective has changed"):
            study(**code)
    assert study(objective=toward(-7)).runs == [run]


@pytest.mark.slow
def test_a_study_of_format_1_goes_on_with_its_own_values(tmp_path, in_this_process):
    out = shutil.copytree(Path(__file__).parent / "fixtures/format_1/study", tmp_path / "s")
    for code in ({"objective": abs}, {"network": torch.nn.Linear(4, 2)}):
        with pytest.raises(ddqn.UserError, match=f"the {next(iter(code))} has changed"):
            claim(out, base={}, **code)
    vary = {"algorithm": ["dqn", "independent"]}
    done = ddqn.study("CartPole-v1", out=out, seeds=2, vary=vary, workers=1, progress=False)
    assert (len(in_this_process), done.failed) == (3, {})
    assert done.summary == out / "summary.csv"
    with done.summary.open() as file:
        rows = list(csv.DictReader(file))
    assert [row["variant"] for row in rows] == ["double", *["dqn"] * 2, *["independent"] * 2]
    assert {(row["steps"], row["eval_episodes"]) for row in rows} == {("120", "2")}


def test_edited_code_is_refused_once_a_run_has_learned_from_it(tmp_path):
    def maze(size):
        return lambda: gym.wrappers.TimeLimit(gym.make("CartPole-v1"), size)

    claim(tmp_path, 5, envs=maze(1), objective=abs)
    finish(claim(tmp_path, 5, envs=maze(5), objective=abs)[0])
    assert len(claim(tmp_path, 10, envs=maze(5), objective=abs)) == 20
    with pytest.raises(ddqn.UserError, match=r"env <lambda> has changed.*size=5.*size=7"):
        claim(tmp_path, 10, envs=maze(7), objective=abs)
    for envs in (maze(5), "Acrobot-v1"):
        with pytest.raises(ddqn.UserError, match="objective has changed: it was abs"):
            claim(tmp_path, 10, envs=envs)


def test_a_stopped_study_says_how_many_of_its_runs_count(tmp_path):
    for job in claim(tmp_path, 20)[:12]:
        finish(job)
    report = write_report([tmp_path])
    assert report.verdicts[-1] == "The verdicts rest on 12 of 40 runs. Left out: 28 not begun."
    assert "12 of 40 runs" in report.path.read_text(encoding="utf-8")


@pytest.mark.slow
def test_a_study_redoes_what_it_can_and_deletes_nothing(tmp_path, in_this_process):
    def study():
        options = SMALL | {"steps": 200, "algorithm": "dqn", "workers": 1, "progress": False}
        return ddqn.study("CartPole-v1", out=tmp_path, seeds=3, **options)

    extended, emptied, never_begun = study().runs
    shutil.rmtree(extended / "checkpoint")
    (extended / "result.json").unlink()
    (emptied / "result.json").write_text("")
    shutil.rmtree(never_begun)
    never_begun.mkdir()
    for run in (extended, emptied, never_begun):
        (run / "notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in extended.rglob("*") if path.is_file()}
    done = study()
    assert done.runs == [emptied, never_begun]
    assert "move its folder" in done.failed[extended] and "move its folder" in str(done)
    assert {path: path.read_bytes() for path in before} == before
    assert len(list(tmp_path.rglob("notes.txt"))) == 3


def test_a_dry_run_times_a_trial_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(forecast, "TRIAL_SECONDS", 0)
    vary, small = {"steps": [10**6, 10**7]}, {k: v for k, v in SMALL.items() if k != "steps"}
    options = {"seeds": 3, "vary": vary, "workers": 2, "progress": False, **small}
    options |= {"stop_at_score": 400, "eval_episodes": 2}
    found = ddqn.study("CartPole-v1", out=tmp_path / "s", dry_run=True, **options)
    short, long = found.rows
    assert long.seconds == pytest.approx(10 * short.seconds)
    assert found.seconds == pytest.approx(3 * (short.seconds + long.seconds) / 2)
    assert "6 runs to do" in str(found)
    assert not (tmp_path / "s").exists()


@pytest.mark.slow
def test_a_wrong_setting_is_refused_before_torch_loads():
    words = ["study", "CartPole-v1", "--out", "unused", "--vary", "gamma=3"]
    code = f"import sys; from ddqn.cli import main; print(main({words}), 'torch' in sys.modules)"
    with rig.started("-c", code) as process:
        assert rig.ended(process)[1] == "2 False\n"


@pytest.mark.slow
def test_a_stopped_or_killed_study_goes_on_to_the_results_of_train(tmp_path, monkeypatch):
    home, out = rig.furnish(tmp_path), tmp_path / "s"
    words = ("--out", "s", "--workers", "2", "--seeds")
    (home / "slow").write_text("600")
    with rig.studying(home, *words, "1") as process:
        rig.wait_until(lambda: rig.under_way(out, runs=2), process)
        with pytest.raises(ddqn.UserError, match="Another process"):
            ddqn.study("CartPole-v1", out=out, **SMALL)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        status, _, err = rig.ended(process)
    assert status == 130
    assert f"Go on with: {shlex.join(process.args[2:])}" in err
    assert "Traceback" not in err
    assert rig.under_way(out, runs=2)

    (home / "slow").write_text("200")
    earlier = len(rig.users(home))
    with rig.studying(home, *words, "1") as process:
        rig.wait_until(lambda: len(rig.users(home)) == earlier + 2, process)
        process.kill()
        rig.wait_until(lambda: all(rig.is_gone(pid) for pid, _ in rig.users(home)))
    assert not list(out.rglob("result.json"))

    (home / "slow").unlink()
    (home / "users.txt").unlink()
    with rig.studying(home, *words, "2") as process:
        status, printed, err = rig.ended(process)
    assert status == 0, err
    assert "double against dqn" in printed
    assert len({pid for pid, _ in rig.users(home)}) <= 2  # four runs
    for algorithm, seed in (("dqn", 0), ("double", 0), ("double", 1)):
        run = out / "runs" / "my_env-Paced-v0" / f"algorithm={algorithm}" / f"seed_{seed}"
        assert rig.learned(run) == rig.trained_alone(home, algorithm, seed, monkeypatch)


@pytest.mark.slow
def test_failing_runs_stop_no_others_and_are_tried_again(tmp_path):
    home, out = rig.furnish(tmp_path), tmp_path / "s"
    faults = "env_kwargs.fault=crashes,raises,none"
    words = ("--out", "s", "--seeds", "1", "--workers", "1", "--vary", faults)

    def statuses():
        with (out / "summary.csv").open() as file:
            return {row["env_kwargs.fault"]: row["status"] for row in csv.DictReader(file)}

    (home / "faulty").touch()
    with rig.studying(home, *words) as process:
        status, printed, _ = rig.ended(process)
    assert status == 1
    assert statuses() == {"crashes": "failed", "raises": "failed", "none": "finished"}
    crashed, raised = (file.read_text() for file in sorted(out.rglob("error.txt")))
    assert "status 7" in crashed
    assert "the pole broke" in raised
    assert "the pole broke" in printed

    (home / "faulty").unlink()
    (kept,) = out.rglob("result.json")
    written = kept.stat().st_mtime_ns
    with rig.studying(home, *words) as process:
        assert rig.ended(process)[0] == 0
    assert set(statuses().values()) == {"finished"}
    assert kept.stat().st_mtime_ns == written
    assert not list(out.rglob("error.txt"))


SCRIPT = """
import multiprocessing, os, time
import ddqn, gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv

def simulate(pipe):
    pipe.send("ready")
    time.sleep(600)

class Mine(CartPoleEnv):
    pass

class WithProcess(Mine):
    def __init__(self):
        super().__init__()
        if multiprocessing.parent_process():  # this script has no guard for a child's import
            ours, theirs = multiprocessing.Pipe()
            self.child = multiprocessing.Process(target=simulate, args=(theirs,))
            self.child.start()
            assert ours.recv() == "ready"

    def close(self):
        if child := getattr(self, "child", None):
            child.terminate()
            child.join()

gym.register("Mine-v0", Mine, max_episode_steps=50)
envs = ["Mine-v0", lambda: gym.wrappers.TimeLimit(WithProcess(), 50)]
options = SMALL | {"eval_episodes": 1, "eval_period": 0}
options["objective"] = lambda q: ((q + 7) ** 2).mean(dim=1)
study = ddqn.study(envs, seeds=1, out="s", algorithm="dqn", workers=1, **options)
print(*study.runs, study.failed)
"""


@pytest.mark.slow
def test_a_script_needs_no_guard_and_its_own_envs_reach_the_workers(tmp_path):
    (tmp_path / "script.py").write_text(f"SMALL = {SMALL}\n{SCRIPT}")
    with rig.started("script.py", cwd=tmp_path) as process:
        _, printed, err = rig.ended(process)
    *runs, failed = printed.split()
    assert failed == "{}", err
    registered, function = (rig.learned(tmp_path / run) for run in runs)
    assert registered == function
    assert max(ddqn.load(tmp_path / runs[0]).q_values([0, 0, 0, 0])) < 0  # CartPole pays 1 a step
