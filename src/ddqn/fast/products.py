"""Matrix products: dense ones for narrow layers, and two that skip zeros for wide layers.

After a ReLU most inputs are zero. Skipping one costs a few instructions, which pays once it
saves a row of 128 weights or more.
"""

import numpy as np
from numba import njit

from ddqn.fast.simd import (
    STRIP,
    add,
    load,
    lowest_bit,
    multiply_add,
    nonzero,
    repeat,
    store,
    total,
    zeros,
)

BLOCK = 4 * STRIP  # columns that the sparse products hold in registers
FEW = 4  # outputs, up to which a dot product each beats a whole strip of mostly padding
DEPTH = 128  # terms summed at a time, so that both factors stay in the first-level cache

kernel = njit(cache=True, nogil=True, error_model="numpy")


@kernel
def is_wide(width: int) -> bool:
    return width >= 128 and width % BLOCK == 0


@kernel
def is_sparse(x: np.ndarray) -> bool:
    """Whether `sparse` would beat `dense`. A guess will do: both give the same bits."""
    active = 0
    for k in range(x.shape[1]):
        active += (x[0, k] != 0) + (x[len(x) // 2, k] != 0) + (x[len(x) - 1, k] != 0)
    return len(x) < 4 or 2 * active < 3 * x.shape[1]  # under half


@njit("void(float32[:, :], float32[:, ::1], float32[:, ::1])", cache=True, nogil=True)
def dense(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    """out = a @ b, in tiles of six rows by one strip: twelve registers of sums.

    Columns of `a` beyond the rows of `b` are left out.
    """
    last = len(a) - 1
    for start in range(0, len(b), DEPTH):
        for column in range(0, b.shape[1], STRIP):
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
                    s0 = multiply_add(repeat(a, r0, k), row, s0)
                    s1 = multiply_add(repeat(a, r1, k), row, s1)
                    s2 = multiply_add(repeat(a, r2, k), row, s2)
                    s3 = multiply_add(repeat(a, r3, k), row, s3)
                    s4 = multiply_add(repeat(a, r4, k), row, s4)
                    s5 = multiply_add(repeat(a, r5, k), row, s5)
                store(out, r0, column, s0)
                store(out, r1, column, s1)
                store(out, r2, column, s2)
                store(out, r3, column, s3)
                store(out, r4, column, s4)
                store(out, r5, column, s5)


@kernel
def sparse(x: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    """out = x @ weights, a strip of x's columns at a time, whose weights then stay in cache."""
    for column in range(0, weights.shape[1], BLOCK):
        for start in range(0, len(weights), STRIP):
            within = (1 << min(STRIP, len(weights) - start)) - 1
            for row in range(len(x)):
                active = nonzero(load(x, row, start)) & within
                s0 = s1 = s2 = s3 = zeros()
                if start:
                    if not active:
                        continue
                    s0, s1, s2, s3 = _load_block(out, row, column)
                while active:
                    k, active = start + lowest_bit(active), active & (active - 1)
                    factor = repeat(x, row, k)
                    w0, w1, w2, w3 = _load_block(weights, k, column)
                    s0, s1 = multiply_add(factor, w0, s0), multiply_add(factor, w1, s1)
                    s2, s3 = multiply_add(factor, w2, s2), multiply_add(factor, w3, s3)
                _store_block(out, row, column, (s0, s1, s2, s3))


@kernel
def few_columns(x: np.ndarray, flipped: np.ndarray, out: np.ndarray) -> None:
    """out = x @ flipped.T, with zeros in the rest of its one strip."""
    for row in range(len(x)):
        store(out, row, 0, zeros())
        for j in range(len(flipped)):
            sums = zeros()
            for k in range(0, x.shape[1], STRIP):
                sums = multiply_add(load(x, row, k), load(flipped, j, k), sums)
            out[row, j] = total(sums)


@kernel
def sparse_backward(
    x: np.ndarray,
    weights: np.ndarray,
    slopes: np.ndarray,
    weight_slopes: np.ndarray,
    x_slopes: np.ndarray,
    active: np.ndarray,
) -> None:
    """weight_slopes = x.T @ slopes, and x_slopes += slopes @ weights.T where x is not zero.

    Elsewhere the ReLU that made x would discard the slope anyway.
    """
    for k in range(x.shape[1]):
        count = np.uint64(0)
        for row in range(len(x)):
            active[count] = row
            count += np.uint64(x[row, k] != 0)
        for column in range(0, weights.shape[1], BLOCK):
            s0 = s1 = s2 = s3 = zeros()
            for i in range(count):
                row = active[i]
                factor = repeat(x, row, k)
                g0, g1, g2, g3 = _load_block(slopes, row, column)
                s0, s1 = multiply_add(factor, g0, s0), multiply_add(factor, g1, s1)
                s2, s3 = multiply_add(factor, g2, s2), multiply_add(factor, g3, s3)
                w0, w1, w2, w3 = _load_block(weights, k, column)
                left = multiply_add(g2, w2, multiply_add(g0, w0, zeros()))
                right = multiply_add(g3, w3, multiply_add(g1, w1, zeros()))
                x_slopes[row, k] += total(add(left, right))
            _store_block(weight_slopes, k, column, (s0, s1, s2, s3))


@njit(inline="always")
def _load_block(matrix: np.ndarray, row: int, column: int) -> tuple:
    return (
        load(matrix, row, column),
        load(matrix, row, column + STRIP),
        load(matrix, row, column + 2 * STRIP),
        load(matrix, row, column + 3 * STRIP),
    )


@njit(inline="always")
def _store_block(matrix: np.ndarray, row: int, column: int, strips: tuple) -> None:
    store(matrix, row, column, strips[0])
    store(matrix, row, column + STRIP, strips[1])
    store(matrix, row, column + 2 * STRIP, strips[2])
    store(matrix, row, column + 3 * STRIP, strips[3])
