"""An operation that is about to be added to the graph, as its rule sees it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from keras_gated.analysis.annotations import Annotation, Axis, UntrackedError
from keras_gated.compat import private_tf


@dataclass
class Operation:
    """A rule may replace its `inputs`, until it first asks for `made`."""

    tracker: Any
    kind: str
    inputs: list[tf.Tensor]
    attributes: Mapping[str, Any]
    create: Callable[[Sequence[tf.Tensor]], tf.Operation]

    @functools.cached_property
    def made(self) -> tf.Operation:
        return self.create(self.inputs)

    @property
    def shape(self) -> list[int | None]:
        """That of the first result."""
        return _known_rank(self.made.outputs[0]).as_list()

    def annotation(self, index: int = 0) -> Annotation:
        return self.tracker[self.inputs[index]]

    def axes(self, index: int = 0) -> list[Axis]:
        return list(self.annotation(index).axes or [()] * _known_rank(self.inputs[index]).rank)

    def replace(self, index: int, tensor: tf.Tensor) -> None:
        """Give the operation another input, with the same axes."""
        self.tracker[tensor], self.inputs[index] = self.annotation(index), tensor

    def sizes(self, index: int) -> np.ndarray:
        """A small input's values, as in `Annotation.sizes`."""
        x, known = self.inputs[index], self.annotation(index).sizes
        if known is not None:
            return known
        if not x.shape.is_fully_defined() or self.annotation(index).axes:
            raise UntrackedError
        value = private_tf.constant_value(x)
        return np.full(x.shape, None) if value is None else np.asarray(value).astype(object)

    def numbers(self, index: int) -> Any:
        """An input that must be known now, as Python's numbers."""
        values = self.sizes(index)
        if not all(isinstance(value, int | np.integer) for value in values.flat):
            raise UntrackedError
        return values.tolist()

    def subscripts(self) -> list[Any]:
        """What a StridedSlice has between its brackets."""
        items = []
        for place, (start, stop, step) in enumerate(zip(*map(self.sizes, (1, 2, 3)), strict=True)):
            names = ("ellipsis", "new_axis", "shrink_axis", "begin", "end")
            is_dots, is_new, is_index, from_start, to_end = (
                self.attributes[f"{name}_mask"].i >> place & 1 for name in names
            )
            limits = (None if from_start else _known(start), None if to_end else _known(stop))
            items.append(
                ... if is_dots else None if is_new else _known(start) if is_index else slice(*limits, step)
            )
        return items


def _known(size: Any) -> Any:
    return "unknown" if size is None else size  # as None means something else in a subscript


def _known_rank(x: tf.Tensor) -> tf.TensorShape:
    if x.shape.rank is None:
        raise UntrackedError
    return x.shape
