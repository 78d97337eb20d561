"""Where a kernel finds things: its table of sizes, its tensors, and the parts of its working memory."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gated_kernel.codegen import ir
from gated_kernel.codegen.arrays import Matrix
from gated_kernel.codegen.ir import Bool, Int, Ints, Number
from gated_kernel.codegen.vectors import Floats
from gated_kernel.graph.nodes import Place

LINE = 16  # floats in a cache line
# Between two threads' parts, so that what a core fetches ahead is not what the other is writing.
GAP = 1024 + LINE


class SizeTable:
    """The numbers of one layer. The code loads them, so layers that differ only in sizes share it."""

    def __init__(self, start: Ints) -> None:
        self._start = start
        self.values: list[int] = []

    def __call__(self, value: int) -> Int:
        place = Ints.of(f"getelementptr i64, {self._start.typed}, i64 {len(self.values)}", once=True)
        self.values.append(int(value))
        return Int.of(f"load i64, {place.typed}", once=True)


class Operand:
    """An input or an output, as the host describes it."""

    def __init__(self, words: Ints) -> None:
        self._words = words

    @property
    def data(self) -> Floats:
        return Floats.at(self._words[0])

    def size(self, axis: int) -> Int:
        return self._words[2 + axis]

    def has_shape(self, shape: Sequence[Number]) -> Bool:
        result = self._words[1].equals(len(shape))
        for axis, size in enumerate(shape):
            result &= self.size(axis).equals(size)
        return result

    def set_shape(self, shape: Sequence[Number]) -> None:
        for index, value in enumerate([len(shape), *shape], 1):
            self._words[index] = value


class Columns:
    """Values that lie side by side in each row of a buffer.

    Args:
        whole: Places and their widths, which a product writes in whole vectors.
        tight: Those that only loops write, which take no more room than their widths.
    """

    def __init__(
        self, whole: Iterable[tuple[Place, int]] = (), tight: Iterable[tuple[Place, int]] = ()
    ) -> None:
        self.offsets: dict[Place, int] = {}
        lanes, at, end = ir.lanes(), 0, 0
        for places, is_whole in ((whole, True), (tight, False)):
            for place, width in dict(places).items():
                self.offsets[place], at = at, at + (_round_up(width, lanes) if is_whole else width)
                # A loop may begin at any column, and `Floats.update` must not reach another thread's row.
                end = self.offsets[place] + width + (lanes - 1 if lanes < 16 else 0)
        self.width = _round_up(end, lanes)

    @property
    def stride(self) -> int:
        return uneven(self.width)


def uneven(width: int) -> int:
    """A distance between rows of this width at which they do not compete for the same lines of the cache."""
    width = _round_up(width, ir.lanes())
    return width + LINE if width > 0 and width % (4 * LINE) == 0 else width


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


class Arena:
    """Divides a block of memory, which is null while the kernel is only asked how much it needs."""

    def __init__(self, start: Floats) -> None:
        self._start, self.used = start, ir.as_int(0)

    def take(self, floats: Number) -> Floats:
        """A part that starts on a cache line, with room to read a vector past its end."""
        part, self.used = self._start + self.used, self.used + self.padded(floats)
        return part

    def take_each(self, copies: Int, floats: Number) -> Matrix:
        """A part for each of several threads, as the rows of a matrix."""
        size = self.padded(floats) + ir.select(copies > 1, GAP, 0)
        return Matrix(self.take(copies * size), size)

    @staticmethod
    def padded(floats: Number) -> Int:
        return ir.round_up(ir.as_int(floats) + LINE, LINE)


class Resources(NamedTuple):
    """What the code of a linear map is given: memory for one call, and for weights that may outlast it."""

    table: SizeTable
    memory: Arena
    packed: Arena
    backward: bool
