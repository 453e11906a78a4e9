"""Fitting a run to this machine: its device, threads, memory and engine."""

import gc
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import loky
import psutil
import torch

from ddqn.agent import replay
from ddqn.agent.engine import Engine, Weights
from ddqn.agent.networks import Ensemble
from ddqn.engines.cpu.engine import CompiledEngine
from ddqn.engines.cpu.program import supports
from ddqn.engines.cuda import GraphEngine
from ddqn.engines.eager import TorchEngine
from ddqn.engines.threads import ThreadPool
from ddqn.errors import UserError
from ddqn.settings import Settings
from ddqn.spaces import Spaces

MOST_THREADS = 16
CONTAINER_MEMORY = Path("/sys/fs/cgroup/memory.max")
# With fewer weights than this, an update on the CPU is done before a GPU's would have started.
WEIGHTS_FOR_GPU = 250_000
# Kept free of replay, for the networks, graphs and cuDNN: so many bytes, or this share if more.
GPU_RESERVE, GPU_RESERVE_SHARE = 2 * 10**9, 0.2
# Only PyTorch's own allocator raises OutOfMemoryError. CUDA, cuBLAS and cuDNN say it in words.
OUT_OF_GPU_MEMORY = re.compile(r"CUDA.*out of memory|CU(BLAS|DNN)_STATUS_\w*ALLOC\w*_FAILED")


def cores() -> int:
    return min(loky.cpu_count(), MOST_THREADS)  # it heeds affinity and a container's quota


def memory_available() -> int:
    available = psutil.virtual_memory().available  # the host's, even in a container
    if CONTAINER_MEMORY.exists() and (limit := CONTAINER_MEMORY.read_text().strip()) != "max":
        return min(available, int(limit) - psutil.Process().memory_info().rss)
    return available


def prefers_gpu(asked: str, weights: int) -> bool:
    """`weights` counts one network's."""
    return weights >= WEIGHTS_FOR_GPU if asked == "auto" else asked != "cpu"


def has_device(name: str) -> bool:
    if not name.startswith("cuda"):
        return True
    # A card whose driver is too old is counted, but is not available.
    return torch.cuda.is_available() and _index(name) < torch.cuda.device_count()


def device_for(asked: str, network: Ensemble) -> str:
    if not has_device(asked):
        raise UserError(
            f"device is {asked}, and PyTorch {torch.__version__} finds no such CUDA device here. "
            "Use device cpu or auto."
        )
    weights, gpu = sum(p.numel() for p in network.members[0].parameters()), f"cuda:{_index(asked)}"
    return gpu if prefers_gpu(asked, weights) and has_device(gpu) else "cpu"


def _index(name: str) -> int:
    return int(name.partition(":")[2] or 0)


def replay_device(spaces: Spaces, settings: Settings, device: str) -> str:
    """The GPU if replay fits there, or else the host."""
    needed, least = replay.bytes_needed(spaces, settings), replay.least_capacity(spaces, settings)
    if settings.replay_capacity < least:
        raise UserError(
            f"replay_capacity is {settings.replay_capacity:,}, and with this num_envs and n_step "
            f"it must be at least {least:,}."
        )
    if device != "cpu" and needed <= _room_on(device):
        return device
    if needed > (available := memory_available()):
        raise UserError(
            f"A replay of {settings.replay_capacity:,} steps needs {needed / 1e9:,.1f} GB of "
            f"memory, and {available / 1e9:,.1f} GB is available. Lower replay_capacity below "
            f"{settings.replay_capacity * available // needed:,}."
        )
    return "cpu"


def _room_on(device: str) -> float:
    gc.collect()
    torch.cuda.empty_cache()  # or an earlier run's replay would still count as taken
    free = torch.cuda.mem_get_info(device)[0]
    return free - max(GPU_RESERVE, GPU_RESERVE_SHARE * free)


def engine_for(
    spaces: Spaces,
    settings: Settings,
    weights: Weights,
    store: replay.Replay,
    device: str,
    workers: ThreadPool,
) -> tuple[Engine, str]:
    """The engine, and its name for the user."""
    if settings.fast and device == "cpu" and supports(spaces, weights.online):
        return CompiledEngine(spaces, settings, weights, store, workers), "compiled kernels"
    if device == "cpu":  # beside a GPU, the cores are the emulators'
        torch.set_num_threads(workers.threads)
    note = " (replay on the host)" * (device != "cpu" and store.frames.is_cpu)
    # A user's module may branch on its data or read it back, which a graph would freeze.
    if settings.fast and device != "cpu" and not weights.online.is_own:
        return GraphEngine(spaces, settings, weights, store, device), f"CUDA graphs{note}"
    return TorchEngine(spaces, settings, weights, store, device), f"plain PyTorch{note}"


@contextmanager
def borrowed_torch() -> Iterator[None]:
    """Use PyTorch on one thread and repeatably, then give the caller's settings back."""
    cudnn = torch.backends.cudnn
    threads, flags = torch.get_num_threads(), (cudnn.deterministic, cudnn.benchmark)
    torch.set_num_threads(1)  # its idle threads spin, and would take cores from ours
    cudnn.deterministic, cudnn.benchmark = True, False  # or one seed would give many results
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    except RuntimeError as error:
        if not (isinstance(error, torch.OutOfMemoryError) or OUT_OF_GPU_MEMORY.search(str(error))):
            raise
        raise UserError(
            "The GPU ran out of memory. Any checkpoint is intact. Free the GPU, or use device cpu."
        ) from error
    finally:
        torch.set_num_threads(threads)
        cudnn.deterministic, cudnn.benchmark = flags
