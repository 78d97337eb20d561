"""Converts a traced function to ONNX."""

import functools
import json
import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import tensorflow as tf

from keras_gated.common import onnx_ops
from keras_gated.export.onnx.loop_weights import settle_loop_weights
from keras_gated.export.onnx.steps import resolve_marks
from serving.runtime.onnx_graph import all_nodes, subgraphs

OPSET = 18


def _named_operator(graph: Any, node: Any, name: str, args: Any) -> None:
    token = node.get_attr_str("token")
    if not token.startswith(onnx_ops.PREFIX):
        raise ValueError("the model calls Python code (tf.numpy_function), which cannot be exported")
    description = json.loads(token.removeprefix(onnx_ops.PREFIX))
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


def _floored(graph: Any, node: Any, name: str, args: Any, is_quotient: bool) -> None:
    """tf2onnx's own // and % round negative integers towards zero."""
    a, b = node.input

    def make(kind: str, *inputs: str) -> str:
        return graph.make_node(kind, list(inputs)).output[0]

    if onnx.helper.tensor_dtype_to_np_dtype(graph.get_dtype(node.output[0])).kind != "f":
        kind, inputs = ("Div", [make("Sub", a, make("Mod", a, b)), b]) if is_quotient else ("Mod", [a, b])
    elif is_quotient:
        kind, inputs = "Floor", [make("Div", a, b)]
    else:
        kind, inputs = "Sub", [a, make("Mul", make("Floor", make("Div", a, b)), b)]
    graph.replace_inputs(node, inputs)
    node.type = kind


def _reverse(graph: Any, node: Any, name: str, args: Any) -> None:
    """tf2onnx's own version transposes twice, and fails inside a condition."""
    (x, axes), count = node.input, (graph.get_shape(node.input[1]) or [1])[0]
    back, end = (
        graph.make_const(f"{name}_{n}", np.full(count, n, np.int64)).output[0] for n in (-1, -(2**63))
    )
    axes = graph.make_node("Cast", [axes], {"to": onnx.TensorProto.INT64}).output[0]
    graph.replace_inputs(node, [x, back, end, axes, back])
    node.type = "Slice"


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


def _is_news(record: logging.LogRecord) -> bool:
    """TensorFlow warns that it cannot store the model's lookup tables, which the graph does not use."""
    return "table_initializer" not in record.getMessage()


def to_onnx(
    function: Callable[..., dict[str, tf.Tensor]], inputs: Sequence[tf.TensorSpec]
) -> onnx.ModelProto:
    """Convert a function from named tensors to a dict of tensors, keeping both sets of names."""
    names: list[str] = []

    def flat(*tensors: tf.Tensor) -> list[tf.Tensor]:
        onnx_ops.mark_for_onnx()
        results = function(*tensors)
        names[:] = results
        return list(results.values())

    handlers: dict[str, Any] = {
        "PyFuncStateless": (_named_operator, []),
        "PyFunc": (_named_operator, []),
        "SelectV2": (_select, []),
        **{
            kind: (functools.partial(_floored, is_quotient=kind == "FloorDiv"), [])
            for kind in ("FloorDiv", "FloorMod")
        },
        "ReverseV2": (_reverse, []),
        "Erfc": (_erfc, []),
    }
    log, errors = logging.getLogger("tf2onnx"), _Errors()
    propagate, log.propagate = log.propagate, False
    log.addHandler(errors)
    tf.get_logger().addFilter(_is_news)
    try:
        anonymous = [tf.TensorSpec(spec.shape, spec.dtype, f"input_{i}") for i, spec in enumerate(inputs)]
        traced = tf.function(flat, autograph=False).get_concrete_function(*anonymous)
        model = _convert(traced, handlers)
    finally:
        tf.get_logger().removeFilter(_is_news)
        log.removeHandler(errors)
        log.propagate = propagate
    if errors.messages:
        raise ValueError(f"The model has an operation that ONNX cannot express: {errors.messages[0]}")
    # tf2onnx makes an input of each constant that the function closes over, such as a Normalization's mean.
    captured = {inner.name: outer for outer, inner in traced.graph.captures}
    for value in model.graph.input[len(inputs) :]:
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(np.asarray(captured[value.name]), value.name)
        )
    del model.graph.input[len(inputs) :]
    old = [value.name for value in (*model.graph.input, *model.graph.output)]
    new = [*(spec.name for spec in inputs), *names]
    _rename(model.graph, {name: f"{name}:inner" for name in new} | dict(zip(old, new, strict=True)))
    resolve_marks(model.graph)
    settle_loop_weights(model.graph)
    _remove_seeds(model.graph)
    return model


def _convert(traced: Any, handlers: dict[str, Any]) -> onnx.ModelProto:
    """The steps of `tf2onnx.convert.from_function`, with only some of its optimizers.

    The one for reshapes is left out, as the shapes that it writes are wrong once two reshapes are merged.
    """
    from tf2onnx import optimizer, tf_loader, tfonnx  # slow to import, and most programs never export

    inputs, outputs = (
        [x.name for x in side if x.dtype != tf.resource] for side in (traced.inputs, traced.outputs)
    )
    passes = ("Transpose", "ConstFold", "Loop", "MergeDuplicatedNodes", "Identity", "BackToBack", "Einsum")
    chosen = {name: getattr(optimizer, f"{name}Optimizer") for name in passes}

    class TransposeOptimizer(optimizer.TransposeOptimizer):
        def post_optimize_action(self) -> None:
            """Keep a transpose past axes of size 1. The reshape in its place fails on a chunk of no steps."""

    chosen["Transpose"] = TransposeOptimizer

    def converted(frozen: Any) -> Any:
        with tf.Graph().as_default() as imported:
            tf.import_graph_def(frozen, name="")
            options = {"custom_op_handlers": handlers, "input_names": inputs, "output_names": outputs}
            return tfonnx.process_tf_graph(imported, continue_on_error=True, opset=OPSET, **options)

    with tf.device("CPU"):
        graph = converted(frozen := tf_loader.from_function(traced, inputs, outputs))
        try:
            graph = optimizer.optimize_graph(graph, catch_errors=False, optimizers=chosen)
        except Exception:
            # To go on without a pass that fails, it copies the graph before each, which is slow.
            graph = optimizer.optimize_graph(converted(frozen), optimizers=chosen)
        return graph.make_model("")


def _remove_seeds(graph: onnx.GraphProto) -> None:
    """tf2onnx gives every draw a seed, with which each session would draw the same numbers."""
    for node in all_nodes(graph):
        for seed in [attribute for attribute in node.attribute if attribute.name == "seed"]:
            node.attribute.remove(seed)


def _rename(graph: onnx.GraphProto, names: dict[str, str]) -> None:
    for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for inner in subgraphs(node):
            _rename(inner, names)
