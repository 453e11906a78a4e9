import csv
import os
import shlex
import signal
from types import SimpleNamespace

import gymnasium as gym
import pytest
import study_rig as rig
from study_rig import SMALL

import ddqn
from ddqn.cli import main
from ddqn.cli.study import parse_vary
from ddqn.launch import local
from ddqn.settings import Settings
from ddqn.studies import design, forecast, grid, manifest
from ddqn.studies.sources import sources


def groups(envs="CartPole-v1", vary=None, config=None, **changes):
    variants = grid.variants(vary, None, config, SMALL | changes)
    return design.groups(sources(envs), variants, config, None, runs_here=True)


def claim(folder, seeds=1, **options):
    with manifest.claimed(folder, groups(**options), seeds) as jobs:
        return list(jobs)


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


def test_runs_get_one_thread_and_no_pictures_unless_asked(tmp_path):
    settings = groups()[0].settings
    assert (settings.threads, settings.record_every, settings.plot_every) == (1, 0, 0)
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
    ("threads", "free_gb", "gpus", "expected"),
    [(1, 999, 0, 32), (4, 999, 0, 8), (1, 35, 0, 3), (1, 1, 0, 1), (1, 999, 2, 6)],
)
def test_workers_fit_cores_memory_and_gpus(threads, free_gb, gpus, expected, monkeypatch):
    free, card = SimpleNamespace(available=free_gb * 1e9), SimpleNamespace(total_memory=30 * 10**9)
    monkeypatch.setattr("loky.cpu_count", lambda: 32)
    monkeypatch.setattr("psutil.virtual_memory", lambda: free)
    monkeypatch.setattr("torch.cuda.is_available", lambda: gpus > 0)
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: card)
    large = design.Group(None, None, Settings(threads=threads), b"", 7 * 10**9, 10**7)
    assert local.worker_count([large]) == expected


def test_a_dry_run_times_a_trial_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(forecast, "TRIAL_SECONDS", 0)
    vary, small = {"steps": [10**6, 10**7]}, {k: v for k, v in SMALL.items() if k != "steps"}
    options = {"seeds": 3, "vary": vary, "workers": 2, "progress": False, **small}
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


@pytest.mark.slow
def test_a_script_needs_no_guard_and_its_own_envs_reach_the_workers(tmp_path):
    (tmp_path / "script.py").write_text(
        "import ddqn, gymnasium as gym\n"
        "from gymnasium.envs.classic_control import CartPoleEnv\n"
        "class Mine(CartPoleEnv): pass\n"
        "gym.register('Mine-v0', Mine, max_episode_steps=50)\n"
        "envs = ['Mine-v0', lambda: gym.wrappers.TimeLimit(Mine(), 50)]\n"
        f"study = ddqn.study(envs, seeds=1, out='s', algorithm='dqn', workers=1, **{SMALL})\n"
        "print(*study.runs, study.failed)\n"
    )
    with rig.started("script.py", cwd=tmp_path) as process:
        _, printed, err = rig.ended(process)
    *runs, failed = printed.split()
    assert failed == "{}", err
    registered, function = (rig.learned(tmp_path / run) for run in runs)
    assert registered == function
