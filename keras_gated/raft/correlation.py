"""The correlation pyramid and its lookup.

A level of the pyramid holds the dot product of every cell of frame 1 with every cell of frame 2,
pooled over frame 2. Pooling is linear, so the features are pooled instead of the products. The lookup
samples a square around where each cell is thought to go. All its points share one fraction, so it
reads one patch of whole cells and blends that with itself.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_gated.common.tensors import dimensions
from keras_gated.raft.fused import take_along_rows

LEVELS = 4
MAX_STORED = 2**27  # products in the finest level (512 MB); beyond it they are computed on demand
BLOCK = 16  # the side of the squares of frame 1 whose products are computed together on demand

FAR = 1e6  # a position outside any frame


class Pyramid(NamedTuple):
    """What the lookup reads.

    Attributes:
        sources: Frame 1's features, scaled, as (batch, cells, channels).
        targets: Frame 2's features at each level, as (batch, height, width, channels).
        volumes: Each level's `_products`, with no rows if they are too many to store.
    """

    sources: tf.Tensor
    targets: Sequence[tf.Tensor]
    volumes: Sequence[tf.Tensor]


def build_pyramid(features1: tf.Tensor, features2: tf.Tensor) -> Pyramid:
    """Correlate two maps of shape (batch, height, width, channels)."""
    batch, height, width, channels = dimensions(features1)
    sources = tf.reshape(tf.cast(features1, tf.float32), [batch, height * width, channels]) * channels**-0.5
    targets = [tf.cast(features2, tf.float32)]
    while len(targets) < LEVELS:
        targets.append(tf.nn.avg_pool2d(targets[-1], 2, 2, "VALID"))
    stored = sources[:, : height * width * tf.cast(_is_stored(sources), tf.int32)]
    return Pyramid(sources, targets, [_products(stored, target) for target in targets])


def look_up(pyramid: Pyramid, flow: tf.Tensor, radius: int) -> tf.Tensor:
    """Sample every level around each cell's position plus its `flow`. Outside the frame is zero.

    With S = 2 * radius + 1, channel `level * S * S + (dx + radius) * S + dy + radius` of the result is
    the sample at offset (dx, dy): x is the slow axis, as the published weights expect.
    """
    batch, height, width, _ = dimensions(flow)
    cells = tf.range(height * width)
    positions = tf.cast(tf.stack([cells % width, cells // width], -1), tf.float32)
    ends = positions + tf.reshape(flow, [batch, height * width, 2])
    centres = [ends * 0.5**level for level in range(LEVELS)]
    # A flow that is not finite must not become an index. It still reaches the result, by its fraction.
    safe = tf.where(tf.abs(ends) < FAR, ends, FAR)
    corners = [tf.floor(safe * 0.5**level) - radius for level in range(LEVELS)]
    side = 2 * radius + 2

    def stored() -> list[tf.Tensor]:
        levels = zip(pyramid.volumes, pyramid.targets, corners, strict=True)
        return [_patches(volume, target, corner, side) for volume, target, corner in levels]

    def on_demand() -> list[tf.Tensor]:
        return _patches_on_demand(pyramid, corners, (height, width), side)

    is_stored = _is_stored(pyramid.sources)
    if isinstance(is_stored, bool):
        patches = stored() if is_stored else on_demand()
    else:
        patches = tf.cond(is_stored, stored, on_demand)
    samples = [_blend(p, c - tf.floor(c), side) for p, c in zip(patches, centres, strict=True)]
    return tf.reshape(tf.concat(samples, -1), [batch, height, width, LEVELS * (side - 1) ** 2])


def _is_stored(sources: tf.Tensor) -> bool | tf.Tensor:
    batch, cells, _ = dimensions(sources)
    return cells <= MAX_STORED // batch // cells


def _products(sources: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
    """Each source's product with each cell of `target`, and with a border of zeros around it."""
    batch, height, width, channels = dimensions(target)
    padded = tf.pad(target, [[0, 0], [1, 1], [1, 1], [0, 0]])
    flat = tf.reshape(padded, [batch, (height + 2) * (width + 2), channels])
    return tf.matmul(sources, flat, transpose_b=True)


def _patches(volume: tf.Tensor, target: tf.Tensor, corners: tf.Tensor, side: int) -> tf.Tensor:
    """From each row of `volume`, the square of cells that starts at its corner, flat with x slow."""
    height, width = (tf.cast(size, tf.float32) for size in dimensions(target)[1:3])
    # Products with constant matrices stand in for broadcasts over short axes, which are slow.
    spread, each = np.repeat(np.eye(2, dtype="f"), side, 1), np.eye(side, dtype="f")
    is_y = spread[1]
    lines = corners @ spread + np.tile(np.arange(1, side + 1), 2)  # the square's columns, then its rows
    lines = tf.minimum(tf.nn.relu(lines), width + 1 + (height - width) * is_y)
    pairs = (1 + (width + 1) * is_y[:, None]) * np.vstack([np.repeat(each, side, 1), np.tile(each, side)])
    return take_along_rows(volume, tf.cast(lines @ pairs, tf.int32))


def _patches_on_demand(
    pyramid: Pyramid, corners: Sequence[tf.Tensor], shape: Sequence[tf.Tensor], side: int
) -> list[tf.Tensor]:
    """`_patches` of each level, a block at a time, from only the box of frame 2 that the block reaches."""
    height, width = shape
    across, down = (width + BLOCK - 1) // BLOCK, (height + BLOCK - 1) // BLOCK

    def block(index: tf.Tensor) -> tf.Tensor:
        rows = tf.minimum(index // across * BLOCK + tf.range(BLOCK), height - 1)
        columns = tf.minimum(index % across * BLOCK + tf.range(BLOCK), width - 1)
        cells = tf.reshape(rows[:, None] * width + columns, [BLOCK * BLOCK])
        sources, patches = tf.gather(pyramid.sources, cells, axis=1), []
        for target, everywhere in zip(pyramid.targets, corners, strict=True):
            corner = tf.gather(everywhere, cells, axis=1)
            size = tf.stack(dimensions(target)[2:0:-1])
            reach = tf.cast(corner, tf.int32)
            low = tf.minimum(tf.maximum(tf.reduce_min(reach, [0, 1]), 0), size - 1)
            high = tf.maximum(tf.reduce_max(reach, [0, 1]) + side, low + 1)
            box = target[:, low[1] : high[1], low[0] : high[0]]
            corner -= tf.cast(low, tf.float32)
            patches.append(_patches(_products(sources, box), box, corner, side))
        return tf.transpose(tf.stack(patches), [2, 0, 1, 3])

    blocks = tf.map_fn(block, tf.range(across * down), fn_output_signature=tf.float32, parallel_iterations=1)
    batch, count, _ = dimensions(pyramid.sources)
    y, x = tf.range(count) // width, tf.range(count) % width
    places = ((y // BLOCK * across + x // BLOCK) * BLOCK + y % BLOCK) * BLOCK + x % BLOCK
    in_order = tf.gather(tf.reshape(blocks, [-1, LEVELS, batch, side * side]), places)
    return tf.unstack(tf.transpose(in_order, [1, 2, 0, 3]), LEVELS)


def _blend(patches: tf.Tensor, fractions: tf.Tensor, side: int) -> tf.Tensor:
    """Interpolate flat squares of `side` cells at one (x, y) fraction each, to squares of `side - 1`."""
    batch, cells, _ = dimensions(fractions)
    along_x, along_y = tf.split(fractions, 2, -1)
    left, right = (tf.slice(patches, [0, 0, at], [-1, -1, side * (side - 1)]) for at in (0, side))
    columns = tf.reshape(left + along_x * (right - left), [-1, side])
    # Products again, in place of slices of a short axis.
    top, bottom = (np.eye(side, side - 1, shift, np.float32) for shift in (0, -1))
    start, slope = (tf.reshape(columns @ m, [batch, cells, (side - 1) ** 2]) for m in (top, bottom - top))
    return start + along_y * slope
