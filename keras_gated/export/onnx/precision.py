"""Keeps the digits of small probabilities.

onnxruntime's Sigmoid is exact to about 1e-7 in absolute terms, so a probability of 1e-6 is off by several
percent. Inside a model that is harmless, but an output must be right relative to its own size.
"""

import numpy as np
import onnx

_MIXING = {"MatMul", "Gemm", "Einsum", "Conv", "RNN", "GRU", "LSTM", "Loop", "If"}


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
