"""Operations on the steps of padded rows."""

from typing import Any

import tensorflow as tf

from keras_gated.analysis.annotations import ROWS, Annotation, TimeAxis, UntrackedError
from keras_gated.common.tensors import dimensions


def valid_steps(lengths: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """The mask of the steps of `x` that are not padding."""
    return tf.range(dimensions(x)[1]) < lengths[:, None]


def without_padding(mask: tf.Tensor | None, lengths: tf.Tensor | None, x: tf.Tensor) -> tf.Tensor | None:
    """Narrow a mask to the steps that are not padding."""
    if lengths is None:
        return mask
    return valid_steps(lengths, x) if mask is None else mask & valid_steps(lengths, x)


def lengths_of(time_axis: TimeAxis, x: tf.Tensor) -> tf.Tensor:
    """The number of steps in each row of `x`, also if none is padded."""
    rows, steps = dimensions(x)[:2]
    return tf.fill([rows], steps) if time_axis.lengths is None else time_axis.lengths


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


def row_lengths(annotation: Annotation, time_axis: TimeAxis) -> tf.Tensor:
    """A padded time axis's lengths, along the batch axis of a tensor with this annotation."""
    return along(time_axis.lengths, _rows(annotation), len(annotation.axes))


def valid(x: tf.Tensor, annotation: Annotation, axes: Any = None) -> tf.Tensor | None:
    """Where `x` is no padding, on the given axes or all. None if nothing is."""
    result = None
    for axis, time_axis in annotation.time_axes():
        if axes is None or axis in axes:
            _rows(annotation)
            if time_axis.lengths is not None:
                is_step = along(tf.range(dimensions(x)[axis]), axis, len(annotation.axes)) < row_lengths(
                    annotation, time_axis
                )
                result = is_step if result is None else result & is_step
    return result


def fill_padding(x: tf.Tensor, annotation: Annotation, fill: Any = 0, axes: Any = None) -> tf.Tensor:
    """`x` with `fill` in its padding. Unlike a product, this lets no NaN through."""
    mask = valid(x, annotation, axes)
    return x if mask is None else tf.where(mask, x, tf.cast(fill, x.dtype))


def shifted(x: tf.Tensor, annotation: Annotation, axis: int, first: tf.Tensor, steps: Any) -> tf.Tensor:
    """So many steps of each row along an axis, from the row's own `first`. See `take_steps`."""
    order = [_rows(annotation), axis]
    order += [index for index in range(len(annotation.axes)) if index not in order]
    places = first[:, None] + tf.range(steps)
    if order == sorted(order):
        return take_steps(x, places)
    return tf.transpose(take_steps(tf.transpose(x, order), places), sorted(order, key=order.__getitem__))


def flush_right(x: tf.Tensor, annotation: Annotation, axis: int) -> tf.Tensor:
    """`x` with each row's steps at the end of an axis, and its padding first."""
    _rows(annotation)
    lengths, steps = dict(annotation.time_axes())[axis].lengths, dimensions(x)[axis]
    return (
        x
        if lengths is None
        else tf.ensure_shape(shifted(x, annotation, axis, lengths - steps, steps), x.shape)
    )


def _rows(annotation: Annotation) -> int:
    if annotation.axes.count((ROWS,)) != 1:
        raise UntrackedError
    return annotation.axes.index((ROWS,))
