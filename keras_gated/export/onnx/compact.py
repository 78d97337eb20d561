"""Takes out of a graph what a runtime does not need."""

import itertools
from collections.abc import Iterator

import onnx


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    """The body of a loop, or the branches of a condition."""
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """A graph's nodes, each after those of its subgraphs."""
    for node in graph.node:
        for inner in subgraphs(node):
            yield from all_nodes(inner)
        yield node


def names_read(graph: onnx.GraphProto) -> set[str]:
    """The values that a graph's nodes, its subgraphs and its outputs use."""
    names = {value.name for value in graph.output}
    for node in graph.node:
        names.update(node.input, *map(names_read, subgraphs(node)))
    return names


def compact(top: onnx.GraphProto) -> None:
    """Drop what no output needs, store each constant once at the top, and give values short names."""
    constants: dict[bytes, onnx.TensorProto] = {}
    public = {value.name for value in (*top.input, *top.output)} | {""}
    fresh = (name for name in map("v{}".format, itertools.count()) if name not in public)

    def store(tensor: onnx.TensorProto) -> str:
        tensor.name = ""
        stored = constants.setdefault(tensor.SerializeToString(), tensor)
        stored.name = stored.name or next(fresh)
        return stored.name

    def visit(graph: onnx.GraphProto, outer: dict[str, str]) -> None:
        names = outer | {value.name: next(fresh) for value in graph.input if graph is not top}
        names |= {old: store(tensor) for old, tensor in [(t.name, t) for t in graph.initializer]}
        nodes = []
        for node in _needed(graph):
            if node.op_type == "Constant" and node.attribute[0].HasField("t"):
                names[node.output[0]] = store(node.attribute[0].t)
                continue
            for inner in subgraphs(node):
                visit(inner, names)
            names |= {name: next(fresh) for name in node.output if name not in public}
            node.input[:], node.output[:] = (
                [names.get(n, n) for n in side] for side in (node.input, node.output)
            )
            node.ClearField("name")
            nodes.append(node)
        made = {name for node in nodes for name in node.output}
        for value in graph.input:
            value.name = names.get(value.name, value.name)
        for value in graph.output:
            if (source := names.get(value.name, value.name)) not in made:  # an output needs a node of its own
                value.name = value.name if graph is top else next(fresh)
                nodes.append(onnx.helper.make_node("Identity", [source], [value.name]))
            else:
                value.name = source
        graph.CopyFrom(onnx.helper.make_graph(nodes, "graph", graph.input, graph.output))

    visit(top, {})
    used = names_read(top)
    top.initializer.extend(tensor for tensor in constants.values() if tensor.name in used)


def _needed(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    wanted, nodes = {value.name for value in graph.output}, []
    for node in reversed(graph.node):
        if not wanted.isdisjoint(filter(None, node.output)):
            wanted.update(node.input, *map(names_read, subgraphs(node)))
            nodes.append(node)
    return nodes[::-1]
