"""Packs a batch so that masked steps cost nothing, and moves rows between tensors and a pass's buffers.

Rows are sorted by their number of valid steps, longest first, and dealt out to the shards. At time `t` of the
packed batch, each row takes its t-th valid step if it has one, and those rows are always the first ones.
"""

import functools
from typing import Literal, NamedTuple

from gated_kernel.codegen import arrays, ir
from gated_kernel.codegen.arrays import Matrix
from gated_kernel.codegen.control import Variable, for_range, if_, return_, while_
from gated_kernel.codegen.ir import Int, Ints, Number, Pointer, Words, select
from gated_kernel.codegen.routines import routine
from gated_kernel.codegen.team import Team
from gated_kernel.codegen.vectors import Floats

# A copy of fewer floats is not worth sharing among threads.
SHARED_FLOATS = 2**14


class PackedBatch(NamedTuple):
    """The rows and steps of a call.

    Attributes:
        mask: A byte for each step if `is_masked`, or each row's length if `has_lengths`.
        lengths, order: Each row's number of valid steps, and the rows by falling length.
        valid: If masked, each row's valid steps, counted in the order of processing, and then `steps`.
    """

    rows: Int
    steps: Int
    reverse: Int
    is_masked: Int
    has_lengths: Int
    mask: Pointer
    lengths: Words
    order: Words
    valid: Words

    def valid_step(self, row: Int, t: Int) -> Int:
        """For a `t` from 0 to the row's length. An unmasked batch reads a place that it does not use."""
        length = self.lengths[row]
        unmasked = select(t < length, t + self.reverse * (self.steps - length), self.steps)
        return select(self.is_masked > 0, self.valid[self.is_masked * (row * (self.steps + 1) + t)], unmasked)

    def time(self, step: Int) -> Int:
        """Where a step, counted in the order of processing, lies in the tensors."""
        return select(self.reverse > 0, self.steps - 1 - step, step)


@routine
def count_valid(mask: Pointer, size: Int) -> Int:
    count = Variable(0)
    for index in for_range(size):
        count.value += ir.as_int(~mask[index].equals(0))
    return count.value


@routine
def lengths_fit(lengths: Words, rows: Int, steps: Int) -> Int:
    for row in for_range(rows):
        with if_((lengths[row] < 0) | (lengths[row] > steps)):
            return_(ir.as_int(0))
    return ir.as_int(1)


@routine
def sort(batch: PackedBatch, counts: Words) -> None:
    """Fill in a batch's tables. `counts` has room for `steps` + 2 numbers."""
    arrays.clear(Floats.at(counts), batch.steps + 2)
    for row in for_range(batch.rows):
        length, valid = Variable(batch.steps), batch.valid + row * (batch.steps + 1)
        with if_(batch.has_lengths > 0):
            length.value = Words.at(batch.mask)[row]
        with if_(batch.is_masked > 0):
            length.value = 0
            for step in for_range(batch.steps):
                valid[length.value] = step
                length.value += ir.as_int(~batch.mask[row * batch.steps + batch.time(step)].equals(0))
            valid[length.value] = batch.steps
        batch.lengths[row] = length.value
        counts[batch.steps - length.value + 1] += 1
    for short in for_range(batch.steps):
        counts[short + 1] += counts[short]
    for row in for_range(batch.rows):
        short = batch.steps - batch.lengths[row]
        batch.order[counts[short]] = row
        counts[short] += 1


class Block(NamedTuple):
    """Rows that take their steps together: every `distance`-th of the sorted batch, from `first`.

    Attributes:
        starts: For each time, how many steps the rows have taken before it.
    """

    batch: PackedBatch
    first: Int
    distance: Int
    rows: Int
    starts: Ints

    @property
    def length(self) -> Int:
        """That of the longest row."""
        return self.batch.lengths[self.row(0)]

    def row(self, index: Number) -> Int:
        return self.batch.order[self.first + self.distance * index]

    def active(self, t: Int) -> Int:
        """How many rows take a step at a time from -1, where all count, to `length`, where none does."""
        known = ir.maximum(t, 0)
        return select(t < 0, self.rows, self.starts[known + 1] - self.starts[known])


@routine
def begin(block: Block) -> None:
    """Fill in `starts`."""
    active = Variable(block.rows)
    block.starts[0] = 0

    def has_ended(t: Int) -> ir.Bool:
        return (active.value > 0) & (block.batch.lengths[block.row(ir.maximum(active.value - 1, 0))] <= t)

    for t in for_range(block.length + 1):
        with while_(functools.partial(has_ended, t)):
            active.value -= 1
        block.starts[t + 1] = block.starts[t] + active.value


def before_shard(batch: PackedBatch, shard: Int, shards: Int) -> tuple[Int, Int]:
    """The rows of the shards before this one, and their valid steps."""
    rows, steps = Variable(0), Variable(0)
    for first in for_range(0, batch.rows, shards):
        for index in for_range(first, ir.minimum(first + shard, batch.rows)):
            rows.value += 1
            steps.value += batch.lengths[batch.order[index]]
    return rows.value, steps.value


class Frames(NamedTuple):
    """A tensor's data, with the positions and the channels of each of its rows or steps."""

    data: Floats
    positions: Int
    width: Int

    def frame(self, index: Int) -> Matrix:
        return Matrix(self.data + index * self.positions * self.width, self.width)


@routine
def move_rows(block: Block, first: Int, stop: Int, buffer: Matrix, tensor: Frames, *, inward: bool) -> None:
    """Copy some rows of a tensor with no steps, such as a state, into a buffer or out of it."""
    for index in for_range(first, stop):
        inner, outer = buffer.below(index * tensor.positions), tensor.frame(block.row(index))
        target, source = (inner, outer) if inward else (outer, inner)
        arrays.copy(target, source, tensor.positions, tensor.width)


@routine
def move_steps(
    team: Team,
    block: Block,
    first: Int,
    stop: Int,
    buffer: Matrix,
    tensor: Frames,
    repeats: Int,
    *,
    way: Literal["in", "out", "add"],
) -> None:
    """Copy the steps of some times "in" to a buffer or "out" of it, or "add" them to the buffer.

    With `repeats`, the masked steps that follow one count as well. Time -1 has only those before the first.
    """
    batch = block.batch

    def move(_: Int, low: Int, high: Int) -> None:
        inner = Variable(buffer.row(low))
        for t in for_range(first, stop):
            for index in for_range(block.active(t)):
                row = block.row(index)
                step = select(t < 0, 0, batch.valid_step(row, ir.maximum(t, 0)))
                end = Variable(step + ir.as_int(t >= 0))
                with if_(repeats > 0):
                    end.value = batch.valid_step(row, t + 1)
                for same in for_range(step, end.value):
                    here = Matrix(inner.value, buffer.stride)
                    outer = tensor.frame(row * batch.steps + batch.time(same)).below(low)
                    target, source = (outer, here) if way == "out" else (here, outer)
                    arrays.copy_inline(target, source, high - low, tensor.width, add=way == "add")
                inner.value += tensor.positions * buffer.stride

    floats = block.active(first) * (stop - first) * tensor.positions * tensor.width
    team.divide(team.tasks_for(floats, SHARED_FLOATS, tensor.positions), tensor.positions, move)


@routine
def clear_masked(block: Block, tensor: Frames) -> None:
    """Write zeros at a block's masked steps."""
    batch = block.batch
    for index in for_range(block.rows * (batch.is_masked + batch.has_lengths)):
        row = block.row(index)
        for t in for_range(batch.lengths[row] + 1):
            first = select(t > 0, batch.valid_step(row, ir.maximum(t - 1, 0)) + 1, 0)
            stop = batch.valid_step(row, t)
            with if_(first < stop):
                time = ir.minimum(batch.time(first), batch.time(stop - 1))
                floats = (stop - first) * tensor.positions * tensor.width
                arrays.clear(tensor.frame(row * batch.steps + time).data, floats)
