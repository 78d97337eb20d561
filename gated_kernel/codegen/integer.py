"""A dense map whose weights are 8-bit integers, computed by products of 16-bit pairs.

Each row of the operand is scaled by its own largest value and rounded to 16 bits, so no row's result depends
on another row. Where that would be too coarse, as for features that were not scaled, what the rounding left
is rounded and multiplied in turn, until the rest is too small to matter.
"""

import numpy as np

from gated_kernel.codegen import arrays, ir, matmul, vectors
from gated_kernel.codegen.arrays import Matrix
from gated_kernel.codegen.control import Variable, for_range, if_, while_
from gated_kernel.codegen.dense import Dense, pack_together
from gated_kernel.codegen.ir import Bool, Int, Target, select
from gated_kernel.codegen.layout import Resources, uneven
from gated_kernel.codegen.matmul import Left, Scales
from gated_kernel.codegen.routines import routine
from gated_kernel.codegen.team import Team
from gated_kernel.codegen.vectors import Floats, Mask
from gated_kernel.graph.step import LinearMap

LARGEST = 2**15 - 1
# One rounding is enough while it moves no result by more than this, as a standard deviation.
MAX_ERROR = 4e-5
BLOCK_ROWS = 192
MAX_ROUNDINGS = 16  # which span all of float32, so only infinity is stopped by this


def is_faster(linear: LinearMap, target: Target) -> bool:
    """Whether the products gain more than rounding the operand costs."""
    return (
        target.has("avx2")
        and linear.is_dense
        and linear.weight is None
        and linear.channels >= 32
        and linear.width >= 96
    )


def parameter(integers: np.ndarray, channel_scales: np.ndarray, column_scales: np.ndarray) -> np.ndarray:
    """The parameter of a map whose weights are `integers * channel_scales[:, None] * column_scales`."""
    paired = np.pad(integers, [(0, len(integers) % 2), (0, 0)]).reshape(-1, 2, integers.shape[1])
    words = np.ascontiguousarray(paired.transpose(0, 2, 1), np.int16).view(np.float32)
    norm = np.linalg.norm(integers * column_scales.astype(np.float64), axis=0).max()
    coarsest = MAX_ERROR * 12**0.5 / max(norm, 1e-30)
    return np.concatenate(
        [words.ravel(), *(np.asarray(x, np.float32) for x in (column_scales, channel_scales, [coarsest]))]
    )


class IntegerDense(Dense):
    """For inference only."""

    def __init__(self, linear: LinearMap, resources: Resources, shards: Int) -> None:
        table, pairs = resources.table, -(-linear.channels // 2)
        super().__init__(linear._replace(channels=pairs), resources, shards)
        self._channels, self._stride = linear.channels, uneven(pairs + ir.lanes())
        self._scales = resources.packed.take(table(linear.width + linear.channels + 1))
        self._scratch = resources.memory.take_each(shards, table(BLOCK_ROWS * (self._stride + 1)))

    def pack(self, team: Team, weights: Floats) -> None:
        table, width = self._table, self._map.width
        pack_together(team, self._packed, Matrix(weights, table(width)), *self._sizes(), transposed=False)
        arrays.copy_flat(self._scales, weights + table(self._map.size), table(width + self._channels + 1))

    def apply(self, team: Team, shard: Int, result: Matrix, operand: Matrix, rows: Int, t: Int) -> None:
        table, factors = self._table, self._scratch.row(shard)
        rounded = Matrix(factors + BLOCK_ROWS, table(self._stride))
        sizes = table(self._channels), table(self._map.width)
        _multiply(
            team, result, operand, self._packed, rounded, Scales(factors, self._scales), rows, *sizes, t
        )


@routine
def _multiply(
    team: Team,
    result: Matrix,
    operand: Matrix,
    weights: Floats,
    rounded: Matrix,
    scales: Scales,
    rows: Int,
    channels: Int,
    columns: Int,
    t: Int,
) -> None:
    for top in for_range(0, rows, BLOCK_ROWS):
        count, done, is_coarse = ir.minimum(rows - top, BLOCK_ROWS), Variable(0), Variable(Bool("true"))
        with while_(lambda: is_coarse.value & (done.value < MAX_ROUNDINGS)):
            sides = operand.below(top), rounded, scales.rows, scales.columns + columns
            is_coarse.value = _round(*sides, count, channels, done.value) > 0
            sizes = count, columns, ir.ceil_div(channels, 2)
            left, right = Left.of(rounded), matmul.packed(weights)
            matmul.multiply_together(
                team, result.below(top), left, right, *sizes, done.value, t, scales, integer=True
            )
            done.value += 1


@routine
def _round(
    operand: Matrix, rounded: Matrix, factors: Floats, scales: Floats, rows: Int, channels: Int, earlier: Int
) -> Int:
    """Write in 16 bits what so many earlier roundings left of the rows, and the factor that undoes each.

    Return how many rows are still too coarse. A row that needed no more gets the factor 0, and one with NaN
    or infinity gets NaN.
    """
    any_coarse, coarsest = Variable(0), (scales + channels).broadcast()
    for row in for_range(rows):
        largest, spoiled = Variable(vectors.as_vector(1e-30)), Variable(vectors.as_vector(0))

        def scaled(column: Int, mask: Mask | None, row: Int = row) -> vectors.Vector:
            return (operand.row(row) + column).load(mask) * (scales + column).load(mask)

        def measure(column: Int, mask: Mask | None) -> None:
            value = scaled(column, mask)
            largest.value = vectors.larger(largest.value, value.intrinsic("fabs"))
            spoiled.value += value * 0

        arrays.along(channels, measure)
        unit = largest.value.across_lanes(vectors.larger) * (1 / LARGEST)
        inverse, factor, previous = 1 / unit, Variable(unit), Variable(unit)
        for _ in for_range(earlier):
            previous.value, factor.value = factor.value, factor.value * (0.5 / LARGEST)
        any_coarse.value += ir.as_int(factor.value.compare("ogt", coarsest).first())

        def write(column: Int, mask: Mask | None, is_rest: bool) -> None:
            # A product fused with `_store_short`'s sum could round a near tie the other way than `rint` does.
            value = Variable(scaled(column, mask).unfused_product(inverse))
            if is_rest:
                for _ in for_range(earlier):
                    value.value = (value.value - value.value.intrinsic("rint")).unfused_product(2 * LARGEST)
            _store_short(rounded.row(row) + column // 2, value.value)

        with if_(earlier.equals(0)):
            arrays.along(channels, lambda column, mask: write(column, mask, is_rest=False))
            (factors + row).store_one(unit + spoiled.value.total())
        with if_(earlier > 0):
            arrays.along(channels, lambda column, mask: write(column, mask, is_rest=True))
            (factors + row).store_one(select(previous.value.compare("ogt", coarsest), factor.value, 0))
    return any_coarse.value


def _store_short(target: Floats, value: vectors.Vector) -> None:
    """Adding 1.5 * 2^23 leaves a small number's nearest integer in a float's lowest bits."""
    words, shorts = (f"<{ir.lanes()} x i{bits}>" for bits in (32, 16))
    bits = vectors.Vector.of(f"bitcast {(value + 1.5 * 2**23).typed} to {words}")
    ir.emit(
        f"store {shorts} {vectors.Vector.of(f'trunc {words} {bits} to {shorts}')}, {target.typed}, align 2"
    )
