"""Forward and backward through a program's layers, computing each distinct thing once.

Every layer, convolution or fully connected, is the same operation. Its input is a matrix of
distinct rows, and each output row has a window: the input row at each of its positions.

    output[r] = activation(bias + sum over p of input[window[r, p]] @ weights[p])

At one position many windows hold the same row, so each such product is computed once too.
A plain fully connected layer has one position, and window[r] = r.

A position's weights are stored in blocks of BLOCK outputs, so that they are read in order.
"""

import numpy as np

from ddqn.engines.cpu import layer_norm, matmul
from ddqn.engines.cpu.activations import NONE, activate, input_gradient
from ddqn.engines.cpu.matmul import BLOCK
from ddqn.engines.cpu.simd import SIMD_WIDTH, add, load, matrix_at, store, zeros
from ddqn.jit import kernel

# Columns of the table that describes a program: the fields of `program.Layer`, then
# where the layer's windows and outputs start in their flat arrays. A bias follows its weights.
POSITIONS, INPUTS, OUTPUTS, DEPTH, USED, ACTIVATION, NORMALIZED, WEIGHTS_AT = range(8)
WINDOWS_AT, OUTPUTS_AT = 8, 9
# Rows of the scratch matrix of whole numbers.
MEMBER, PLACE, FIRST, EACH = range(4)  # the last counts up from 0


@kernel
def forward(
    table: np.ndarray, parameters: np.ndarray, batch: tuple, outputs: np.ndarray, scratch: tuple
) -> None:
    """`batch` is the input rows, all layers' windows, and the row counts from the input on."""
    inputs, all_windows, counts = batch
    floats, numbers = scratch
    x = matrix_at(inputs, 0, counts[0], table[0, INPUTS])
    for layer in range(len(table)):
        sizes, rows = table[layer], counts[layer + 1]
        positions, depth, width = sizes[POSITIONS], sizes[DEPTH], sizes[OUTPUTS]
        windows = matrix_at(all_windows, sizes[WINDOWS_AT], rows, positions)
        out = matrix_at(outputs, sizes[OUTPUTS_AT], rows, width)
        bias = matrix_at(parameters, sizes[WEIGHTS_AT] + positions * depth * width, 1, width)
        for p in range(positions):
            members = _distinct(windows, p, numbers)
            masks = matmul.masks_for(x, members, depth, width)
            kind = sizes[ACTIVATION] if p == positions - 1 and not sizes[NORMALIZED] else NONE
            for first in range(0, width, BLOCK):
                weights = _block(parameters, sizes, p, first)
                product = matrix_at(floats[0], 0, len(members), weights.shape[1])
                if layer and sizes[USED] <= matmul.FEW:
                    columns = matmul.transposed(weights, sizes[USED], floats[1])
                    matmul.few_columns(x, members, columns, product)
                else:
                    matmul.multiply(x, members, masks, weights, product, False)
                for r in range(rows):
                    place = numbers[PLACE, r]
                    for j in range(0, product.shape[1], SIMD_WIDTH):
                        so_far = load(out, r, first + j) if p else load(bias, 0, first + j)
                        values = add(so_far, load(product, place, j))
                        store(out, r, first + j, activate(kind, values))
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
    for layer in range(top, bottom - 1, -1):
        sizes, rows = table[layer], counts[layer + 1]
        positions, depth, width = sizes[POSITIONS], sizes[DEPTH], sizes[OUTPUTS]
        windows = matrix_at(all_windows, sizes[WINDOWS_AT], rows, positions)
        y_gradient = matrix_at(output_gradients, sizes[OUTPUTS_AT], rows, width)
        below, kind = table[max(layer - 1, 0), OUTPUTS_AT], table[max(layer - 1, 0), ACTIVATION]
        x = matrix_at(outputs if layer else inputs, below, counts[layer], sizes[INPUTS])
        x_gradient = _cleared(
            matrix_at(input_gradients, below, counts[layer] if layer else 0, x.shape[1])
        )
        if share == 0:
            bias_at = sizes[WEIGHTS_AT] + positions * depth * width
            bias_gradient = _cleared(matrix_at(gradient, bias_at, 1, width))
            for r in range(rows):
                _add_row(bias_gradient, 0, y_gradient, r, 0)
        for p in range(positions * share // shares, positions * (share + 1) // shares):
            members = _distinct(windows, p, numbers)
            count, each = len(members), numbers[EACH]
            for first in range(0, width, BLOCK):
                summed = _cleared(_summed(floats[0], count, width, first))
                for r in range(rows):
                    _add_row(summed, np.int64(numbers[PLACE, r]), y_gradient, r, first)
            for start in range(0, depth, BLOCK):
                gathered = _gather(x, members, start, floats[1])
                back = matrix_at(floats[2], 0, count, gathered.shape[1])
                for first in range(0, width, BLOCK):
                    summed = _summed(floats[0], count, width, first)
                    weight_gradient = _block(gradient, sizes, p, first)[start : start + BLOCK]
                    matmul.multiply_transposed(gathered, summed, weight_gradient, each, floats[3:])
                    if layer:
                        weights = _block(parameters, sizes, p, first)[start : start + BLOCK]
                        used = min(sizes[USED] - first, BLOCK)
                        masks = matmul.masks_for(summed, each[:count], used, back.shape[1])
                        weights = matmul.transposed(weights, used, floats[3])
                        matmul.multiply(summed, each[:count], masks, weights, back, first > 0)
                for i in range(count if layer else 0):
                    member = members[i]
                    if member >= len(x_gradient):
                        continue  # observed numbers, kept after x's rows: no layer made them
                    for j in range(0, back.shape[1], SIMD_WIDTH):
                        passed = input_gradient(kind, load(gathered, i, j), load(back, i, j))
                        so_far = load(x_gradient, member, start + j)
                        store(x_gradient, member, start + j, add(so_far, passed))
        if layer and table[layer - 1, NORMALIZED]:  # no layer above such a one is done in shares
            standardized, scales = _norm_buffers(outputs, table[layer - 1], len(x))
            layer_norm.backward(x_gradient, table[layer - 1, USED], standardized, scales)


@kernel
def _norm_buffers(outputs: np.ndarray, sizes: np.ndarray, rows: int) -> tuple:
    """Two more matrices like a normalized layer's outputs follow those."""
    at, size = sizes[OUTPUTS_AT], rows * sizes[OUTPUTS]
    first = matrix_at(outputs, at + size, rows, sizes[OUTPUTS])
    return first, matrix_at(outputs, at + 2 * size, rows, sizes[OUTPUTS])


@kernel
def _block(parameters: np.ndarray, sizes: np.ndarray, p: int, first: int) -> np.ndarray:
    """Position p's weights for the outputs from `first`."""
    depth, width = sizes[DEPTH], sizes[OUTPUTS]
    at = sizes[WEIGHTS_AT] + (p * width + first) * depth
    return matrix_at(parameters, at, depth, min(width - first, BLOCK))


@kernel
def _summed(buffer: np.ndarray, count: int, width: int, first: int) -> np.ndarray:
    """A block of the output gradients, summed over the windows that share a distinct row."""
    return matrix_at(buffer, first * count, count, min(width - first, BLOCK))


@kernel
def _distinct(windows: np.ndarray, p: int, numbers: np.ndarray) -> np.ndarray:
    """The distinct rows at position p. Also notes each window's place among them.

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
    return members[: np.int64(count)]


@kernel
def _gather(x: np.ndarray, members: np.ndarray, start: int, buffer: np.ndarray) -> np.ndarray:
    """x[members, start : start + BLOCK]"""
    out = matrix_at(buffer, 0, len(members), min(x.shape[1] - start, BLOCK))
    for i in range(len(out)):  # in order: a row of the first layer's input may overhang the next
        for j in range(0, out.shape[1], SIMD_WIDTH):
            store(out, i, j, load(x, members[i], start + j))
    return out


@kernel
def _cleared(matrix: np.ndarray) -> np.ndarray:
    for j in range(0, matrix.size, SIMD_WIDTH):  # may run on into the padding that follows
        store(matrix, 0, j, zeros())
    return matrix


@kernel
def _add_row(into: np.ndarray, row: int, source: np.ndarray, source_row: int, first: int) -> None:
    for j in range(0, into.shape[1], SIMD_WIDTH):
        store(into, row, j, add(load(into, row, j), load(source, source_row, first + j)))
