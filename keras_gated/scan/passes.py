"""The forward and the reverse pass over a whole batch: every chunk of every shard."""

import functools
from typing import Any, NamedTuple

import tensorflow as tf

from keras_gated.cells.recurrence import Tensors
from keras_gated.scan import nests
from keras_gated.scan.chunk import Chunk, Operands
from keras_gated.scan.grid import Grid, sweep
from keras_gated.scan.products import flip
from keras_gated.tensors import swap


class Plan(NamedTuple):
    """Everything about a run that is not a tensor. `form` holds the operands' specs."""

    chunk: Chunk
    form: Operands
    reverse: bool
    sequences: bool
    chunked: bool
    sharded: bool
    from_zero: bool


class Passes:
    """The traced passes of one plan, as functions of flat lists of tensors.

    Attributes:
        forward: Given whether to save, the function `operands -> outputs + state + saved`.
        backward: Given whether the inputs need gradients, `operands + d_outputs + d_state + saved ->`
            the gradients at the positions that `differentiable` lists.
        results: The number of outputs and states.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.results = plan.sequences + len(plan.form.state)
        self.forward = functools.cache(self._trace_forward)
        self.backward = functools.cache(self._trace_backward)

    def differentiable(self, to_inputs: bool) -> list[int]:
        """The positions, among the flat operands, of those that get a gradient."""
        d_inputs = self.plan.chunk.loops.program.d_inputs
        fed = [i for i, d in enumerate(d_inputs) if to_inputs and d is not None]
        return fed + list(range(len(d_inputs), len(nests.flatten(self.plan.form[:5]))))

    def _trace_forward(self, save: bool) -> Any:
        def forward(*flat: tf.Tensor) -> list[tf.Tensor]:
            results, saved = self._forward(nests.pack(self.plan.form, flat), save)
            if save:
                self._saved = nests.specs(saved)
            return results + nests.flatten(saved)

        return tf.function(forward, autograph=False).get_concrete_function(*nests.flatten(self.plan.form))

    def _trace_backward(self, to_inputs: bool) -> Any:
        form = self.plan.form
        output = tf.TensorSpec(form.inputs[0].shape[:2] + form.state[0].shape[1:], form.state[0].dtype)
        arguments = (form, [output] * self.plan.sequences, form.state, self._saved)

        def backward(*flat: tf.Tensor) -> list[tf.Tensor]:
            return self._backward(to_inputs, *nests.pack(arguments, flat))

        return tf.function(backward, autograph=False).get_concrete_function(*nests.flatten(arguments))

    def _grid(self, given: Operands) -> Grid:
        return Grid(given.inputs[0], given.state[0], self.plan.chunked, self.plan.sharded)

    def _shard(self, grid: Grid, given: Operands, index: Any) -> Operands:
        names = ("inputs", "state", "constants", "mask")
        return given._replace(**{name: grid.rows(getattr(given, name), index) for name in names})

    def _window(self, grid: Grid, shard: Operands, index: Any) -> Operands:
        inputs, mask = grid.window((shard.inputs, shard.mask), index, self.plan.reverse)
        from_zero = tf.equal(index, 0) if self.plan.from_zero else None
        return shard._replace(inputs=inputs, mask=mask, from_zero=from_zero)

    def _forward(self, given: Operands, save: bool) -> tuple[list[tf.Tensor], Any]:
        plan, grid = self.plan, self._grid(given)

        def run_shard(index: Any, _: Any) -> Any:
            shard = self._shard(grid, given, index)

            def run_chunk(number: Any, state: Tensors) -> Any:
                window = self._window(grid, shard, number)._replace(state=state)
                return plan.chunk.forward(window, grid.length, plan.sequences, save)

            state, outputs, saved = sweep(grid.chunks, run_chunk, shard.state)
            return (), [*map(swap, outputs), *state], saved

        return sweep(grid.shards, run_shard, ())[1:]

    def _backward(
        self, to_inputs: bool, given: Operands, d_outputs: Tensors, d_state: Tensors, saved: Any
    ) -> list[tf.Tensor]:
        plan, grid = self.plan, self._grid(given)
        flipped = [flip(kernel) for kernel, _ in given.maps]
        shared: Any = (list(given.feeds), list(given.maps), list(given.weights))

        def no_gradients(count: Any) -> Any:
            """What a sum starts from. Only a TensorFlow loop needs real zeros."""
            return None if isinstance(count, int) else nests.each(tf.zeros_like, shared)

        def run_shard(index: Any, totals: Any) -> Any:
            shard, kept = self._shard(grid, given, index), saved[index]
            d_rows, d_last = grid.rows((d_outputs, d_state), index)

            def run_chunk(number: Any, carry: Any) -> Any:
                window, d_window = self._window(grid, shard, number), grid.window(d_rows, number)
                d_first, d_shared, d_projected = plan.chunk.backward(
                    window, grid.length, flipped, kept[number], d_window, carry[0]
                )
                d_inputs = plan.chunk.to_inputs(window, d_projected) if to_inputs else []
                return (d_first, nests.add(carry[1], d_shared)), d_inputs, ()

            (d_first, own), d_inputs, _ = sweep(
                grid.chunks, run_chunk, (d_last, no_gradients(grid.chunks)), True
            )
            d_inputs = [swap(tf.reverse(d, [0]) if plan.reverse else d) for d in d_inputs]
            return nests.add(totals, own), [*d_inputs, *d_first], ()

        totals, by_row, _ = sweep(grid.shards, run_shard, no_gradients(grid.shards))
        complete = [
            nests.each(tf.zeros_like, operand) if total is None else total
            for operands, group in zip(shared, totals, strict=True)
            for operand, total in zip(operands, group, strict=True)
        ]
        return by_row + nests.flatten(complete)


passes_for = functools.lru_cache(maxsize=256)(Passes)
