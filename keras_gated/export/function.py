"""The function that every format writes: from a plan's flat inputs to named results."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_gated.analysis.annotations import TimeAxis
from keras_gated.analysis.carry import Carry
from keras_gated.analysis.stand_ins import original
from keras_gated.common.tensors import dimensions
from keras_gated.compat import private, private_tf
from keras_gated.export.lowering import ExportedCall
from keras_gated.export.onnx.steps import StepStore
from keras_gated.export.plan import Plan


class Traced(NamedTuple):
    """The results by name, and the steps of the loops that an ONNX file stores."""

    results: dict[str, tf.Tensor]
    steps: StepStore


def trace(plan: Plan, given: Sequence[tf.Tensor]) -> Traced:
    """`given` has the plan's feeds, its states, and then the lengths of all feeds that take them, or none."""
    signature, count = plan.signature, len(plan.feeds)
    inputs, states = given[:count], given[count : count + len(plan.states)]
    lengths, time_axes = iter(given[count + len(states) :]), list[TimeAxis | None]()
    for x, tensor in zip(inputs, signature.feeds, strict=True):
        counts = next(lengths, None) if tensor.lengths else None
        if counts is not None:  # the default is one large number for all rows
            batch, steps = dimensions(x)[:2]
            counts = tf.minimum(counts, tf.fill([batch], steps))
        time_axes.append(None if tensor.time_axis is None else TimeAxis(counts, tensor.is_whole))
    carry = Carry(states, states[-1] if signature.flush else tf.constant(0)) if states else None
    call = ExportedCall(plan.model, carry, plan.settings)
    outputs = keras.tree.flatten(call(list(inputs), time_axes, training=False))
    results = {tensor.name: y for tensor, y in zip(signature.outputs, outputs, strict=True)}
    for tensor, y in zip(signature.outputs, outputs, strict=True):
        if tensor.counts and (time_axis := call.time_axis_of(y)):
            results[tensor.name] = y[:, : tf.reduce_max(time_axis.lengths)]
            results[tensor.counts] = tf.identity(time_axis.lengths)
    if plan.settings.taps_layers:
        taps = layer_results(plan.model, call.results)
        results |= {name: tf.identity(y) for name, _, y in taps}
    if carry:
        results.update(zip((state.output for state in signature.states), carry.values, strict=True))
    return Traced(results, call.steps)


def layer_results(
    model: keras.Model, calls: Iterable[tuple[keras.Layer, Any]]
) -> Iterator[tuple[str, keras.Layer, tf.Tensor]]:
    """A name, the layer and the first result of each call that gave floats. The names suit any trace."""
    numbers = {id(layer): number for number, layer in enumerate(private.all_layers(model))}
    counts = collections.Counter[int]()
    for stand_in, result in calls:
        layer, y = original(stand_in), keras.tree.flatten(result)[0]
        counts[number := numbers[id(layer)]] += 1
        if tf.is_symbolic_tensor(y) and y.dtype.is_floating and y.graph is private_tf.function_graph():
            yield f"layer_{number}_call_{counts[number]}", layer, y
