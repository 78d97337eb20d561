"""Small operations on the axes of tensors whose sizes may be unknown."""

from typing import Any

import tensorflow as tf


def swap(x: tf.Tensor) -> tf.Tensor:
    """Exchange the batch and time axes."""
    return tf.transpose(x, [1, 0, *range(2, x.shape.rank)])


def fold(x: tf.Tensor) -> tf.Tensor:
    """Merge the first two axes."""
    size = dimensions(x)
    return tf.reshape(x, [size[0] * size[1], *size[2:]])


def unfold(x: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Split the first axis into the first two of `like`."""
    return tf.reshape(x, [*dimensions(like)[:2], *dimensions(x)[1:]])


def dimensions(x: tf.Tensor) -> list[Any]:
    """Each axis's length: an int where it is known, otherwise a tensor."""
    if x.shape.is_fully_defined():
        return x.shape.as_list()
    dynamic = tf.shape(x)
    return [dynamic[axis] if size is None else size for axis, size in enumerate(x.shape)]
