"""Small operations on the axes of tensors whose sizes may be unknown, on any of Keras's backends."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

Tensor = Any
Tensors = Sequence[Tensor]

ON_TENSORFLOW = keras.backend.backend() == "tensorflow"


def swap(x: Tensor) -> Tensor:
    """Exchange the batch and time axes."""
    return ops.transpose(x, [1, 0, *range(2, len(x.shape))])


def merge_steps(x: Tensor) -> Tensor:
    """Merge the first two axes."""
    size = dimensions(x)
    return ops.reshape(x, [size[0] * size[1], *size[2:]])


def split_steps(x: Tensor, like: Tensor) -> Tensor:
    """Split the first axis into the first two of `like`."""
    return ops.reshape(x, [*dimensions(like)[:2], *dimensions(x)[1:]])


def reverse_steps(x: Tensor) -> Tensor:
    return ops.flip(x, 1)


def dimensions(x: Tensor) -> list[Any]:
    """Each axis's length: an int where it is known, otherwise a tensor."""
    known = list(x.shape)
    return list(ops.shape(x)) if None in known else known
