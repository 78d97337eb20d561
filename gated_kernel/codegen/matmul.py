"""The matrix product that serves every layer and every gradient.

As in Goto and van de Geijn (2008), a tile of the result stays in registers while it takes in a column of the
left matrix and a row of a panel of the right one at a time. Weights are first packed into panels.
With `integer`, each float of both sides is a pair of 16-bit integers, and the sums are scaled on their way
out.
"""

import itertools
from typing import NamedTuple

from gated_kernel.codegen import ir
from gated_kernel.codegen.arrays import Matrix
from gated_kernel.codegen.control import Variable, for_range, if_, return_
from gated_kernel.codegen.ir import Int, Ints, Pointer, minimum, select
from gated_kernel.codegen.routines import pointer_to, routine
from gated_kernel.codegen.team import Team
from gated_kernel.codegen.vectors import Floats, Vector, as_vector, first_lanes, shuffle

TILE_ROWS = 6
# A part of a panel stays in the first cache, and a part of the left matrix in the second.
PANEL_FLOATS, LEFT_FLOATS = 2**13, 2**16
# A sum of 32 bits holds so many pairs of products of 16 and 8 bits.
MAX_PAIRS = 256
# Fewer multiplications than this, a microsecond's worth, are not worth a task.
TASK_WORK = 2**17


class Left(NamedTuple):
    """A matrix with any distances between its rows and between its columns."""

    data: Floats
    row: Int
    column: Int

    @classmethod
    def of(cls, rows: Matrix) -> Left:
        return cls(rows.data, rows.stride, ir.as_int(1))

    @classmethod
    def transposed(cls, rows: Matrix) -> Left:
        return cls(rows.data, ir.as_int(1), rows.stride)


class Scales(NamedTuple):
    """What each row and each column of a product of integers is multiplied by."""

    rows: Floats
    columns: Floats

    def at(self, row: Int, column: Int) -> Scales:
        return Scales(self.rows + row, self.columns + column)


NO_SCALES = Scales(Floats("null"), Floats("null"))


def tile_vectors() -> int:
    return ir.module().target.registers // 8


def panel() -> int:
    """The columns of a panel. The last has what is left, in whole vectors."""
    return tile_vectors() * ir.lanes()


def packed(data: Floats) -> Matrix:
    """What `pack` wrote, as the right side of `multiply`."""
    return Matrix(data, ir.as_int(0))


@routine
def multiply(
    result: Matrix,
    left: Left,
    right: Matrix,
    rows: Int,
    columns: Int,
    depth: Int,
    add: Int,
    order: Int,
    scales: Scales,
    *,
    integer: bool,
) -> None:
    """Set the result to left @ right, or with `add`, add that. Columns count up to a whole vector.

    With an odd `order` the panels go in reverse, so that those still in the cache from the last call come
    first.
    """
    width, panels = ir.round_up(columns, ir.lanes()), ir.ceil_div(columns, panel())
    is_packed, tiles = right.stride.equals(0), _tiles(integer)
    deep = even_share(depth, min(PANEL_FLOATS // panel(), MAX_PAIRS) if integer else PANEL_FLOATS // panel())
    tall = Variable(ir.maximum(rows, 1))
    with if_((rows > 8 * TILE_ROWS) & (rows * depth > LEFT_FLOATS)):
        tall.value = even_share(rows, ir.maximum(ir.as_int(LEFT_FLOATS) // depth, 8 * TILE_ROWS))
    for top in for_range(0, rows, tall.value):
        height = minimum(tall.value, rows - top)
        count, short = ir.ceil_div(height, TILE_ROWS), Variable(height)
        with if_(count > 1):
            short.value = height // count
        taller = height - short.value * count
        for number in for_range(panels):
            column = select((order % 2).equals(0), number, panels - 1 - number) * panel()
            breadth = minimum(width - column, panel())
            part = Matrix(
                right.data + select(is_packed, column * depth, column),
                select(is_packed, breadth, right.stride),
            )
            for k in for_range(0, depth, deep):
                rest = *part.below(k), minimum(deep, depth - k), add + k
                runs = (0, taller, short.value + 1), (taller * (short.value + 1), count - taller, short.value)
                for first, repeats, size in runs:
                    with if_(repeats > 0):
                        row = top + first
                        a = left._replace(data=left.data + (row * left.row + k * left.column))
                        tile = Pointer.at(tiles[(size - 1) * tile_vectors() + breadth // ir.lanes() - 1])
                        ir.call(
                            tile,
                            None,
                            repeats,
                            *result.below(row).beside(column),
                            *a,
                            *rest,
                            *scales.at(row, column),
                        )


@routine
def multiply_together(
    team: Team,
    result: Matrix,
    left: Left,
    right: Matrix,
    rows: Int,
    columns: Int,
    depth: Int,
    add: Int,
    order: Int,
    scales: Scales,
    *,
    integer: bool,
) -> None:
    """`multiply`, shared by panels, so that each thread keeps its own in its cache, and then by rows."""
    tasks = Variable(1)
    with if_(team.size > 1):
        tasks.value = team.tasks_for(ir.maximum(rows, 4) * columns * depth, TASK_WORK)
    with if_(tasks.value.equals(1)):
        multiply(result, left, right, rows, columns, depth, add, order, scales, integer=integer)
        return_()
    panels = ir.ceil_div(columns, panel())
    is_tall = (rows >= tasks.value * 8 * TILE_ROWS) & (panels < tasks.value * 8)
    across = select(is_tall, 1, minimum(tasks.value, panels))
    down = minimum(tasks.value // across, rows)

    def part(task: Int) -> None:
        top, bottom = (rows * (task // across + end) // down for end in (0, 1))
        first, stop = (panels * (task % across + end) // across * panel() for end in (0, 1))
        multiply(
            result.below(top).beside(first),
            left._replace(data=left.data + top * left.row),
            right.beside(select(right.stride.equals(0), first * depth, first)),
            bottom - top,
            minimum(stop, columns) - first,
            depth,
            add,
            order,
            scales.at(top, first),
            integer=integer,
        )

    team.each(ir.maximum(across * down, 1), part)


def multiply_floats(
    result: Matrix, left: Left, right: Matrix, rows: Int, columns: Int, depth: Int, add: bool
) -> None:
    multiply(
        result, left, right, rows, columns, depth, ir.as_int(add), ir.as_int(0), NO_SCALES, integer=False
    )


def even_share(count: Int, most: ir.Number) -> Int:
    """The size of equal parts of at most `most`."""
    size = Variable(ir.maximum(count, 1))
    with if_(count > most):
        size.value = ir.ceil_div(count, ir.ceil_div(count, most))
    return size.value


def _tiles(integer: bool) -> Ints:
    shapes = itertools.product(range(1, TILE_ROWS + 1), range(1, tile_vectors() + 1))
    entries = [
        pointer_to(_tile, rows=rows, vectors=vectors, integer=integer).typed for rows, vectors in shapes
    ]
    name = "integer_tiles" if integer else "tiles"
    ir.module().definitions[name] = (
        f"@{name} = internal constant [{len(entries)} x ptr] [{', '.join(entries)}]"
    )
    return Ints(f"@{name}")


@routine
def _tile(
    repeats: Int,
    result: Matrix,
    left: Left,
    right: Matrix,
    depth: Int,
    add: Int,
    scales: Scales,
    *,
    rows: int,
    vectors: int,
    integer: bool,
) -> None:
    """Compute tiles of this shape, one below the other."""
    offsets = [vector * ir.lanes() for vector in range(vectors)]
    distances = [left.row * row for row in range(rows)]
    # Four tiles fetch all of the next part of a packed panel. What follows any other may be another thread's.
    is_panel = right.stride.equals(vectors * ir.lanes())
    ahead = Variable(right.data + select(is_panel, depth * right.stride, 0))
    pace = select(is_panel, 4 * vectors * ir.lanes() // 16, 0)
    for repeat in for_range(repeats):
        targets = [result.row(repeat * rows + row) for row in range(rows)]
        sums = [[Variable(as_vector(0)) for _ in offsets] for _ in targets]
        a, b = Variable(left.data + repeat * rows * left.row), Variable(right.data)
        for target, offset in itertools.product(targets, offsets[:: max(1, 16 // ir.lanes())]):
            (target + offset).prefetch()
        for _ in for_range(depth):
            weights = [(b.value + offset).load() for offset in offsets]
            ahead.value.prefetch(cache=2)
            ahead.value += pace
            for distance, totals in zip(distances, sums, strict=True):
                factor = (a.value + distance).broadcast()
                for weight, total in zip(weights, totals, strict=True):
                    total.value = (
                        _add_pairs(total.value, factor, weight) if integer else total.value + factor * weight
                    )
            a.value, b.value = a.value + left.column, b.value + right.stride
        places = []
        for row, (target, totals) in enumerate(zip(targets, sums, strict=True)):
            for offset, total in zip(offsets, totals, strict=True):
                if integer:
                    scale = (scales.rows + (repeat * rows + row)).broadcast() * (
                        scales.columns + offset
                    ).load()
                    total.value = _as_float(total.value) * scale
                places.append((target + offset, total))
        with if_(add > 0):
            for place, total in places:
                total.value += place.load()
        for place, total in places:
            place.store(total.value)


class _Sums(ir.Value):
    TYPE = "<LANES x i32>"


class _Pairs(ir.Value):
    @classmethod
    def type(cls) -> str:
        return f"<{2 * ir.lanes()} x i16>"


def _add_pairs(total: Vector, a: Vector, b: Vector) -> Vector:
    """In each lane, add both products of two pairs of 16-bit integers to one of 32 bits."""
    target, bits = ir.target(), 32 * ir.lanes()
    sums, pairs = _Sums.of(f"bitcast {total.typed} to {_Sums.type()}"), []
    for side in (a, b):
        pairs.append(_Pairs.of(f"bitcast {side.typed} to {_Pairs.type()}"))
    if target.has("avx512vnni") or (bits == 256 and target.has("avxvnni")):
        sums = ir.call(f"llvm.x86.avx512.vpdpwssd.{bits}", _Sums, sums, *pairs)
    else:
        name = {256: "llvm.x86.avx2.pmadd.wd", 512: "llvm.x86.avx512.pmaddw.d.512"}[bits]
        sums = _Sums.of(f"add {sums.typed}, {ir.call(name, _Sums, *pairs)}")
    return Vector.of(f"bitcast {sums.typed} to {Vector.type()}")


def _as_float(total: Vector) -> Vector:
    sums = _Sums.of(f"bitcast {total.typed} to {_Sums.type()}")
    return Vector.of(f"sitofp {sums.typed} to {Vector.type()}")


@routine
def pack(target: Floats, source: Matrix, depth: Int, columns: Int, first: Int, stop: Int) -> None:
    """Write the panels from `first` to `stop` of a (depth, columns) matrix."""
    width = ir.round_up(columns, ir.lanes())
    for top in for_range(0, depth, 16):
        for column in for_range(first * panel(), stop * panel(), panel()):
            breadth = minimum(width - column, panel())
            for k in for_range(top, minimum(top + 16, depth)):
                for offset in for_range(0, breadth, ir.lanes()):
                    values = (source.row(k) + (column + offset)).load(first_lanes(columns - column - offset))
                    (target + (column * depth + k * breadth + offset)).store(values)


@routine
def pack_transposed(target: Floats, source: Matrix, depth: Int, columns: Int, first: Int, stop: Int) -> None:
    """Like `pack`, for the transpose of a (columns, depth) matrix."""
    lanes = ir.lanes()
    width, square = ir.round_up(columns, lanes), Floats.local(lanes * lanes)
    for column in for_range(first * panel(), minimum(stop * panel(), width), lanes):
        start = column - column % panel()
        breadth = minimum(width - start, panel())
        for k in for_range(0, depth, lanes):
            for row in for_range(lanes):
                mask = first_lanes(select(column + row < columns, depth - k, 0))
                (square + row * lanes).store((source.row(column + row) + k).load(mask))
            vectors = [(square + row * lanes).load() for row in range(lanes)]
            for _ in range(lanes.bit_length() - 1):  # so many perfect shuffles transpose a square
                orders = [
                    [half + lane // 2 + lane % 2 * lanes for lane in range(lanes)] for half in (0, lanes // 2)
                ]
                vectors = [
                    shuffle(a, b, order)
                    for a, b in zip(vectors, vectors[lanes // 2 :], strict=False)
                    for order in orders
                ]
            for index, vector in enumerate(vectors):
                (square + index * lanes).store(vector)
            for row in for_range(minimum(lanes, depth - k)):
                (target + (start * depth + (k + row) * breadth + column - start)).store(
                    (square + row * lanes).load()
                )
