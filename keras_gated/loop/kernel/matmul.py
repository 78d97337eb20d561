"""The matrix product that serves every layer and every gradient.

As in Goto and van de Geijn (2008), a tile of the result stays in registers while it takes in a column of the
left matrix and a row of a panel of the right one at each turn. Weights are packed into panels once a call.
"""

import itertools
from typing import NamedTuple

from keras_gated.loop.kernel import ir, jit
from keras_gated.loop.kernel.arrays import Matrix
from keras_gated.loop.kernel.control import Variable, leave, span, when
from keras_gated.loop.kernel.ir import Floats, Int, Ints, Pointer, minimum, select
from keras_gated.loop.kernel.threads import Crew

TILE_ROWS = 6
# A part of a panel stays in the first cache, and a part of the left matrix in the second.
PANEL_FLOATS, LEFT_FLOATS = 2**13, 2**16
# Fewer multiplications than this, a microsecond's worth, are not worth a task.
TASK_WORK = 2**17


class Left(NamedTuple):
    """A matrix with any distances between its rows and between its columns."""

    data: Floats
    row: Int
    column: Int

    @classmethod
    def of(cls, rows: Matrix) -> "Left":
        return cls(rows.data, rows.stride, ir.as_int(1))

    @classmethod
    def transposed(cls, rows: Matrix) -> "Left":
        return cls(rows.data, ir.as_int(1), rows.stride)


def tile_vectors() -> int:
    return ir.module().target.registers // 8


def panel() -> int:
    """The columns of a panel. The last has what is left, in whole vectors."""
    return tile_vectors() * ir.lanes()


def packed(data: Floats) -> Matrix:
    """What `pack` wrote, as the right side of `multiply`."""
    return Matrix(data, ir.as_int(0))


@jit.routine
def multiply(
    result: Matrix, left: Left, right: Matrix, rows: Int, columns: Int, depth: Int, add: Int, turn: Int
) -> None:
    """Set the result to left @ right, or with `add`, add that. Columns count up to a whole vector.

    At odd turns the panels go in reverse, so that those still in the cache from the last turn come first.
    """
    width, panels = ir.round_up(columns, ir.lanes()), ir.ceil_div(columns, panel())
    is_packed = right.stride.equals(0)
    deep = even_share(depth, PANEL_FLOATS // panel())
    tall = even_share(rows, ir.maximum(ir.as_int(LEFT_FLOATS) // ir.maximum(depth, 1), 8 * TILE_ROWS))
    tiles = _tiles()
    for top in span(0, rows, tall):
        height = minimum(tall, rows - top)
        count = ir.ceil_div(height, TILE_ROWS)
        short, taller = height // count, height % count
        for number in span(panels):
            column = select((turn % 2).equals(0), number, panels - 1 - number) * panel()
            own = minimum(width - column, panel())
            part = Matrix(
                right.data + select(is_packed, column * depth, column), select(is_packed, own, right.stride)
            )
            for k in span(0, depth, deep):
                rest = (part.below(k), minimum(deep, depth - k), add + k)
                for first, repeats, size in (
                    (0, taller, short + 1),
                    (taller * (short + 1), count - taller, short),
                ):
                    with when(repeats > 0):
                        row = top + first
                        a = left.data + (row * left.row + k * left.column)
                        tile = Pointer.at(tiles[(size - 1) * tile_vectors() + own // ir.lanes() - 1])
                        c = result.below(row).beside(column)
                        ir.call(tile, None, repeats, *c, a, left.row, left.column, *rest[0], *rest[1:])


@jit.routine
def multiply_together(
    crew: Crew,
    result: Matrix,
    left: Left,
    right: Matrix,
    rows: Int,
    columns: Int,
    depth: Int,
    add: Int,
    turn: Int,
) -> None:
    """`multiply`, shared by panels, so that each thread keeps its own in its cache, and then by rows."""
    tasks = Variable(1)
    with when(crew.size > 1):
        tasks.value = crew.tasks_for(ir.maximum(rows, 4) * columns * depth, TASK_WORK)
    with when(tasks.value.equals(1)):
        multiply(result, left, right, rows, columns, depth, add, turn)
        leave()
    panels = ir.ceil_div(columns, panel())
    is_tall = (rows >= tasks.value * 8 * TILE_ROWS) & (panels < tasks.value * 8)
    across = select(is_tall, 1, minimum(tasks.value, panels))
    down = minimum(tasks.value // across, rows)

    def part(task: Int) -> None:
        top, bottom = (rows * (task // across + end) // down for end in (0, 1))
        first, stop = (panels * (task % across + end) // across * panel() for end in (0, 1))
        own = right.beside(select(right.stride.equals(0), first * depth, first))
        rest = left._replace(data=left.data + top * left.row)
        multiply(
            result.below(top).beside(first),
            rest,
            own,
            bottom - top,
            minimum(stop, columns) - first,
            depth,
            add,
            turn,
        )

    crew.each(ir.maximum(across * down, 1), part)


def even_share(count: Int, most: ir.Number) -> Int:
    """The size of equal parts of at most `most`."""
    count = ir.maximum(count, 1)
    return ir.ceil_div(count, ir.ceil_div(count, most))


def _tiles() -> Ints:
    shapes = itertools.product(range(1, TILE_ROWS + 1), range(1, tile_vectors() + 1))
    entries = [jit.pointer_to(_tile, rows=rows, vectors=vectors).typed for rows, vectors in shapes]
    ir.module().definitions["tiles"] = (
        f"@tiles = internal constant [{len(entries)} x ptr] [{', '.join(entries)}]"
    )
    return Ints("@tiles")


@jit.routine
def _tile(
    repeats: Int, result: Matrix, left: Left, right: Matrix, depth: Int, add: Int, *, rows: int, vectors: int
) -> None:
    """Compute tiles of this shape, one below the other."""
    offsets = [vector * ir.lanes() for vector in range(vectors)]
    distances = [left.row * row for row in range(rows)]
    ahead = Variable(right.data + depth * right.stride)  # four tiles fetch all of the next part of the panel
    for repeat in span(repeats):
        targets = [result.row(repeat * rows + row) for row in range(rows)]
        sums = [[Variable(ir.as_vector(0)) for _ in offsets] for _ in targets]
        a, b = Variable(left.data + repeat * rows * left.row), Variable(right.data)
        for target, offset in itertools.product(targets, offsets[:: max(1, 16 // ir.lanes())]):
            (target + offset).prefetch()
        for _ in span(depth):
            weights = [(b.value + offset).load() for offset in offsets]
            ahead.value.prefetch(cache=2)
            ahead.value += 4 * vectors * ir.lanes() // 16
            for distance, own in zip(distances, sums, strict=True):
                factor = (a.value + distance).broadcast()
                for weight, total in zip(weights, own, strict=True):
                    total.value += factor * weight
            a.value, b.value = a.value + left.column, b.value + right.stride
        places = [
            (t + offset, total)
            for t, own in zip(targets, sums, strict=True)
            for offset, total in zip(offsets, own, strict=True)
        ]
        with when(add > 0):
            for place, total in places:
                total.value += place.load()
        for place, total in places:
            place.store(total.value)


@jit.routine
def pack(target: Floats, source: Matrix, depth: Int, columns: Int, first: Int, stop: Int) -> None:
    """Write the panels from `first` to `stop` of a (depth, columns) matrix."""
    width = ir.round_up(columns, ir.lanes())
    for top in span(0, depth, 16):
        for column in span(first * panel(), stop * panel(), panel()):
            own = minimum(width - column, panel())
            for k in span(top, minimum(top + 16, depth)):
                for offset in span(0, own, ir.lanes()):
                    values = (source.row(k) + (column + offset)).load(
                        ir.first_lanes(columns - column - offset)
                    )
                    (target + (column * depth + k * own + offset)).store(values)


@jit.routine
def pack_transposed(target: Floats, source: Matrix, depth: Int, columns: Int, first: Int, stop: Int) -> None:
    """Like `pack`, for the transpose of a (columns, depth) matrix."""
    lanes = ir.lanes()
    width, square = ir.round_up(columns, lanes), Floats.local(lanes * lanes)
    for column in span(first * panel(), minimum(stop * panel(), width), lanes):
        start = column - column % panel()
        own = minimum(width - start, panel())
        for k in span(0, depth, lanes):
            for row in span(lanes):
                mask = ir.first_lanes(select(column + row < columns, depth - k, 0))
                (square + row * lanes).store((source.row(column + row) + k).load(mask))
            vectors = [(square + row * lanes).load() for row in range(lanes)]
            for _ in range(lanes.bit_length() - 1):  # so many perfect shuffles transpose a square
                orders = [
                    [half + lane // 2 + lane % 2 * lanes for lane in range(lanes)] for half in (0, lanes // 2)
                ]
                vectors = [
                    ir.shuffle(a, b, order)
                    for a, b in zip(vectors, vectors[lanes // 2 :], strict=False)
                    for order in orders
                ]
            for index, vector in enumerate(vectors):
                (square + index * lanes).store(vector)
            for row in span(minimum(lanes, depth - k)):
                (target + (start * depth + (k + row) * own + column - start)).store(
                    (square + row * lanes).load()
                )
