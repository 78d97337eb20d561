"""What a mask means: a masked step is not read and leaves the state as it was."""

import tensorflow as tf

from keras_gated.cells.recurrence import Tensors


def where(mask: tf.Tensor, kept: tf.Tensor, other: tf.Tensor | None = None) -> tf.Tensor:
    """Select along the leading axes. Unlike a product, this lets no NaN through from the other side."""
    for _ in range(kept.shape.rank - mask.shape.rank):
        mask = tf.expand_dims(mask, -1)
    return tf.where(mask, kept, tf.zeros((), kept.dtype) if other is None else other)


def hold(mask: tf.Tensor | None, new: Tensors, old: Tensors) -> list[tf.Tensor]:
    """The state after a step that only the rows in `mask` take."""
    return [n if mask is None else where(mask, n, o) for n, o in zip(new, old, strict=True)]


def begun(mask: tf.Tensor) -> tf.Tensor:
    """For each step, whether it or an earlier one is valid."""
    return tf.cumsum(tf.cast(mask, tf.int32), axis=1) > 0


def packing(mask: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Indices along time that move each row's valid steps to its front, and the count up to each step."""
    counts = tf.cumsum(tf.cast(mask, tf.int32), axis=1)
    return tf.argsort(tf.cast(~mask, tf.int32), axis=1, stable=True), counts
