"""Cuts a streaming export's graph at its context, so that generation runs the encoder only once."""

from collections.abc import Callable
from copy import replace

import numpy as np
import onnx

from serving.runtime import onnx_graph
from serving.signature import Signature, Tensor

Cut = Callable[[onnx.GraphProto], None]


def needed_context(graph: onnx.GraphProto, signature: Signature) -> tuple[Tensor, ...]:
    """Those of a signature's candidates that the rest of the graph reads."""
    names = {tensor.name for tensor in signature.context}
    wanted = {value.name for value in graph.output}
    for node in reversed(graph.node):
        if not wanted.isdisjoint(set(node.output) - names - {""}):
            wanted.update(node.input, *map(onnx_graph.names_read, onnx_graph.subgraphs(node)))
    return tuple(tensor for tensor in signature.context if tensor.name in wanted)


def encoder_of(signature: Signature) -> tuple[Signature, Cut]:
    """The part from the inputs that are not streamed to the context."""
    feeds = tuple(feed for feed in signature.feeds if not feed.is_streamed)
    names = {name for feed in feeds for name in (feed.name, feed.lengths)}

    def cut(graph: onnx.GraphProto) -> None:
        del graph.output[:]
        graph.output.extend(map(_declared, signature.context))
        for index in reversed(range(len(graph.input))):
            if graph.input[index].name not in names:
                del graph.input[index]
        onnx_graph.sort_and_prune(graph)

    return Signature(feeds, signature.context, signature.batching, heads=signature.heads), cut


def decoder_of(signature: Signature) -> tuple[Signature, Cut]:
    """The rest, which takes the context after the model's own inputs."""
    first = 1 + max(feed.time_axis or 0 for feed in signature.feeds)
    context = [
        replace(
            t,
            time_axis=None if t.time_axis is None else time_axis,
            resizes=(),
            is_whole=True,
            allow_missing=True,
        )
        for time_axis, t in enumerate(signature.context, first)
    ]

    def cut(graph: onnx.GraphProto) -> None:
        names = {tensor.name for tensor in context}
        for index in reversed(range(len(graph.node))):
            if names.intersection(graph.node[index].output):
                del graph.node[index]
        graph.input.extend(map(_declared, context))
        onnx_graph.sort_and_prune(graph)

    return replace(signature, inputs=(*signature.inputs, *context), context=()), cut


def _declared(tensor: Tensor) -> onnx.ValueInfoProto:
    kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype))
    return onnx.helper.make_tensor_value_info(tensor.name, kind, [None, *tensor.shape])
