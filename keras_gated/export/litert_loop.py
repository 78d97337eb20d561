"""The loop over time without TensorFlow's lists, which LiteRT has only at a fixed batch size."""

from copy import replace
from typing import Any

import numpy as np
import tensorflow as tf

from keras_gated.common.tensors import Tensors, dimensions, swap
from keras_gated.loop import plain
from keras_gated.loop.interface import Result, Run
from keras_gated.loop.plain import Advance


def unrolled(run: Run) -> Result:
    """A `Loop` with its steps written out, and with no shape to compute where that can be helped."""
    x, state = run.recurrence.inputs[0], run.state
    if run.from_zero and x.shape.rank == 3:
        zeros = tf.zeros_like(x[:, 0, :1])
        state = [zeros + np.zeros(part.shape[1:], part.dtype.name) for part in state]
    return plain.loop(replace(run, state=state, unroll=True))


def repeat(advance: Advance, state: Tensors, sequences: Tensors, run: Run) -> Result:
    """A `Repeat` in built-in operators.

    Each iteration of a LiteRT loop copies all that the loop carries. So the steps are taken in blocks of
    about the square root of their number: the inner loop carries one block, and the outer one turns seldom.
    """
    steps = tf.shape(sequences[0])[0]
    size = tf.cast(tf.sqrt(tf.cast(steps, tf.float32)), tf.int32) * 2 + 1

    def collect(count: tf.Tensor, advance_by: Any, first: Tensors) -> tuple[Tensors, list[tf.Tensor]]:
        """Call `advance_by(index, state)` so many times, and join the steps that it gives."""

        def body(index: tf.Tensor, old: Tensors, joined: list[tf.Tensor]) -> Any:
            new, outputs = advance_by(index, old)
            new = [tf.ensure_shape(after, before.shape) for after, before in zip(new, old, strict=True)]
            return index + 1, new, [tf.concat(pair, 0) for pair in zip(joined, outputs, strict=True)]

        # The sequence starts with a dummy step, as the converter takes an empty axis for one of size 1.
        dummy = [first[0][None]] if run.sequences else []
        shapes = ([s.shape for s in first], [tf.TensorShape([None, *x.shape[1:]]) for x in dummy])
        start = (tf.constant(0), list(first), dummy)
        _, last, joined = tf.while_loop(
            lambda index, *_: index < count, body, start, (tf.TensorShape([]), *shapes)
        )
        return last, [sequence[1:] for sequence in joined]

    def block(number: tf.Tensor, before: Tensors) -> Any:
        places = tf.range(number * size, tf.minimum((number + 1) * size, steps))
        parts = [tf.gather(x, steps - 1 - places if run.reverse else places) for x in sequences]

        def step(index: tf.Tensor, old: Tensors) -> Any:
            new = advance(old, [tf.gather(x, index) for x in parts])
            return new, [new[0][None]] if run.sequences else []

        return collect(dimensions(places)[0], step, before)

    last, outputs = collect((steps + size - 1) // size, block, state)
    if not run.sequences:
        return Result(None, last)
    shape = run.recurrence.inputs[0].shape[:2] + state[0].shape[1:]
    return Result(
        tf.ensure_shape(swap(tf.reverse(outputs[0], [0]) if run.reverse else outputs[0]), shape), last
    )
