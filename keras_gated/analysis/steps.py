"""Operations on the steps of padded rows."""

from typing import Any

import tensorflow as tf

from keras_gated.analysis.labels import ROWS, Clock, Label, UnfollowedError
from keras_gated.common.tensors import dimensions


def valid_steps(lengths: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """The mask of the steps of `x` that are not padding."""
    return tf.range(dimensions(x)[1]) < lengths[:, None]


def without_padding(mask: tf.Tensor | None, lengths: tf.Tensor | None, x: tf.Tensor) -> tf.Tensor | None:
    """Narrow a mask to the steps that are not padding."""
    if lengths is None:
        return mask
    return valid_steps(lengths, x) if mask is None else mask & valid_steps(lengths, x)


def lengths_of(clock: Clock, x: tf.Tensor) -> tf.Tensor:
    """The number of steps in each row of `x`, also if none is padded."""
    rows, steps = dimensions(x)[:2]
    return tf.fill([rows], steps) if clock.lengths is None else clock.lengths


def count_tokens(ids: tf.Tensor) -> tf.Tensor:
    """The length of each row that `TextVectorization` has padded with zeros."""
    places = tf.where(ids != 0, tf.range(1, dimensions(ids)[1] + 1), 0)
    return tf.maximum(tf.reduce_max(places, 1), 0)


def take_steps(x: tf.Tensor, steps: tf.Tensor) -> tf.Tensor:
    """From each row of `x`, the steps in the same row of `steps`. Those out of range give the nearest."""
    batch, length, *rest = dimensions(x)
    places = tf.minimum(tf.maximum(steps, 0), length - 1) + tf.range(batch)[:, None] * length
    return tf.gather(tf.reshape(x, [batch * length, *rest]), places)


def along(values: tf.Tensor, axis: int, rank: int) -> tf.Tensor:
    """Lay a vector along one axis, to broadcast over the others."""
    return tf.reshape(values, [-1 if index == axis else 1 for index in range(rank)])


def row_lengths(label: Label, clock: Clock) -> tf.Tensor:
    """A padded clock's lengths, along the batch axis of a tensor with this label."""
    return along(clock.lengths, _rows(label), len(label.axes))


def valid(x: tf.Tensor, label: Label, axes: Any = None) -> tf.Tensor | None:
    """Where `x` is no padding, on the given axes or all. None if nothing is."""
    result = None
    for axis, clock in label.clocks():
        if axes is None or axis in axes:
            _rows(label)
            if clock.lengths is not None:
                own = along(tf.range(dimensions(x)[axis]), axis, len(label.axes)) < row_lengths(label, clock)
                result = own if result is None else result & own
    return result


def blanked(x: tf.Tensor, label: Label, fill: Any = 0, axes: Any = None) -> tf.Tensor:
    """`x` with `fill` in its padding. Unlike a product, this lets no NaN through."""
    mask = valid(x, label, axes)
    return x if mask is None else tf.where(mask, x, tf.cast(fill, x.dtype))


def shifted(x: tf.Tensor, label: Label, axis: int, first: tf.Tensor, steps: Any) -> tf.Tensor:
    """So many steps of each row along an axis, from the row's own `first`. See `take_steps`."""
    order = [_rows(label), axis]
    order += [index for index in range(len(label.axes)) if index not in order]
    places = first[:, None] + tf.range(steps)
    if order == sorted(order):
        return take_steps(x, places)
    return tf.transpose(take_steps(tf.transpose(x, order), places), sorted(order, key=order.__getitem__))


def flush_right(x: tf.Tensor, label: Label, axis: int) -> tf.Tensor:
    """`x` with each row's steps at the end of an axis, and its padding first."""
    _rows(label)
    lengths, steps = dict(label.clocks())[axis].lengths, dimensions(x)[axis]
    return x if lengths is None else tf.ensure_shape(shifted(x, label, axis, lengths - steps, steps), x.shape)


def _rows(label: Label) -> int:
    if label.axes.count((ROWS,)) != 1:
        raise UnfollowedError
    return label.axes.index((ROWS,))
