"""Runs a cell's step once on placeholders, and keeps the TensorFlow operations that it made.

Whatever the step read from Python is fixed in the recording. Every pass of one call runs the recording, so
all of them compute the same function, however much later the gradient is taken.
"""

import functools
import inspect
from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_gated.cells.recurrence import Maps, Recurrence
from keras_gated.common.tensors import Tensor, Tensors
from keras_gated.compat import private, private_tf
from keras_gated.loop.tensorflow.translations import UnsupportedError


class RecordedProduct(NamedTuple):
    """One use of a linear map, which counts the input maps first. An input map has no operand in the step."""

    map: int
    operand: tf.Tensor | None
    result: tf.Tensor
    biased: tf.Tensor


@dataclass
class Recording:
    """A step as symbolic tensors.

    Attributes:
        inputs, states, constants: What the step was given. An input is already projected.
        biases: Those of the linear maps that have one.
        weights: The cell's other weights, and then what stands for each of `captured`.
        captured: The float tensors that the step found in Python, which may need gradients too.
        new: The states that it returned.
    """

    inputs: list[tf.Tensor]
    states: list[tf.Tensor]
    constants: list[tf.Tensor]
    biases: list[tf.Tensor]
    weights: list[tf.Tensor]
    captured: list[tf.Tensor]
    products: list[RecordedProduct]
    new: list[tf.Tensor]

    def applied_to(self, recurrence: Recurrence) -> Recurrence:
        """The recurrence that this was recorded from, as a function of its tensors alone."""
        replay = replace(self, captured=[]).replay
        return replace(recurrence, step=replay, weights=[*recurrence.weights, *self.captured])

    def replay(self, xs: Tensors, old: Tensors, maps: Maps, weights: Tensors, constants: Tensors) -> Any:
        """A `StepFunction` that repeats the recorded operations on other tensors."""
        placeholders = [*self.inputs, *self.states, *self.weights, *self.constants]
        values = {p.ref(): x for p, x in zip(placeholders, [*xs, *old, *weights, *constants], strict=True)}
        products = {product.biased.ref(): product for product in self.products}
        input_maps = sum(product.operand is None for product in self.products)

        def value(tensor: tf.Tensor) -> Tensor:
            if tensor.ref() in values:
                return values[tensor.ref()]
            if product := products.get(tensor.ref()):
                values[tensor.ref()] = maps[product.map - input_maps](value(product.operand))
            else:
                results = _repeat(tensor.op, list(map(value, tensor.op.inputs)))
                values.update(zip((y.ref() for y in tensor.op.outputs), results, strict=True))
            return values[tensor.ref()]

        return list(map(value, self.new)), {}


def record(recurrence: Recurrence, state: Tensors) -> Recording:
    """Raise UnsupportedError if the step does more than compute new states of the same shapes."""
    dtype, lead = state[0].dtype, [None] * (len(state[0].shape) - 1)
    linears = [linear for linear in (*recurrence.input_maps, *recurrence.maps) if linear is not None]
    products: list[RecordedProduct] = []

    def placeholder(shape: Sequence[Any]) -> tf.Tensor:
        return tf.compat.v1.placeholder(dtype, shape)

    def like(tensor: Tensor) -> tf.Tensor:
        return placeholder([*lead, tensor.shape[-1]])

    def apply(number: int, operand: tf.Tensor | None) -> tf.Tensor:
        kernel = linears[number].kernel
        if operand is not None and operand.shape.as_list() != [*lead, kernel.shape[-2]]:
            raise UnsupportedError(f"it takes the product of a tensor of shape {operand.shape}")
        result = like(kernel)
        biased = result + biases[number] if number in biases else result
        products.append(RecordedProduct(number, operand, result, biased))
        return biased

    with private_tf.unrecorded(), private_tf.FuncGraph("step").as_default() as graph:
        biases = {n: placeholder(m.bias.shape) for n, m in enumerate(linears) if m.bias is not None}
        weights = [placeholder(weight.shape) for weight in recurrence.weights]
        pairs = zip(recurrence.inputs, recurrence.input_maps, strict=True)
        inputs = [like(x) if input_map is None else apply(len(products), None) for x, input_map in pairs]
        old, constants = list(map(like, state)), list(map(like, recurrence.constants))
        maps = [functools.partial(apply, number) for number in range(len(products), len(linears))]
        new = _run(recurrence, inputs, old, maps, weights, constants)
    if effect := next((op.type for op in graph.get_operations() if op.op_def.is_stateful), None):
        raise UnsupportedError(f"its step has the operation {effect}, which has state")
    if [(y.shape.as_list(), y.dtype) for y in new] != [(x.shape.as_list(), x.dtype) for x in old]:
        raise UnsupportedError("its step changes a state's shape or type")
    floats = [(outer, inner) for outer, inner in graph.captures if inner.dtype.is_floating]
    if not all(inner.shape.is_fully_defined() for _, inner in floats):
        raise UnsupportedError("its step reads a tensor of unknown shape from outside")
    weights += [inner for _, inner in floats]
    captured = [outer for outer, _ in floats]
    return Recording(inputs, old, constants, list(biases.values()), weights, captured, products, new)


def _run(
    recurrence: Recurrence, inputs: Tensors, old: Tensors, maps: Maps, weights: Tensors, constants: Tensors
) -> list[tf.Tensor]:
    """Take the step, with the placeholders as the values of the cell's weights."""
    with private.AutocastScope(None):
        scope = keras.StatelessScope(
            list(zip(recurrence.weights, weights, strict=True)),
            collect_losses=True,
            initialize_variables=False,
        )
    before = dict(scope.state_mapping)
    try:
        with scope:
            new = list(map(tf.convert_to_tensor, recurrence.step(inputs, old, maps, weights, constants)[0]))
    except UnsupportedError:
        raise
    except Exception as error:  # the plain loop runs it, or shows the same error
        raise UnsupportedError(f"its step cannot be traced for any size ({type(error).__name__})") from error
    if scope.losses:
        raise UnsupportedError("its step adds a loss")
    if any(before.get(key) is not value for key, value in scope.state_mapping.items()):
        raise UnsupportedError("its step updates a variable")
    if not all(map(tf.is_symbolic_tensor, new)):
        raise UnsupportedError("its step returns a state that it did not compute")
    return new


def _repeat(op: tf.Operation, inputs: Tensors) -> list[tf.Tensor]:
    """The results of an operation on other inputs, eagerly or in the graph that is being traced."""
    if op.type == "Const":
        return [tf.constant(tf.get_static_value(op.outputs[0]), op.outputs[0].dtype)]
    function = getattr(tf.raw_ops, op.type)
    names, remaining = list(inspect.signature(function).parameters), iter(inputs)
    arguments = {name: op.get_attr(name) for name in names if name in op.node_def.attr}
    for name, argument in zip(names, op.op_def.input_arg, strict=False):
        if argument.number_attr:
            arguments[name] = [next(remaining) for _ in range(op.get_attr(argument.number_attr))]
        else:
            arguments[name] = list(remaining) if argument.type_list_attr else next(remaining)
    return tf.nest.flatten(function(**arguments))
