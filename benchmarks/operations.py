"""The speed of all else that users call.

python benchmarks/operations.py startup acting evaluating options checkpoints recording limits
python benchmarks/operations.py outputs --run FINISHED_ATARI_RUN
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from contextlib import ExitStack, closing
from itertools import cycle, islice
from pathlib import Path

import gymnasium as gym
import numpy as np
import ours
import peers
import psutil

import ddqn
from ddqn.agent.replay import Replay
from ddqn.engines.cpu import matmul
from ddqn.engines.cpu.inputs import Inputs
from ddqn.engines.cpu.program import Program, aligned
from ddqn.engines.machine import cores
from ddqn.envs import open_envs
from ddqn.envs.names import resolve
from ddqn.pages.plots import plot_run
from ddqn.settings import Settings
from ddqn.storage import checkpoint
from ddqn.training import planning


def seconds(work: Callable[[], object], repeat: int = 1) -> float:
    return float(np.median(timeit.repeat(work, number=1, repeat=repeat)))


def row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def untrained(env: str, settings: Settings) -> ddqn.Policy:
    return ddqn.Policy(*planning.make_blueprint(resolve(env), settings, None), step=0)


def startup(scratch: Path) -> None:
    def command(words: str, status: int = 0, **environment: str) -> None:
        done = subprocess.run(
            [sys.executable, "-m", "ddqn", *words.split()],
            env=os.environ | environment,
            cwd=scratch,
            capture_output=True,
        )
        assert done.returncode == status, done.stderr

    for words, status in (("--help", 0), ("train Pong --gama 1", 2), ("train Pong --gamma 2", 2)):
        row(f"`ddqn {words}`", f"{seconds(lambda w=words, s=status: command(w, s), 5):.2f} s")
    for env in ("CartPole-v1", "Breakout"):
        brief = f"train {env} --steps 64 --warmup-steps 48 --eval-episodes 0"
        brief += " --record-every 0 --plot-every 0"
        cache = str(scratch / f"cache-{env}")
        first, later = (
            seconds(lambda b=brief, c=cache: command(b, NUMBA_CACHE_DIR=c)) for _ in "12"
        )
        row(f"A whole 64-step run of {env}", f"{later:.1f} s; {first:.1f} s the very first time")
    row("`ddqn explain`", f"{seconds(lambda: command('explain')):.1f} s")


def acting(scratch: Path) -> None:
    for env, settings in (("BreakoutNoFrameskip-v4", ours.ATARI), ("CartPole-v1", ours.SMALL)):
        policy = untrained(env, settings)
        model = peers.sb3_dqn(env, settings.changed({"replay_capacity": 100}), 1)
        model.env.reset()
        observation = [model.env.step([1])[0][0] for _ in range(20)][-1]
        mine = seconds(lambda p=policy, o=observation: p.act(o), 1000)
        theirs = seconds(lambda m=model, o=observation: m.predict(o, deterministic=True), 1000)
        row(
            f"`act`, {env}",
            f"{mine * 1e6:.0f} µs",
            f"{theirs * 1e6:.0f} µs",
            f"{theirs / mine:.1f}x",
        )


def evaluating(scratch: Path) -> None:
    """Untrained agents play games of different lengths, so this compares steps a second."""
    from stable_baselines3.common.evaluation import evaluate_policy

    env, settings = "SpaceInvadersNoFrameskip-v4", ours.ATARI.changed({"replay_capacity": 100})
    start = time.perf_counter()
    mine = sum(ddqn.evaluate(untrained(env, settings), episodes=100).lengths)
    mine /= time.perf_counter() - start
    start, model = time.perf_counter(), peers.sb3_dqn(env, settings, 8)
    frames = evaluate_policy(model, model.env, 100, return_episode_rewards=True)[1]
    theirs = sum(frames) / 4 / (time.perf_counter() - start)
    row("100 games", f"{mine:,.0f} steps/s", f"{theirs:,.0f} steps/s", f"{mine / theirs:.1f}x")


class Random(gym.Env):
    """Observations in which nothing repeats."""

    action_space = gym.spaces.Discrete(4)

    def __init__(self, space: gym.Space) -> None:
        self.observation_space = space
        self._samples = cycle([space.sample() for _ in range(1999)])

    def reset(self, *, seed=None, options=None):
        return next(self._samples), {}

    def step(self, action):
        return next(self._samples), 1.0, self.np_random.random() < 0.01, False, {}


def minatar_breakout() -> gym.Env:
    import minatar.gym

    return minatar.gym.BaseEnv("breakout", use_minimal_action_set=True)


def options(scratch: Path) -> None:
    atari = ours.ATARI.changed({"warmup_steps": 3000, "epsilon_delay": 3000})
    both = [{}, {"algorithm": "dqn"}, {"algorithm": "independent"}, {"dueling": True}]
    both += [
        {"prioritized": True},
        {"n_step": 5},
        {"batch_size": 256},
        {"threads": 1},
        {"fast": False},
    ]
    for changes in both:
        rates = [
            ours.steps_per_second(env, settings.changed(changes), 1.9)
            for env, settings in (("Breakout", atari), ("CartPole-v1", ours.SMALL))
        ]
        row(
            " ".join(f"`{k}={v}`" for k, v in changes.items()) or "none",
            *(f"{r:,.0f}" for r in rates),
        )
    box = gym.spaces.Box
    pixels, numbers = box(0, 255, (4, 84, 84), np.uint8), box(-1, 1, (8,))
    nested = gym.spaces.Dict(a=numbers, b=gym.spaces.Discrete(9))
    mixed = gym.spaces.Dict(a=numbers, b=box(0, 255, (10, 10, 4), np.uint8))
    for title, env, settings in (
        ("84x84x4 noise", lambda: Random(pixels), atari),
        ("MinAtar Breakout", minatar_breakout, ours.SMALL),
        ("Taxi, masked", "Taxi-v4", ours.SMALL),
        ("`Dict` of vectors", lambda: Random(nested), ours.SMALL),
        ("`Dict` with an image", lambda: Random(mixed), ours.SMALL),
    ):
        rates = [
            ours.steps_per_second(env, settings.changed({"fast": f}), 1.9) for f in (True, False)
        ]
        row(title, *(f"{rate:,.0f}" for rate in rates))


def checkpoints(scratch: Path) -> None:
    """Replay is filled from 20,000 real steps over and over, which compress as new ones would."""
    for capacity in (100_000, 1_000_000):
        settings, folder = (
            ours.ATARI.changed({"replay_capacity": capacity}),
            scratch / str(capacity),
        )
        before, changes = psutil.Process().memory_info().rss, settings.model_dump()
        plan = planning.new_run(resolve("Breakout"), None, None, None, None, None, changes)
        with ExitStack() as stack:
            loop, progress = plan.open_loop(stack)[0], checkpoint.Progress()
            loop.start()
            actions = np.random.default_rng(0).integers(4, size=(5000, 4))
            steps = [loop.envs.step(action) for action in actions]
            for count in (capacity, settings.checkpoint_period):
                for step in islice(cycle(steps), count // 4):
                    loop.replay.add(*step[:6], step.last)
                start = time.perf_counter()
                checkpoint.save(folder, plan.blueprint, progress, loop.state_dict(), loop.replay)
                saving = time.perf_counter() - start
            memory = psutil.Process().memory_info().rss - before
            empty, start = Replay(plan.blueprint.spaces, settings), time.perf_counter()
            checkpoint.Checkpoint.read(folder).restore_replay(empty)
            loading = time.perf_counter() - start
            catching_up = seconds(lambda e=loop.envs: e.load_state_dict(e.state_dict()))
        disk = sum(file.stat().st_size for file in folder.rglob("*.*"))
        figures = f"{saving:.2f} s", f"{loading:.1f} s", f"{catching_up:.1f} s"
        row(f"{capacity:,}", f"{memory / 1e9:.2f} GB", f"{disk / 1e6:,.0f} MB", *figures)
        del loop, empty


def recording(scratch: Path) -> None:
    """An agent that only stands there never dies in this game."""
    policy = untrained("MontezumaRevenge", ours.ATARI)
    policy.network.members[0].head.bias.data[0] = 100
    for steps in (2700, 27_000):
        start = time.perf_counter()
        episode = ddqn.record(policy, scratch / "game.gif", max_steps=steps, epsilon=0)
        memory = psutil.Process().memory_info().rss
        row(
            f"{episode.length:,} steps",
            f"{time.perf_counter() - start:.1f} s",
            f"{memory / 1e6:.0f} MB",
        )


def limits(scratch: Path) -> None:
    """Steps a second if the envs and the products were all the work, with no zero skipped."""
    a, b, out = aligned(1500, 64), aligned(64, 64), aligned(1500, 64)
    peak = a.size * 64 / min(timeit.repeat(lambda: matmul.dense(a, b, out), number=10)) * 10
    row("One core", f"{peak / 1e9:.0f} billion multiply-adds a second")
    games = [(game, ours.ATARI, cores()) for game in ("Breakout", "Pong", "BeamRider", "Enduro")]
    for env, settings, threads in [
        *games,
        *(("CartPole-v1", s, 1) for s in (ours.SMALL, ours.WIDE)),
    ]:
        policy, rng = untrained(env, settings), np.random.default_rng(0)
        with closing(open_envs(resolve(env), settings, [0])) as envs:
            start, actions = (
                time.perf_counter(),
                rng.integers(envs.spaces.action_count, size=(3000, 1)),
            )
            seen = [envs.step(action).reached for action in actions]
            stepping = (time.perf_counter() - start) / len(seen)
        inputs = Inputs(Program(policy.spaces, policy.network), settings.batch_size)
        inputs.read_rows(rng.permutation(np.concatenate(seen))[: settings.batch_size])
        left = 0
        for (positions, _, _, depth, used, *_, at, _), count in zip(
            inputs.table, inputs.counts[1:], strict=True
        ):
            windows = inputs.arrays[1][at : at + count * positions].reshape(count, positions)
            left += sum(len(np.unique(column)) for column in windows.T) * depth * used
        dense = inputs.program.multiplications * settings.batch_size
        # Three passes forward, and the backward one counts as two.
        a_step = stepping + 5 * left / peak * settings.update_count / settings.update_period
        share = f"{left / dense:.0%}" if inputs.program.grids else ""
        row(
            f"{env} {settings.hidden}",
            share,
            f"{stepping * 1e6:.0f} µs",
            f"{threads / a_step:,.0f}",
        )


def outputs(run: Path, scratch: Path) -> None:
    """Do a sample of the run's GIFs, graphs and models again, and scale up to their number."""
    models = sorted(run.glob("models/episode_*"), key=lambda path: int(path.stem.split("_")[1]))
    sample = [ddqn.load(model) for model in models[2::4]]
    gif = np.mean([seconds(lambda p=p: ddqn.record(p, scratch / "game.gif")) for p in sample])
    save = seconds(lambda: sample[0].save(scratch / "model.safetensors"), 5)
    graph = seconds(lambda: plot_run(run), 5)
    spent = gif * len(list(run.glob("recordings/*"))) + (save + graph) * len(models)
    whole = np.genfromtxt(run / "progress.csv", delimiter=",", names=True)["seconds"][-1]
    row(
        f"GIF {gif:.2f} s",
        f"model {save:.2f} s",
        f"graph {graph:.2f} s",
        f"{spent / whole:.1%} of the run",
    )


if __name__ == "__main__":
    parts = {
        f.__name__: f
        for f in (startup, acting, evaluating, options, checkpoints, recording, limits)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=[*parts, "outputs"])
    parser.add_argument("--run", type=Path)
    arguments = parser.parse_args()
    parts["outputs"] = lambda scratch: outputs(arguments.run, scratch)
    for name in arguments.parts:
        print(f"\n{name}")
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))
