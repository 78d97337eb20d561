"""Winograd's minimal filtering (Lavin and Gray 2016), for a recurrence's wide convolutions.

Along the first axis, a tile of 4 outputs takes 6 products instead of 12 for a kernel of 3, and 8 instead
of 20 for a kernel of 5. Each product is a map of its own, so the loops and all gradients gain alike.
"""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
import tensorflow as tf

from keras_gated.cells.linear import Linear
from keras_gated.cells.recurrence import Maps, Recurrence, Tensors
from keras_gated.tensors import dimensions

TILE = 4
# Mixing the tiles costs more than it saves if a point's kernel spans fewer values, or the state has fewer.
MIN_SPAN = 96
MIN_VALUES = 1 << 15
USUAL_SIZE = 16  # of an axis that is not known yet

# Small points and their reciprocals keep the rounding error near that of a plain convolution.
_POINTS = (0, 1, -1, 0.5, -2, 2, -0.5)


def transforms(window: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Matrices (B, G, A) such that `A @ ((G @ kernel) * (B @ inputs))` correlates along one axis.

    This is Toom-Cook multiplication, transposed: evaluate at the points and at infinity, and interpolate.
    """
    outputs = TILE if window > 1 else 1
    inputs = outputs + window - 1

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS[: inputs - 1], terms, increasing=True), np.eye(terms)[-1]])

    return np.linalg.inv(evaluation(inputs)).T, evaluation(window), evaluation(outputs).T


def with_fewer_products(recurrence: Recurrence, state: tf.Tensor) -> Recurrence:
    """The same recurrence, with each map that gains from it replaced by those of its points."""
    values = math.prod(size or USUAL_SIZE for size in state.shape)
    if state.dtype != tf.float32 or values < MIN_VALUES or not any(map(_gains, recurrence.maps)):
        return recurrence
    groups = [_points(linear) if _gains(linear) else [linear] for linear in recurrence.maps]
    sizes, inner = tuple(map(len, groups)), recurrence.step

    def step(xs: Tensors, old: Tensors, points: Maps, *others: Tensors) -> Any:
        remaining = iter(points)
        parts = [[next(remaining) for _ in range(size)] for size in sizes]
        return inner(xs, old, [functools.partial(_convolve, p) if p[1:] else p[0] for p in parts], *others)

    maps = [linear for group in groups for linear in group]
    return dataclasses.replace(recurrence, step=step, maps=maps, variant=(recurrence.variant, sizes))


def _gains(linear: Linear) -> bool:
    """A kernel with one axis gains too little to pay for the longer compilation."""
    *window, channels, _ = linear.kernel.shape
    across = math.prod(window[1:])
    return across > 1 and window[0] in (3, 5) and across * channels >= MIN_SPAN


def _points(linear: Linear) -> list[Linear]:
    to_kernels = transforms(linear.kernel.shape[0])[1].astype(np.float32)
    kernels = tf.split(tf.tensordot(to_kernels, linear.kernel, 1), len(to_kernels))
    # Every output takes the product at the point 1 once, so that one has the bias.
    return [
        Linear(linear.geometry, kernel, linear.bias if n == _POINTS.index(1) else None)
        for n, kernel in enumerate(kernels)
    ]


def _convolve(points: Maps, x: tf.Tensor) -> tf.Tensor:
    window = len(points) - TILE + 1
    to_points, _, to_outputs = transforms(window)
    rows, length, *others = dimensions(x)
    tiles = (length + TILE - 1) // TILE
    # The inputs of a tile are one block of TILE slices and the start of the next.
    margins = (window // 2, (tiles + 1) * TILE - length - window // 2)
    padded = tf.pad(x, [(0, 0), margins, *[(0, 0)] * len(others)])
    blocks = tf.unstack(tf.reshape(padded, [rows, tiles + 1, TILE, *others]), TILE, axis=2)
    slices = [block[:, :-1] for block in blocks] + [block[:, 1:] for block in blocks[: window - 1]]
    products = [point(mixed) for point, mixed in zip(points, _mix(to_points, slices), strict=True)]
    outputs = tf.stack(_mix(to_outputs, products), axis=2)
    return tf.reshape(outputs, [rows, tiles * TILE, *others[:-1], outputs.shape[-1]])[:, :length]


def _mix(matrix: np.ndarray, tensors: Tensors) -> list[tf.Tensor]:
    """`matrix @ tensors`, without the terms that are zero."""
    rows = [zip(row, tensors, strict=True) for row in matrix.round(12).tolist()]
    return [tf.add_n([x if factor == 1 else x * factor for factor, x in row if factor]) for row in rows]
