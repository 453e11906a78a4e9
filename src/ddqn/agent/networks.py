"""The Q-networks, in plain PyTorch. These are the definition that the fast paths must match.

A network takes a list with one (batch, *shape) tensor for each part of the observation.
"""

import copy
import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ddqn import seeds
from ddqn.errors import UserError
from ddqn.settings import Settings
from ddqn.spaces import Part, Spaces

OwnNetwork = nn.Module | Callable[[], nn.Module]
MAX_PARAMETERS = 200_000_000


def unpack(spaces: Spaces, rows: Tensor) -> list[Tensor]:
    """The inverse of `Spaces.pack`, without copying."""
    return [
        rows[:, span].view(getattr(torch, part.stored.name)).reshape(-1, *part.shape)
        for part, span in zip(spaces.parts, spaces.spans, strict=True)
    ]


class Image(nn.Module):
    """Convolutions that fit the image: from 36 pixels a side, those of Mnih et al. (2015)."""

    def __init__(self, part: Part, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.part = part
        channels, height, width = part.image_shape
        side = min(height, width)
        if side >= 36:
            plan = [(8, 4), (4, 2), (3, 1)]  # kernel and stride
        else:
            plan = [(4, 2), (3, 1)] if side >= 16 else [(3, 1)]
        self.convolutions = nn.ModuleList()
        # A large image is halved further, or the next layer would have vastly more weights.
        while plan or (height * width > 400 and min(height, width) >= 4):
            kernel, stride = plan.pop(0) if plan else (4, 2)
            outputs = widths[min(len(self.convolutions), 2)]
            self.convolutions.append(nn.Conv2d(channels, outputs, kernel, stride))
            channels = outputs
            height, width = (height - kernel) // stride + 1, (width - kernel) // stride + 1
        self.size = channels * height * width

    def forward(self, images: Tensor) -> Tensor:
        x = self.part.channels_first(images)
        if x.is_cuda:
            x = x.contiguous(memory_format=torch.channels_last)
        x = x * self.part.scale[0] if x.dtype == torch.uint8 else x.float() * self.part.scale[0]
        for convolution in self.convolutions:
            x = convolution(x).relu()
        return x.flatten(1)


class Vector(nn.Module):
    """Scaled numbers, or one-hot categories."""

    offset: Tensor
    scale: Tensor
    element: Tensor
    category: Tensor

    def __init__(self, part: Part) -> None:
        super().__init__()
        self.part, self.size = part, sum(part.counts) or part.size
        constants = {
            "offset": torch.tensor(part.offset),
            "scale": torch.tensor(part.scale),
            # For each one-hot column: the element that it looks at, and the value that lights it.
            "element": torch.tensor([i for i, n in enumerate(part.counts) for _ in range(n)]),
            "category": torch.tensor([float(k) for n in part.counts for k in range(n)]),
        }
        for name, constant in constants.items():
            self.register_buffer(name, constant, persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        x = (values.reshape(-1, self.part.size).float() - self.offset) * self.scale
        return (x[:, self.element] == self.category).float() if self.part.counts else x


class QNetwork(nn.Module):
    def __init__(self, spaces: Spaces, settings: Settings) -> None:
        super().__init__()
        self.action_count = spaces.action_count
        encoders: list[Image | Vector] = [
            Image(part, settings.channels) if part.kind == "image" else Vector(part)
            for part in spaces.parts
        ]
        self.encoders = nn.ModuleList(encoders)
        widths = [sum(encoder.size for encoder in encoders), *settings.hidden]
        stream = widths[-1]
        if settings.dueling:
            widths[-1] *= 2  # the advantage stream, then the value stream
        shapes = list(pairwise(widths))
        if (count := sum(map(math.prod, shapes)) + stream * spaces.action_count) > MAX_PARAMETERS:
            raise UserError(
                f"The network would have {count:,} weights, and the limit is "
                f"{MAX_PARAMETERS:,}. Narrow hidden, or shrink the observations."
            )
        self.hidden = nn.ModuleList(nn.Linear(*shape) for shape in shapes)
        self.head = nn.Linear(stream, spaces.action_count, bias=not settings.shared_bias)
        self.value = nn.Linear(stream, 1) if settings.dueling else None
        self.shared_bias = nn.Parameter(torch.zeros(1)) if settings.shared_bias else None
        if settings.initial_weights == "orthogonal":
            self._start_orthogonal()

    def forward(self, parts: list[Tensor]) -> Tensor:
        x = _join([encode(part) for encode, part in zip(self.encoders, parts, strict=True)])
        for layer in self.hidden:
            x = layer(x).relu()
        if self.value is None:
            outputs = [self.head(x)]
        else:
            advantage_stream, value_stream = x.chunk(2, dim=1)
            outputs = [self.head(advantage_stream), self.value(value_stream)]
        if self.shared_bias is not None:
            outputs.append(self.shared_bias.expand(x.shape[0], 1))
        return combine(_join(outputs), self.action_count, dueling=self.value is not None)

    @torch.no_grad()
    def _start_orthogonal(self) -> None:
        for layer in (*self.encoders.modules(), *self.hidden):
            if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
                nn.init.orthogonal_(layer.weight, math.sqrt(2))
                layer.bias.zero_()
        for encoder in self.encoders:
            if isinstance(encoder, Image):
                # Zero-mean filters ignore a flat background, so small sprites stand out.
                first = encoder.convolutions[0].get_parameter("weight")
                first.sub_(first.mean((1, 2, 3), keepdim=True)).mul_(3)
        self.head.weight.mul_(0.1)


class UsersNetwork(nn.Module):
    """Hands a user's module raw observations: float32, or int64 for categories, nested as given."""

    def __init__(self, spaces: Spaces, own: OwnNetwork) -> None:
        super().__init__()
        self.parts = spaces.parts
        try:
            self.module = copy.deepcopy(own) if isinstance(own, nn.Module) else own()
            blank = [_blank(part) for part in self.parts]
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
        by_path = {
            part.path: values.long() if part.counts else values.float()
            for part, values in zip(self.parts, parts, strict=True)
        }
        return self.module(_nest(by_path))


class Ensemble(nn.Module):
    """One network, or the two of `algorithm=independent`. It acts on their mean."""

    def __init__(self, spaces: Spaces, settings: Settings, own: OwnNetwork | None = None) -> None:
        super().__init__()
        self.is_own = own is not None
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seeds.derive(settings.seed, "weights"))
            self.members = nn.ModuleList(
                QNetwork(spaces, settings) if own is None else UsersNetwork(spaces, own)
                for _ in range(settings.network_count)
            )
        self.eval()

    def forward(self, parts: list[Tensor]) -> Tensor:
        values = [member(parts) for member in self.members]
        return values[0] if len(values) == 1 else (values[0] + values[1]) / 2

    def trainable(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]


def _blank(part: Part) -> Tensor:
    """A batch of two to try a network on. Categories need not start at 0."""
    first = torch.tensor(part.offset).view(part.shape) if part.counts else 0
    return torch.zeros(2, *part.shape) + first


def combine(outputs: Any, action_count: int, dueling: bool) -> Any:
    """Q-values from a column an action, then the value's and the shared bias's, if any."""
    if outputs.shape[1] == action_count:
        return outputs
    values, common = outputs[:, :action_count], outputs[:, action_count:].sum(1)
    if dueling:
        common = common - values.sum(1) / action_count
    return values + common[:, None]


def _join(columns: list[Tensor]) -> Tensor:
    return columns[0] if len(columns) == 1 else torch.cat(columns, dim=1)


def _nest(by_path: dict[tuple, Tensor]) -> Any:
    if () in by_path:
        return by_path[()]
    children = {
        key: _nest({path[1:]: values for path, values in by_path.items() if path[0] == key})
        for key in dict.fromkeys(path[0] for path in by_path)
    }
    return tuple(children.values()) if 0 in children else children
