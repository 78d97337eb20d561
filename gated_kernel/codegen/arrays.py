"""Copies, sums and tests of floats in memory. None touches a float past the end of what it is given."""

import math
from collections.abc import Callable
from typing import NamedTuple

from gated_kernel.codegen import ir, vectors
from gated_kernel.codegen.control import Variable, for_range, if_
from gated_kernel.codegen.ir import Bool, Int, Number
from gated_kernel.codegen.routines import routine
from gated_kernel.codegen.vectors import Floats, Mask, Vector


class Matrix(NamedTuple):
    """A matrix: where it starts, and the floats from one row to the next."""

    data: Floats
    stride: Int

    def row(self, index: Number) -> Floats:
        return self.data + self.stride * index

    def below(self, rows: Number) -> Matrix:
        return Matrix(self.row(rows), self.stride)

    def beside(self, columns: Number) -> Matrix:
        return Matrix(self.data + columns, self.stride)


def along(width: Int, body: Callable[[Int, Mask | None], None]) -> None:
    """Call `body` at each whole vector of a row, and with a mask at the rest."""
    whole = width - width % ir.lanes()
    for column in for_range(0, whole, ir.lanes()):
        body(column, None)
    with if_(whole < width):
        body(whole, vectors.first_lanes(width - whole))


@routine
def copy(target: Matrix, source: Matrix, rows: Int, width: Int) -> None:
    copy_inline(target, source, rows, width, add=False)


@routine
def add(target: Matrix, source: Matrix, rows: Int, width: Int) -> None:
    copy_inline(target, source, rows, width, add=True)


def copy_flat(target: Floats, source: Floats, count: Int) -> None:
    copy(Matrix(target, count), Matrix(source, count), ir.as_int(1), count)


def copy_inline(target: Matrix, source: Matrix, rows: Int, width: Int, add: bool) -> None:
    """Set the target to the source, or add the source to it, without a call."""
    for row in for_range(rows):
        to, of = target.row(row), source.row(row)

        def move(column: Int, mask: Mask | None, to: Floats = to, of: Floats = of) -> None:
            value = (of + column).load(mask)
            (to + column).store(value + (to + column).load(mask) if add else value, mask)

        along(width, move)


def clear(target: Floats, count: Number) -> None:
    ir.call("llvm.memset.p0.i64", None, target, _Byte("0"), ir.as_int(count) * 4, Bool("false"))


class _Byte(ir.Value):
    TYPE = "i8"


class Magnitudes(NamedTuple):
    """The largest and the mean of some absolute values, in every lane. The mean is NaN if any value is."""

    largest: Vector
    mean: Vector

    def is_finite(self) -> Bool:
        return self.mean.compare("olt", math.inf).first()


def magnitudes(values: Matrix, rows: Int, width: Int) -> Magnitudes:
    found = Floats.local(2)
    _measure(values, rows, width, found)
    count = vectors.as_floats(ir.maximum(rows * width, 1))
    return Magnitudes(found.broadcast(), (found + 1).broadcast() / count)


def flat_magnitudes(values: Floats, count: Int) -> Magnitudes:
    return magnitudes(Matrix(values, count), ir.as_int(1), count)


@routine
def _measure(values: Matrix, rows: Int, width: Int, largest_and_sum: Floats) -> None:
    largest, total = Variable(vectors.as_vector(0)), Variable(vectors.as_vector(0))
    for row in for_range(rows):

        def add(column: Int, mask: Mask | None, row: Int = row) -> None:
            size = (values.row(row) + column).load(mask).intrinsic("fabs")
            largest.value = vectors.larger(largest.value, size)
            total.value += size

        along(width, add)
    largest_and_sum.store_one(largest.value.across_lanes(vectors.larger))
    (largest_and_sum + 1).store_one(total.value.total())


@routine
def drain(total: Floats, part: Floats, count: Int) -> None:
    """Add whole vectors to a total, and set them to zero."""
    for index in for_range(0, count, ir.lanes()):
        (total + index).store((total + index).load() + (part + index).load())
        (part + index).store(vectors.as_vector(0))
