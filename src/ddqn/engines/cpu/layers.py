"""Forward and backward through a program's layers, computing each distinct thing once.

Every layer, convolution or fully connected, is the same operation. Its input is a matrix of
distinct rows, and each output row has a window: the input row at each of its positions.

    output[r] = activation(bias + sum over p of input[window[r, p]] @ weights[p])

At one position many windows hold the same row, so each such product is computed once too.
A plain fully connected layer has one position, and window[r] = r, so nothing need be gathered.
"""

import numpy as np
from numba import carray

from ddqn.engines.cpu import layer_norm, matmul
from ddqn.engines.cpu.activations import NONE, RELU, activate, input_gradient
from ddqn.engines.cpu.simd import (
    LINE,
    SIMD_WIDTH,
    add,
    address,
    load,
    lowest_bit,
    nonzero,
    store,
    zeros,
)
from ddqn.jit import kernel, kernel_with

# Columns of the table that describes a program: the fields of `program.Layer`, then
# where the layer's windows and outputs start in their flat arrays. A bias follows its weights.
POSITIONS, INPUTS, OUTPUTS, DEPTH, USED, ACTIVATION, NORMALIZED, WEIGHTS_AT = range(8)
WINDOWS_AT, OUTPUTS_AT = 8, 9
# Rows of the scratch matrix of whole numbers.
MEMBER, PLACE, FIRST, ACTIVE = range(4)


@kernel
def forward(
    table: np.ndarray, parameters: np.ndarray, batch: tuple, outputs: np.ndarray, scratch: tuple
) -> None:
    """`batch` is the input rows, all layers' windows, and the row counts from the input on."""
    inputs, all_windows, counts = batch
    floats, numbers = scratch
    x = _matrix(inputs, 0, counts[0], table[0, INPUTS])
    for layer in range(len(table)):
        sizes, rows = table[layer], counts[layer + 1]
        positions, depth, width = sizes[POSITIONS], sizes[DEPTH], sizes[OUTPUTS]
        windows = _matrix(all_windows, sizes[WINDOWS_AT], rows, positions)
        out = _matrix(outputs, sizes[OUTPUTS_AT], rows, width)
        bias = _matrix(parameters, sizes[WEIGHTS_AT] + positions * depth * width, 1, width)
        for p in range(positions):
            weights = _matrix(parameters, sizes[WEIGHTS_AT] + p * depth * width, depth, width)
            count = _distinct(windows, p, numbers)
            gathered, product = x, out
            if positions > 1 or count < rows:
                gathered = _gather(x, numbers[MEMBER], _matrix(floats[0], 0, count, x.shape[1]))
                product = _matrix(floats[1], 0, count, width)
            if layer and sizes[USED] <= matmul.FEW:
                transposed = _transposed(weights, _first(sizes[USED], numbers[ACTIVE]), floats[3])
                matmul.few_columns(gathered, transposed, product)
            else:
                matmul.multiply(gathered, weights, product, floats[4:])
            kind = sizes[ACTIVATION] if p == positions - 1 and not sizes[NORMALIZED] else NONE
            for r in range(rows):
                place = numbers[PLACE, r]
                for j in range(0, width, SIMD_WIDTH):
                    so_far = load(out, r, j) if p else load(bias, 0, j)
                    values = add(so_far, load(product, place, j))
                    store(out, r, j, activate(kind, values))
        if sizes[NORMALIZED]:
            standardized, scales = _norm_buffers(outputs, sizes, rows)
            layer_norm.forward(out, sizes[USED], standardized, scales)
            for j in range(0, out.size, SIMD_WIDTH):
                store(out, 0, j, activate(sizes[ACTIVATION], load(standardized, 0, j)))
        x = out


@kernel
def backward(
    table: np.ndarray,
    parameters: np.ndarray,
    batch: tuple,
    outputs: np.ndarray,
    scratch: tuple,
    gradient_arrays: tuple,
    gradient: np.ndarray,
    task: tuple[int, int, int, int],
) -> None:
    """Back from layer `top` to layer `bottom`, for one of `shares` shares of their positions.

    Gradients at a layer's outputs are read from the first of `gradient_arrays`, and those at its
    inputs are written to the second. Both are laid out as `outputs` is, and may be one array.
    """
    top, bottom, share, shares = task
    output_gradients, input_gradients = gradient_arrays
    inputs, all_windows, counts = batch
    floats, numbers = scratch
    buffer = floats[4:]
    for layer in range(top, bottom - 1, -1):
        sizes, rows = table[layer], counts[layer + 1]
        positions, depth, width = sizes[POSITIONS], sizes[DEPTH], sizes[OUTPUTS]
        windows = _matrix(all_windows, sizes[WINDOWS_AT], rows, positions)
        y_gradient = _matrix(output_gradients, sizes[OUTPUTS_AT], rows, width)
        below, kind = table[max(layer - 1, 0), OUTPUTS_AT], table[max(layer - 1, 0), ACTIVATION]
        x = _matrix(outputs if layer else inputs, below, counts[layer], sizes[INPUTS])
        x_gradient = _cleared(
            _matrix(input_gradients, below, counts[layer] if layer else 0, x.shape[1])
        )
        if share == 0:
            bias_at = sizes[WEIGHTS_AT] + positions * depth * width
            bias_gradient = _cleared(_matrix(gradient, bias_at, 1, width))
            for r in range(rows):
                _add_row(bias_gradient, 0, y_gradient, r)
        for p in range(positions * share // shares, positions * (share + 1) // shares):
            at = sizes[WEIGHTS_AT] + p * depth * width
            weights = _matrix(parameters, at, depth, width)
            weight_gradient = _matrix(gradient, at, depth, width)
            count = _distinct(windows, p, numbers)
            gathered, summed = x, y_gradient
            if positions > 1 or count < rows:
                gathered = _gather(x, numbers[MEMBER], _matrix(floats[0], 0, count, x.shape[1]))
                summed = _cleared(_matrix(floats[1], 0, count, width))
                for r in range(rows):
                    _add_row(summed, np.int64(numbers[PLACE, r]), y_gradient, r)
            back = _matrix(floats[2], 0, count, x.shape[1])
            live = numbers[ACTIVE, :0]
            if layer and positions == 1:
                live = _live_columns(summed, numbers[ACTIVE])
            if 0 < len(live) <= width // 2:
                _live_backward(gathered, weights, summed, weight_gradient, back, live, floats)
            else:
                matmul.multiply_transposed(gathered, summed, weight_gradient, buffer)
                if layer and kind == RELU and matmul.is_wide(width):
                    matmul.input_gradient_where_active(
                        gathered, summed, weights, _cleared(back), buffer
                    )
                elif layer:
                    transposed = _transposed(
                        weights, _first(sizes[USED], numbers[ACTIVE]), floats[3]
                    )
                    matmul.multiply(summed, transposed, back, buffer)
            for i in range(count if layer else 0):
                member = numbers[MEMBER, i]
                if member >= len(x_gradient):
                    continue  # observed numbers, kept after x's rows: no layer made them
                for j in range(0, depth, SIMD_WIDTH):
                    passed = input_gradient(kind, load(gathered, i, j), load(back, i, j))
                    store(x_gradient, member, j, add(load(x_gradient, member, j), passed))
        if layer and table[layer - 1, NORMALIZED]:  # no layer above such a one is done in shares
            standardized, scales = _norm_buffers(outputs, table[layer - 1], len(x))
            layer_norm.backward(x_gradient, table[layer - 1, USED], standardized, scales)


@kernel
def _norm_buffers(outputs: np.ndarray, sizes: np.ndarray, rows: int) -> tuple:
    """Two more matrices like a normalized layer's outputs follow those."""
    at, size = sizes[OUTPUTS_AT], rows * sizes[OUTPUTS]
    first = _matrix(outputs, at + size, rows, sizes[OUTPUTS])
    return first, _matrix(outputs, at + 2 * size, rows, sizes[OUTPUTS])


@kernel
def _live_backward(
    x: np.ndarray,
    weights: np.ndarray,
    y_gradient: np.ndarray,
    weight_gradient: np.ndarray,
    x_gradient: np.ndarray,
    live: np.ndarray,
    floats: np.ndarray,
) -> None:
    """Both products, for the `live` outputs alone. Training often leaves few of a wide layer's."""
    picked = _matrix(floats[4], 0, len(y_gradient), len(live))
    for r in range(len(y_gradient)):
        for j in range(len(live)):
            picked[r, j] = y_gradient[r, live[j]]
    transposed = _transposed(weights, live, floats[3])
    matmul.dense(picked, transposed, x_gradient)
    matmul.dense(picked.T, x, transposed)
    for start in range(0, len(weights), LINE):
        _cleared(weight_gradient[start : start + LINE])
        for j in range(len(live)):
            column = live[j]
            for k in range(LINE):
                weight_gradient[np.uint64(start + k), column] = transposed[j, np.uint64(start + k)]


@kernel
def _live_columns(matrix: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Those that are not all zero."""
    count = 0
    for start in range(0, matrix.shape[1], SIMD_WIDTH):
        live = 0
        for r in range(len(matrix)):
            live |= nonzero(load(matrix, r, start))
        while live:
            columns[count], live = start + lowest_bit(live), live & (live - 1)
            count += 1
    return columns[:count]


@kernel
def _first(count: int, columns: np.ndarray) -> np.ndarray:
    for j in range(count):
        columns[j] = j
    return columns[:count]


@kernel
def _transposed(matrix: np.ndarray, columns: np.ndarray, buffer: np.ndarray) -> np.ndarray:
    """matrix[:, columns].T, padded to whole vectors."""
    out = _matrix(buffer, 0, len(columns), -(-len(matrix) // SIMD_WIDTH) * SIMD_WIDTH)
    for j in range(len(columns) if len(matrix) % SIMD_WIDTH else 0):
        store(out, j, out.shape[1] - SIMD_WIDTH, zeros())
    for start in range(0, len(matrix), LINE):
        for j in range(len(columns)):
            column = columns[j]
            for k in range(LINE):
                out[j, np.uint64(start + k)] = matrix[np.uint64(start + k), column]
    return out


@kernel
def _distinct(windows: np.ndarray, p: int, numbers: np.ndarray) -> int:
    """List the distinct rows at position p, and each window's place in that list.

    In three loops, so that no load has to wait for a store whose address is not yet known.
    """
    members, places, firsts = numbers[MEMBER], numbers[PLACE], numbers[FIRST]
    column, count = windows[:, p], np.uint64(0)
    for r in range(len(column) - 1, -1, -1):
        firsts[column[np.uint64(r)]] = r
    for r in range(len(column)):
        members[count], places[r] = column[r], count
        count += np.uint64(firsts[column[r]] == r)
    for r in range(len(column)):
        places[r] = places[firsts[column[r]]]
    return int(np.int64(count))


@kernel
def _gather(x: np.ndarray, members: np.ndarray, out: np.ndarray) -> np.ndarray:
    for i in range(len(out)):  # in order: a row of the first layer's input may overhang the next
        for j in range(0, x.shape[1], SIMD_WIDTH):
            store(out, i, j, load(x, members[i], j))
    return out


@kernel
def _cleared(matrix: np.ndarray) -> np.ndarray:
    for j in range(0, matrix.size, SIMD_WIDTH):  # may run on into the padding that follows
        store(matrix, 0, j, zeros())
    return matrix


@kernel
def _add_row(into: np.ndarray, row: int, source: np.ndarray, source_row: int) -> None:
    for j in range(0, into.shape[1], SIMD_WIDTH):
        store(into, row, j, add(load(into, row, j), load(source, source_row, j)))


@kernel_with(
    "float32[:, ::1](float32[::1], intp, intp, intp)",
    "uint32[:, ::1](uint32[::1], intp, intp, intp)",
)
def _matrix(flat: np.ndarray, start: int, rows: int, columns: int) -> np.ndarray:
    """A view that owns nothing, so that passing it around counts no references."""
    return carray(address(flat, start), (rows, columns))
