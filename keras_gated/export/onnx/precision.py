"""Makes up for onnxruntime's approximate activations, where that matters.

onnxruntime's Sigmoid is exact to about 1e-7 in absolute terms, so a probability of 1e-6 is off by several
percent. Inside a model that is harmless, but an output must be right relative to its own size. Its Sigmoid
and Tanh also overshoot their ranges by a last digit, which turns `sqrt(1 - tanh(x) ** 2)` into NaN.
"""

import numpy as np
import onnx

from serving.runtime.onnx_graph import subgraphs

_MIXING = {"MatMul", "Gemm", "Einsum", "Conv", "RNN", "GRU", "LSTM", "Loop", "If"}
_RANGES = {"Tanh": (-1.0, 1.0), "Sigmoid": (0.0, 1.0)}
_WITH_A_DOMAIN = {"Log", "Sqrt", "Pow", "Asin", "Acos", "Acosh", "Atanh"}
_SHAPING = {"Identity", "Where", "Slice", "Split", "Reshape", "Squeeze", "Unsqueeze"}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Neg", *_SHAPING}


def spell_out_last_sigmoids(graph: onnx.GraphProto) -> None:
    """Write 1 / (1 + exp(-x)) for each Sigmoid that reaches an output without passing through a layer."""
    near = {value.name for value in graph.output}
    nodes: list[onnx.NodeProto] = []
    for node in reversed(graph.node):
        is_near = not near.isdisjoint(node.output)
        if is_near and node.op_type == "Sigmoid":
            make, (x,), (y,) = onnx.helper.make_node, node.input, node.output
            nodes += [
                make("Reciprocal", [f"{y}/sum"], [y]),
                make("Add", [f"{y}/exp", f"{y}/one"], [f"{y}/sum"]),
                make("CastLike", [f"{y}/unit", x], [f"{y}/one"]),
                make("Exp", [f"{y}/negative"], [f"{y}/exp"]),
                make("Neg", [x], [f"{y}/negative"]),
            ]
            graph.initializer.append(onnx.numpy_helper.from_array(np.ones((), np.float32), f"{y}/unit"))
        else:
            nodes.append(node)
            if is_near and node.op_type not in _MIXING:
                near.update(node.input)
    graph.CopyFrom(
        onnx.helper.make_graph(nodes[::-1], graph.name, graph.input, graph.output, graph.initializer)
    )


def clip_before_domains(graph: onnx.GraphProto) -> None:
    """Hold to its range each Tanh or Sigmoid that reaches a root or a logarithm by plain arithmetic."""
    sensitive: set[str] = set()
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        for inner in subgraphs(node):
            clip_before_domains(inner)
        is_read = not sensitive.isdisjoint(node.output)
        if node.op_type in _WITH_A_DOMAIN or (is_read and node.op_type in _ARITHMETIC):
            sensitive.update(node.input)
        elif is_read and node.op_type in _RANGES:
            make, y = onnx.helper.make_node, node.output[0]
            node.output[0], added = f"{y}/approximate", []
            for end, value in zip(("low", "high"), _RANGES[node.op_type], strict=True):
                added.append(make("Constant", [], [f"{y}/{end}32"], value_float=value))
                added.append(make("CastLike", [f"{y}/{end}32", node.output[0]], [f"{y}/{end}"]))
            added.append(make("Clip", [node.output[0], f"{y}/low", f"{y}/high"], [y]))
            for new in reversed(added):
                graph.node.insert(index + 1, new)
