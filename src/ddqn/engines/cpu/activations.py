"""The activation functions that the kernels have. A network with another trains in PyTorch.

To add one, give it a number in KINDS and a branch in both functions. It must map 0 to 0, for
layers are padded with zeros, and its derivative must follow from its output. The kernels
know its type alone, so they serve one value of a parameter such as a slope.
"""

from typing import Any

from numba import njit
from torch import nn

from ddqn.engines.cpu.simd import where_positive

NONE, RELU = range(2)
KINDS: dict[type[nn.Module], int] = {nn.ReLU: RELU}


@njit(inline="always")
def activate(kind: int, x: Any) -> Any:
    """`x` is a vector of simd.py, as are the arguments below."""
    if kind == RELU:
        return where_positive(x, x)
    return x


@njit(inline="always")
def input_gradient(kind: int, output: Any, output_gradient: Any) -> Any:
    if kind == RELU:
        return where_positive(output, output_gradient)
    return output_gradient
