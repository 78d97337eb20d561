"""Converts a traced function to ONNX, with a way to ask for an ONNX operator by name.

tf2onnx finds native operators only by matching the exact shape of a stock loop. Instead, `onnx_op`
traces a placeholder node whose token describes the operator, and the conversion swaps it in.
"""

import json
import logging
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import tensorflow as tf

from keras_gated import private_tf
from keras_gated.export.loop_weights import settle_loop_weights

OPSET = 18
_PREFIX = "keras_gated:"
_converted = weakref.WeakSet[Any]()


def onnx_op(
    op_type: str, inputs: Sequence[tf.Tensor | None], outputs: Sequence[tf.TensorSpec], **attributes: Any
) -> list[tf.Tensor]:
    """Trace a node that `to_onnx` turns into `op_type`. An input of None is left out."""
    description = {"type": op_type, "attributes": attributes, "present": [x is not None for x in inputs]}
    results = tf.raw_ops.PyFuncStateless(
        input=[x for x in inputs if x is not None],
        token=_PREFIX + json.dumps(description),
        Tout=[spec.dtype for spec in outputs],
    )
    # The shape must be in the graph itself to survive TensorFlow's optimizer.
    return [tf.ensure_shape(result, spec.shape) for result, spec in zip(results, outputs, strict=True)]


def is_for_onnx() -> bool:
    """Whether the function being traced is one that `to_onnx` converts, and so may hold `onnx_op`s."""
    return private_tf.function_graph() in _converted


def _named_operator(graph: Any, node: Any, name: str, args: Any) -> None:
    token = node.get_attr_str("token")
    if not token.startswith(_PREFIX):
        raise ValueError("the model calls Python code (tf.numpy_function), which cannot be exported")
    description = json.loads(token.removeprefix(_PREFIX))
    given = iter(list(node.input))
    graph.replace_inputs(node, [next(given) if present else "" for present in description["present"]])
    node.type = description["type"]
    node.attr.clear()
    for key, value in description["attributes"].items():
        node.set_attr(key, value)


def _select(graph: Any, node: Any, name: str, args: Any) -> None:
    """tf2onnx's own version multiplies and adds, which lets a NaN through from the unused side."""
    if graph.get_dtype(node.output[0]) != onnx.TensorProto.BOOL:
        node.type = "Where"
        return
    condition, if_true, if_false = node.input  # onnxruntime has no Where for booleans
    inverse = graph.make_node("Not", [condition]).output[0]
    halves = [graph.make_node("And", pair).output[0] for pair in ([condition, if_true], [inverse, if_false])]
    graph.replace_inputs(node, halves)
    node.type = "Or"


def _erfc(graph: Any, node: Any, name: str, args: Any) -> None:
    """GELU needs this, and tf2onnx lacks it."""
    dtype = onnx.helper.tensor_dtype_to_np_dtype(graph.get_dtype(node.input[0]))
    one = graph.make_const(f"{name}_one", np.ones((), dtype))
    graph.replace_inputs(node, [one.output[0], graph.make_node("Erf", [node.input[0]]).output[0]])
    node.type = "Sub"


class _Errors(logging.Handler):
    """tf2onnx logs an error and carries on, so its log is the only sign of failure."""

    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        cause = f": {record.exc_info[1]}" if record.exc_info else ""
        self.messages.append(record.getMessage().splitlines()[0] + cause)


def to_onnx(
    function: Callable[..., dict[str, tf.Tensor]], inputs: Sequence[tf.TensorSpec]
) -> onnx.ModelProto:
    """Convert a function from named tensors to a dict of tensors, keeping both sets of names."""
    import tf2onnx  # slow to import, and most programs never export

    names: list[str] = []

    def flat(*tensors: tf.Tensor) -> list[tf.Tensor]:
        _converted.add(private_tf.function_graph())
        results = function(*tensors)
        names[:] = results
        return list(results.values())

    handlers: dict[str, Any] = {
        "PyFuncStateless": (_named_operator, []),
        "SelectV2": (_select, []),
        "Erfc": (_erfc, []),
    }
    log, errors = logging.getLogger("tf2onnx"), _Errors()
    propagate, log.propagate = log.propagate, False
    log.addHandler(errors)
    try:
        anonymous = [tf.TensorSpec(spec.shape, spec.dtype, f"input_{i}") for i, spec in enumerate(inputs)]
        traced = tf.function(flat, anonymous, autograph=False)
        model, _ = tf2onnx.convert.from_function(traced, anonymous, opset=OPSET, custom_op_handlers=handlers)
    finally:
        log.removeHandler(errors)
        log.propagate = propagate
    if errors.messages:
        raise ValueError(f"The model has an operation that ONNX cannot express: {errors.messages[0]}")
    # tf2onnx makes an input of each constant that the function closes over, such as a Normalization's mean.
    captured = {inner.name: outer for outer, inner in traced.get_concrete_function().graph.captures}
    for value in model.graph.input[len(inputs) :]:
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(np.asarray(captured[value.name]), value.name)
        )
    del model.graph.input[len(inputs) :]
    old = [value.name for value in (*model.graph.input, *model.graph.output)]
    new = [*(spec.name for spec in inputs), *names]
    _rename(model.graph, {name: f"{name}:inner" for name in new} | dict(zip(old, new, strict=True)))
    settle_loop_weights(model.graph)
    return model


def _rename(graph: onnx.GraphProto, names: dict[str, str]) -> None:
    for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename(attribute.g, names)


def load_session(model: onnx.ModelProto) -> Any:
    """A plain onnxruntime session, in which to check a converted model."""
    import serving  # noqa: F401, I001  (turns telemetry off before onnxruntime loads)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # it warns of every input that has a default
    try:
        return onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
    except Exception as error:  # onnxruntime's errors have no common base
        raise ValueError(f"onnxruntime cannot run the exported model: {error}") from error
