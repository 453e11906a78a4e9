"""Matrix products, dense or skipping zeros. Both ways give the same bits.

After a ReLU most inputs are zero, and so are most gradients. Skipping one costs a few
instructions, which pays once it saves a row that fills half of the vector registers. So the second
factor is at most BLOCK columns wide, which also keeps it in the first-level cache.
"""

import numpy as np
from numba import njit

from ddqn.engines.cpu.simd import (
    LINE,
    SIMD_WIDTH,
    SQUARE,
    broadcast,
    load,
    lowest_bit,
    matrix_at,
    multiply_add,
    nonzero,
    prefetch,
    store,
    total,
    transpose_square,
    zeros,
)
from ddqn.jit import kernel, kernel_with

BLOCK = 4 * SIMD_WIDTH  # columns that the sparse product holds in registers
FEW = 4  # outputs, up to which a dot product each beats a whole vector of mostly padding
SPAN = 64  # terms that one mask covers, a bit each
DEPTH = 128  # terms summed at a time, so that both factors stay in the first-level cache
SPARSE_BELOW = 0.75  # the share of terms that are not zero
TRANSPOSING = 5  # a product takes as long to transpose as this many of its terms to add


@kernel
def masks_for(x: np.ndarray, rows: np.ndarray, terms: int, width: int) -> np.ndarray:
    """What `multiply` needs to skip the zeros in x[rows, :terms]. Empty if that would not pay."""
    if width < BLOCK or (len(rows) >= 4 and _density(x, rows, terms) >= SPARSE_BELOW):
        return np.empty((0, 0), np.int64)
    return _masks(x, rows, terms)


@kernel
def multiply(
    x: np.ndarray, rows: np.ndarray, masks: np.ndarray, b: np.ndarray, out: np.ndarray, add: bool
) -> None:
    """out = x[rows] @ b, or with `add`, out += that. Columns of x beyond b's rows are left out."""
    if len(masks) and b.shape[1] == BLOCK:
        _sparse(x, rows, masks, b, out, add)
    else:
        _dense(x, rows, b, out, add)


@kernel
def multiply_transposed(
    x: np.ndarray, y: np.ndarray, out: np.ndarray, each: np.ndarray, buffers: np.ndarray
) -> None:
    """out = x.T @ y, skipping the zeros of whichever has more. Columns of x beyond the rows of
    `out` are left out. `each` counts up from 0."""
    terms, columns, y_columns = len(x), each[: len(out)], each[: y.shape[1]]
    by_x = _density(x, each[:terms], len(out)) if y.shape[1] == BLOCK else 1.0
    by_y = _density(y, each[:terms], y.shape[1]) if len(out) == BLOCK else 1.0
    if by_y + TRANSPOSING / terms < min(by_x, SPARSE_BELOW):
        a = transposed(y, y.shape[1], buffers[0])
        product = matrix_at(buffers[1], 0, len(a), BLOCK)
        _sparse(a, y_columns, _masks(a, y_columns, terms), x, product, False)
        _transpose(product, len(out), out)
    elif by_x < SPARSE_BELOW:
        a = transposed(x, len(out), buffers[0])
        _sparse(a, columns, _masks(a, columns, terms), y, out, False)
    else:
        _dense(x.T, columns, y, out, False)


@kernel
def few_columns(x: np.ndarray, rows: np.ndarray, columns: np.ndarray, out: np.ndarray) -> None:
    """out = x[rows] @ columns.T, with zeros in the rest of its one vector."""
    for i in range(len(rows)):
        store(out, i, 0, zeros())
        for j in range(len(columns)):
            sums = zeros()
            for k in range(0, x.shape[1], SIMD_WIDTH):
                sums = multiply_add(load(x, rows[i], k), load(columns, j, k), sums)
            out[i, j] = total(sums)


@kernel
def transposed(matrix: np.ndarray, columns: int, buffer: np.ndarray) -> np.ndarray:
    """matrix[:, :columns].T, padded to whole vectors. The padding is zero beyond whole squares."""
    out = matrix_at(buffer, 0, columns, -(-len(matrix) // SIMD_WIDTH) * SIMD_WIDTH)
    for j in range(columns if len(matrix) % SIMD_WIDTH else 0):
        store(out, j, out.shape[1] - SIMD_WIDTH, zeros())
    _transpose(matrix, columns, out)
    return out


@kernel
def _transpose(matrix: np.ndarray, columns: int, out: np.ndarray) -> None:
    """In whole squares, which may overhang both matrices."""
    for row in range(0, len(matrix), SQUARE):
        for column in range(0, columns, SQUARE):
            transpose_square(matrix, row, column, out)


@kernel_with("void(float32[:, :], uint32[::1], float32[:, ::1], float32[:, ::1], boolean)")
def _dense(a: np.ndarray, rows: np.ndarray, b: np.ndarray, out: np.ndarray, add: bool) -> None:
    """In tiles of six rows by one vector: twelve registers of sums."""
    last = len(rows) - 1
    for start in range(0, len(b), DEPTH):
        for r0 in range(0, len(rows), 6):
            # A tile that overhangs computes the last row several times.
            r1, r2, r3 = min(r0 + 1, last), min(r0 + 2, last), min(r0 + 3, last)
            r4, r5 = min(r0 + 4, last), min(r0 + 5, last)
            a0, a1, a2, a3, a4, a5 = rows[r0], rows[r1], rows[r2], rows[r3], rows[r4], rows[r5]
            for column in range(0, b.shape[1], SIMD_WIDTH):
                s0 = s1 = s2 = s3 = s4 = s5 = zeros()
                if start or add:
                    s0, s1, s2 = load(out, r0, column), load(out, r1, column), load(out, r2, column)
                    s3, s4, s5 = load(out, r3, column), load(out, r4, column), load(out, r5, column)
                for k in range(start, min(start + DEPTH, len(b))):
                    row = load(b, k, column)
                    s0 = multiply_add(broadcast(a, a0, k), row, s0)
                    s1 = multiply_add(broadcast(a, a1, k), row, s1)
                    s2 = multiply_add(broadcast(a, a2, k), row, s2)
                    s3 = multiply_add(broadcast(a, a3, k), row, s3)
                    s4 = multiply_add(broadcast(a, a4, k), row, s4)
                    s5 = multiply_add(broadcast(a, a5, k), row, s5)
                store(out, r0, column, s0)
                store(out, r1, column, s1)
                store(out, r2, column, s2)
                store(out, r3, column, s3)
                store(out, r4, column, s4)
                store(out, r5, column, s5)


@njit(inline="always")
def _load_block(matrix: np.ndarray, at: int) -> tuple:
    return (
        load(matrix, 0, at),
        load(matrix, 0, at + SIMD_WIDTH),
        load(matrix, 0, at + 2 * SIMD_WIDTH),
        load(matrix, 0, at + 3 * SIMD_WIDTH),
    )


@kernel_with(
    "void(float32[:, ::1], uint32[::1], int64[:, ::1], float32[:, ::1], float32[:, ::1], boolean)"
)
def _sparse(
    a: np.ndarray, rows: np.ndarray, masks: np.ndarray, b: np.ndarray, out: np.ndarray, add: bool
) -> None:
    """A span of b at a time, which stays in the first-level cache."""
    size = min(SPAN, len(b)) * BLOCK
    lines = size // LINE // len(rows) + 1
    for span in range(len(masks)):
        start = span * SPAN
        for i in range(len(rows)):
            # The CPU cannot foresee reads that skip, so each row fetches some of the next span.
            for line in range(i * lines, (i + 1) * lines):
                prefetch(b, 0, (span + 1) * size + line * LINE)
            active, row = masks[span, i], rows[i]
            s0 = s1 = s2 = s3 = zeros()
            if span or add:
                s0, s1, s2, s3 = _load_block(out, i * BLOCK)
            while active:
                k, active = start + lowest_bit(active), active & (active - 1)
                factor = broadcast(a, row, k)
                w0, w1, w2, w3 = _load_block(b, k * BLOCK)
                s0, s1 = multiply_add(factor, w0, s0), multiply_add(factor, w1, s1)
                s2, s3 = multiply_add(factor, w2, s2), multiply_add(factor, w3, s3)
            store(out, i, 0, s0)
            store(out, i, SIMD_WIDTH, s1)
            store(out, i, 2 * SIMD_WIDTH, s2)
            store(out, i, 3 * SIMD_WIDTH, s3)


@kernel
def _density(x: np.ndarray, rows: np.ndarray, terms: int) -> float:
    """The share of x[rows, :terms] that is not zero. A guess will do."""
    a, b, c, active = x[rows[0]], x[rows[len(rows) // 2]], x[rows[-1]], 0
    for k in range(terms):
        active += (a[k] != 0) + (b[k] != 0) + (c[k] != 0)
    return active / (3 * terms)


@kernel
def _masks(x: np.ndarray, rows: np.ndarray, terms: int) -> np.ndarray:
    """(span, row): a bit for each of the span's terms that is not zero."""
    masks = np.empty((-(-terms // SPAN), len(rows)), np.int64)
    for span in range(len(masks)):
        length = min(SPAN, terms - span * SPAN)
        within = -1 if length == SPAN else (1 << length) - 1
        for i in range(len(rows)):
            active = 0
            for k in range(0, length, SIMD_WIDTH):
                active |= nonzero(load(x, rows[i], span * SPAN + k)) << k
            masks[span, i] = active & within
    return masks
