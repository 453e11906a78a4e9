"""All that needs a GPU, as one table: python benchmarks/gpu.py

It exits with 1 if a check fails. `--device cpu` rehearses the script at a tiny size.
"""

import argparse
import sys
import time
import traceback
from contextlib import nullcontext, suppress
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from unittest import mock

import numpy as np
import peers
import torch
from torch.nn.utils import parameters_to_vector

import ddqn
from ddqn import presets
from ddqn.agent.replay import Replay
from ddqn.display import Silence
from ddqn.engines import machine
from ddqn.engines.cuda import EAGER_CALLS
from ddqn.engines.threads import ThreadPool
from ddqn.storage.checkpoint import Checkpoint

GAME = "BreakoutNoFrameskip-v4"
NO_CHORES = {"eval_episodes": 0, "save_every": 0, "plot_every": 0, "record_every": 0}
TINY = {"hidden": (16,), "channels": (8, 8, 8), "batch_size": 8, "replay_capacity": 2000}
TARGET_RATE, TARGET_SPEEDUP = 8500, 8
TOLERANCE = 0.01  # cuDNN's convolutions round to TF32
LEARNED_SCORE = 5  # several times that of random play


class TimeIsUp(Exception):
    pass


class Timer(Silence):
    """Ends a run when the stopwatch that times the peers says so."""

    def __init__(self, settings, seconds, settling):
        self.stopwatch, self.status = peers.Stopwatch(settings, seconds, settling), None

    def show(self, status):
        self.status = status
        if not self.stopwatch.running(status.step):
            raise TimeIsUp


class Benchmark:
    """Each check returns what it found, and whether that passes; None if it only measures."""

    def __init__(self, device, scratch):
        self.device, self.scratch, self.is_rehearsal = device, scratch, device == "cpu"
        self.envs = 2 if self.is_rehearsal else 32
        self.seconds, self.settling = (0.1, 0) if self.is_rehearsal else (20, 5)
        self.base = {"device": device, "num_envs": self.envs, **NO_CHORES}
        self.base |= {**TINY, "threads": 1} if self.is_rehearsal else {}
        self.base["warmup_steps"] = 10 * self.envs
        # Random play gives all runs the same data, and Adam's larger epsilon keeps it from
        # magnifying rounding errors. Target copies fall inside rounds, so graphs of several
        # lengths are used.
        self.compared = {"epsilon_end": 1, "optimizer_epsilon": 1.5e-4, "replay_capacity": 2000}
        self.compared |= {"steps": 80 * self.envs, "target_period": 5 * self.envs + self.envs // 2}
        self.rates = {}

    def train(self, host_replay=False, progress=False, **changes):
        out = Path(mkdtemp(dir=self.scratch), "run")
        with mock.patch.object(machine, "GPU_RESERVE", 10**15) if host_replay else nullcontext():
            return ddqn.train(
                GAME, preset="atari", out=out, progress=progress, **self.base | changes
            )

    def timed(self, seconds, host_replay=False, **changes):
        timer = Timer(presets.named("atari").changed(self.base | changes), seconds, self.settling)
        with suppress(TimeIsUp):
            self.train(host_replay, timer, **changes)
        return timer

    @cached_property
    def eager(self):
        return self.train(fast=False, **self.compared)

    def against_eager(self, run):
        start = parameters_to_vector(self.eager.blueprint.network(None).parameters())
        got, want = (Checkpoint.read(one.folder).weights(None) for one in (run, self.eager))
        errors = []
        for networks in ((got.online, want.online), (got.target, want.target)):
            ours, theirs = (parameters_to_vector(network.parameters()) for network in networks)
            errors.append(((ours - theirs).norm() / (theirs - start).norm()).item())
        error = np.max(errors)
        return f"weights differ by {error:.1e} of their change", bool(error < TOLERANCE)

    def updates(self):
        """Graph against eager: updates and target copies"""
        return self.against_eager(self.train(**self.compared))

    def resuming(self):
        """The same, resumed half way"""
        steps = self.compared["steps"]
        run = self.train(**self.compared | {"steps": steps // 2})
        return self.against_eager(ddqn.resume(run, steps=steps, progress=False))

    def host_replay(self):
        """The same, with replay on the host"""
        return self.against_eager(self.train(host_replay=True, **self.compared))

    def acting(self):
        """Acting, against the saved model on the CPU"""
        policy, rng, errors = self.eager.policy, np.random.default_rng(0), []
        spaces, settings = policy.spaces, policy.settings.changed({"fast": True})
        weights = Checkpoint.read(self.eager.folder).weights(None)
        with machine.borrowed_torch():
            replay = Replay(spaces, settings, self.device)
            engine, _ = machine.engine_for(settings, weights, replay, self.device, ThreadPool(1))
            for call in range(EAGER_CALLS + 3):  # ever darker, so that a stale answer shows
                rows = rng.integers(256 >> call, size=(self.envs, spaces.row_bytes), dtype=np.uint8)
                want = policy.packed_values(rows)
                errors.append(np.abs(engine.q_values(rows) - want).max() / np.abs(want).max())
        error = np.max(errors)
        return f"Q-values differ by {error:.1e} of the largest", bool(error < TOLERANCE)

    def rate(self, name, host_replay=False, **changes):
        late_in_a_run = {"epsilon_steps": 0, **changes}
        self.rates[name] = self.timed(self.seconds, host_replay, **late_in_a_run).stopwatch.rate
        return f"{self.rates[name]:,.0f} steps/s"

    def speed(self):
        """Speed: graphs, many envs, replay on the device"""
        found = f"{self.rate('graphs')}; the target on an H100 is {TARGET_RATE:,}"
        return found, None

    def host_speed(self):
        """Speed: the same, with replay on the host"""
        return self.rate("host", host_replay=True), None

    def eager_speed(self):
        """Speed: eager, one env, replay on the host"""
        found = self.rate("eager", host_replay=True, fast=False, num_envs=1)
        return f"{found}; {self.lead_over('eager')}, and the target is {TARGET_SPEEDUP}x", None

    def peer_speed(self):
        """Speed: Stable-Baselines3, as many envs"""
        if not (find_spec("stable_baselines3") and find_spec("cv2")):
            return "it or OpenCV is not installed", None
        settings = presets.named("atari").changed(self.base | {"epsilon_steps": 1})
        rate = peers.sb3_steps_per_second(GAME, settings, self.envs, self.seconds, self.device)
        self.rates["peer"] = rate
        return f"{rate:,.0f} steps/s; {self.lead_over('peer')}", None

    def lead_over(self, name):
        return f"graphs are {self.rates.get('graphs', np.nan) / self.rates[name]:.1f}x as fast"

    def learning(self):
        """Learning: Breakout, with epsilon falling over 100,000 steps"""
        changes = {"epsilon_steps": 100_000} | (
            {} if self.is_rehearsal else {"warmup_steps": 10**4}
        )
        status = self.timed(8 * self.seconds, **changes).status
        score = status.recent_score or 0
        found = f"score {score:.1f} after {status.step:,} steps; the bar is {LEARNED_SCORE}"
        return found, None if self.is_rehearsal else score >= LEARNED_SCORE


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0", help="cuda:N, or cpu to rehearse")
    parser.add_argument("--no-peers", action="store_true", help="leave Stable-Baselines3 out")
    arguments = parser.parse_args(argv)
    device = "cuda:0" if arguments.device == "cuda" else arguments.device
    if not machine.has_device(device):
        parser.error(f"PyTorch finds no {device} here. --device cpu rehearses the script.")
    card = "A rehearsal on the CPU" if device == "cpu" else torch.cuda.get_device_name(device)
    print(f"{card}, {machine.cores()} cores, torch {torch.__version__}\n")
    print("| Check | Found | Result | Seconds |\n|---|---|---|---|")
    failed = False
    with TemporaryDirectory() as scratch:
        bench = Benchmark(device, scratch)
        checks = [bench.updates, bench.resuming, bench.host_replay, bench.acting]
        checks += [bench.speed, bench.host_speed, bench.eager_speed, bench.learning]
        for check in checks + [bench.peer_speed] * (not arguments.no_peers):
            started = time.monotonic()
            try:
                found, passed = check()
            except Exception as error:  # time on a GPU is scarce, so the other checks still run
                traceback.print_exc()
                found, passed = f"raised {type(error).__name__}", False
            failed |= passed is False
            result = {True: "pass", False: "FAIL", None: ""}[passed]
            seconds = time.monotonic() - started
            print(f"| {check.__doc__} | {found} | {result} | {seconds:.0f} |", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
