"""CUDA graphs: the plain engine's kernels are recorded once, then replayed without Python."""

import gc
from collections import Counter
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from ddqn.engines.eager import TorchEngine

# Libraries set themselves up in their first calls, which cannot be captured. Those calls are
# the run's real first updates, so nothing has to be undone.
EAGER_CALLS = 3


class GraphEngine(TorchEngine):
    def launch(self, key: object, work: Callable[[], Tensor]) -> Tensor:
        return self.graphs.launch(key, work)

    @cached_property
    def graphs(self) -> Graphs:
        return Graphs(Cuda(self._moments.device))


class Graphs:
    def __init__(self, cuda: Cuda) -> None:
        self._cuda = cuda
        self._calls: Counter[object] = Counter()
        self._captured: dict[object, tuple[Callable[[], None], Tensor]] = {}

    def launch(self, key: object, work: Callable[[], Tensor]) -> Tensor:
        if key not in self._captured:
            self._calls[key] += 1
            if self._calls[key] <= EAGER_CALLS:
                return self._cuda.warm_up(work)
            self._captured[key] = self._cuda.capture(work)
        replay, result = self._captured[key]
        replay()
        return result


class Cuda:
    """The only code that cannot run without a GPU."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    def warm_up(self, work: Callable[[], Tensor]) -> Tensor:
        torch.cuda.synchronize(self._device)
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            result = work()
        torch.cuda.synchronize(self._device)
        return result

    def capture(self, work: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        """Record the work without doing it. Returns what does it, and where its result goes."""
        graph = torch.cuda.CUDAGraph()
        gc.collect()  # an earlier run's graph, if it were freed during the capture, would spoil it
        with (
            torch.cuda.device(self._device),
            # In the default mode, a CUDA call on any of the caller's threads would spoil it too.
            torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
        ):
            result = work()
        return graph.replay, result
