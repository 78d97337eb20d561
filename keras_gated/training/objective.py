"""Runs the model on a batch and pairs outputs with targets, leaving the padding out of both."""

import functools
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_gated import nests, private_tf
from keras_gated.layers.rnn import step_mask
from keras_gated.tensors import Tensors, dimensions
from keras_gated.timeline.carry import Carry
from keras_gated.timeline.labels import Clock
from keras_gated.timeline.padded import PaddedCall, without_padding
from keras_gated.timeline.stand_ins import stateless
from keras_gated.training.data import Batch


class Window(NamedTuple):
    """The steps of a batch to run, and the state that they start from."""

    start: tf.Tensor
    size: int
    carried: Tensors


class Scored(NamedTuple):
    """The arguments of Keras's losses and metrics.

    Where some steps of an output do not count, its batch and time axes become one axis of those that do.

    Attributes:
        counts: For each output, how many rows or steps are scored.
        carried: The state for the next window.
    """

    x: Any
    y: Any
    y_pred: Any
    weight: Any
    counts: list[tf.Tensor]
    carried: Tensors


def run(
    model: keras.Model, batch: Batch, timed: tuple[bool, ...], window: Window | None, training: bool
) -> Scored:
    """Call the model on a batch, or on one window of it."""
    inputs, clocks, ends = tf.nest.flatten(batch.x), [], []
    steps = slice(None) if window is None else slice(window.start, window.start + window.size)
    for index, (is_time, lengths) in enumerate(zip(timed, batch.lengths, strict=True)):
        if is_time and window is not None:
            rows, total = dimensions(inputs[index])[:2]
            ends.append((tf.fill([rows], total) if lengths is None else lengths) - window.start)
            lengths = None if lengths is None else tf.clip_by_value(ends[-1], 0, window.size)
            inputs[index] = inputs[index][:, steps]
        clocks.append(Clock(lengths) if is_time else None)
    x = tf.nest.pack_sequence_as(batch.x, inputs)
    # Batches of whole sequences have nothing to do with one another, whatever a layer's `stateful` says.
    separate = window is not None or bool(nests.flatten(batch.lengths))
    call = PaddedCall(model, None if window is None else Carry(window.carried), *[stateless] * separate)
    y_pred = call(x, clocks, training)
    carried = call.carry.values if call.carry else []

    outputs, targets, weights = (keras.tree.flatten(part) for part in (y_pred, batch.y, batch.weight))
    if batch.y is None or len(targets) != len(outputs):  # the loss alone knows how they pair up
        return Scored(x, batch.y, y_pred, batch.weight, [tf.shape(inputs[0])[0]], carried)
    weights = weights * len(outputs) if len(weights) == 1 else weights
    kept = []
    for output, target, weight in zip(outputs, targets, weights, strict=True):
        clock, mask = call.clock_of(output), call.mask_of(output)
        if clock is not None:
            target = target[:, steps]
            if weight is not None:
                weight = weight[:, steps] if weight.shape.rank > 1 else _for_each_step(weight, output)
        stepwise = clock is not None or (mask is not None and mask.shape.rank > 1 and target.shape.rank > 1)
        if stepwise:
            keep = without_padding(step_mask(mask), clock and clock.lengths, output)
        elif window is not None:  # a sequence is scored in the window where it ends
            remaining = tf.reduce_max(ends, axis=0)
            keep = (remaining > 0) & (remaining <= window.size)
        else:
            keep = None
        if keep is None:
            count = tf.reduce_prod(tf.shape(output)[: 1 + stepwise]) if output.shape.rank else tf.constant(1)
            kept.append((target, output, weight, count))
            continue
        places = tf.where(keep)
        target, chosen, weight = nests.each(
            functools.partial(tf.gather_nd, indices=places), (target, output, weight)
        )
        kept.append((target, private_tf.with_logits_of(output, chosen, places), weight, tf.shape(places)[0]))
    targets, outputs, weights, counts = map(list, zip(*kept, strict=True))
    y, y_pred, weight = (keras.tree.pack_sequence_as(y_pred, part) for part in (targets, outputs, weights))
    return Scored(x, y, y_pred, None if batch.weight is None else weight, counts, carried)


def _for_each_step(weight: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
    """Spread each row's weight over the axes that a loss leaves."""
    shape = dimensions(output)[: max(2, output.shape.rank - 1)]
    return tf.broadcast_to(tf.reshape(weight, [-1] + [1] * (len(shape) - 1)), shape)
