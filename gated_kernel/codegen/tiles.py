"""A convolution as matrix products of tiles, and its two gradients.

Each tile of outputs reads a patch of inputs, which a table lists. The patch becomes a row of a matrix for
each of some points, each matrix is multiplied by its own kernel, and the results become the outputs. For a
direct convolution a tile is one output and there is one point. Winograd's method (`winograd.py`) has larger
tiles, and fewer products for each output. The gradients run the same steps backwards, with each transform
transposed.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gated_kernel.codegen import ir, matmul, vectors, winograd
from gated_kernel.codegen.arrays import Matrix
from gated_kernel.codegen.control import Variable, for_range, if_
from gated_kernel.codegen.ir import Int, Ints, Number, Words
from gated_kernel.codegen.matmul import Left
from gated_kernel.codegen.routines import routine
from gated_kernel.codegen.team import Team
from gated_kernel.codegen.vectors import Floats, Vector

Form = tuple[tuple[int, int], tuple[int, int]]
"""For the last two axes, the window that Winograd's method covers and the outputs of a tile."""
DIRECT: Form = ((1, 1), (1, 1))


def points_of(form: Form) -> int:
    return math.prod(kernel_shape + outputs - 1 for kernel_shape, outputs in form)


class Tiling(NamedTuple):
    """One convolution.

    Attributes:
        taps: The places of a patch that lie side by side in a point's row.
        tiles, inputs, outputs: How many of each a frame has.
        reach: Tiles that are this far apart read no input in common.
        block: How many tiles are taken at a time.
        reads: By tile, tap and point, the input's position, or -1 outside the frame.
        writes: By tile and output, its position or -1.
        kernels: The packed kernel of each point.
        zeros: A row of them.
        narrow, wide: The distance between rows of the two sides of the products.
    """

    channels: Int
    width: Int
    taps: Int
    tiles: Int
    inputs: Int
    outputs: Int
    reach: Int
    block: Int
    reads: Words
    writes: Words
    kernels: Matrix
    zeros: Floats
    narrow: Int
    wide: Int

    @property
    def depth(self) -> Int:
        return self.taps * self.channels

    def matrices(self, start: Floats, stride: Int) -> Matrix:
        """A matrix for each point, each as a row."""
        return Matrix(start, self.block * stride + 16)

    def size(self, form: Form, backward: bool) -> Int:
        """The floats of a thread's working memory."""
        return (
            (self.block * (self.wide + self.narrow * (2 if backward else 1)) + 48) * points_of(form)
            + self.wide
            + self.narrow
        )

    def parts(self, work: Floats, form: Form) -> tuple[Floats, Matrix, Matrix, Matrix]:
        """A row for what falls outside the frame, and the products' results, operands and gradients."""
        results = self.matrices(work + (self.wide + self.narrow), self.wide)
        operands = self.matrices(results.row(points_of(form)), self.narrow)
        return work, results, operands, self.matrices(operands.row(points_of(form)), self.narrow)


def _transform(
    matrices: Sequence[np.ndarray], load: Callable[[Number], Vector], store: Callable[[Number, Vector], None]
) -> None:
    """Apply one matrix down the columns of a patch and the other along its rows."""
    (tall, height), (broad, width) = (matrix.shape for matrix in matrices)
    if matrices[0].size == 1 or matrices[1].size == 1:
        for index, value in enumerate(
            _mix(max(matrices, key=np.size), list(map(load, range(height * width))))
        ):
            store(index, value)
        return
    middle = Floats.local(tall * width * ir.lanes())
    for column in for_range(width):
        for row, value in enumerate(_mix(matrices[0], [load(column + i * width) for i in range(height)])):
            (middle + (column + row * width) * ir.lanes()).store(value)
    for line in for_range(tall):
        values = [(middle + (line * width + i) * ir.lanes()).load() for i in range(width)]
        for index, value in enumerate(_mix(matrices[1], values)):
            store(line * broad + index, value)


def _mix(matrix: np.ndarray, values: Sequence[Vector]) -> list[Vector]:
    results = []
    for row in matrix.round(12).tolist():
        terms = sorted(((f, x) for f, x in zip(row, values, strict=True) if f), key=lambda term: term[0] != 1)
        scaled = [x if factor == 1 else x * factor for factor, x in terms]
        results.append(sum(scaled[1:], scaled[0]))
    return results


def _matrices(form: Form, which: int, transposed: bool = False) -> list[np.ndarray]:
    matrices = [winograd.transforms(*axis)[which] for axis in form]
    return [matrix.T for matrix in matrices] if transposed else matrices


@routine
def _exchange(
    tiling: Tiling,
    frames: Matrix,
    points: Matrix,
    spare: Floats,
    first: Int,
    count: Int,
    *,
    form: Form,
    inputs: bool,
    inward: bool,
) -> None:
    """Transform some tiles' inputs or outputs from the frames to the points' matrices, or back.

    Inputs that go back are added to the frames, as tiles overlap there.
    """
    matrices = _matrices(form, 0, transposed=not inward) if inputs else _matrices(form, 2, transposed=inward)
    patch = points_of(form) if inputs else math.prod(outputs for _, outputs in form)
    table, taps, width = (
        (tiling.reads, tiling.taps, tiling.channels)
        if inputs
        else (tiling.writes, ir.as_int(1), tiling.width)
    )
    stride, positions = (tiling.narrow, tiling.inputs) if inputs else (tiling.wide, tiling.outputs)
    outside, places = tiling.zeros if inward else spare, Ints.local(patch + 1)
    tile, frame = Variable(first % tiling.tiles), Variable(frames.row(first // tiling.tiles * positions))
    for index in for_range(count):
        for tap in for_range(taps):
            for place in for_range(patch):
                position = table[(tile.value * taps + tap) * patch + place]
                places[place] = ir.select(position < 0, outside, frame.value + position * frames.stride)
            for column in for_range(0, width, ir.lanes()):
                row = points.beside(index * stride + tap * width + column)

                def in_frame(place: Number, column: Int = column) -> Floats:
                    return Floats.at(places[place]) + column

                if inward:
                    _transform(matrices, lambda i: in_frame(i).load(), _writer(row))
                else:
                    _transform(
                        matrices,
                        lambda i: row.row(i).load(),
                        lambda i, value: in_frame(i).store(value + in_frame(i).load() if inputs else value),
                    )
        is_last = (tile.value + 1).equals(tiling.tiles)
        frame.value += ir.select(is_last, positions * frames.stride, 0)
        tile.value = ir.select(is_last, 0, tile.value + 1)


@routine
def convolve(
    team: Team, tiling: Tiling, work: Matrix, result: Matrix, operand: Matrix, frames: Int, *, form: Form
) -> None:
    total = frames * tiling.tiles

    def part(task: Int, first: Int, stop: Int) -> None:
        spare, results, operands, _ = tiling.parts(work.row(task), form)
        block = matmul.even_share(stop - first, tiling.block)
        for start in for_range(first, stop, block):
            count = ir.minimum(block, stop - start)
            _exchange(tiling, operand, operands, spare, start, count, form=form, inputs=True, inward=True)
            for point in for_range(points_of(form)):
                target = result.below(start) if form == DIRECT else Matrix(results.row(point), tiling.wide)
                left, right = (
                    Left.of(Matrix(operands.row(point), tiling.narrow)),
                    matmul.packed(tiling.kernels.row(point)),
                )
                matmul.multiply_floats(target, left, right, count, tiling.width, tiling.depth, add=False)
            if form != DIRECT:
                _exchange(tiling, result, results, spare, start, count, form=form, inputs=False, inward=False)

    team.divide(
        team.tasks_for(total * tiling.depth * tiling.width * points_of(form), matmul.TASK_WORK, total),
        total,
        part,
    )


@routine
def pull_back(
    team: Team,
    tiling: Tiling,
    work: Matrix,
    d_kernels: Matrix,
    d_result: Matrix,
    operand: Matrix,
    d_operand: Matrix,
    frames: Int,
    to_operand: Int,
    *,
    form: Form,
) -> None:
    """Add to each task's gradient of the points' kernels and, if `to_operand`, to the operand's gradient."""
    total = frames * tiling.tiles
    tasks = team.tasks_for(
        total * tiling.depth * tiling.width * points_of(form), matmul.TASK_WORK, total // (2 * tiling.reach)
    )
    # Neighbouring runs of tiles add to the same inputs, so each task does half its run at a time.
    rounds = ir.select((tasks > 1) & (to_operand > 0), 2, 1)

    def part(task: Int, half: Int) -> None:
        spare, d_results, operands, d_operands = tiling.parts(work.row(task), form)
        first, stop = (total * (task * rounds + half + end) // (tasks * rounds) for end in (0, 1))
        block = matmul.even_share(stop - first, tiling.block)
        for start in for_range(first, stop, block):
            count = ir.minimum(block, stop - start)
            _exchange(tiling, operand, operands, spare, start, count, form=form, inputs=True, inward=True)
            if form != DIRECT:
                _exchange(
                    tiling, d_result, d_results, spare, start, count, form=form, inputs=False, inward=True
                )
            for point in for_range(points_of(form)):
                d = d_result.below(start) if form == DIRECT else Matrix(d_results.row(point), tiling.wide)
                d_kernel = Matrix(d_kernels.row(task), tiling.wide).below(point * tiling.depth)
                left = Left.transposed(Matrix(operands.row(point), tiling.narrow))
                matmul.multiply_floats(d_kernel, left, d, tiling.depth, tiling.width, count, add=True)
                with if_(to_operand > 0):
                    target, right = (
                        Matrix(d_operands.row(point), tiling.narrow),
                        matmul.packed(tiling.kernels.row(point)),
                    )
                    matmul.multiply_floats(
                        target, Left.of(d), right, count, tiling.depth, tiling.width, add=False
                    )
            with if_(to_operand > 0):
                _exchange(
                    tiling, d_operand, d_operands, spare, start, count, form=form, inputs=True, inward=False
                )

    for half in for_range(rounds):
        team.each(tasks, lambda task: part(task, half))


@routine
def transform_kernel(
    team: Team, tiling: Tiling, points: Matrix, copies: Int, kernel: Floats, *, form: Form, backward: bool
) -> None:
    """Make the points' kernels, as one matrix. Backwards, add copies of their gradient to the kernel's."""
    area, depth = math.prod(kernel_shape for kernel_shape, _ in form), tiling.depth

    def part(_: Int, first: Int, stop: Int) -> None:
        for row in for_range(first, stop):
            source = Matrix(
                kernel
                + (row // tiling.channels * area * tiling.channels + row % tiling.channels) * tiling.width,
                tiling.channels * tiling.width,
            )
            for column in for_range(0, tiling.width, ir.lanes()):
                mask, plain = vectors.first_lanes(tiling.width - column), source.beside(column)
                spread = Matrix(points.data + (row * tiling.wide + column), depth * tiling.wide)

                def total(point: Number, spread: Matrix = spread) -> Vector:
                    value = Variable(spread.row(point).load())
                    for copy in for_range(1, copies):
                        value.value += (spread.row(point) + copy * points.stride).load()
                    return value.value

                if backward:
                    _transform(_matrices(form, 1, transposed=True), total, _adder(plain, mask))
                else:
                    _transform(
                        _matrices(form, 1),
                        _reader(plain, mask),
                        _writer(spread),
                    )

    team.divide(team.tasks_for(depth * tiling.width * points_of(form), 2**15, depth), depth, part)


@routine
def list_positions(table: Words, axes: Ints) -> None:
    """Fill in `reads` or `writes`, from the seven numbers of each of three axes that `PatchAxis` names."""
    at, known = Variable(0), [PatchAxis(*(axes[7 * axis + field] for field in range(7))) for axis in range(3)]

    def walk(levels: list[tuple[int, Int, Int]], coordinates: list[Int]) -> None:
        if not levels:
            position, inside = ir.as_int(0), ir.Bool("true")
            for axis, coordinate in zip(known, coordinates, strict=True):
                position, inside = (
                    position * axis.size + coordinate,
                    inside & (coordinate >= 0) & (coordinate < axis.size),
                )
            table[at.value] = ir.select(inside, position, -1)
            at.value += 1
            return
        (moved, count, distance), *inner = levels
        for index in for_range(count):
            walk(inner, [x + index * distance if i == moved else x for i, x in enumerate(coordinates)])

    levels = [(i, axis.tiles, axis.pitch) for i, axis in enumerate(known)]
    levels += [(i, axis.taps, axis.dilation) for i, axis in enumerate(known)]
    walk(
        [*levels, *((i, known[i].points, ir.as_int(1)) for i in (1, 2))], [0 - axis.margin for axis in known]
    )


class PatchAxis(NamedTuple):
    """How patches lie along an axis: one every `pitch` from -`margin`, each of `taps` runs of `points`."""

    size: Int
    tiles: Int
    pitch: Int
    margin: Int
    taps: Int
    dilation: Int
    points: Int


def _reader(rows: Matrix, mask: vectors.Mask) -> Callable[[Number], Vector]:
    return lambda index: rows.row(index).load(mask)


def _writer(rows: Matrix) -> Callable[[Number, Vector], None]:
    return lambda index, value: rows.row(index).store(value)


def _adder(rows: Matrix, mask: vectors.Mask) -> Callable[[Number, Vector], None]:
    return lambda index, value: rows.row(index).store(value + rows.row(index).load(mask), mask)
