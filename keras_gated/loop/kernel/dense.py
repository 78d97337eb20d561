"""A map with no window: one matrix product for all rows and positions."""

from keras_gated.loop.kernel import arrays, ir, jit, matmul
from keras_gated.loop.kernel.arrays import Matrix
from keras_gated.loop.kernel.control import span
from keras_gated.loop.kernel.graph import Map
from keras_gated.loop.kernel.ir import Floats, Int
from keras_gated.loop.kernel.layout import Arena, SizeTable, uneven
from keras_gated.loop.kernel.matmul import Left
from keras_gated.loop.kernel.threads import Crew


class Dense:
    """Writes the code for one map in one pass. In reverse it holds the transpose, and a gradient a shard."""

    def __init__(self, own: Map, table: SizeTable, arena: Arena, shards: Int, reverse: bool) -> None:
        self._map, self._table, self._reverse, self._shards = own, table, reverse, shards
        self._depth, self._columns = (own.width, own.channels) if reverse else (own.channels, own.width)
        self._packed = arena.take(table(self._depth * uneven(self._columns)))
        self._stride = uneven(own.width)
        self._gradients = arena.take_each(shards, table(own.channels * self._stride * reverse))

    def prepare(self, crew: Crew, kernel: Floats) -> None:
        source = Matrix(kernel, self._table(self._map.width))
        pack_together(crew, self._packed, source, *self._sizes(), transposed=self._reverse)

    def apply(self, crew: Crew, result: Matrix, operand: Matrix, rows: Int, turn: Int) -> None:
        """Multiply by the kernel, or in reverse by its transpose."""
        depth, columns = self._sizes()
        right = matmul.packed(self._packed)
        matmul.multiply_together(
            crew, result, Left.of(operand), right, rows, columns, depth, ir.as_int(0), turn
        )

    def clear_gradient(self, shard: Int) -> None:
        arrays.clear(self._gradients.row(shard), self._gradients.stride)

    def add_gradient(
        self, crew: Crew, shard: Int, operand: Matrix, d_result: Matrix, rows: Int, add: Int, turn: Int
    ) -> None:
        table = self._table
        total, sizes = (
            Matrix(self._gradients.row(shard), table(self._stride)),
            (table(self._map.channels), table(self._map.width)),
        )
        matmul.multiply_together(crew, total, Left.transposed(operand), d_result, *sizes, rows, add, turn)

    def finish(self, crew: Crew, d_kernel: Floats) -> None:
        table = self._table
        sum_together(
            crew,
            Matrix(d_kernel, table(self._map.width)),
            self._gradients,
            self._shards,
            table(self._stride),
            table(self._map.channels),
        )

    def _sizes(self) -> tuple[Int, Int]:
        return self._table(self._depth), self._table(self._columns)


@jit.routine
def pack_together(
    crew: Crew, target: Floats, source: Matrix, depth: Int, columns: Int, *, transposed: bool
) -> None:
    pack, panels = matmul.pack_transposed if transposed else matmul.pack, ir.ceil_div(columns, matmul.panel())
    tasks = crew.tasks_for(depth * columns, 2**15, panels)
    crew.divide(tasks, panels, lambda _, first, stop: pack(target, source, depth, columns, first, stop))


@jit.routine
def sum_together(crew: Crew, target: Matrix, copies: Matrix, count: Int, stride: Int, rows: Int) -> None:
    """Fill a matrix with the sum, in order, of `count` matrices whose rows are `stride` apart."""

    def part(_: Int, first: Int, stop: Int) -> None:
        for row in span(first, stop):
            own, one = target.below(row), ir.as_int(1)
            arrays.copy(own, Matrix(copies.data, stride).below(row), one, target.stride)
            for copy in span(1, count):
                arrays.add(own, Matrix(copies.row(copy), stride).below(row), one, target.stride)

    crew.divide(crew.tasks_for(rows * target.stride * count, 2**15, rows), rows, part)
