"""A map with a window: chooses between a direct convolution and Winograd's, and lays out the chosen one."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gated_kernel.codegen import arrays, ir, matmul, tiles
from gated_kernel.codegen.arrays import Matrix
from gated_kernel.codegen.control import Variable, for_range, if_
from gated_kernel.codegen.ir import Bool, Int, Ints, Words
from gated_kernel.codegen.layout import Resources, SizeTable, uneven
from gated_kernel.codegen.team import Team
from gated_kernel.codegen.tiles import DIRECT, Form, PatchAxis, Tiling, points_of
from gated_kernel.codegen.vectors import Floats
from gated_kernel.graph.step import LinearMap

# With fewer channels, or fewer tiles in a call, the transforms cost more than Winograd's method saves.
MIN_CHANNELS, MIN_TILES = 8, 24
# Winograd's method spreads the rounding error of a tile's largest value over all its outputs, and infinity as
# NaN. So it is used only if no value times a weight passes the first limit, and no value is further above the
# mean than the second.
MAX_PRODUCT, MAX_SPREAD = 32, 2048
# A block of tiles should fit the second cache, but must be long enough to pay for reading the kernels.
BLOCK_FLOATS, MIN_BLOCK, MAX_BLOCK = 2**17, 32, 192


def output_size(linear: LinearMap, axis: int, size: Int, table: SizeTable) -> Int:
    lost = 0 if linear.padding == "same" else (linear.window[axis] - 1) * linear.dilation[axis]
    return ir.ceil_div(ir.maximum(size - table(lost), 0), table(linear.strides[axis]))


class _Method(NamedTuple):
    form: Form
    tiling: Tiling
    axes: tuple[list[PatchAxis], list[PatchAxis]]
    work: Matrix
    points: Matrix  # the kernels before packing, and then each thread's gradient of them


class Convolution:
    """Writes the code for one map in one pass, on frames of the given size, of which a call has `frames`."""

    def __init__(
        self, linear: LinearMap, resources: Resources, threads: Int, size: Sequence[Int], frames: Int
    ) -> None:
        self._map, self._table, self._backward, self._threads = (
            linear,
            resources.table,
            resources.backward,
            threads,
        )
        self._methods = [
            self._lay_out(form, size, resources) for form in (DIRECT, *filter(None, [_winograd_form(linear)]))
        ]
        direct, last = self._methods[0].tiling, self._methods[-1]
        work = last.tiling.tiles * last.tiling.taps * points_of(last.form)
        self._gains = (work * 3 <= direct.tiles * direct.taps * 2) & (last.tiling.tiles * frames >= MIN_TILES)
        self._is_for_any_size, self._weights = frames.equals(0), resources.packed.take(2)

    def pack(self, team: Team, kernel: Floats) -> None:
        for index, value in enumerate(arrays.flat_magnitudes(kernel, self._table(self._map.size))):
            (self._weights + index).store_one(value)
        self._pack(team, kernel, self._methods[0])
        for method in self._methods[1:]:
            with if_(self._gains | self._is_for_any_size):
                self._pack(team, kernel, method)

    def has_finite_weights(self) -> Bool:
        return arrays.Magnitudes(self._weights.broadcast(), (self._weights + 1).broadcast()).is_finite()

    def prepare(self) -> None:
        """List the positions that each tile reads and writes."""
        self._gains &= self.has_finite_weights()
        for method in self._available():
            tiling = method.tiling
            arrays.clear(tiling.zeros, tiling.narrow + tiling.wide)
            for positions, axes in zip((tiling.reads, tiling.writes), method.axes, strict=True):
                numbers = Ints.local(21)
                for index, number in enumerate(number for axis in axes for number in axis):
                    numbers[index] = number
                tiles.list_positions(positions, numbers)

    def apply(self, team: Team, thread: Int, result: Matrix, operand: Matrix, frames: Int) -> None:
        for method in self._chosen(lambda: self._is_mild(operand, frames)):
            tiles.convolve(
                team, method.tiling, method.work.below(thread), result, operand, frames, form=method.form
            )

    def clear_gradient(self, team: Team, thread: Int) -> None:
        for method in self._available():
            team.each(team.size, functools.partial(_clear_row, method.points.below(thread)))

    def pull_back(
        self,
        team: Team,
        thread: Int,
        d_result: Matrix,
        operand: Matrix,
        d_operand: Matrix,
        frames: Int,
        to_operand: Int,
    ) -> None:
        """Add to the kernel's gradient and, if `to_operand`, set the operand's."""
        self.clear(d_operand, frames * to_operand, of_operand=True)

        def is_mild() -> Bool:
            direct = self._methods[0].tiling
            gradient = arrays.magnitudes(d_result, frames * direct.outputs, direct.width)
            return self._is_mild(operand, frames) & _has_no_outlier(gradient)

        for method in self._chosen(is_mild):
            buffers = method.work.below(thread), method.points.below(thread)
            tiles.pull_back(
                team,
                method.tiling,
                *buffers,
                d_result,
                operand,
                d_operand,
                frames,
                to_operand,
                form=method.form,
            )

    def clear(self, rows: Matrix, frames: Int, of_operand: bool) -> None:
        """Write zeros for some frames' results or operands."""
        tiling = self._methods[0].tiling
        count, width = (tiling.inputs, tiling.channels) if of_operand else (tiling.outputs, tiling.width)
        arrays.copy(rows, Matrix(tiling.zeros, ir.as_int(0)), frames * count, ir.round_up(width, ir.lanes()))

    def finish(self, team: Team, d_kernel: Floats) -> None:
        arrays.clear(d_kernel, self._table(self._map.size))
        for method in self._available():
            tiles.transform_kernel(
                team, method.tiling, method.points, self._threads, d_kernel, form=method.form, backward=True
            )

    def _available(self) -> Iterator[_Method]:
        """The methods that this call may use."""
        yield self._methods[0]
        for method in self._methods[1:]:
            with if_(self._gains):
                yield method

    def _chosen(self, is_mild: Callable[[], Bool]) -> Iterator[_Method]:
        """The method for one product. `is_mild` says whether its values allow Winograd's."""
        if len(self._methods) == 1:
            yield self._methods[0]
            return
        is_winograd = Variable(Bool("false"))
        with if_(self._gains):
            is_winograd.value = is_mild()
        for method, is_chosen in zip(self._methods, (~is_winograd.value, is_winograd.value), strict=True):
            with if_(is_chosen):
                yield method

    def _is_mild(self, operand: Matrix, frames: Int) -> Bool:
        direct = self._methods[0].tiling
        values = arrays.magnitudes(operand, frames * direct.inputs, direct.channels)
        product = values.largest * self._weights.broadcast()
        return _has_no_outlier(values) & product.compare("ole", MAX_PRODUCT).first()

    def _pack(self, team: Team, kernel: Floats, method: _Method) -> None:
        tiling, count = method.tiling, points_of(method.form)
        tiles.transform_kernel(
            team, tiling, method.points, ir.as_int(1), kernel, form=method.form, backward=False
        )
        pack, sizes = (
            (matmul.pack_transposed, (tiling.width, tiling.depth))
            if self._backward
            else (matmul.pack, (tiling.depth, tiling.width))
        )

        def part(_: Int, first: Int, stop: Int) -> None:
            for point in for_range(first, stop):
                source = Matrix(method.points.data, tiling.wide).below(point * tiling.depth)
                pack(
                    tiling.kernels.row(point),
                    source,
                    *sizes,
                    ir.as_int(0),
                    ir.ceil_div(sizes[1], matmul.panel()),
                )

        team.divide(team.tasks_for(tiling.depth * tiling.width * count, 2**15, count), ir.as_int(count), part)

    def _lay_out(self, form: Form, size: Sequence[Int], resources: Resources) -> _Method:
        arena = resources.memory
        linear, table, one, zero = self._map, self._table, ir.as_int(1), ir.as_int(0)
        flat = [PatchAxis(one, one, one, zero, one, one, one)] * (3 - len(size))
        reads, writes, reach, taps = list(flat), list(flat), zero, 1
        for axis, (covered, outputs) in enumerate([(1, 1), *form][3 - len(size) :]):
            window, stride, dilation = (
                linear.window[axis],
                linear.strides[axis],
                linear.dilation[axis],
            )
            length, extent = output_size(linear, axis, size[axis], table), (window - 1) * dilation + 1
            margin = ir.maximum((length - 1) * table(stride) + table(extent) - size[axis], 0) // 2
            count = ir.ceil_div(length, outputs)
            lying = (
                table(stride * outputs),
                margin * table(linear.padding == "same"),
                table(window // covered),
                table(dilation),
            )
            reads.append(PatchAxis(size[axis], count, *lying, ir.as_int(covered + outputs - 1)))
            writes.append(PatchAxis(length, count, ir.as_int(outputs), zero, one, one, ir.as_int(outputs)))
            reach, taps = (
                reach * count + table((extent + outputs - 2) // (stride * outputs)),
                taps * (window // covered),
            )
        points, depth = points_of(form), taps * linear.channels
        narrow, wide = uneven(depth + ir.lanes() if taps > 1 else depth), uneven(linear.width)
        block = min(
            max(BLOCK_FLOATS // (points * (wide + narrow * (2 if self._backward else 1))), MIN_BLOCK),
            MAX_BLOCK,
        )
        count, inputs, outputs_in_all = (
            math.prod(sizes, start=one)
            for sizes in ([a.tiles for a in reads], size, [a.size for a in writes])
        )
        tiling = Tiling(
            table(linear.channels),
            table(linear.width),
            table(taps),
            count,
            inputs,
            outputs_in_all,
            reach + 1,
            table(block),
            Words.at(arena.take(count * table(taps * points))),
            Words.at(arena.take(count * points)),
            resources.packed.take_each(ir.as_int(points), table(narrow * wide)),
            arena.take(table(narrow + wide)),
            table(narrow),
            table(wide),
        )
        work = arena.take_each(self._threads, tiling.size(form, self._backward))
        kernels = arena.take_each(self._threads if self._backward else one, table(points * depth * wide))
        return _Method(form, tiling, (reads, writes), work, kernels)


def _has_no_outlier(values: arrays.Magnitudes) -> Bool:
    return values.is_finite() & values.largest.compare("ole", values.mean * MAX_SPREAD).first()


def _clear_row(rows: Matrix, index: Int) -> None:
    arrays.clear(rows.row(index), rows.stride)


def _winograd_form(linear: LinearMap) -> Form | None:
    """Six points an axis keep the rounding error small. One axis alone can afford eight."""
    windows = (1, *linear.window)[-2:]
    spread = max(*linear.strides[-2:], *linear.dilation[-2:])
    if spread > 1 or not 1 < max(windows) <= 5 or linear.channels < MIN_CHANNELS:
        return None
    first, second = ((w, 1 if w == 1 else 4 if min(windows) == 1 else min(4, 7 - w)) for w in windows)
    return first, second
