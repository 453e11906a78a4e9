"""From a network to a program that is known to compute the same."""

import numpy as np
import torch
from torch.nn.utils import parameters_to_vector

from ddqn.agent.networks import Ensemble, unpack
from ddqn.engines.cpu.passes import Actor
from ddqn.engines.cpu.program import Program, Unsupported
from ddqn.spaces import Part, Spaces

TRIAL_ROWS, TOLERANCE = 4, 1e-4  # the second as a share of the largest output


def compile_network(spaces: Spaces, network: Ensemble) -> tuple[Program, np.ndarray]:
    """The program and its parameters. Raises `Unsupported` unless it equals the network.

    The list of layers cannot show an edit to a `forward`, so both are tried on random inputs.
    """
    program = Program(spaces, network)
    if any(parameter.dtype != torch.float32 for parameter in network.parameters()):
        raise Unsupported("its weights are not float32")
    parameters = program.lay_out(parameters_to_vector(network.parameters()))
    rng = np.random.default_rng(0)
    rows = spaces.pack([_random(part, rng) for part in spaces.parts])
    with torch.no_grad(), torch.random.fork_rng(devices=[]):  # an edit may have added dropout
        wanted = network.train()(unpack(spaces, torch.from_numpy(rows))).numpy()
    network.eval()
    difference = np.abs(Actor(program, parameters, TRIAL_ROWS)(rows) - wanted).max()
    allowed = TOLERANCE * max(np.abs(wanted).max(), program.value_statistics[1] / 100)
    if not difference <= allowed:  # a NaN fails too
        raise Unsupported("its forward gives other values than its layers' kernels")
    return program, parameters


def _random(part: Part, rng: np.random.Generator) -> np.ndarray:
    shape = TRIAL_ROWS, part.size
    if part.counts:
        return rng.integers(part.counts, size=shape) + np.array(part.offset)
    low = 0 if part.kind == "image" else -4
    return rng.uniform(low, max(-low, 1), shape) / np.array(part.scale) + np.array(part.offset)
