"""The plan of a call: how its rows are divided, and so how the saved activations are laid out.

The forward pass makes the plan and stores it ahead of what it saves. The backward pass reads it from there.
"""

from typing import NamedTuple

from gated_kernel.codegen import ir, matmul
from gated_kernel.codegen.control import Variable, while_
from gated_kernel.codegen.ir import Bool, Int, Ints
from gated_kernel.codegen.layout import Arena
from gated_kernel.codegen.vectors import Floats

# The multiplications, some 30 microseconds' worth, that make it worth waking another thread.
THREAD_WORK = 2**22
HEADER_FLOATS = 16


class Workload(NamedTuple):
    """What a pass has to do.

    Attributes:
        positions: The spatial positions in a row's state.
        cost: The work of one position at one time step, in multiplications.
        recurrent_cost: The part of that in recurrent products, whose columns threads can divide.
        least_rows: The fewest positions that a shard should have.
        max_threads: The most threads that may be used.
    """

    rows: Int
    steps: Int
    positions: Int
    cost: Int
    recurrent_cost: Int
    least_rows: Int
    max_threads: Int

    def shards(self) -> Int:
        """Into how many groups to divide the rows. Groups never wait for one another."""
        most, shareable = self._useful_threads(), self._shareable()
        full = self.rows * self.positions // self.least_rows
        shards = Variable(ir.maximum(1, ir.minimum(ir.minimum(most, self.rows), full)))

        def is_uneven() -> Bool:
            count = shards.value
            is_even = (most % count).equals(0) & ((self.rows % count).equals(0) | (self.rows >= count * 8))
            return ~is_even & (shareable >= most)

        with while_(is_uneven):
            shards.value -= 1
        return shards.value

    def threads(self, shards: Int) -> Int:
        """How many threads to use, the same number for each shard."""
        return shards * ir.maximum(1, ir.minimum(self._useful_threads(), self._shareable()) // shards)

    def _effective_rows(self) -> Int:
        """A product of few rows waits for its weights as long as one of four."""
        return ir.maximum(self.rows * self.positions, 4)

    def _useful_threads(self) -> Int:
        work = ir.minimum(self._effective_rows() * self.cost, 2**31) * self.steps
        return ir.maximum(1, ir.minimum(self.max_threads, work // THREAD_WORK))

    def _shareable(self) -> Int:
        """Among how many threads one time step's products can be divided."""
        return self._effective_rows() * self.recurrent_cost // (2 * matmul.TASK_WORK)


class Plan(NamedTuple):
    """All that the place of a saved value depends on, apart from the mask.

    After the header come the states of each shard in turn, and then the other saved values of each.

    Attributes:
        valid_steps: The unmasked steps of all rows.
        state_stride, saved_stride: The floats that one position takes in the two parts.
    """

    shards: Int
    rows: Int
    steps: Int
    positions: Int
    valid_steps: Int
    state_stride: Int
    saved_stride: Int

    @property
    def saved_offset(self) -> Int:
        states = (self.valid_steps + self.rows) * self.positions * self.state_stride
        return Arena.padded(states) + HEADER_FLOATS

    @property
    def size(self) -> Int:
        """The floats of the header and both parts."""
        return self.saved_offset + Arena.padded(self.valid_steps * self.positions * self.saved_stride)

    def store(self, header: Floats) -> None:
        for index, value in enumerate(self):
            Ints.at(header)[index] = value

    @classmethod
    def load(cls, header: Floats) -> Plan:
        return cls(*(Ints.at(header)[index] for index in range(len(cls._fields))))

    def equals(self, other: Plan) -> Bool:
        result = Bool("true")
        for a, b in zip(self, other, strict=True):
            result &= a.equals(b)
        return result
