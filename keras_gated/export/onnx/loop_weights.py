"""Makes the weights of an ONNX `Loop` constants of its body.

tf2onnx passes them round the loop as variables that never change. onnxruntime then cannot pack them
for its fast products and convolutions, which it does only for a graph's own constants.
"""

import onnx

from keras_gated.export.onnx.compact import names_read

_CARRIED = 2  # a loop's inputs, and its body's, begin with a trip count and a condition


def settle_loop_weights(graph: onnx.GraphProto) -> None:
    """Rewrite the loops at the top level of a graph."""
    defaults = {value.name for value in graph.input}
    constants = {tensor.name: tensor for tensor in graph.initializer if tensor.name not in defaults}
    moved = set()
    for loop in (node for node in graph.node if node.op_type == "Loop"):
        body = loop.attribute[0].g
        copies = {node.output[0]: node.input[0] for node in body.node if node.op_type == "Identity"}
        for index in reversed(range(_CARRIED, len(loop.input))):
            name, result = body.input[index].name, body.output[index - 1].name
            while result in copies:
                result = copies[result]
            unread = loop.output[index - _CARRIED] not in names_read(graph)
            if result == name and loop.input[index] in constants and unread:
                moved.add(loop.input[index])
                body.initializer.append(constants[loop.input[index]])
                body.initializer[-1].name = name
                del (
                    loop.input[index],
                    loop.output[index - _CARRIED],
                    body.input[index],
                    body.output[index - 1],
                )
    for name in moved - names_read(graph):
        graph.initializer.remove(constants[name])
