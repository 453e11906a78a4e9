"""The Q-networks, in plain PyTorch. Every engine takes its layers from these modules.

A network takes a list with one (batch, *shape) tensor for each part of the observation.
"""

import math
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor, nn

from ddqn import seeds
from ddqn.agent import convolutions
from ddqn.agent.arrays import Array, clip
from ddqn.agent.custom_network import OwnNetwork, UsersNetwork
from ddqn.errors import UserError
from ddqn.settings import Settings
from ddqn.spaces import Part, Spaces

MAX_PARAMETERS = 200_000_000
NORMALIZED_LIMIT = 10.0  # standard deviations


def unpack(spaces: Spaces, rows: Tensor) -> list[Tensor]:
    """The inverse of `Spaces.pack`, which copies only a stack of several parts."""
    frames = rows.reshape(-1, spaces.frame_bytes)
    return [
        frames[:, span].view(getattr(torch, part.stored.name)).reshape(-1, *part.shape)
        for part, span in zip(spaces.parts, spaces.spans, strict=True)
    ]


def activated(layers: Iterable[Any], layer_norm: bool = False) -> nn.Sequential:
    """Each layer, then its activation. The layers keep their numbers, which model files hold."""
    named: OrderedDict[str, nn.Module] = OrderedDict()
    for index, layer in enumerate(layers):
        named[str(index)] = layer
        if layer_norm:
            named[f"norm_{index}"] = nn.LayerNorm(layer.out_features, elementwise_affine=False)
        named[f"activation_{index}"] = nn.ReLU()
    return nn.Sequential(named)


@register_jitable
def scaled(x: Array, offset: Array, scale: Array, limit: float) -> Array:
    return clip((x - offset) * scale, limit)


class Encoder(nn.Module):
    """One part of an observation, as `size` numbers. It starts from `scaled` values."""

    offset: Tensor
    scale: Tensor
    size: int

    def __init__(self, part: Part, normalized: bool) -> None:
        super().__init__()
        self.part, normalized = part, normalized and not part.counts
        self.limit = NORMALIZED_LIMIT if normalized else math.inf
        count = 1 if part.kind == "image" else part.size
        for name, values in (("offset", part.offset), ("scale", part.scale)):
            self.register_buffer(name, torch.tensor(values).expand(count).clone(), normalized)

    def normalize(self, offset: np.ndarray, scale: np.ndarray) -> None:
        """One frame's numbers serve every frame of a stack."""
        self.offset.view(-1, len(offset)).copy_(torch.from_numpy(offset))
        self.scale.view(-1, len(scale)).copy_(torch.from_numpy(scale))


class Image(Encoder):
    def __init__(self, part: Part, settings: Settings) -> None:
        super().__init__(part, settings.normalize_observations)
        layers = convolutions.for_image(part, settings)
        _check_size(sum(layer.weights for layer in layers), "channels")
        self.convolutions = activated(nn.Conv2d(*layer[:4]) for layer in layers)
        self.size = layers[-1].size

    def forward(self, images: Tensor) -> Tensor:
        x = self.part.channels_first(images)
        if any(self.part.padding):
            x = nn.functional.pad(x, (0, self.part.padding[1], 0, self.part.padding[0]))
        if x.is_cuda:
            x = x.contiguous(memory_format=torch.channels_last)
        return self.convolutions(scaled(x, self.offset, self.scale, self.limit)).flatten(1)


class Vector(Encoder):
    """Numbers, or one-hot categories."""

    element: Tensor
    category: Tensor

    def __init__(self, part: Part, normalized: bool) -> None:
        super().__init__(part, normalized)
        self.size = sum(part.counts) or part.size
        # For each one-hot column: the element that it looks at, and the value that lights it.
        element = torch.tensor([i for i, n in enumerate(part.counts) for _ in range(n)])
        category = torch.tensor([float(k) for n in part.counts for k in range(n)])
        self.register_buffer("element", element, persistent=False)
        self.register_buffer("category", category, persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        x = scaled(values.reshape(-1, self.part.size).float(), self.offset, self.scale, self.limit)
        return (x[:, self.element] == self.category).float() if self.part.counts else x


class QNetwork(nn.Module):
    value_mean: Tensor
    value_scale: Tensor

    def __init__(self, spaces: Spaces, settings: Settings) -> None:
        super().__init__()
        normalized, actions = settings.normalize_observations, spaces.action_count
        self.encoders: Any = nn.ModuleList(
            Image(part, settings) if part.kind == "image" else Vector(part, normalized)
            for part in spaces.parts
        )
        sizes: list[Any] = [encoder.size for encoder in self.encoders]
        widths = [sum(sizes), *settings.hidden]
        stream, dueling = widths[-1], settings.dueling and settings.hidden
        if dueling:
            widths[-1] *= 2  # the advantage stream, then the value stream
        _check_size(sum(map(math.prod, pairwise(widths))) + stream * actions, "hidden")
        self.hidden = activated([nn.Linear(*w) for w in pairwise(widths)], settings.layer_norm)
        self.head = nn.Linear(stream, actions, bias=not settings.shared_bias)
        self.value = nn.Linear(stream, 1) if dueling else None
        self.shared_bias = nn.Parameter(torch.zeros(1)) if settings.shared_bias else None
        self.register_buffer("value_mean", torch.zeros(1), settings.normalize_values)
        self.register_buffer("value_scale", torch.ones(1), settings.normalize_values)
        if settings.initial_weights == "orthogonal":
            self._start_orthogonal()

    def forward(self, parts: list[Tensor]) -> Tensor:
        encoded = [encode(part) for encode, part in zip(self.encoders, parts, strict=True)]
        x = self.hidden(encoded[0] if len(encoded) == 1 else torch.cat(encoded, dim=1))
        if self.value is None:
            q = self.head(x)
        else:
            advantage_stream, value_stream = x.chunk(2, dim=1)
            advantages = self.head(advantage_stream)
            q = advantages + (self.value(value_stream) - advantages.mean(1, keepdim=True))
        if self.shared_bias is not None:
            q = q + self.shared_bias
        return torch.addcmul(self.value_mean, q, self.value_scale)

    def normalize_values(self, mean: float, scale: float, keep_outputs: bool) -> None:
        """To keep the Q-values as they are, the last layer makes up for the change."""
        if keep_outputs:
            last = [*self.head.parameters(), *(self.value.parameters() if self.value else ())]
            last += [] if self.shared_bias is None else [self.shared_bias]
            for parameter in last:
                parameter.mul_(self.value_scale / scale)
            last[-1].add_((self.value_mean - mean) / scale)  # a bias that reaches every action
        self.value_mean.fill_(mean)
        self.value_scale.fill_(scale)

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


class Ensemble(nn.Module):
    """As many networks as the algorithm has. It acts on their mean."""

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
        return ensemble_mean([member(parts) for member in self.members])

    def trainable(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def unit_weights(self) -> list[np.ndarray]:
        """Places among the trainable weights, in tables with a column for each hidden unit.
        A column's gradients are zero while its unit is dead."""
        chosen = [
            layer.bias
            for sequence in self.modules()
            if isinstance(sequence, nn.Sequential)
            for layer, following in pairwise(sequence)
            if isinstance(layer, nn.Linear | nn.Conv2d) and isinstance(following, nn.ReLU)
        ]
        for member in self.members:
            # LayerNorm passes a gradient to every bias, so there the outgoing weights serve.
            if isinstance(member, QNetwork) and hasattr(member.hidden, "norm_0"):
                layers = (*member.hidden, member.head, member.value)[1:]
                chosen += [layer.weight for layer in layers if isinstance(layer, nn.Linear)]
        starts = accumulate((each.numel() for each in self.trainable()), initial=0)
        return [
            start + np.arange(each.numel()).reshape(-1, each.shape[-1])
            for start, each in zip(starts, self.trainable(), strict=False)
            if any(each is one for one in chosen)
        ]

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **options: Any) -> Any:
        """PyTorch would convert a tensor of the wrong type, to absurd weights."""
        for name, ours in self.state_dict().items():
            if name in state_dict and state_dict[name].dtype != ours.dtype:
                raise ValueError(f"{name} holds {state_dict[name].dtype}, not {ours.dtype}")
        return super().load_state_dict(state_dict, *args, **options)


def ensemble_mean(values: list[Array]) -> Array:
    return values[0] if len(values) == 1 else sum(values[1:], values[0]) / len(values)


def _check_size(weights: int, setting: str) -> None:
    if weights > MAX_PARAMETERS:
        raise UserError(
            f"The network would have {weights:,} weights, and the limit is "
            f"{MAX_PARAMETERS:,}. Narrow {setting}, or shrink the observations."
        )
