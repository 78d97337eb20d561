"""Backpropagation through time in a graph, as two loops of ordinary operations.

TensorFlow's own gradient of a loop is made of operations that `tf.vectorized_map` cannot take.
"""

from copy import replace
from typing import Any

import tensorflow as tf

from keras_gated.common.tensors import Tensor, Tensors, swap
from keras_gated.compat import private_tf
from keras_gated.loop import plain
from keras_gated.loop.interface import Run


def through_time(run: Run, d_outputs: Tensor, d_state: Tensors) -> list[Tensor]:
    """The gradients of `Run.learned`, from those of the outputs and of the last state."""
    operands, learned = run.operands(), run.learned()
    inputs, others = run.recurrence.inputs, operands[len(run.recurrence.inputs) + len(run.state) :]
    fed = [index for index in learned if index < len(inputs)]
    steps, one_step = tf.shape(inputs[0])[1], replace(run, unroll=True)

    def time(count: Tensor) -> Tensor:
        return steps - 1 - count if run.reverse else count

    def at(sequence: Tensor, count: Tensor) -> Tensor:
        return tf.gather(sequence, time(count), axis=1)[:, None]

    def operands_at(count: Tensor, state: Tensors) -> list[Tensor]:
        return [*(at(x, count) for x in inputs), *map(tf.identity, (*state, *others))]

    def take_step(count: Tensor, given: Tensors) -> tuple[Tensor | None, list[Tensor]]:
        mask = None if run.mask is None else at(run.mask, count)
        output, state = plain.loop(one_step.with_operands(mask, given))
        return output, _shaped_like(state, run.state)

    def forward(count: Tensor, state: Tensors, history: list[Any]) -> Any:
        history = [array.write(count, value) for array, value in zip(history, state, strict=True)]
        return count + 1, take_step(count, operands_at(count, state))[1], history

    history = [tf.TensorArray(s.dtype, steps, element_shape=s.shape) for s in run.state]
    _, _, history = tf.while_loop(
        lambda count, *_: count < steps, forward, (0, list(run.state), history), maximum_iterations=steps
    )

    def backward(count: Tensor, d_inputs: list[Any], d_new: Tensors, totals: Tensors) -> Any:
        given = operands_at(count, [array.read(count) for array in history])
        sources = [given[index] for index in learned]
        with private_tf.inner_tape(sources) as tape:
            output, new = take_step(count, given)
        results, d_results = list(new), list(d_new)
        if run.sequences:
            results, d_results = [output, *new], [at(d_outputs, count), *d_new]
        found = tape.gradient(results, sources, d_results, unconnected_gradients="zero")
        d_given, d_rest = found[: len(fed)], found[len(fed) :]
        d_old, d_others = d_rest[: len(new)], d_rest[len(new) :]
        return (
            count - 1,
            [array.write(time(count), d[:, 0]) for array, d in zip(d_inputs, d_given, strict=True)],
            _shaped_like(d_old, d_new),
            _shaped_like([total + d for total, d in zip(totals, d_others, strict=True)], totals),
        )

    # One more element than there are steps gives even an empty array its shape.
    zeros = [tf.reduce_sum(inputs[index][:, :0], 1) for index in fed]
    d_inputs = [tf.TensorArray(x.dtype, steps + 1, element_shape=x.shape).write(steps, x) for x in zeros]
    totals = [tf.zeros_like(operands[index]) for index in learned[len(fed) + len(run.state) :]]
    _, d_inputs, d_first, totals = tf.while_loop(
        lambda count, *_: count >= 0,
        backward,
        (steps - 1, d_inputs, list(d_state), totals),
        maximum_iterations=steps,
    )
    return [*(swap(array.stack()[:-1]) for array in d_inputs), *d_first, *totals]


def _shaped_like(tensors: Tensors, others: Tensors) -> list[Tensor]:
    return [tf.ensure_shape(x, other.shape) for x, other in zip(tensors, others, strict=True)]
