"""Matrix products, dense or skipping zeros. Both ways give the same bits.

After a ReLU most inputs are zero. Skipping one costs a few instructions, which pays once it
saves a row of weights that fills half of the vector registers.
"""

import numpy as np
from numba import njit

from ddqn.engines.cpu.simd import (
    SIMD_WIDTH,
    add,
    broadcast,
    load,
    lowest_bit,
    multiply_add,
    nonzero,
    store,
    total,
    zeros,
)
from ddqn.jit import kernel, kernel_with

BLOCK = 4 * SIMD_WIDTH  # columns that the sparse products hold in registers
FEW = 4  # outputs, up to which a dot product each beats a whole vector of mostly padding
SPAN = 64  # terms that one mask covers, a bit each
COPY_FROM = 24  # rows, from which a block of the second factor is worth a compact copy
DEPTH = 128  # terms summed at a time, so that both factors stay in the first-level cache


@kernel
def multiply(x: np.ndarray, weights: np.ndarray, out: np.ndarray, buffer: np.ndarray) -> None:
    """out = x @ weights. Columns of x beyond the rows of the weights are left out."""
    if _is_sparse(x, weights):
        _sparse(x, _row_masks(x, len(weights)), weights, out, buffer)
    else:
        dense(x, weights, out)


@kernel
def multiply_transposed(
    x: np.ndarray, y_gradient: np.ndarray, out: np.ndarray, buffer: np.ndarray
) -> None:
    """out = x.T @ y_gradient. Columns of x beyond the rows of `out` are left out."""
    if _is_sparse(x, y_gradient):
        _sparse(x.T[: len(out)], _column_masks(x), y_gradient, out, buffer)
    else:
        dense(x.T[: len(out)], y_gradient, out)


@kernel
def is_wide(width: int) -> bool:
    return width >= 128 and width % BLOCK == 0


@kernel_with("void(float32[:, :], float32[:, ::1], float32[:, ::1])")
def dense(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    """out = a @ b, in tiles of six rows by one vector: twelve registers of sums.

    Columns of `a` beyond the rows of `b` are left out.
    """
    last = len(a) - 1
    for start in range(0, len(b), DEPTH):
        for column in range(0, b.shape[1], SIMD_WIDTH):
            for r0 in range(0, len(a), 6):
                # A tile that overhangs computes the last row several times.
                r1, r2, r3 = min(r0 + 1, last), min(r0 + 2, last), min(r0 + 3, last)
                r4, r5 = min(r0 + 4, last), min(r0 + 5, last)
                s0 = s1 = s2 = s3 = s4 = s5 = zeros()
                if start:
                    s0, s1, s2 = load(out, r0, column), load(out, r1, column), load(out, r2, column)
                    s3, s4, s5 = load(out, r3, column), load(out, r4, column), load(out, r5, column)
                for k in range(start, min(start + DEPTH, len(b))):
                    row = load(b, k, column)
                    s0 = multiply_add(broadcast(a, r0, k), row, s0)
                    s1 = multiply_add(broadcast(a, r1, k), row, s1)
                    s2 = multiply_add(broadcast(a, r2, k), row, s2)
                    s3 = multiply_add(broadcast(a, r3, k), row, s3)
                    s4 = multiply_add(broadcast(a, r4, k), row, s4)
                    s5 = multiply_add(broadcast(a, r5, k), row, s5)
                store(out, r0, column, s0)
                store(out, r1, column, s1)
                store(out, r2, column, s2)
                store(out, r3, column, s3)
                store(out, r4, column, s4)
                store(out, r5, column, s5)


@kernel
def few_columns(x: np.ndarray, transposed: np.ndarray, out: np.ndarray) -> None:
    """out = x @ transposed.T, with zeros in the rest of its one vector."""
    for row in range(len(x)):
        store(out, row, 0, zeros())
        for j in range(len(transposed)):
            sums = zeros()
            for k in range(0, x.shape[1], SIMD_WIDTH):
                sums = multiply_add(load(x, row, k), load(transposed, j, k), sums)
            out[row, j] = total(sums)


@kernel
def input_gradient_where_active(
    x: np.ndarray, y_gradient: np.ndarray, weights: np.ndarray, out: np.ndarray, buffer: np.ndarray
) -> None:
    """out += y_gradient @ weights.T where x is not zero, for a wide layer.

    Elsewhere the ReLU that made x would discard the gradient anyway.
    """
    masks = _column_masks(x)
    for column in range(0, weights.shape[1], BLOCK):
        for span in range(len(masks)):
            start = span * SPAN
            _copy_block(y_gradient, start, column, buffer)
            for k in range(len(weights)):
                active = masks[span, k]
                w0, w1, w2, w3 = _load_block(weights, k, column)
                while active:
                    row, active = lowest_bit(active), active & (active - 1)
                    g0, g1, g2, g3 = _load_block(buffer, 0, row * BLOCK)
                    left = multiply_add(g2, w2, multiply_add(g0, w0, zeros()))
                    right = multiply_add(g3, w3, multiply_add(g1, w1, zeros()))
                    out[np.uint64(start + row), k] += total(add(left, right))


@kernel
def _is_sparse(x: np.ndarray, other: np.ndarray) -> bool:
    """Whether `_sparse` would beat `dense`. A guess will do."""
    if other.shape[1] % BLOCK:
        return False
    active = 0
    for k in range(x.shape[1]):
        active += (x[0, k] != 0) + (x[len(x) // 2, k] != 0) + (x[len(x) - 1, k] != 0)
    return len(x) < 4 or active < 2 * x.shape[1]  # under two thirds


@kernel
def _row_masks(x: np.ndarray, columns: int) -> np.ndarray:
    """(span, row): a bit for each of the span's columns that is not zero."""
    masks = np.empty((-(-columns // SPAN), len(x)), np.int64)
    for span in range(len(masks)):
        length = min(SPAN, columns - span * SPAN)
        within = -1 if length == SPAN else (1 << length) - 1
        for row in range(len(x)):
            active = 0
            for k in range(0, length, SIMD_WIDTH):
                active |= nonzero(load(x, row, span * SPAN + k)) << k
            masks[span, row] = active & within
    return masks


@kernel
def _column_masks(x: np.ndarray) -> np.ndarray:
    """The `_row_masks` of x.T."""
    masks = np.zeros((-(-len(x) // SPAN), x.shape[1]), np.int64)
    for row in range(len(x)):
        into, bit = masks[row // SPAN], 1 << row % SPAN
        for k in range(x.shape[1]):
            into[k] |= bit if x[row, k] != 0 else 0
    return masks


@njit(inline="always")
def _copy_block(matrix: np.ndarray, start: int, column: int, buffer: np.ndarray) -> None:
    """In place, rows a power of two apart would all compete for the same few cache sets."""
    for k in range(min(SPAN, len(matrix) - start)):
        _store_block(buffer, 0, k * BLOCK, _load_block(matrix, start + k, column))


@njit(inline="always")
def _load_block(matrix: np.ndarray, row: int, column: int) -> tuple:
    return (
        load(matrix, row, column),
        load(matrix, row, column + SIMD_WIDTH),
        load(matrix, row, column + 2 * SIMD_WIDTH),
        load(matrix, row, column + 3 * SIMD_WIDTH),
    )


@njit(inline="always")
def _store_block(matrix: np.ndarray, row: int, column: int, vectors: tuple) -> None:
    store(matrix, row, column, vectors[0])
    store(matrix, row, column + SIMD_WIDTH, vectors[1])
    store(matrix, row, column + 2 * SIMD_WIDTH, vectors[2])
    store(matrix, row, column + 3 * SIMD_WIDTH, vectors[3])


@kernel_with(
    "void(float32[:, :], int64[:, ::1], float32[:, ::1], float32[:, ::1], float32[:, ::1])"
)
def _sparse(
    a: np.ndarray, masks: np.ndarray, b: np.ndarray, out: np.ndarray, buffer: np.ndarray
) -> None:
    """out = a @ b, a span by a block of b at a time, which stays in the first-level cache."""
    for column in range(0, b.shape[1], BLOCK):
        for span in range(len(masks)):
            start = span * SPAN
            block, first, stride = b, start * b.shape[1] + column, b.shape[1]
            if len(a) >= COPY_FROM and stride > BLOCK:
                _copy_block(b, start, column, buffer)
                block, first, stride = buffer, 0, BLOCK
            for row in range(len(a)):
                active = masks[span, row]
                s0 = s1 = s2 = s3 = zeros()
                if span:
                    s0, s1, s2, s3 = _load_block(out, row, column)
                while active:
                    k, active = lowest_bit(active), active & (active - 1)
                    factor = broadcast(a, row, start + k)
                    w0, w1, w2, w3 = _load_block(block, 0, first + k * stride)
                    s0, s1 = multiply_add(factor, w0, s0), multiply_add(factor, w1, s1)
                    s2, s3 = multiply_add(factor, w2, s2), multiply_add(factor, w3, s3)
                _store_block(out, row, column, (s0, s1, s2, s3))
