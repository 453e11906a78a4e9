"""A vector of floats held in two vector registers, as a Numba type.

Numba vectorises simple loops, but will not keep a tile of sums in registers, which is what
makes a matrix product fast. LLVM maps a vector onto AVX-512, AVX2 or NEON. Nothing here checks
bounds: matrices are C-ordered, and a vector that overhangs a row reaches into the next, or into
the spare floats that follow every buffer.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray, config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, register_model

from ddqn.jit import kernel_with

_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
SIMD_WIDTH = 32 if "+avx512f" in _FEATURES else 16
LINE = 16  # floats in a cache line
SQUARE = 8  # the side of what is transposed at once
_VECTOR = ir.VectorType(ir.FloatType(), SIMD_WIDTH)


class Vector(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Vector")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Vector) -> None:
        super().__init__(manager, numba_type, _VECTOR)


vector = Vector()


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Of matrix[row, column], from an intrinsic's first three arguments."""
    matrix = context.make_array(signature.args[0])(context, builder, args[0])
    return cgutils.get_item_pointer(context, builder, signature.args[0], matrix, args[1:3])


def _word_address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Of flat[index], as a pointer to the type of the last argument."""
    pointer = _address(context, builder, signature, args[:2])
    return builder.bitcast(pointer, args[-1].type.as_pointer())


def _spread(builder: Any, number: Any) -> Any:
    first = builder.insert_element(_VECTOR(None), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), SIMD_WIDTH)(None))


def _call(builder: Any, name: str, result: Any, args: Any, **flags: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{SIMD_WIDTH}f32")
    return builder.call(function, args, **flags)


@intrinsic
def _pointer(typing: Any, flat: Any, index: Any) -> Any:
    """A pointer to flat[index]."""
    return types.CPointer(flat.dtype)(flat, types.intp), _address


@kernel_with(
    "float32[:, ::1](float32[::1], intp, intp, intp)",
    "uint32[:, ::1](uint32[::1], intp, intp, intp)",
)
def matrix_at(flat: np.ndarray, start: int, rows: int, columns: int) -> np.ndarray:
    """A view that owns nothing, so that passing it around counts no references."""
    return carray(_pointer(flat, start), (rows, columns))


@intrinsic
def load_word(typing: Any, flat: Any, index: Any, like: Any) -> Any:
    """As many bytes from flat[index] on as `like` has, at any alignment."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _word_address(context, builder, signature, args)
        return context.cast(builder, builder.load(pointer, align=1), like, types.uint64)

    return types.uint64(flat, types.intp, like), generate


@intrinsic
def store_word(typing: Any, flat: Any, index: Any, word: Any, like: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _word_address(context, builder, signature, args)
        builder.store(context.cast(builder, args[2], types.uint64, like), pointer, align=1)

    return types.void(flat, types.intp, types.uint64, like), generate


@intrinsic
def zeros(typing: Any) -> Any:
    return vector(), lambda *_: _VECTOR(None)


@intrinsic
def load(typing: Any, matrix: Any, row: Any, column: Any) -> Any:
    """matrix[row, column : column + SIMD_WIDTH]"""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _address(context, builder, signature, args)
        return builder.load(builder.bitcast(pointer, _VECTOR.as_pointer()), align=4)

    return vector(matrix, types.intp, types.intp), generate


@intrinsic
def store(typing: Any, matrix: Any, row: Any, column: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _address(context, builder, signature, args)
        builder.store(args[3], builder.bitcast(pointer, _VECTOR.as_pointer()), align=4)

    return types.void(matrix, types.intp, types.intp, vector), generate


@intrinsic
def prefetch(typing: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Start to bring that cache line in. It may lie outside the matrix."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer, number = _address(context, builder, signature, args), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, number, number, number])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [pointer, number(0), number(2), number(1)])  # read, L2, data

    return types.void(matrix, types.intp, types.intp), generate


@intrinsic
def broadcast(typing: Any, matrix: Any, row: Any, column: Any) -> Any:
    """matrix[row, column] in every lane. This matrix may have any layout."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _spread(builder, builder.load(_address(context, builder, signature, args)))

    return vector(matrix, types.intp, types.intp), generate


@intrinsic
def transpose_square(typing: Any, matrix: Any, row: Any, column: Any, out: Any) -> Any:
    """out[column:, row:] = matrix[row:, column:].T, for SQUARE rows and columns."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def line(array: Any, first: Any, column: Any, i: int) -> Any:
            at = array, builder.add(first, first.type(i)), column
            pointer = _address(context, builder, signature, at)
            return builder.bitcast(pointer, ir.VectorType(ir.FloatType(), SQUARE).as_pointer())

        lines = [builder.load(line(args[0], args[1], args[2], i), align=4) for i in range(SQUARE)]
        for side in (4, 2, 1):  # swap the blocks of this side that lie off the diagonal
            picks = np.array([j + SQUARE - side if j & side else j for j in range(SQUARE)])
            lines = [
                builder.shuffle_vector(
                    lines[i & ~side],
                    lines[i | side],
                    ir.VectorType(ir.IntType(32), SQUARE)((picks + (i & side)).tolist()),
                )
                for i in range(SQUARE)
            ]
        for i, values in enumerate(lines):
            builder.store(values, line(args[3], args[2], args[1], i), align=4)

    return types.void(matrix, types.intp, types.intp, matrix), generate


@intrinsic
def add(typing: Any, a: Any, b: Any) -> Any:
    return vector(vector, vector), lambda context, builder, signature, args: builder.fadd(*args)


@intrinsic
def multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c"""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, "fmuladd", _VECTOR, args)

    return vector(vector, vector, vector), generate


@intrinsic
def where_positive(typing: Any, activations: Any, values: Any) -> Any:
    """The values where the activations are not zero or less, else 0. A NaN stays a NaN."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        active = builder.fcmp_unordered(">", args[0], _VECTOR(None))
        return builder.select(active, args[1], _VECTOR(None))

    return vector(vector, vector), generate


@intrinsic
def nonzero(typing: Any, values: Any) -> Any:
    """A bit for each lane that is not zero, the first lane's lowest."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = builder.fcmp_unordered("!=", args[0], _VECTOR(None))
        return builder.zext(builder.bitcast(lanes, ir.IntType(SIMD_WIDTH)), ir.IntType(64))

    return types.int64(vector), generate


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], cgutils.true_bit)

    return types.int64(types.int64), generate


@intrinsic
def total(typing: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        start = ir.FloatType()(-0.0)
        return _call(
            builder, "vector.reduce.fadd", start.type, [start, args[0]], fastmath=("reassoc",)
        )

    return types.float32(vector), generate
