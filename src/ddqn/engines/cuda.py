"""CUDA graphs: the plain engine's kernels are recorded once, then replayed without Python.

No kernel of a batch this small fills a GPU, so an update takes as long as its longest chain of
kernels. The forward passes therefore run side by side, and the optimizer's rule is one kernel.
"""

import gc
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial

import torch
from torch import Tensor

from ddqn.agent.optimizers import COEFFICIENT_COUNT
from ddqn.engines import fusion
from ddqn.engines.eager import TorchEngine

# Libraries set themselves up in their first calls, which cannot be captured. Those calls are
# the run's real first updates, so nothing has to be undone.
EAGER_CALLS = 3


class GraphEngine(TorchEngine):
    def launch(self, key: object, work: Callable[[], Tensor]) -> Tensor:
        return self.graphs.launch(key, work)

    def together(self, works: Sequence[Callable[[], Tensor]]) -> list[Tensor]:
        return self._cuda.together(works)

    def optimizer_step(self, *tensors: Tensor) -> Sequence[Tensor]:
        return self._fused_step(*tensors)

    @cached_property
    def graphs(self) -> Graphs:
        return Graphs(self._cuda)

    @cached_property
    def _cuda(self) -> Cuda:
        return Cuda(self._moments.device)

    @cached_property
    def _fused_step(self) -> Callable[..., Sequence[Tensor]]:
        return self._cuda.fused(super().optimizer_step, 3 + COEFFICIENT_COUNT)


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
    """With `fusion.fused`, the only code that cannot run without a GPU. It waits for its own
    streams alone, since a wait for the device would spoil a capture on another thread."""

    fused = staticmethod(fusion.fused)

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._branches = defaultdict[int, torch.cuda.Stream](partial(torch.cuda.Stream, device))

    def warm_up(self, work: Callable[[], Tensor]) -> Tensor:
        with self._on_own_stream():
            return work()

    def capture(self, work: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        """Record the work without doing it. Returns what does it, and where its result goes."""
        graph = torch.cuda.CUDAGraph()
        gc.collect()  # an earlier run's graph, if it were freed during the capture, would spoil it
        with self._on_own_stream():
            # In the default mode, a CUDA call on any of the caller's threads would spoil it too.
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                result = work()
            finally:
                graph.capture_end()
        return graph.replay, result

    def together(self, works: Sequence[Callable[[], Tensor]]) -> list[Tensor]:
        """As branches of the graph. The first stays on this stream, as its backward pass will."""
        trunk, results = torch.cuda.current_stream(self._device), []
        branches = [self._branches[i] for i in range(1, len(works))]
        for branch in branches:
            branch.wait_stream(trunk)
        for stream, work in zip((trunk, *branches), works, strict=True):
            with stream:
                results.append(work())
        for branch in branches:
            trunk.wait_stream(branch)
        return results

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        torch.cuda.current_stream(self._device).synchronize()
        with torch.cuda.device(self._device), self._stream:
            yield
        self._stream.synchronize()
