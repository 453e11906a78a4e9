"""A stand-in for CUDA graphs on the CPU, with the properties that make real ones go wrong.

A capture does no work. A replay runs no Python of the captured function: it repeats the recorded
operations, with the Python numbers that they had then, on the memory that they had then.
"""

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

# A result that the host must wait for, or whose shape depends on the data.
READS_BACK = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def check_capturable(operation, args):
    if operation is torch.ops.aten.index.Tensor:  # its shape is fixed unless an index is a mask
        assert all(index.dtype == torch.int64 for index in tensors_in(args[1]))
    else:
        assert not READS_BACK & set(operation.tags), f"{operation} reads back to the host"


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, schema = kwargs or {}, operation._schema
        check_capturable(operation, args)
        if operation.is_view or torch.Tag.inplace_view in operation.tags:  # no kernel runs
            return operation(*args, **kwargs)
        given = dict(zip([argument.name for argument in schema.arguments], args, strict=False))
        for argument in schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                written = tensors_in((given | kwargs)[argument.name])
                self.overwritten += [(tensor.detach(), tensor.clone()) for tensor in written]
        result = operation(*args, **kwargs)
        # An alias stays on this memory, even if the tensor is later pointed at other memory.
        pinned = tree_map_only(Tensor, Tensor.detach, (args, kwargs, result))
        self.calls.append((operation, *pinned))
        return result

    @torch.no_grad()
    def undo(self):
        for tensor, before in reversed(self.overwritten):
            tensor.copy_(before)
        for operation, args, _, result in self.calls:
            sources = {tensor.untyped_storage().data_ptr() for tensor in tensors_in(args)}
            for tensor in tensors_in(result):
                is_new = tensor.untyped_storage().data_ptr() not in sources
                if is_new and not operation._schema.is_mutable and tensor.is_floating_point():
                    tensor.fill_(torch.nan)

    @torch.no_grad()
    def replay(self):
        for operation, args, kwargs, result in self.calls:
            fresh = operation(*args, **kwargs)
            for place, value in zip(tensors_in(result), tensors_in(fresh), strict=True):
                if place.data_ptr() != value.data_ptr():
                    place.copy_(value)


class RecordedCuda:
    def __init__(self, device):
        self.device = device

    def warm_up(self, work):
        return work()

    def capture(self, work):
        with Recording() as recording:
            result = work()
        recording.undo()
        return recording.replay, result
