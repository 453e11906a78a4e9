"""Writing a policy as ONNX: from raw observations to Q-values and greedy actions."""

import io
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ddqn.agent.arrays import best_action
from ddqn.agent.custom_network import OwnNetwork
from ddqn.engines import machine
from ddqn.errors import UserError, missing_extra
from ddqn.files import write_whole
from ddqn.inference.policy import Policy, as_policy
from ddqn.spaces import Part, Spaces, allowed

OPSET = 18
MASK = "action_mask"  # an optional input, where the env gives masks beside its observations
CHECKED_BATCHES = 1, 3, 16  # none is the size that is traced
TOLERANCE = 1e-4  # of the largest Q-value, or of 1 if that is more


@dataclass(frozen=True)
class Export:
    """A file that has been checked. It can stand wherever its path can."""

    path: Path
    inputs: dict[str, Part]  # by their names in the file
    largest_difference: float  # from the policy's Q-values

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        inputs = ", ".join(
            f"{name} ({', '.join(['batch', *map(str, part.shape)])}) {part.dtype}"
            for name, part in self.inputs.items()
        )
        return (
            f"Wrote {self.path}: from {inputs} to q_values and action. In onnxruntime its "
            f"Q-values are within {self.largest_difference:.1g} of the policy's."
        )


class Deployed(nn.Module):
    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.network, self.spaces = policy.network, policy.spaces
        self.env_actions = torch.from_numpy(policy.spaces.env_actions)

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
        parts = [part.float() for part in inputs[: len(self.spaces.parts)]]
        values, action_mask = self.network(parts), None
        spaces = self.spaces
        if _takes_mask(spaces):
            action_mask = allowed(self._by_action(inputs[-1]))
        elif spaces.mask_part is not None:
            frames = parts[spaces.mask_part].reshape(values.shape[0], spaces.stack, -1)
            action_mask = allowed(spaces.by_action(frames[:, -1]))
        return values, self.env_actions[best_action(values, action_mask)]

    def _by_action(self, flags: Tensor) -> Tensor:
        """`Spaces.by_action`, for a mask whose size is known only when the file is run."""
        if (dials := self.spaces.dials) is None:
            return flags
        is_by_dial = torch.full((), flags.shape[1]) == sum(dials.counts)
        own = torch.arange(self.spaces.action_count)[:, None]
        return flags[:, torch.where(is_by_dial, torch.from_numpy(dials.flag_columns), own)].all(2)


def _takes_mask(spaces: Spaces) -> bool:
    return spaces.masked and spaces.mask_part is None


def export(
    policy: Policy | str | os.PathLike, out: str | os.PathLike, network: OwnNetwork | None = None
) -> Export:
    """Write an ONNX file, once onnxruntime has given the policy's own answers with it."""
    path = Path(out).expanduser()
    if path.suffix.lower() != ".onnx":
        raise UserError(f"{path} must end in .onnx.")
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise missing_extra("Exporting", "export")
    policy = as_policy(policy, network)
    inputs = _named(policy.spaces)
    try:
        with machine.borrowed_torch(), _quiet():
            model = _convert(policy, inputs)
            difference = _check(model, policy, inputs)
    except UserError:
        raise
    except Exception as error:
        if not policy.network.is_own:
            raise
        cause = error.__cause__ or error
        reason = str(cause).strip().partition("\n")[0]
        raise UserError(
            "The network cannot be exported. It must take any batch size, and not branch on its "
            f"data. {type(cause).__name__}: {reason}"
        ) from error
    write_whole(path, model)
    return Export(path, inputs, difference)


def _named(spaces: Spaces) -> dict[str, Part]:
    dotted = {".".join(map(str, ("observation", *part.path))): part for part in spaces.parts}
    # Keys that hold dots themselves can make two names equal.
    return dotted if len(dotted) == len(spaces.parts) else {p.name: p for p in spaces.parts}


def _convert(policy: Policy, inputs: dict[str, Part]) -> bytes:
    import onnx

    examples = [torch.from_numpy(_examples(part, 2)) for part in inputs.values()]
    names, shapes = list(inputs), [{0: torch.export.Dim("batch")}] * len(inputs)
    everything = np.ones((1, policy.spaces.action_count), bool)
    if _takes_mask(policy.spaces):
        examples.append(torch.from_numpy(everything.repeat(2, 0)))
        size = {1: torch.export.Dim("flags")} if policy.spaces.dials else {}
        names, shapes = [*names, MASK], [*shapes, shapes[0] | size]
    program = torch.onnx.export(
        Deployed(policy).eval(),
        (examples,),
        input_names=names,
        output_names=["q_values", "action"],
        dynamic_shapes=(shapes,),
        opset_version=OPSET,
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    model = program.model_proto
    if _takes_mask(policy.spaces):
        # An input with a default is optional. Its one row serves a batch of any size, so the
        # shapes that were traced no longer hold.
        model.graph.initializer.append(onnx.numpy_helper.from_array(everything, MASK))
        model.graph.input[-1].type.tensor_type.shape.dim[0].dim_param = "masks"
        model.graph.ClearField("value_info")
    _strip_notes(model)
    onnx.helper.set_model_props(model, {"env": policy.blueprint.env, "step": str(policy.step)})
    return model.SerializeToString()


def _strip_notes(message: Any) -> None:
    """The exporter notes a stack trace on every node, with this machine's paths in it."""
    for field, value in message.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                _strip_notes(child)


def _check(model: bytes, policy: Policy, inputs: dict[str, Part]) -> float:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1  # failures still raise
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    largest = 0.0
    for count in CHECKED_BATCHES:
        arrays = {name: _examples(part, count) for name, part in inputs.items()}
        rows = policy.spaces.pack(list(arrays.values()))
        expected, action_mask = policy.packed_values(rows), policy.spaces.observed_mask(rows)
        if _takes_mask(policy.spaces) and count != CHECKED_BATCHES[-1]:  # the last goes without
            size = policy.spaces.mask_sizes[0 if count > 1 else -1]
            arrays[MASK] = np.random.default_rng(count).random((count, size)) < 0.7
            action_mask = allowed(policy.spaces.by_action(arrays[MASK]))
        values, actions = session.run(None, arrays)
        difference = np.abs(values - expected).max() if values.shape == expected.shape else np.inf
        best = policy.spaces.env_actions[best_action(values, action_mask)]
        if not difference <= TOLERANCE * max(np.abs(expected).max(), 1) or (actions != best).any():
            raise UserError(
                f"Nothing was written: in onnxruntime, a batch of {count} gives other answers "
                f"than the policy (Q-values differ by {difference:.2g}). A network that draws "
                "random numbers or keeps a state between calls cannot be exported."
            )
        largest = max(largest, float(difference))
    return largest


def _examples(part: Part, count: int) -> np.ndarray:
    """Random raw values, in the range that the network is scaled for."""
    rng, shape = np.random.default_rng(count), (count, part.size)
    if part.counts:
        values = rng.integers(part.counts, size=shape) + np.array(part.offset)
    elif np.dtype(part.dtype).kind == "f":
        low = 0 if part.kind == "image" else -1
        values = rng.uniform(low, 1, shape) / np.array(part.scale) + np.array(part.offset)
    else:
        values = (rng.random(shape) / np.array(part.scale) + np.array(part.offset)).round()
    return values.astype(part.dtype).reshape(count, *part.shape)


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter talks about its own workings, through every channel that Python has."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(level)
