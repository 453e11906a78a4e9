"""Fitting jobs to this machine: how many workers, and which GPU and cores each gets."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import loky
import torch

from ddqn.engines.machine import GPU_RESERVE, MOST_THREADS
from ddqn.engines.memory import memory_available
from ddqn.launch.dispatch import Pool
from ddqn.launch.jobs import Job
from ddqn.launch.worker import LocalWorker

RUNS_A_GPU = 4  # one run leaves a GPU idle while its envs step
MEMORY_SHARE = 0.9
_LIST_GPUS = """
import json, torch
from ddqn.engines.machine import has_device
usable = [n for n in range(torch.cuda.device_count()) if has_device(f"cuda:{n}")]
print(json.dumps([(n, torch.cuda.get_device_properties(n).total_memory) for n in usable]))
"""


@cache
def gpu_memory() -> dict[int, int]:
    """The bytes of each usable GPU. Another process asks: one that has opened a GPU keeps some
    of its memory until it ends. Merely counting them opens none."""
    if not torch.cuda.device_count():
        return {}
    asked = subprocess.run([sys.executable, "-P", "-c", _LIST_GPUS], capture_output=True, text=True)
    return {} if asked.returncode else dict(json.loads(asked.stdout.splitlines()[-1]))


def gpus_for(device: str) -> dict[int, int]:
    """Those of `gpu_memory` that this value of the setting allows."""
    chosen, found = device.partition(":")[2], {} if device == "cpu" else gpu_memory()
    return {gpu: size for gpu, size in found.items() if not chosen or gpu == int(chosen)}


def batches(jobs: Sequence[Job]) -> list[list[Job]]:
    """Jobs for the CPU, and then those for a GPU, whose few workers would hold the others up."""
    parts = ([job for job in jobs if bool(_gpus([job])) == on_gpu] for on_gpu in (False, True))
    return [part for part in parts if part]


def worker_count(jobs: Sequence[Job]) -> int:
    """As many as the cores, the memory and the GPUs allow, were each to run the largest job."""
    limits = [
        loky.cpu_count() // max(job.settings.threads or 1 for job in jobs),
        int(memory_available() * MEMORY_SHARE) // max(job.needs.memory for job in jobs),
    ]
    if gpus := _gpus(jobs):
        fits = min(gpus.values()) // (GPU_RESERVE + max(job.needs.replay_bytes for job in jobs))
        limits.append(len(gpus) * min(max(fits, 1), RUNS_A_GPU))
    return max(min(limits), 1)


@contextmanager
def pool(
    jobs: Sequence[Job], workers: int | None, compile_lock: Path, started: list[LocalWorker]
) -> Iterator[Pool]:
    """The `started` workers are used up first, unless each must be given its own GPU."""
    gpus, size = _gpus(jobs), min(workers or worker_count(jobs), len(jobs))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [visible.split(",")[gpu] if visible else str(gpu) for gpu in gpus]
    while started and len(names) > 1:
        started.pop().close()

    def open_worker(slot: int) -> LocalWorker:
        if started and not slot:
            return started.pop()
        own_gpu = {"CUDA_VISIBLE_DEVICES": names[slot % len(names)]} if len(names) > 1 else {}
        return LocalWorker(compile_lock, own_gpu)

    # Beside a GPU, the cores step envs, and their number changes no result.
    threads = min(max(loky.cpu_count() // size, 1), MOST_THREADS) if gpus else 1
    yield Pool(size, open_worker, threads=threads)


def _gpus(jobs: Sequence[Job]) -> dict[int, int]:
    first = next((job for job in jobs if job.needs.prefers_gpu), None)
    return gpus_for(first.settings.device) if first else {}
