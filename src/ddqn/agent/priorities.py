"""Proportional prioritized replay (Schaul et al., 2016), on a sum tree.

Node 1 is the root, node i has children 2i and 2i+1, and the second half of the array holds one
leaf a replay slot. Node 0 holds the highest priority yet, which new transitions get.
"""

import numpy as np

from ddqn.jit import kernel

FLOOR = 1e-6  # added to each error, so that every transition can still be drawn


def empty_tree(capacity: int) -> np.ndarray:
    tree = np.zeros(2 << (capacity - 1).bit_length())
    tree[0] = 1.0
    return tree


@kernel
def assign(tree: np.ndarray, slot: int, priority: float) -> None:
    node = len(tree) // 2 + slot
    tree[node] = priority
    tree[0] = max(tree[0], priority)
    while node > 1:
        node //= 2
        tree[node] = tree[2 * node] + tree[2 * node + 1]  # summed afresh, so nothing drifts


@kernel
def assign_errors(tree: np.ndarray, slots: np.ndarray, errors: np.ndarray, exponent: float) -> None:
    for i in range(len(slots)):
        assign(tree, slots[i], (abs(errors[i]) + FLOOR) ** exponent)


@kernel
def find(tree: np.ndarray, fraction: float) -> int:
    """The slot that lies this fraction of the way through the total priority."""
    node, remaining = 1, fraction * tree[1]
    while node < len(tree) // 2:
        node *= 2
        if remaining >= tree[node]:
            remaining -= tree[node]
            node += 1
    return node - len(tree) // 2
