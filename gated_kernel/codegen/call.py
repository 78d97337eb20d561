"""What all passes share: the check of a call's shapes, its plan, its buffers and its linear maps."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gated_kernel.codegen import arrays, batch, elementwise, interface, ir
from gated_kernel.codegen.arrays import Matrix
from gated_kernel.codegen.batch import Frames, PackedBatch
from gated_kernel.codegen.control import if_, return_
from gated_kernel.codegen.convolution import Convolution, output_size
from gated_kernel.codegen.dense import Dense
from gated_kernel.codegen.integer import IntegerDense
from gated_kernel.codegen.interface import TENSOR_WORDS, Options, Pass
from gated_kernel.codegen.ir import Bool, Int, Ints, Number, Pointer, Words, select
from gated_kernel.codegen.layout import Arena, Columns, Operand, Resources, SizeTable
from gated_kernel.codegen.plan import HEADER_FLOATS, Plan, Workload
from gated_kernel.codegen.team import SLOT_WORDS, Team
from gated_kernel.codegen.vectors import Floats
from gated_kernel.graph import derivative
from gated_kernel.graph.nodes import Place
from gated_kernel.graph.schedule import Schedule
from gated_kernel.graph.step import LinearMap, StepGraph

# Recurrent weights of more floats than this do not stay in a core's second cache. Threads then divide their
# columns, unless each can have enough rows to hide the time that reading all of them takes.
CACHED_FLOATS, ENOUGH_ROWS = 3 * 2**16, 24
# When nothing is saved, a shard takes so many rows through all their steps at a time: few where their values
# should stay in the cache beside the weights, and many where the weights do not fit anyway.
FEW_BLOCK_ROWS, MANY_BLOCK_ROWS = 24, 96
MAX_SIZE, MAX_ROWS_IN_ALL = 2**31 - 2, 2**36


class Buffer(NamedTuple):
    """Rows of some columns."""

    columns: Columns
    rows: Matrix

    def below(self, count: Number) -> Buffer:
        return Buffer(self.columns, self.rows.below(count))


class KernelCall:
    """Writes the start of a pass, and the parts that all passes use. See `interface` for its parameters.

    Attributes:
        input_count, output_count: How many of each have been declared.
    """

    def __init__(
        self, step: StepGraph, schedule: Schedule, options: Options, kind: Pass, parameters: Sequence[Pointer]
    ) -> None:
        self.step, self.schedule, self.options, self.kind = step, schedule, options, kind
        self.table = table = SizeTable(Ints.at(parameters[0]))
        self._request = request = Ints.at(parameters[1])
        self.input_count = self.output_count = 0
        self.flag = Bool("false") if kind == "inference" else request[interface.FLAG] > 0
        self.arena = arena = Arena(Floats.at(request[interface.MEMORY]))
        self._packed = Arena(Floats.at(request[interface.PACKED]))
        self._read_inputs()

        self.state_columns = Columns(tight=self.places("state", step.states))
        self.saved_columns = Columns(tight=self.places("saved", schedule.saved))
        workload = self._workload()
        self.plan = self._read_plan(workload) if kind == "backward" else self._plan_for(workload.shards())
        self.shards, self.threads = self.plan.shards, workload.threads(self.plan.shards)
        self.block_rows = self._block_rows()

        valid_steps = self._is_masked * self.rows * (self.steps + 1)
        tables = [Words.at(arena.take(size)) for size in (self.rows, self.rows, valid_steps)]
        modes = table(options.reverse), self._is_masked, self._has_lengths
        self.batch = PackedBatch(self.rows, self.steps, *modes, Pointer.at(self._mask.data), *tables)
        self._counts = Words.at(arena.take(self.steps + 2))
        self.shard_starts = arena.take_each(self.shards, 2 * self.steps + 8)
        self.maps = list(map(self._map, step.maps))
        self.weight_columns = Columns(whole=[(p, step.width(p)) for p in derivative.weights_read(step)])
        self.weight_row = self._packed.take(table(self.weight_columns.width))
        self.numbers = self._packed.take(table(len(step.numbers)))
        self.constant_buffers = self.buffers(
            Columns(tight=self.places("constant", step.constants)), self.block_rows
        )

    # Tensors.

    def input(self, shape: Sequence[Number] | None = None) -> Operand:
        """The next input, which must have the shape."""
        tensor = self._tensor(interface.INPUTS, self.input_count)
        self.input_count += 1
        if shape is not None:
            self._require(tensor.has_shape(shape))
        return tensor

    def output(self, shape: Sequence[Number]) -> Operand:
        tensor = self._tensor(interface.OUTPUTS, self.output_count)
        self.output_count += 1
        tensor.set_shape(shape)
        return tensor

    def _tensor(self, field: int, number: int) -> Operand:
        return Operand(Ints.at(self._request[field]) + number * TENSOR_WORDS)

    def _require(self, condition: Bool, position: int | None = None) -> None:
        """Otherwise blame a tensor, by default the last input."""
        with if_(~condition):
            return_(ir.as_int(-self.input_count if position is None else -1 - position))

    def _read_inputs(self) -> None:
        step, table, options = self.step, self.table, self.options
        self._mask, first = self.input(), self._tensor(interface.INPUTS, 1)
        self.rows, self.steps, *self.input_size = (first.size(axis) for axis in range(step.rank + 2))
        self.size = [
            output_size(step.maps[0], axis, size, table) for axis, size in enumerate(self.input_size)
        ]
        self.mapped = {linear.input for linear in step.maps}
        self.input_shapes = [
            [self.rows, self.steps, *(self.input_size if index in self.mapped else self.size), table(width)]
            for index, width in enumerate(step.inputs)
        ]
        self.inputs = list(map(self.input, self.input_shapes))
        # An empty tensor can have sizes that no memory has.
        positions, in_all = ir.as_int(1), ir.as_int(1)
        for size in self.input_size:
            positions = ir.minimum(positions * ir.minimum(ir.maximum(size, 1), MAX_SIZE + 1), MAX_SIZE + 1)
        for size in (self.rows, self.steps, positions):
            self._require((size <= MAX_SIZE) & (in_all <= ir.as_int(MAX_ROWS_IN_ALL) // ir.maximum(size, 1)))
            in_all *= ir.maximum(size, 1)
        self._is_masked, self._has_lengths = (table(options.mask == mode) for mode in ("mask", "lengths"))
        self._require(self._is_masked.equals(0) | self._mask.has_shape([self.rows, self.steps]), 0)
        self._require(self._has_lengths.equals(0) | self._mask.has_shape([self.rows]), 0)
        self._require(
            batch.lengths_fit(Words.at(self._mask.data), self._has_lengths * self.rows, self.steps) > 0, 0
        )
        self.positions, self.input_positions = (ir.product(s) for s in (self.size, self.input_size))
        self.state_shapes = [[self.rows, *self.size, table(width)] for width in step.states]
        self.output_shape = [self.rows, self.steps * table(options.sequences), *self.state_shapes[0][1:]]
        self.states = [] if options.from_zero else list(map(self.input, self.state_shapes))
        self.constants = [self.input([self.rows, *self.size, table(width)]) for width in step.constants]

    def frames(self, tensor: Operand, width: int, is_mapped: bool = False) -> Frames:
        return Frames(tensor.data, self.input_positions if is_mapped else self.positions, self.table(width))

    # The plan.

    @property
    def is_cached(self) -> bool:
        """Whether the weights stay in a core's second cache."""
        return sum(linear.channels * linear.width for linear in self.step.maps) <= CACHED_FLOATS

    def _workload(self) -> Workload:
        step, table = self.step, self.table
        sizes = [step.maps[product.map].size for product in step.products]
        recurrent = sum(size for size, product in zip(sizes, step.products, strict=True) if product.operand)
        return Workload(
            self.rows,
            self.steps,
            self.positions,
            cost=table(sum(sizes) + sum(map(elementwise.cost, self.schedule.stages))),
            recurrent_cost=table(recurrent),
            least_rows=table(ENOUGH_ROWS if recurrent > CACHED_FLOATS else 1),
            max_threads=self._request[interface.MAX_THREADS],
        )

    def _plan_for(self, shards: Int) -> Plan:
        valid_steps = self.rows * self.steps
        if self.kind != "inference":
            assert self.options.mask != "lengths"
            unmasked = batch.count_valid(Pointer.at(self._mask.data), self._is_masked * valid_steps)
            valid_steps = select(self._is_masked > 0, unmasked, valid_steps)
        return Plan(
            shards,
            self.rows,
            self.steps,
            self.positions,
            valid_steps,
            state_stride=self.table(self.state_columns.stride),
            saved_stride=self.table(self.saved_columns.width),
        )

    def _read_plan(self, workload: Workload) -> Plan:
        """Take the backward pass's other inputs, and refuse a plan that was made for another call."""
        self.d_outputs, self.d_last = self.input(self.output_shape), list(map(self.input, self.state_shapes))
        self.activations = saved = self.input()
        self._require(saved.has_shape([saved.size(0)]) & (saved.size(0) >= HEADER_FLOATS))
        plan = Plan.load(saved.data)
        most = ir.minimum(workload.max_threads, ir.maximum(self.rows, 1))
        self._require((plan.shards >= 1) & (plan.shards <= most))
        self._require(plan.equals(self._plan_for(plan.shards)) & saved.size(0).equals(plan.size))
        return plan

    def _block_rows(self) -> Int:
        """Saved activations are laid out by shard, so a shard that has any is one block.

        So is one of frames in training's forward pass, whose convolutions must round alike with any flag.
        """
        whole = ir.maximum(ir.ceil_div(self.rows, self.shards), 1)
        if self.kind == "backward" or (self.kind == "forward" and self.step.rank):
            return whole
        wanted = self.table(FEW_BLOCK_ROWS if self.is_cached else MANY_BLOCK_ROWS)
        most = select(
            self.threads > self.shards, whole, ir.maximum(wanted // ir.maximum(self.positions, 1), 1)
        )
        return select(self.flag, whole, ir.minimum(whole, most))

    # Weights.

    def _map(self, linear: LinearMap) -> Dense | Convolution:
        resources = Resources(self.table, self.arena, self._packed, self.kind == "backward")
        if linear.is_dense:
            return (IntegerDense if linear.is_integer else Dense)(linear, resources, self.shards)
        size = self.size if linear.input is None else self.input_size
        return Convolution(linear, resources, self.threads, size, self.rows * self.steps)

    @contextlib.contextmanager
    def running(self) -> Iterator[Team]:
        """Return if only asked for sizes. Otherwise prepare the batch and the weights, and yield a team."""
        step, table, request = self.step, self.table, self._request
        shapes = [[table(n) for n in shape] for shape in ((len(step.numbers),), *step.parameter_shapes)]
        has_weights = ~request[interface.WEIGHTS].equals(0)
        with if_(has_weights):
            for number, shape in enumerate(shapes):
                self._require(
                    self._tensor(interface.WEIGHTS, number).has_shape(shape), self.input_count + number
                )
        request[interface.MEMORY_BYTES], request[interface.PACKED_BYTES] = (
            self.arena.used * 4,
            self._packed.used * 4,
        )
        request[interface.THREADS] = self.threads
        with if_(request[interface.MEMORY].equals(0)):
            return_(ir.as_int(0))
        team = Team(Ints.at(request[interface.SLOTS]), ir.as_int(SLOT_WORDS), self.threads)
        batch.sort(self.batch, self._counts)
        with if_(has_weights):
            self._pack(team, [self._tensor(interface.WEIGHTS, number).data for number in range(len(shapes))])
        for linear in self.maps:
            linear.prepare()
        self.starts_at_zero = self._starts_at_zero()
        yield team
        return_(ir.as_int(0))

    def _pack(self, team: Team, tensors: Sequence[Floats]) -> None:
        step, table = self.step, self.table
        numbers, *matrices = tensors[: len(tensors) - len(step.weights)]
        weights = tensors[len(tensors) - len(step.weights) :]
        arrays.copy_flat(self.numbers, numbers, table(len(step.numbers)))
        for place, offset in self.weight_columns.offsets.items():
            arrays.copy_flat(self.weight_row + table(offset), weights[place.number], table(step.width(place)))
        remaining = iter(matrices)
        for writer, linear in zip(self.maps, step.maps, strict=True):
            writer.pack(team, next(remaining) if linear.weight is None else weights[linear.weight])

    def _starts_at_zero(self) -> Bool:
        """Whether the first convolutions of the states may be skipped. NaN or infinity would show in them."""
        convolutions = [linear for linear in self.maps if isinstance(linear, Convolution)]
        if not convolutions or not self.options.from_zero:
            return Bool("false")
        result = Bool("true")
        for convolution in convolutions:
            result &= convolution.has_finite_weights()
        for tensor, shape in zip(self.inputs, self.input_shapes, strict=True):
            result &= arrays.flat_magnitudes(tensor.data, ir.product(shape)).is_finite()
        return result

    # Buffers.

    @staticmethod
    def places(kind: str, widths: Sequence[int]) -> list[tuple[Place, int]]:
        return [(Place(kind, number), width) for number, width in enumerate(widths)]

    def buffers(self, columns: Columns, frames: Int, is_mapped: bool = False) -> Buffer:
        """A buffer for each shard, as the rows of one."""
        positions = self.input_positions if is_mapped else self.positions
        return Buffer(
            columns, self.arena.take_each(self.shards, frames * positions * self.table(columns.stride))
        )

    def chunk_frames(self, rows: int) -> Int:
        """How many frames to project at once: whole time steps, up to about so many rows and positions."""
        wanted = self.table(rows) // ir.maximum(self.positions, 1)
        return ir.maximum(self.block_rows, ir.minimum(wanted, self.block_rows * self.steps))

    def input_buffers(self, frames: Int) -> list[Buffer]:
        return [
            self.buffers(Columns(whole=[place]), frames, is_mapped=place[0].number in self.mapped)
            for place in self.places("input", self.step.inputs)
        ]
