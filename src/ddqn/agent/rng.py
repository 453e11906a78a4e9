"""Random numbers that are a function of a seed and a count, and so have no state to save."""

import numpy as np

from ddqn.jit import kernel, kernel_with


@kernel
def _scramble(bits: np.uint64) -> np.uint64:
    """One output of SplitMix64 (Steele, Lea and Flood, 2014)."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@kernel_with("float64(int64, int64, int64)")
def uniform(seed: int, event: int, draw: int) -> float:
    """The `draw`-th number in [0, 1) for the `event`-th step or update."""
    bits = _scramble(_scramble(_scramble(np.uint64(seed)) + np.uint64(event)) + np.uint64(draw))
    return float(bits >> np.uint64(11)) / 2.0**53
