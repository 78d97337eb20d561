"""The loop in ordinary TensorFlow operations: for export, second derivatives and foreign cells."""

from typing import Any

import tensorflow as tf

from keras_gated.cells.recurrence import Recurrence, Tensors
from keras_gated.scan import masks
from keras_gated.scan.products import cleaned
from keras_gated.tensors import dimensions, fold, swap, unfold


def scan_plain(
    recurrence: Recurrence,
    state: Tensors,
    mask: tf.Tensor | None,
    *,
    reverse: bool,
    sequences: bool,
    hoist: bool = True,
) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
    """Run a recurrence. `hoist` has dense inputs projected in one product, before the loop.

    Returns:
        The first state after each step, in the order of processing (a list of one if `sequences`, else
        empty), and the last state.
    """
    inputs = [swap(x) for x in recurrence.inputs]
    valid = None if mask is None else swap(mask)
    # A convolution is large enough step by step, and its result for every step would take much memory.
    feeds = list(recurrence.feeds)
    for index, (x, feed) in enumerate(zip(inputs, feeds, strict=True)):
        if hoist and feed is not None and not feed.geometry.strides:
            inputs[index] = unfold(feed(cleaned(fold(x), feed, None if valid is None else fold(valid))), x)
            feeds[index] = None
    steps = dimensions(inputs[0])[0]
    # The gradient of indexing is as large as the whole sequence; that of a TensorArray is one step.
    readers = [tf.TensorArray(x.dtype, steps, element_shape=x.shape[1:]).unstack(x) for x in inputs]

    def body(t: tf.Tensor, old: Tensors, arrays: list[tf.TensorArray]) -> Any:
        at = steps - 1 - t if reverse else t
        keep = None if valid is None else tf.gather(valid, at)
        xs = [reader.read(at) for reader in readers]
        xs = [x if feed is None else feed(cleaned(x, feed, keep)) for x, feed in zip(xs, feeds, strict=True)]
        new = masks.hold(keep, recurrence.advance(xs, old)[0], old)
        for after, before in zip(new, old, strict=True):
            after.set_shape(before.shape)
        return t + 1, new, [array.write(t, new[0]) for array in arrays]

    arrays = [tf.TensorArray(state[0].dtype, steps, element_shape=state[0].shape)] if sequences else []
    _, final, arrays = tf.while_loop(
        lambda t, *_: t < steps,
        body,
        (tf.constant(0), list(state), arrays),
        parallel_iterations=32,
        maximum_iterations=steps,
    )
    shape = recurrence.inputs[0].shape[:2] + state[0].shape[1:]
    return [tf.ensure_shape(swap(array.stack()), shape) for array in arrays], final
