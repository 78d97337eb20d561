"""A map with no window: one matrix product for all rows and positions."""

from gated_kernel.codegen import arrays, ir, matmul
from gated_kernel.codegen.arrays import Matrix
from gated_kernel.codegen.control import for_range
from gated_kernel.codegen.ir import Int
from gated_kernel.codegen.layout import Resources, uneven
from gated_kernel.codegen.matmul import NO_SCALES, Left
from gated_kernel.codegen.routines import routine
from gated_kernel.codegen.team import Team
from gated_kernel.codegen.vectors import Floats
from gated_kernel.graph.step import LinearMap


class Dense:
    """Writes the code for one map in one pass. Backwards it holds the transpose, and a gradient a shard."""

    def __init__(self, linear: LinearMap, resources: Resources, shards: Int) -> None:
        table, backward = resources.table, resources.backward
        self._map, self._table, self._backward, self._shards = linear, table, backward, shards
        self._depth, self._columns = (
            (linear.width, linear.channels) if backward else (linear.channels, linear.width)
        )
        self._packed = resources.packed.take(table(self._depth * uneven(self._columns)))
        self._stride = uneven(linear.width)
        if backward:
            self._gradients = resources.memory.take_each(shards, table(linear.channels * self._stride))

    def pack(self, team: Team, weights: Floats) -> None:
        source = Matrix(weights, self._table(self._map.width))
        pack_together(team, self._packed, source, *self._sizes(), transposed=self._backward)

    def prepare(self) -> None:
        """Nothing depends on a call's sizes."""

    def apply(self, team: Team, shard: Int, result: Matrix, operand: Matrix, rows: Int, t: Int) -> None:
        """Multiply by the weights, or in the backward pass by their transpose."""
        (depth, columns), right = self._sizes(), matmul.packed(self._packed)
        _multiply(team, result, Left.of(operand), right, rows, columns, depth, ir.as_int(0), t)

    def clear_gradient(self, shard: Int) -> None:
        arrays.clear(self._gradients.row(shard), self._gradients.stride)

    def add_gradient(
        self, team: Team, shard: Int, operand: Matrix, d_result: Matrix, rows: Int, add: Int, chunk: Int
    ) -> None:
        table = self._table
        total, sizes = (
            Matrix(self._gradients.row(shard), table(self._stride)),
            (table(self._map.channels), table(self._map.width)),
        )
        _multiply(team, total, Left.transposed(operand), d_result, *sizes, rows, add, chunk)

    def finish(self, team: Team, d_weights: Floats) -> None:
        table = self._table
        sum_together(
            team,
            Matrix(d_weights, table(self._map.width)),
            self._gradients,
            self._shards,
            table(self._stride),
            table(self._map.channels),
        )

    def _sizes(self) -> tuple[Int, Int]:
        return self._table(self._depth), self._table(self._columns)


def _multiply(
    team: Team,
    result: Matrix,
    left: Left,
    right: Matrix,
    rows: Int,
    columns: Int,
    depth: Int,
    add: Int,
    order: Int,
) -> None:
    matmul.multiply_together(
        team, result, left, right, rows, columns, depth, add, order, NO_SCALES, integer=False
    )


@routine
def pack_together(
    team: Team, target: Floats, source: Matrix, depth: Int, columns: Int, *, transposed: bool
) -> None:
    pack, panels = matmul.pack_transposed if transposed else matmul.pack, ir.ceil_div(columns, matmul.panel())
    tasks = team.tasks_for(depth * columns, 2**15, panels)
    team.divide(tasks, panels, lambda _, first, stop: pack(target, source, depth, columns, first, stop))


@routine
def sum_together(team: Team, target: Matrix, copies: Matrix, count: Int, stride: Int, rows: Int) -> None:
    """Fill a matrix with the sum, in order, of `count` matrices whose rows are `stride` apart."""

    def part(_: Int, first: Int, stop: Int) -> None:
        for row in for_range(first, stop):
            total, one = target.below(row), ir.as_int(1)
            arrays.copy(total, Matrix(copies.data, stride).below(row), one, target.stride)
            for copy in for_range(1, count):
                arrays.add(total, Matrix(copies.row(copy), stride).below(row), one, target.stride)

    team.divide(team.tasks_for(rows * target.stride * count, 2**15, rows), rows, part)
