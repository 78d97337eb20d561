"""Translates the TensorFlow operations of a recorded step into a `StepGraph`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from gated_kernel.graph import builder
from gated_kernel.graph.builder import Pieces, StepBuilder
from gated_kernel.graph.nodes import Node, Place
from gated_kernel.graph.step import LinearMap, StepGraph
from keras_gated.cells.linear import Linear
from keras_gated.cells.recurrence import Recurrence
from keras_gated.loop.tensorflow.recording import RecordedProduct, Recording
from keras_gated.loop.tensorflow.translations import (
    ELEMENTWISE,
    REARRANGEMENTS,
    UnsupportedError,
    index_of,
    is_silu,
)

Source = int | Place | RecordedProduct
"""What a placeholder stands for. A number is that of a weight."""


class _View(NamedTuple):
    """Part of a weight: the position in it of each value."""

    number: int
    positions: np.ndarray


def translate(recurrence: Recurrence, recording: Recording) -> StepGraph:
    """Raise UnsupportedError if the step does anything that the kernel cannot."""
    maps = [_map(linear, index) for index, linear in enumerate(recurrence.input_maps) if linear is not None]
    maps += [_map(linear, None) for linear in recurrence.maps]
    weights, first = [*recording.biases, *recording.weights], recording.states[0]
    sources: dict[Any, Source] = {weight.ref(): number for number, weight in enumerate(weights)}
    sources |= {
        x.ref(): Place("input", i) for i, x in enumerate(recording.inputs) if not recurrence.input_maps[i]
    }
    sources |= {x.ref(): Place("state", i) for i, x in enumerate(recording.states)}
    sources |= {x.ref(): Place("constant", i) for i, x in enumerate(recording.constants)}
    sources |= {product.result.ref(): product for product in recording.products}

    def equations(step: StepBuilder) -> list[Pieces]:
        return list(map(_Translator(step, sources, first.dtype).whole, recording.new))

    empty = StepGraph(
        rank=first.shape.rank - 2,
        inputs=[x.shape[-1] for x in recurrence.inputs],
        states=[x.shape[-1] for x in recording.states],
        constants=[x.shape[-1] for x in recording.constants],
        weights=[tuple(weight.shape) for weight in weights],
        maps=maps,
    )
    return builder.build(empty, equations)


def _map(linear: Linear, source: int | None) -> LinearMap:
    geometry, (*window, channels, width) = linear.geometry, linear.kernel.shape
    return LinearMap(
        channels, width, tuple(window), geometry.strides, geometry.dilation, geometry.padding, source
    )


class _Translator:
    def __init__(self, step: StepBuilder, sources: dict[Any, Source], dtype: tf.DType) -> None:
        self._builder, self._step, self._sources, self._dtype = step, step.step, sources, dtype
        self._known: dict[Any, Pieces | _View] = {}

    def whole(self, tensor: tf.Tensor) -> Pieces:
        """The pieces of a tensor, each with its own columns."""
        return [piece.spread(tensor.shape[-1]) for piece in self._pieces(tensor)]

    def _pieces(self, tensor: tf.Tensor) -> Pieces:
        """The pieces of a tensor, or one node of width 0 if its columns are alike."""
        value = self._value(tensor)
        if not isinstance(value, _View):
            return value
        flat = value.positions.ravel()
        if flat.size != (value.positions.shape or (1,))[-1] or not flat.size or (np.diff(flat) != 1).any():
            raise UnsupportedError("it uses a weight that is not a value for each column")
        return self._builder.read(Place("weight", value.number), int(flat[0]), flat.size)

    def _value(self, tensor: tf.Tensor) -> Pieces | _View:
        if tensor.ref() not in self._known:
            if tensor.dtype not in (self._dtype, tf.bool):
                raise UnsupportedError(f"its step computes in {tensor.dtype.name}")
            value = self._known[tensor.ref()] = self._translate(tensor)
            lead = None if tensor.shape.rank is None else tensor.shape.as_list()[:-1]
            fits = lead is not None and (lead == [None] * (self._step.rank + 1) or set(lead) <= {1})
            if not isinstance(value, _View) and not (fits and all(tensor.shape[-1:])):
                raise UnsupportedError(
                    f"its step makes a tensor of shape {tensor.shape}, by {tensor.op.type}"
                )
        return self._known[tensor.ref()]

    def _translate(self, tensor: tf.Tensor) -> Pieces | _View:
        op = tensor.op
        if tensor.ref() in self._sources:
            return self._source(tensor, self._sources[tensor.ref()])
        if op.type == "Const":
            return self._numbers(tf.get_static_value(tensor))
        if op.type == "Fill":
            return self._pieces(op.inputs[1])
        if op.type == "Cast" and tensor.dtype == self._dtype and self._is_literal(op.inputs[0]):
            return self._numbers(tf.get_static_value(op.inputs[0]))
        if op.type in ("Identity", "EnsureShape") or (op.type == "Cast" and tensor.dtype == self._dtype):
            return self._value(op.inputs[0])
        if is_silu(tensor):
            return self._value(op.inputs[0])
        if op.type in ELEMENTWISE:
            return self._elementwise(tensor, functools.partial(ELEMENTWISE[op.type], op))
        if op.type in ("Sum", "Mean"):
            return self._reduce(tensor)
        if op.type == "ConcatV2":
            self._require_last(op, op.inputs[-1], tensor)
            return [piece for part in op.inputs[:-1] for piece in self.whole(part)]
        if op.type in ("MatMul", "BatchMatMulV2"):
            return self._matmul(op)
        if op.type in REARRANGEMENTS:
            return self._rearrange(tensor)
        raise UnsupportedError(f"its step has the operation {op.type}")

    def _is_literal(self, tensor: tf.Tensor) -> bool:
        """TensorFlow makes a constant of a small captured tensor too, but that one has a gradient."""
        return tensor.op.type == "Const" and tensor.ref() not in self._sources

    def _source(self, tensor: tf.Tensor, source: Source) -> Pieces | _View:
        if isinstance(source, int):
            return _View(source, np.arange(tensor.shape.num_elements(), dtype=np.int32).reshape(tensor.shape))
        if isinstance(source, Place):
            return self._builder.read(source)
        if source.operand is None:
            return self._builder.read(Place("product", source.map))
        return self._builder.product(source.map, self.whole(source.operand))

    def _matmul(self, op: tf.Operation) -> Pieces:
        """A product with a whole weight, as in a `Dense` inside the cell."""
        matrix, step = self._value(op.inputs[1]), self._step
        flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
        is_whole = isinstance(matrix, _View) and matrix.positions.shape == step.weights[matrix.number]
        if (
            not (isinstance(matrix, _View) and is_whole and matrix.positions.ndim == 2)
            or any(map(op.get_attr, flags))
            or op.inputs[0].shape[0] is not None
            or (np.diff(matrix.positions.ravel()) != 1).any()
        ):
            raise UnsupportedError("its step has a matrix product that is not of its rows and a whole weight")
        channels, width = matrix.positions.shape
        ones = (1,) * step.rank
        linear = LinearMap(channels, width, ones, ones, ones, weight=matrix.number)
        if linear not in step.maps:
            step.maps.append(linear)
        return self._builder.product(step.maps.index(linear), self.whole(op.inputs[0]))

    def _numbers(self, values: np.ndarray) -> Pieces:
        return self._builder.numbers(values.astype(np.float64).ravel().tolist())

    def _elementwise(self, tensor: tf.Tensor, compute: Callable[..., Node]) -> Pieces:
        width = (tensor.shape[-1:].as_list() or [1])[0] if tensor.shape.rank is not None else None
        arguments = [self._pieces(x) for x in tensor.op.inputs]
        # One column that is broadcast over several becomes one value a row.
        arguments = [[x[0].total()] if width != 1 and sum(p.width for p in x) == 1 else x for x in arguments]
        return self._builder.elementwise(compute, *arguments)

    def _reduce(self, tensor: tf.Tensor) -> Pieces:
        op, x = tensor.op, tensor.op.inputs[0]
        self._require_last(op, op.inputs[1], x)
        total = self._builder.row_sum(self.whole(x))
        return [total * self._numbers(np.array(1 / x.shape[-1]))[0] if op.type == "Mean" else total]

    def _require_last(self, op: tf.Operation, axis: tf.Tensor, of: tf.Tensor) -> None:
        value = tf.get_static_value(axis)
        if (
            value is None
            or not of.shape.rank
            or (np.ravel(value) % of.shape.rank).tolist() != [of.shape.rank - 1]
        ):
            raise UnsupportedError(f"its step has the operation {op.type} along another axis than the last")

    def _rearrange(self, tensor: tf.Tensor) -> Pieces | _View:
        op = tensor.op
        x = op.inputs[op.type == "Split"]
        value, shape = self._value(x), tensor.shape
        if isinstance(value, _View):
            return _View(value.number, np.asarray(REARRANGEMENTS[op.type](tensor, value.positions)))
        width = x.shape[-1] if x.shape.rank else 1
        if x.shape.is_fully_defined() or op.type in ("Split", "SplitV", "StridedSlice"):
            if op.type == "StridedSlice" and not x.shape.is_fully_defined():
                lead = [part for part in index_of(op, x.shape.rank)[:-1] if part != slice(None)]
                shape = tf.TensorShape([0]) if lead else shape
            elif not x.shape.is_fully_defined():
                self._require_last(op, op.inputs[0 if op.type == "Split" else 2], x)
            columns = np.arange(width).reshape([*[1] * (x.shape.rank - 1), width] if x.shape.rank else [])
            taken = np.ravel(REARRANGEMENTS[op.type](tensor, columns))
            if taken.size and shape[-1:].num_elements() == taken.size and (np.diff(taken) == 1).all():
                return self._builder.columns(value, int(taken[0]), int(taken[-1]) + 1)
        raise UnsupportedError(f"its step rearranges its rows, by the operation {op.type}")
