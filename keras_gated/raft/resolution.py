"""Between the frames' size and the grid of 8 x 8 cells on which RAFT iterates."""

from typing import Any

import tensorflow as tf

from keras_gated.common.tensors import dimensions
from serving.flow.sizes import CELL


def _margins(size: Any) -> tuple[Any, Any]:
    """The pixels to add before and after, for a multiple of `CELL`. An odd one goes last."""
    missing = CELL - 1 - (size + CELL - 1) % CELL
    return missing // 2, missing - missing // 2


def pad(frames: tf.Tensor) -> tf.Tensor:
    """Repeat the edges of (..., height, width, channels) until the sides divide by `CELL`."""
    for axis in (frames.shape.rank - 2, frames.shape.rank - 3):
        size = dimensions(frames)[axis]
        before, after = _margins(size)
        lines = tf.minimum(tf.maximum(tf.range(-before, size + after), 0), size - 1)
        frames = tf.gather(frames, lines, axis=axis)
    return frames


def crop(flow: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Remove from `flow` the margins that `pad` adds to `like`."""
    _, height, width, _ = dimensions(like)
    top, left = _margins(height)[0], _margins(width)[0]
    if flow.shape.is_fully_defined() and flow.shape[:3] == like.shape[:3]:
        return flow
    return tf.ensure_shape(tf.slice(flow, [0, top, left, 0], [-1, height, width, 2]), [*like.shape[:3], 2])


def upsample_bilinear(flow: tf.Tensor) -> tf.Tensor:
    """Enlarge a coarse flow, with the corners aligned."""
    batch, height, width, _ = dimensions(flow)

    def weights(cells: Any) -> tf.Tensor:
        sources, pixels = (tf.cast(tf.range(count), tf.float32) for count in (cells, CELL * cells))
        positions = pixels * sources[-1] / pixels[-1]
        return tf.nn.relu(1 - tf.abs(positions[:, None] - sources))

    rows = tf.reshape(tf.transpose(CELL * flow, [0, 1, 3, 2]), [-1, width])
    wide = tf.reshape(tf.matmul(rows, weights(width), transpose_b=True), [batch, height, 2, CELL * width])
    rows = tf.reshape(tf.transpose(wide, [0, 1, 3, 2]), [batch, height, CELL * width * 2])
    return tf.reshape(tf.matmul(weights(height), rows), [batch, CELL * height, CELL * width, 2])


def upsample_convex(flow: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """Make each pixel a weighted mean of the 3 x 3 coarse cells around its own.

    The channels of `logits` are (neighbour, row in the cell, column in the cell).
    """
    batch, height, width, _ = dimensions(flow)
    padded = tf.pad(CELL * flow, [[0, 0], [1, 1], [1, 1], [0, 0]])
    shifted = [tf.slice(padded, [0, y, x, 0], [-1, height, width, 2]) for y in range(3) for x in range(3)]
    neighbours = tf.reshape(tf.concat(shifted, -1), [-1, 9, 2])
    # A softmax written out, as the built-in ones would first move this axis last.
    logits = tf.reshape(logits, [-1, 9, CELL * CELL])
    weights = tf.exp(logits - tf.stop_gradient(tf.reduce_max(logits, 1, keepdims=True)))
    cells = tf.matmul(neighbours, weights, transpose_a=True) / tf.reduce_sum(weights, 1, keepdims=True)
    rows = tf.transpose(tf.reshape(cells, [batch * height, width, 2, CELL, CELL]), [0, 3, 1, 4, 2])
    return tf.reshape(rows, [batch, height * CELL, width * CELL, 2])
