"""Nested tensors, among which None stands for an absent tensor."""

from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf


def each(function: Callable[[Any], Any], structure: Any) -> Any:
    """Apply a function to every tensor."""
    return tf.nest.map_structure(lambda x: None if x is None else function(x), structure)


def flatten(structure: Any) -> list[Any]:
    """List the tensors."""
    return [x for x in tf.nest.flatten(structure) if x is not None]


def pack(structure: Any, tensors: Iterable[Any]) -> Any:
    """Undo `flatten`."""
    remaining = iter(tensors)
    return each(lambda _: next(remaining), structure)


def specs(structure: Any) -> Any:
    """The shape and type of every tensor."""
    return each(lambda x: tf.TensorSpec(x.shape, x.dtype), structure)
