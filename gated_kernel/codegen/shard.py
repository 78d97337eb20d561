"""The code of one shard of a batch: its buffers, its blocks of rows and its element-wise stages."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from gated_kernel.codegen import arrays, batch, elementwise, ir, matmul
from gated_kernel.codegen.arrays import Matrix
from gated_kernel.codegen.batch import Block
from gated_kernel.codegen.call import Buffer, KernelCall
from gated_kernel.codegen.control import for_range, if_
from gated_kernel.codegen.ir import Bool, Int, Ints, select
from gated_kernel.codegen.layout import Operand
from gated_kernel.codegen.plan import HEADER_FLOATS
from gated_kernel.codegen.team import Team
from gated_kernel.codegen.vectors import Floats
from gated_kernel.graph.nodes import Place
from gated_kernel.graph.schedule import ColumnRange, Stage, is_zero_at_first

# Gradients of biases are summed over this many rows at a time, to keep their rounding error small.
SUMMED_ROWS = 1024

Places = Mapping[Place, tuple[Buffer, Place]]
"""Each place's buffer, and its name there."""


class Shard:
    """Writes the code of one shard, which has a team of its own.

    Attributes:
        thread: The number of the team's first thread.
        block: The rows that are being run.
    """

    block: Block

    def __init__(self, call: KernelCall, number: Int, team: Team) -> None:
        self.call, self.number, self.team, self.thread = call, number, team, number * team.size

    def blocks(self) -> Iterator[Block]:
        """Loop over the shard's rows, a block at a time."""
        call = self.call
        for first in for_range(self.number, call.rows, call.shards * call.block_rows):
            rows = ir.minimum(call.block_rows, ir.ceil_div(call.rows - first, call.shards))
            self.block = Block(
                call.batch, first, call.shards, rows, Ints.at(call.shard_starts.row(self.number))
            )
            batch.begin(self.block)
            constants = self.part_of(call.constant_buffers)
            self.move_rows(constants, "constant", call.constants, ir.as_int(0), rows, inward=True)
            yield self.block

    def part_of(self, buffers: Buffer) -> Buffer:
        """This shard's one, of `KernelCall.buffers`."""
        stride = self.call.table(buffers.columns.stride)
        return Buffer(buffers.columns, Matrix(buffers.rows.row(self.number), stride))

    def find(self, buffer: Buffer, place: Place) -> Matrix:
        return buffer.rows.beside(self.call.table(buffer.columns.offsets[place]))

    def activations(self, data: Floats) -> tuple[Buffer, Buffer]:
        """This shard's saved states, those before the first step first, and its other saved values."""
        call, plan = self.call, self.call.plan
        rows, steps = batch.before_shard(call.batch, self.number, call.shards)
        states = Buffer(call.state_columns, Matrix(data + HEADER_FLOATS, plan.state_stride))
        saved = Buffer(call.saved_columns, Matrix(data + plan.saved_offset, plan.saved_stride))
        return states.below((rows + steps) * call.positions), saved.below(steps * call.positions)

    def saved_frames(self, t: Int) -> Int:
        """Where the states before a time start among those saved."""
        return select(t > 0, self.block.rows + self.block.starts[ir.maximum(t - 1, 0)], 0)

    def move_rows(
        self, buffer: Buffer, kind: str, tensors: Sequence[Operand], first: Int, stop: Int, inward: bool
    ) -> None:
        """Copy some rows of the states, or of the constants, into a buffer or out of it."""
        for number, tensor in enumerate(tensors):
            place = Place(kind, number)
            frames = self.call.frames(tensor, self.call.step.width(place))
            batch.move_rows(self.block, first, stop, self.find(buffer, place), frames, inward=inward)

    def read_inputs(self, buffers: Sequence[Buffer], first: Int, stop: Int) -> None:
        call = self.call
        for index, (buffer, tensor) in enumerate(zip(buffers, call.inputs, strict=True)):
            frames = call.frames(tensor, call.step.inputs[index], is_mapped=index in call.mapped)
            batch.move_steps(self.team, self.block, first, stop, buffer.rows, frames, ir.as_int(0), way="in")

    def is_zero(self, product: int, t: Int) -> Bool:
        """Whether what a convolution is applied to is known to be zero."""
        if not is_zero_at_first(self.call.step, product):
            return Bool("false")
        return t.equals(0) & self.call.starts_at_zero

    def run(
        self,
        stage: Stage,
        places: Places,
        rows: Int,
        saving: Bool | None = None,
        d_weights: Matrix | None = None,
    ) -> None:
        """Do a stage's element-wise work. `d_weights` has two rows for each thread."""
        if not stage.loops:
            return
        call, table = self.call, self.call.table
        places = {**places, **named(self.part_of(call.constant_buffers))}
        has_sums = any(
            store.column_range.place.kind == "d_weight" for loop in stage.loops for store in loop.stores
        )

        def part(task: Int, first: Int, stop: Int) -> None:
            partial = d_weights.row((self.thread + task) * 2 + 1) if d_weights else None

            def locate(column_range: ColumnRange) -> Matrix:
                kind, number = column_range.place
                if kind == "numbers":
                    return Matrix(call.numbers + table(column_range.start), ir.as_int(0))
                if kind in ("weight", "d_weight"):
                    start = partial if partial is not None and kind == "d_weight" else call.weight_row
                    offset = call.weight_columns.offsets[Place("weight", number)]
                    return Matrix(start + table(offset + column_range.start), ir.as_int(0))
                buffer, name = places[column_range.place]
                return buffer.rows.beside(table(buffer.columns.offsets[name] + column_range.start))

            for top in for_range(first, stop, SUMMED_ROWS):
                elementwise.run(stage, locate, top, ir.minimum(top + SUMMED_ROWS, stop), table, saving)
                if d_weights and partial is not None and has_sums:
                    arrays.drain(
                        d_weights.row((self.thread + task) * 2), partial, table(call.weight_columns.width)
                    )

        tasks = self.team.tasks_for(rows * table(elementwise.cost(stage)), matmul.TASK_WORK, rows)
        self.team.divide(tasks, rows, part)


def named(buffer: Buffer, kind: str | None = None) -> dict[Place, tuple[Buffer, Place]]:
    """A buffer's places, for `Shard.run`, under their own kind or another."""
    return {Place(kind or place.kind, place.number): (buffer, place) for place in buffer.columns.offsets}


def each_shard(call: KernelCall, team: Team, body: Callable[[Shard], None]) -> None:
    leaders, group = team.split(call.shards)
    with if_(call.rows > 0):
        leaders.each(call.shards, lambda number: body(Shard(call, number, group(number))))
