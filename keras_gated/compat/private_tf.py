"""Every private name that the package uses only on TensorFlow. tests/test_private.py pins each one."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context, execute, forwardprop_util, record
from tensorflow.python.framework import ops, tensor_util
from tensorflow.python.framework.func_graph import FuncGraph
from tensorflow.python.keras.protobuf.saved_metadata_pb2 import SavedMetadata
from tensorflow.python.ops import control_flow_util, control_flow_util_v2

__all__ = ["FuncGraph"]


def keras_metadata(content: bytes) -> str:
    """The JSON that a SavedModel's `keras_metadata.pb` has for its root, if that is a Keras model."""
    return next((node.metadata for node in SavedMetadata.FromString(content).nodes if not node.node_id), "")


def is_watched(tensors: Sequence[tf.Tensor]) -> bool:
    """Whether a gradient tape is recording any of `tensors`."""
    return bool(record.should_record_backprop(list(tensors)))


def has_tangents(tensors: Sequence[tf.Tensor]) -> bool:
    """Whether a `ForwardAccumulator` is following any of `tensors`."""
    return bool(forwardprop_util.pack_tangents(list(tensors)).tangents)


def unrecorded() -> contextlib.AbstractContextManager[None]:
    """Pause every gradient tape."""
    return record.stop_recording()


@contextlib.contextmanager
def inner_tape(sources: Sequence[tf.Tensor]) -> Iterator[tf.GradientTape]:
    """A tape that records where no other does: in `unrecorded`, or for a forward derivative."""
    was_paused = pywrap_tfe.TFE_Py_TapeSetIsStopped()
    pywrap_tfe.TFE_Py_TapeSetRestartOnThread()
    try:
        with (
            forwardprop_util.push_forwardprop_state(),
            tf.GradientTape(watch_accessed_variables=False) as tape,
        ):
            tape.watch(list(sources))
            yield tape
    finally:
        if was_paused:
            pywrap_tfe.TFE_Py_TapeSetStopOnThread()


def record_on_tapes(
    results: Sequence[tf.Tensor], arguments: Sequence[tf.Tensor], gradient: Callable[..., Any]
) -> None:
    """Tell the tapes that the results come from the arguments, with this gradient."""
    record.record_operation("KerasGatedLoop", list(results), list(arguments), gradient)


def set_gradient(op: tf.Operation, gradient: Callable[..., Any]) -> None:
    """Give one operation of a graph a gradient. It is not saved with the graph, and is freed with it."""
    op._gradient_function = gradient


def loop_body(loop: tf.Operation) -> FuncGraph:
    """The graph of a `While` operation's body."""
    return control_flow_util_v2.get_func_graph(
        loop, [x.shape for x in loop.inputs], loop.get_attr("body").name
    )


def run_operation(
    name: str, inputs: Sequence[tf.Tensor], types: Sequence[tf.DType], **sizes: int
) -> list[tf.Tensor]:
    """Run an operation that has no Python wrapper, or add it to the graph. Its attributes are integers."""
    if tf.executing_eagerly():
        attributes = tuple(part for pair in sizes.items() for part in pair)
        return execute.execute(name.encode(), len(types), list(inputs), attributes, context.context())
    values = {key: tf.compat.v1.AttrValue(i=size) for key, size in sizes.items()}
    graph = tf.compat.v1.get_default_graph()
    return graph.create_op(
        name, [graph.capture(x) if isinstance(graph, FuncGraph) else x for x in inputs], types, attrs=values
    ).outputs


def direct_call(function: Any) -> Callable[[Sequence[Any]], Any]:
    """Call a concrete function eagerly on a list of arrays or tensors that are known to fit it.

    That spares the matching of arguments, and an operation that places each array, which together can take
    as long as a small model's step.
    """

    def call(arguments: Sequence[Any]) -> Any:
        tensors = [x if isinstance(x, tf.Tensor) else ops.EagerTensor(x, "") for x in arguments]
        return function._call_flat(tensors, function.captured_inputs)

    return call


def constant_value(tensor: tf.Tensor) -> Any:
    """A traced tensor's value, if it follows from constants. What is not known is None."""
    known = tf.get_static_value(tensor, partial=True)
    is_whole = known is not None and np.asarray(known).dtype.kind != "O"
    found = None if is_whole else tensor_util.try_evaluate_constant(tensor)
    return known if found is None else found


def inside_xla() -> bool:
    """Whether the function being traced will be compiled as a whole."""
    return not tf.executing_eagerly() and control_flow_util.GraphOrParentsInXlaContext(
        tf.compat.v1.get_default_graph()
    )


def function_graph() -> tf.Graph | None:
    """The graph of the function being traced, also from inside its loops and conditions. None if eager."""
    if tf.executing_eagerly():
        return None
    graph = tf.compat.v1.get_default_graph()
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    return graph


def requested_device() -> str | None:
    """The type that the innermost `tf.device` names, in or around the function being traced."""
    if not tf.executing_eagerly() and (kind := tf.DeviceSpec.from_string(tf.constant(0).device).device_type):
        return kind
    return context.context().device_spec.device_type


def with_logits_of(probabilities: tf.Tensor, chosen: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """Let a selection from a softmax or sigmoid keep the logits that Keras's cross-entropies prefer."""
    if hasattr(probabilities, "_keras_logits"):
        chosen._keras_logits = tf.gather_nd(probabilities._keras_logits, places)
    return chosen


def build_loss(model: keras.Model, y: Any, y_pred: Any) -> None:
    """Pair a model's compiled losses with its outputs, and make the metrics that track them."""
    _build(model._compile_loss, y, y_pred)


def build_metrics(model: keras.Model, y: Any, y_pred: Any) -> None:
    """`build_loss`, and make the variables of the compiled metrics."""
    _build(model._compile_metrics, y, y_pred)
    build_loss(model, y, y_pred)


def _build(part: Any, y: Any, y_pred: Any) -> None:
    if part is not None and not part.built:
        with tf.init_scope():
            part.build(y, y_pred)
