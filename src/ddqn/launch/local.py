"""Fitting a study to this machine: how many workers, and which GPU each gets."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import loky
import torch

from ddqn.engines.machine import GPU_RESERVE, memory_available
from ddqn.launch.dispatch import Pool
from ddqn.launch.worker import LocalWorker
from ddqn.studies.design import Group

RUNS_A_GPU = 4  # one run leaves a GPU idle while its envs step
MEMORY_SHARE = 0.9


def worker_count(groups: Sequence[Group]) -> int:
    """As many as the cores, the memory and the GPUs allow, were each to run the largest job."""
    limits = [
        loky.cpu_count() // max(group.settings.threads for group in groups),
        int(memory_available() * MEMORY_SHARE) // max(g.memory for g in groups),
    ]
    if gpus := _gpus(groups):
        need = GPU_RESERVE + max(group.replay_bytes for group in groups)
        fits = min(torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus) // need
        limits.append(len(gpus) * min(max(fits, 1), RUNS_A_GPU))
    return max(min(limits), 1)


@contextmanager
def pool(groups: Sequence[Group], workers: int | None, first: LocalWorker) -> Iterator[Pool]:
    """`first` is running already. It serves unless each worker must be given its own GPU."""
    gpus = _gpus(groups)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [visible.split(",")[gpu] if visible else str(gpu) for gpu in gpus]

    spare = {0: first}
    if len(names) > 1:
        spare.pop(0).close()

    def open_worker(slot: int) -> LocalWorker:
        own_gpu = {"CUDA_VISIBLE_DEVICES": names[slot % len(names)]} if len(names) > 1 else {}
        return spare.pop(slot, None) or LocalWorker(first.compile_lock, own_gpu)

    yield Pool(workers or worker_count(groups), open_worker)


def _gpus(groups: Sequence[Group]) -> list[int]:
    if not any(group.prefers_gpu for group in groups) or not torch.cuda.is_available():
        return []
    if chosen := groups[0].settings.device.partition(":")[2]:
        return [min(int(chosen), torch.cuda.device_count() - 1)]
    return list(range(torch.cuda.device_count()))
