"""`nn.LayerNorm` with no weights of its own, on the first `used` columns of each row.

`backward` needs the `standardized` rows, and in `scales` the inverse of each one's deviation.
"""

import numpy as np

from ddqn.jit import kernel_with

EPSILON = 1e-5  # PyTorch's


@kernel_with(fastmath={"reassoc", "contract"})
def forward(sums: np.ndarray, used: int, standardized: np.ndarray, scales: np.ndarray) -> None:
    for r in range(len(sums)):
        mean = variance = np.float32(0)
        for j in range(used):
            mean += sums[r, j]
        mean /= np.float32(used)
        for j in range(used):
            variance += (sums[r, j] - mean) * (sums[r, j] - mean)
        scale = scales[r, 0] = np.float32(1 / np.sqrt(variance / used + EPSILON))
        for j in range(sums.shape[1]):
            standardized[r, j] = (sums[r, j] - mean) * scale if j < used else np.float32(0)


@kernel_with(fastmath={"reassoc", "contract"})
def backward(gradient: np.ndarray, used: int, standardized: np.ndarray, scales: np.ndarray) -> None:
    """In place, from the gradient at the standardized rows to that at the sums."""
    for r in range(len(gradient)):
        mean = slope = np.float32(0)
        for j in range(used):
            mean += gradient[r, j]
            slope += gradient[r, j] * standardized[r, j]
        mean, slope, scale = mean / np.float32(used), slope / np.float32(used), scales[r, 0]
        for j in range(used):
            gradient[r, j] = (gradient[r, j] - mean - slope * standardized[r, j]) * scale
