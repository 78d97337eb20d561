"""Stores a graph's weights in float16 or int8.

A runtime turns them back into float32 as it loads the file. So every runtime can run it, and no scale is
taken from a batch, which would make a row's answer depend on its neighbours. The compiled kernel reads the
integers themselves.
"""

from collections.abc import Collection

import numpy as np
import onnx
from onnx.helper import make_node
from onnx.numpy_helper import from_array, to_array

from serving.runtime.onnx_graph import all_nodes, subgraphs

# For each operator, which of its inputs may be weights.
_WEIGHTS = {
    "Gather": (0,),
    "Einsum": (0, 1),
    "MatMul": (0, 1),
    "Gemm": (1,),
    "Conv": (1,),
    "ConvTranspose": (1,),
}
_RECURRENT = dict.fromkeys(("RNN", "GRU", "LSTM"), (1, 2, 3))
_VIEWS = ("Identity", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Split")
_MARK = "weights"
MIN_SIZE = 128  # a smaller tensor saves less than its nodes take
MIN_GROUP = 16  # values that share a scale


def mark_weights(graph: onnx.GraphProto, known: Collection[str] = ()) -> None:
    """Mark the constants that may be rounded, before rewrites add others and disguise these.

    `known` are values that are weights, whatever reads them. A spectrogram's filters may not, as the
    logarithm after them would magnify their errors.
    """
    nodes, chosen = list(all_nodes(graph)), set(known)
    before_loop, before_log = set[str](), set[str]()
    for node in reversed(nodes):
        if node.op_type in ("Loop", "If", *_RECURRENT) or not before_loop.isdisjoint(node.output):
            before_loop.update(node.input)
            if node.op_type == "Log" or not before_log.isdisjoint(node.output):
                before_log.update(node.input)
        places = (_WEIGHTS | _RECURRENT).get(node.op_type, ())
        is_view = node.op_type in _VIEWS and not chosen.isdisjoint(node.output)
        chosen.update(name for at, name in enumerate(node.input) if at in places or (is_view and not at))
    for scope in (graph, *(inner for node in nodes for inner in subgraphs(node))):
        for tensor in scope.initializer:
            if tensor.name in chosen - before_log and tensor.data_type == onnx.TensorProto.FLOAT:
                tensor.doc_string = _MARK


def rounded(model: onnx.ModelProto, dtype: str) -> onnx.ModelProto:
    """A copy of a compact model, with its marked weights stored in a smaller type."""
    copy, nodes = onnx.ModelProto(), []
    copy.CopyFrom(model)
    if dtype == "float32":
        return copy
    for tensor in list(copy.graph.initializer):
        values, name = to_array(tensor), tensor.name
        if tensor.doc_string != _MARK or values.size < MIN_SIZE or not np.isfinite(values).all():
            continue
        axes = [axis for axis, size in enumerate(values.shape) if size > 1]
        if dtype == "int8" and len(axes) > 1:
            small, scales = in_int8(values)
            copy.graph.initializer.append(from_array(scales, f"{name}s"))
            nodes.append(make_node("Cast", [f"{name}q"], [f"{name}f"], to=onnx.TensorProto.FLOAT))
            nodes.append(make_node("Mul", [f"{name}f", f"{name}s"], [name]))
        elif 1e-3 < np.abs(values).max() < np.finfo(np.float16).max:
            small = values.astype(np.float16)
            nodes.append(make_node("Cast", [f"{name}q"], [name], to=onnx.TensorProto.FLOAT))
        else:
            continue
        tensor.CopyFrom(from_array(small, f"{name}q"))
    nodes += copy.graph.node
    graph = copy.graph
    graph.CopyFrom(onnx.helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
    return copy


def in_int8(values: np.ndarray, has_one_scale: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """The integers and their scales, which vary along the axis that leaves the least error."""
    axes = [] if has_one_scale else [axis for axis, size in enumerate(values.shape) if size > 1]
    return min((_scaled_along(values, axis) for axis in [*axes, None]), key=lambda found: found[2])[:2]


def _scaled_along(values: np.ndarray, axis: int | None) -> tuple[np.ndarray, np.ndarray, float]:
    """The integers, a scale for each place on one axis or for all, and the error of that choice."""
    others = tuple(other for other in range(values.ndim) if other != axis)
    scales = np.maximum(np.abs(values).max(others, keepdims=True) / 127, np.finfo(np.float32).tiny)
    small = np.rint(values / scales).astype(np.int8)
    is_worth_it = values.size >= MIN_GROUP * scales.size
    return small, scales, float(np.square(small * scales - values).sum()) if is_worth_it else np.inf
