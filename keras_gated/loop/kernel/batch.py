"""Packs a batch so that masked steps cost nothing, and moves rows between tensors and a kernel's buffers.

Rows are sorted by their number of valid steps, longest first, and dealt out to the shards. A shard's turn j
takes the j-th valid step of each of its rows that has one, and those rows are always its first ones.
"""

import functools
from typing import NamedTuple

from keras_gated.loop.kernel import arrays, ir, jit
from keras_gated.loop.kernel.arrays import Matrix
from keras_gated.loop.kernel.control import Variable, as_long_as, span, when
from keras_gated.loop.kernel.ir import Floats, Int, Ints, Number, Pointer, Words, select
from keras_gated.loop.kernel.threads import Crew

# A copy of fewer floats is not worth sharing among threads.
SHARED_FLOATS = 2**14


class PackedBatch(NamedTuple):
    """The rows and steps of a call.

    Attributes:
        mask: A byte for each step, if `is_masked`.
        lengths, order: Each row's number of valid steps, and the rows by falling length.
        valid: If masked, each row's valid steps, counted in the order of processing, and then `steps`.
    """

    rows: Int
    steps: Int
    reverse: Int
    is_masked: Int
    mask: Pointer
    lengths: Words
    order: Words
    valid: Words

    def valid_step(self, row: Int, turn: Int) -> Int:
        """For a turn from 0 to the row's length. An unmasked batch reads a place that it does not use."""
        return select(self.is_masked > 0, self.valid[self.is_masked * (row * (self.steps + 1) + turn)], turn)

    def time(self, step: Int) -> Int:
        return select(self.reverse > 0, self.steps - 1 - step, step)


@jit.routine
def count_valid(mask: Pointer, size: Int) -> Int:
    count = Variable(0)
    for index in span(size):
        count.value += ir.as_int(~mask[index].equals(0))
    return count.value


@jit.routine
def sort(batch: PackedBatch, counts: Words) -> None:
    """Fill in a batch's tables. `counts` has room for `steps` + 2 numbers."""
    arrays.clear(Floats.at(counts), batch.steps + 2)
    for row in span(batch.rows):
        length, own = Variable(batch.steps), batch.valid + row * (batch.steps + 1)
        with when(batch.is_masked > 0):
            length.value = 0
            for step in span(batch.steps):
                own[length.value] = step
                length.value += ir.as_int(~batch.mask[row * batch.steps + batch.time(step)].equals(0))
            own[length.value] = batch.steps
        batch.lengths[row] = length.value
        counts[batch.steps - length.value + 1] += 1
    for short in span(batch.steps):
        counts[short + 1] += counts[short]
    for row in span(batch.rows):
        short = batch.steps - batch.lengths[row]
        batch.order[counts[short]] = row
        counts[short] += 1


class RowShare(NamedTuple):
    """Every `shards`-th row of the sorted batch, from `number`. `starts` has the steps before each turn."""

    batch: PackedBatch
    number: Int
    shards: Int
    starts: Ints

    @property
    def rows(self) -> Int:
        return ir.ceil_div(self.batch.rows - self.number, self.shards)

    @property
    def turns(self) -> Int:
        return self.batch.lengths[self.row(0)]

    def row(self, index: Number) -> Int:
        return self.batch.order[self.number + self.shards * index]

    def active(self, turn: Int) -> Int:
        """How many rows take a turn from -1, which all take, to `turns`, which none does."""
        known = ir.maximum(turn, 0)
        return select(turn < 0, self.rows, self.starts[known + 1] - self.starts[known])


@jit.routine
def begin(shard: RowShare) -> Ints:
    """Fill in `starts`, and after it the rows and the valid steps of the shards before. Return the latter."""
    batch, active = shard.batch, Variable(shard.rows)
    shard.starts[0] = 0

    def has_ended(turn: Int) -> ir.Bool:
        return (active.value > 0) & (batch.lengths[shard.row(ir.maximum(active.value - 1, 0))] <= turn)

    for turn in span(shard.turns + 1):
        with as_long_as(functools.partial(has_ended, turn)):
            active.value -= 1
        shard.starts[turn + 1] = shard.starts[turn] + active.value
    before = shard.starts + (batch.steps + 2)
    before[0] = before[1] = 0
    for first in span(0, batch.rows, shard.shards):
        for index in span(first, ir.minimum(first + shard.number, batch.rows)):
            before[0] += 1
            before[1] += batch.lengths[batch.order[index]]
    return before


class Frames(NamedTuple):
    """A tensor's data, with the positions and the channels of each of its rows or steps."""

    data: Floats
    positions: Int
    width: Int

    def frame(self, index: Int) -> Matrix:
        return Matrix(self.data + index * self.positions * self.width, self.width)


@jit.routine
def move_rows(shard: RowShare, first: Int, stop: Int, own: Matrix, tensor: Frames, *, inward: bool) -> None:
    """Copy some rows of a tensor with no steps, such as a state, into a buffer or out of it."""
    for index in span(first, stop):
        inner, outer = own.below(index * tensor.positions), tensor.frame(shard.row(index))
        target, source = (inner, outer) if inward else (outer, inner)
        arrays.copy(target, source, tensor.positions, tensor.width)


@jit.routine
def move_step(
    crew: Crew, shard: RowShare, turn: Int, own: Matrix, tensor: Frames, repeats: Int, *, way: str
) -> None:
    """Copy the step of a turn "in" to a buffer or "out" of it, or "add" it to the buffer.

    With `repeats`, the masked steps that follow it count as well. Turn -1 has only those before the first.
    """
    batch, rows = shard.batch, shard.active(turn)

    def move(_: Int, first: Int, stop: Int) -> None:
        for index in span(rows):
            row = shard.row(index)
            step = select(turn < 0, 0, batch.valid_step(row, ir.maximum(turn, 0)))
            end = select(repeats > 0, batch.valid_step(row, turn + 1), step + ir.as_int(turn >= 0))
            for same in span(step, end):
                inner = own.below(index * tensor.positions + first)
                outer = tensor.frame(row * batch.steps + batch.time(same)).below(first)
                target, source = (outer, inner) if way == "out" else (inner, outer)
                arrays.copy_here(target, source, stop - first, tensor.width, way == "add")

    crew.divide(
        crew.tasks_for(rows * tensor.positions * tensor.width, SHARED_FLOATS, tensor.positions),
        tensor.positions,
        move,
    )


@jit.routine
def clear_masked(shard: RowShare, tensor: Frames) -> None:
    """Write zeros at a shard's masked steps."""
    batch = shard.batch
    for index in span(shard.rows * batch.is_masked):
        row = shard.row(index)
        for turn in span(batch.lengths[row] + 1):
            first = select(turn > 0, batch.valid_step(row, ir.maximum(turn - 1, 0)) + 1, 0)
            stop = batch.valid_step(row, turn)
            with when(first < stop):
                time = ir.minimum(batch.time(first), batch.time(stop - 1))
                arrays.clear(
                    tensor.frame(row * batch.steps + time).data,
                    (stop - first) * tensor.positions * tensor.width,
                )
