"""Fitting a run to this machine: its device, threads, memory and engine."""

import gc
import re
from collections.abc import Iterator
from contextlib import contextmanager

import loky
import torch

from ddqn.agent import convolutions, replay
from ddqn.agent.engine import Engine, Weights
from ddqn.agent.networks import Ensemble
from ddqn.engines.cpu.engine import CompiledEngine
from ddqn.engines.cpu.program import Unsupported
from ddqn.engines.cuda import GraphEngine
from ddqn.engines.eager import TorchEngine
from ddqn.engines.memory import memory_available
from ddqn.engines.threads import ThreadPool
from ddqn.errors import UserError
from ddqn.settings import Settings
from ddqn.spaces import Spaces

MOST_THREADS = 16
# With fewer weights than this, an update on the CPU is done before a GPU's would have started.
WEIGHTS_FOR_GPU = 250_000
# Both networks, the gradient, the optimizer's moments, and copies of them while they are saved.
BYTES_A_WEIGHT = 16 * 4
BYTES_A_NUMBER = 10 * 4
# Kept free of replay, for the networks, graphs and cuDNN: so many bytes, or this share if more.
GPU_RESERVE, GPU_RESERVE_SHARE = 2 * 10**9, 0.2
# Only PyTorch's own allocator raises OutOfMemoryError. CUDA, cuBLAS and cuDNN say it in words.
OUT_OF_GPU_MEMORY = re.compile(r"CUDA.*out of memory|CU(BLAS|DNN)_STATUS_\w*ALLOC\w*_FAILED")
OUT_OF_MEMORY = re.compile("can't allocate memory|can't start new thread")


def cores() -> int:
    return min(loky.cpu_count(), MOST_THREADS)  # it heeds affinity and a container's quota


def threads_for(settings: Settings) -> int:
    return min(settings.threads, loky.cpu_count()) or cores()  # more would only take memory


def prefers_gpu(asked: str, weights: int) -> bool:
    """`weights` counts one network's."""
    return weights >= WEIGHTS_FOR_GPU if asked == "auto" else asked != "cpu"


def has_device(name: str) -> bool:
    if not name.startswith("cuda"):
        return True
    # A card whose driver is too old is counted, but is not available.
    is_there = torch.cuda.is_available() and _index(name) < torch.cuda.device_count()
    return is_there and not too_old(name)


def too_old(name: str) -> str:
    """Why PyTorch has no kernels for a card that it calls available, or "" if it has."""
    if not (torch.cuda.is_available() and _index(name) < torch.cuda.device_count()):
        return ""
    built = [
        int(found) for found in re.findall(r"(?:sm|compute)_(\d+)", str(torch.cuda.get_arch_list()))
    ]
    major, minor = torch.cuda.get_device_capability(_index(name)) if built else (0, 0)
    if major * 10 + minor >= min(built, default=0):
        return ""
    return f"The GPU has compute capability {major}.{minor}; this PyTorch needs {min(built) / 10}. "


def device_for(asked: str, network: Ensemble) -> str:
    if not has_device(asked):
        raise UserError(
            f"device is {asked}, and PyTorch {torch.__version__} finds no such CUDA device here. "
            f"{too_old(asked)}Use device cpu or auto."
        )
    gpu = f"cuda:{_index(asked)}"
    return gpu if wants_gpu(asked, network) and has_device(gpu) else "cpu"


def wants_gpu(asked: str, network: Ensemble) -> bool:
    return prefers_gpu(asked, sum(p.numel() for p in network.members[0].parameters()))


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


def check_update_fits(spaces: Spaces, settings: Settings, network: Ensemble, device: str) -> None:
    weights = sum(parameter.numel() for parameter in network.parameters())
    # One observation's inputs and outputs, in each of an update's passes and their gradients.
    numbers = sum(sum(part.counts) or part.size for part in spaces.parts) + 2 * sum(settings.hidden)
    for part in spaces.parts:
        if part.kind == "image" and not network.is_own:
            numbers += sum(layer.size for layer in convolutions.for_image(part, settings))
    needed = BYTES_A_WEIGHT * weights + BYTES_A_NUMBER * numbers * settings.batch_size
    if device == "cpu" and needed > (available := memory_available()):
        raise UserError(
            f"An update needs about {needed / 1e9:,.1f} GB of memory, and {available / 1e9:,.1f} "
            "GB is available. Lower batch_size, narrow the network, or shrink the observations."
        )


def engine_for(
    settings: Settings,
    weights: Weights,
    store: replay.Replay,
    device: str,
    pool: ThreadPool,
    own_objective: bool = False,
) -> tuple[Engine, str]:
    """The engine, and its name for the user."""
    spaces, note = store.spaces, " (replay on the host)" * (device != "cpu" and store.frames.is_cpu)
    if settings.fast and device == "cpu":
        try:
            return CompiledEngine(spaces, settings, weights, store, pool), "compiled kernels"
        except Unsupported as reason:
            note = f" (the compiled kernels cannot run this network: {reason})"
    # A user's code may branch on its data or read it back, which a graph would freeze.
    if settings.fast and device != "cpu" and not (weights.online.is_own or own_objective):
        return GraphEngine(spaces, settings, weights, store, device), f"CUDA graphs{note}"
    return TorchEngine(spaces, settings, weights, store, device), f"plain PyTorch{note}"


def torch_threads(engine: Engine, pool: ThreadPool) -> int:
    """Beside the compiled kernels or a GPU, the cores are not PyTorch's."""
    is_ours = isinstance(engine, TorchEngine) and next(engine.online.parameters()).is_cpu
    return pool.threads if is_ours else 1


@contextmanager
def borrowed_torch(threads: int = 1) -> Iterator[None]:
    """Use PyTorch on so many threads and repeatably, then give the caller's settings back."""
    cudnn = torch.backends.cudnn
    before, flags = torch.get_num_threads(), (cudnn.deterministic, cudnn.benchmark)
    torch.set_num_threads(threads)  # its idle threads spin, and would take cores from ours
    cudnn.deterministic, cudnn.benchmark = True, False  # or one seed would give many results
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, MemoryError) or OUT_OF_MEMORY.search(str(error)):
            raise UserError(
                "The machine ran out of memory. Any checkpoint is intact. Lower replay_capacity, "
                "batch_size or threads, or narrow the network."
            ) from error
        if not (isinstance(error, torch.OutOfMemoryError) or OUT_OF_GPU_MEMORY.search(str(error))):
            raise
        raise UserError(
            "The GPU ran out of memory. Any checkpoint is intact. Free the GPU, or use device cpu."
        ) from error
    finally:
        torch.set_num_threads(before)
        cudnn.deterministic, cudnn.benchmark = flags
