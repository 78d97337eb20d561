"""Copies, sums and tests of floats in memory. None touches a float past the end of what it is given."""

from collections.abc import Callable
from typing import NamedTuple

from keras_gated.loop.kernel import ir, jit
from keras_gated.loop.kernel.control import Variable, span, when
from keras_gated.loop.kernel.ir import Bool, Floats, Int, Mask, Number


class Matrix(NamedTuple):
    """A matrix: where it starts, and the floats from one row to the next."""

    data: Floats
    stride: Int

    def row(self, index: Number) -> Floats:
        return self.data + self.stride * index

    def below(self, rows: Number) -> "Matrix":
        return Matrix(self.row(rows), self.stride)

    def beside(self, columns: Number) -> "Matrix":
        return Matrix(self.data + columns, self.stride)


def along(width: Int, body: Callable[[Int, Mask | None], None]) -> None:
    """Call `body` at each whole vector of a row, and with a mask at the rest."""
    whole = width - width % ir.lanes()
    for column in span(0, whole, ir.lanes()):
        body(column, None)
    with when(whole < width):
        body(whole, ir.first_lanes(width - whole))


@jit.routine
def copy(target: Matrix, source: Matrix, rows: Int, width: Int) -> None:
    copy_here(target, source, rows, width, add=False)


@jit.routine
def add(target: Matrix, source: Matrix, rows: Int, width: Int) -> None:
    copy_here(target, source, rows, width, add=True)


def copy_here(target: Matrix, source: Matrix, rows: Int, width: Int, add: bool) -> None:
    """Set the target to the source, or add the source to it, without a call."""
    for row in span(rows):
        to, of = target.row(row), source.row(row)

        def move(column: Int, mask: Mask | None, to: Floats = to, of: Floats = of) -> None:
            value = (of + column).load(mask)
            (to + column).store(value + (to + column).load(mask) if add else value, mask)

        along(width, move)


def clear(target: Floats, count: Number) -> None:
    ir.call("llvm.memset.p0.i64", None, target, _Byte("0"), ir.as_int(count) * 4, Bool("false"))


class _Byte(ir.Value):
    TYPE = "i8"


@jit.routine
def all_finite(values: Floats, count: Int) -> Int:
    """1 or 0. Zero times a number is NaN unless the number is finite."""
    totals = [Variable(ir.as_vector(0)) for _ in range(4)]
    step = len(totals) * ir.lanes()
    whole = count - count % step
    for index in span(0, whole, step):
        for number, total in enumerate(totals):
            total.value += (values + (index + number * ir.lanes())).load() * 0
    for index in span(whole, count, ir.lanes()):
        totals[0].value += (values + index).load(ir.first_lanes(count - index)) * 0
    zero = sum((total.value for total in totals), ir.as_vector(0)).total().compare("oeq", 0)
    return ir.as_int(Bool.of(f"extractelement {zero.typed}, i64 0"))


@jit.routine
def drain(total: Floats, part: Floats, count: Int) -> None:
    """Add whole vectors to a total, and set them to zero."""
    for index in span(0, count, ir.lanes()):
        (total + index).store((total + index).load() + (part + index).load())
        (part + index).store(ir.as_vector(0))
