"""A user's objective: ordinary PyTorch on the networks' outputs, differentiated by autograd."""

from collections.abc import Callable, Mapping
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ddqn.agent.arrays import Array, value_of, write_rows
from ddqn.agent.replay import Batch, empty_chunk
from ddqn.algorithms import ALGORITHMS, NEXT_Q, NEXT_TARGET_Q, TARGET_Q, Pass, Q
from ddqn.errors import UserError, suggestion
from ddqn.settings import Settings
from ddqn.spaces import Spaces

type ObjectiveFunction = Callable[..., Tensor | tuple[Tensor, Tensor]]

PASSES = {"q": Q, "target_q": TARGET_Q, "next_q": NEXT_Q, "next_target_q": NEXT_TARGET_Q}
FIELDS = ("action", "reward", "discount", "next_action_mask")


class CustomObjective:
    """The function names its inputs by its parameters, and returns a loss a transition."""

    def __init__(self, function: ObjectiveFunction, spaces: Spaces, settings: Settings) -> None:
        self._function, names = function, _inputs_of(function)
        # Where there are two networks, the one that scores is the other's target network.
        is_other = ALGORITHMS[settings.algorithm].scorer.other
        self._passes = {
            name: one._replace(other=one.target and is_other)
            for name, one in PASSES.items()
            if name in names
        }
        self._fields = [name for name in FIELDS if name in names]
        self.passes = tuple(self._passes.values())
        blank = np.zeros((settings.batch_size, spaces.action_count), np.float32)
        self.gradient(
            empty_chunk(spaces, settings.batch_size).at(0), dict.fromkeys(self.passes, blank)
        )

    def gradient(self, batch: Batch, outputs: Mapping[Pass, Array]) -> Array:
        tensors = Batch(*map(torch.as_tensor, batch))
        inputs = {name: torch.as_tensor(outputs[one]) for name, one in self._passes.items()}
        inputs |= {name: getattr(tensors, name) for name in self._fields}
        inputs = {name: tensor.clone() for name, tensor in inputs.items()}  # it may change them
        q = inputs["q"].requires_grad_()
        if "next_action_mask" in inputs and not batch.next_action_mask.shape[-1]:
            inputs["next_action_mask"] = torch.ones_like(q, dtype=torch.bool)
        with torch.enable_grad():
            loss, error = self._call(inputs)
            loss = loss / tensors.value_scale**2
            (gradient,) = torch.autograd.grad((loss * tensors.weight).sum(), q)
        with torch.no_grad():
            write_rows(tensors.results, (value_of(q, tensors.action), error.float(), loss.float()))
        return gradient.numpy() if isinstance(outputs[Q], np.ndarray) else gradient

    def _call(self, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        try:
            result = self._function(**inputs)
        except Exception as error:
            raise UserError(f"objective raised {type(error).__name__}: {error}") from error
        results: Any = result if isinstance(result, tuple) else (result,)
        shapes = [tuple(each.shape) if isinstance(each, Tensor) else each for each in results]
        if shapes not in ([wanted := (len(inputs["q"]),)], [wanted, wanted]):
            raise UserError(
                f"objective must return one loss a transition, a tensor of shape {wanted}, and "
                f"may add their errors. It gave {', '.join(map(str, shapes))}. Leave out the mean."
            )
        loss = results[0]
        if not loss.requires_grad:
            raise UserError("The loss that objective returns must depend on q.")
        return loss, results[1] if len(results) > 1 else (2 * loss.abs()).sqrt()


def _inputs_of(function: ObjectiveFunction) -> set[str]:
    known = [*PASSES, *FIELDS]
    listed = f"Its parameters can be {', '.join(known)}."
    if not callable(function) or isinstance(function, type):
        raise UserError(f"objective must be a function; got {function!r}. {listed}")
    parameters = signature(getattr(function, "forward", function)).parameters
    for name, parameter in parameters.items():
        if name not in known and parameter.default is parameter.empty:
            raise UserError(f"objective asks for {name}.{suggestion(name, known)} {listed}")
    if "q" not in parameters:
        raise UserError(f"objective needs a parameter q, which its loss depends on. {listed}")
    return set(parameters)
