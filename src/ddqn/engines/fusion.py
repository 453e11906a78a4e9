"""Many elementwise operations as one CUDA kernel, from the Python function that spells them.

The function is called once on stand-ins that write down what is done to them. PyTorch compiles
that with NVRTC, which it ships, in a fraction of a second. `torch.compile` would need a C compiler.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partialmethod
from typing import Any

import torch
from torch import Tensor


@dataclass(eq=False)
class Expression:
    """C++, in which T is the tensors' type."""

    text: str

    def __str__(self) -> str:
        return self.text

    def _binary(self, operator: str, other: Expression | float) -> Expression:
        return Expression(f"({self} {operator} T({other}))")

    __add__ = partialmethod(_binary, "+")
    __sub__ = partialmethod(_binary, "-")
    __mul__ = partialmethod(_binary, "*")
    __truediv__ = partialmethod(_binary, "/")
    __gt__ = partialmethod(_binary, ">")
    __eq__ = partialmethod(_binary, "==")  # type: ignore[assignment]

    def __bool__(self) -> bool:
        raise TypeError("A fused function cannot branch on its arguments.")

    def __abs__(self) -> Expression:
        return Expression(f"fabsf({self})")

    def __pow__(self, power: float) -> Expression:
        return Expression(f"sqrtf({self})" if power == 0.5 else f"powf({self}, {power})")

    def clip(self, low: float, high: float) -> Expression:
        """fminf and fmaxf would turn a NaN into a number, so it is added back."""
        return Expression(f"fminf(fmaxf({self}, {low}), {high})") + self * 0


def traced(function: Callable[..., Sequence[Any]], count: int) -> list[str]:
    """Each of its results, in terms of its `count` arguments x0, x1, ..."""
    return [str(result) for result in function(*(Expression(f"x{i}") for i in range(count)))]


def fused(function: Callable[..., Sequence[Any]], count: int) -> Callable[..., Sequence[Tensor]]:
    results = traced(function, count)
    arguments = [f"T x{i}" for i in range(count)] + [f"T& y{i}" for i in range(len(results))]
    body = " ".join(f"y{i} = {result};" for i, result in enumerate(results))
    code = f"template <typename T> void fused({', '.join(arguments)}) {{ {body} }}"
    return torch.cuda.jiterator._create_multi_output_jit_fn(code, len(results))
