"""A network that the user brings."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ddqn.errors import UserError
from ddqn.spaces import Part, Spaces

OwnNetwork = nn.Module | Callable[[], nn.Module]


class UsersNetwork(nn.Module):
    """Hands a user's module raw observations: float32, or int64 for categories, nested as given."""

    def __init__(self, spaces: Spaces, own: OwnNetwork) -> None:
        super().__init__()
        self.spaces = spaces
        try:
            self.module = copy.deepcopy(own) if isinstance(own, nn.Module) else own()
            blank = [_blank(part) for part in spaces.parts]
            shape = tuple(self.cpu().eval()(blank).shape)
        except Exception as error:
            raise UserError(
                f"network must be an nn.Module that takes a batch of raw observations "
                f"({spaces.outline()}). Trying it raised {type(error).__name__}: {error}"
            ) from error
        if shape != (2, spaces.action_count):
            raise UserError(
                f"network must give one value an action, (2, {spaces.action_count}) for a batch "
                f"of 2, and gave {shape}."
            )
        if not any(parameter.requires_grad for parameter in self.parameters()):
            raise UserError("network has no parameter to learn.")

    def forward(self, parts: list[Tensor]) -> Tensor:
        raw = [
            values.long() if part.counts else values.float()
            for part, values in zip(self.spaces.parts, parts, strict=True)
        ]
        return self.module(self.spaces.nested(raw))


def _blank(part: Part) -> Tensor:
    """A batch of two to try a network on. Categories need not start at 0."""
    first = torch.tensor(part.offset).view(part.shape) if part.counts else 0
    return torch.zeros(2, *part.shape) + first
