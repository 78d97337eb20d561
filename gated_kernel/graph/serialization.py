"""A step as plain data for JSON, and back.

Stored data is not trusted. The generated code relies on every width and position in a step, so `from_plain`
checks each of them, and the step's size, before anything is compiled.
"""

import math
from typing import Any

from gated_kernel.graph.nodes import ARITIES, Node, Place
from gated_kernel.graph.step import LinearMap, Product, StepGraph

MAX_NODES, MAX_DEPTH, MAX_TENSORS, MAX_NUMBERS = 2048, 128, 64, 2**16
MAX_WIDTH, MAX_WINDOW, MAX_SPREAD, MAX_WEIGHT = 2**16, 2**10, 2**10, 2**29


def to_plain(step: StepGraph) -> dict[str, Any]:
    """Equal for two steps only if they compute the same function."""
    index = {node: number for number, node in enumerate(step.nodes())}

    def plain(node: Node) -> list[Any]:
        if node.operation == "read":
            return ["read", node.width, *node.place, node.start]
        if node.operation == "constant":
            return ["constant", 0, node.value]
        return [node.operation, node.width, *(index[argument] for argument in node.arguments)]

    return {
        "rank": step.rank,
        "inputs": step.inputs,
        "states": step.states,
        "constants": step.constants,
        "weights": step.weights,
        "maps": [linear._asdict() for linear in step.maps],
        "nodes": list(map(plain, index)),
        "products": [[p.map, [index[node] for node in p.operand]] for p in step.products],
        "new": [[index[node] for node in pieces] for pieces in step.new],
        "numbers": step.numbers,
    }


def structure(step: StepGraph) -> str:
    """Equal for two steps only if the same code computes both."""
    return repr(to_plain(step) | {"numbers": len(step.numbers)})


def from_plain(plain: Any) -> StepGraph:
    """A step for inference, whose inputs all have a map. Raises ValueError if it is damaged or too large."""
    try:
        step = _sizes(plain)
        _check_maps(step)
        _add_graph(step, plain)
    except (KeyError, IndexError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError(f"a part is missing or of the wrong type ({error!r:.100})") from error
    return step


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def _integer(value: Any, low: int, high: int, what: str) -> int:
    _require(
        condition=type(value) is int and low <= value <= high,
        fault=f"{what} must be from {low} to {high}, not {value!r:.30}",
    )
    return value


def _list(values: Any, most: int, what: str) -> list[Any]:
    _require(
        condition=isinstance(values, list | tuple) and len(values) <= most,
        fault=f"{what} must be a list of at most {most}",
    )
    return list(values)


def _sizes_in(values: Any, count: int, high: int, what: str) -> tuple[int, ...]:
    return tuple(_integer(value, 1, high, what) for value in _list(values, count, what))


def _number(value: Any) -> float:
    _require(condition=type(value) in (int, float), fault=f"{value!r:.30} is no number")
    return float(value)


def _sizes(plain: Any) -> StepGraph:
    rank = _integer(plain["rank"], 0, 3, "the rank")
    inputs, states = (list(_sizes_in(plain[k], MAX_TENSORS, MAX_WIDTH, k)) for k in ("inputs", "states"))
    weights = [
        _sizes_in(s, 5, MAX_WIDTH, "a weight's shape")
        for s in _list(plain["weights"], MAX_TENSORS, "weights")
    ]
    _require(
        condition=bool(inputs and states) and not plain["constants"],
        fault="it needs inputs and states, and no dropout",
    )

    def linear(fields: Any) -> LinearMap:
        channels, width = _sizes_in([fields["channels"], fields["width"]], 2, MAX_WIDTH, "a map's size")
        window, strides, dilation = (
            _sizes_in(fields[name], rank, MAX_SPREAD, f"a map's {name}")
            for name in ("window", "strides", "dilation")
        )
        _require(
            condition=len(window) == len(strides) == len(dilation) == rank,
            fault="a map has another rank than the step",
        )
        _require(condition=fields["padding"] in ("same", "valid"), fault="a map's padding is unknown")
        source, weight = (
            None if fields[name] is None else _integer(fields[name], 0, len(among) - 1, f"a map's {name}")
            for name, among in (("input", inputs), ("weight", weights))
        )
        return LinearMap(channels, width, window, strides, dilation, fields["padding"], source, weight)

    maps = list(map(linear, _list(plain["maps"], MAX_TENSORS, "maps")))
    numbers = list(map(_number, _list(plain["numbers"], MAX_NUMBERS, "numbers")))
    return StepGraph(rank, inputs, states, weights, maps, numbers=numbers)


def _check_maps(step: StepGraph) -> None:
    count, first = len(step.inputs), step.maps[0]
    sources = [*range(count), *[None] * (len(step.maps) - count)]
    _require(
        condition=[linear.input for linear in step.maps] == sources,
        fault="each input needs one map, in order",
    )
    _require(
        condition=all(math.prod(shape) <= MAX_WEIGHT for shape in step.parameter_shapes),
        fault="a weight is too large",
    )
    for linear in step.maps:
        _require(
            condition=math.prod(linear.window) <= MAX_WINDOW,
            fault=f"a window has more than {MAX_WINDOW} places",
        )
        if linear.input is None:
            keeps_size = linear.padding == "same" and set(linear.strides) <= {1}
            _require(condition=keeps_size, fault="a map of a state must keep the size of a frame")
        else:
            _require(
                condition=linear.channels == step.inputs[linear.input], fault="a map does not fit its input"
            )
            is_alike = (linear.window, linear.dilation) == (
                first.window,
                first.dilation,
            ) or first.padding == "same"
            _require(
                condition=(linear.strides, linear.padding) == (first.strides, first.padding) and is_alike,
                fault="the inputs' maps give frames of different sizes",
            )
        if linear.weight is not None:
            fits = linear.input is None and step.weights[linear.weight] == (linear.channels, linear.width)
            _require(condition=fits and linear.is_dense, fault="a map does not fit its weight")


def _add_graph(step: StepGraph, plain: Any) -> None:
    uses = _list(plain["products"], MAX_TENSORS, "products")
    step.products = [Product(_integer(n, 0, len(step.maps) - 1, "a product's map"), ()) for n, _ in uses]
    nodes: list[Node] = []
    depths: list[int] = []
    latest: list[int] = []  # the last product that each node reads

    def index(value: Any) -> int:
        return _integer(value, 0, len(nodes) - 1, "a node's number")

    def pieces(numbers: Any, width: int) -> list[Node]:
        found = [nodes[index(number)] for number in _list(numbers, MAX_TENSORS, "a tensor's pieces")]
        _require(
            condition=all(n.width for n in found) and sum(n.width for n in found) == width,
            fault="a tensor has another width",
        )
        return found

    for operation, width, *details in _list(plain["nodes"], MAX_NODES, "nodes"):
        arguments = (
            [] if operation in ("read", "constant") else list(map(index, _list(details, 3, "arguments")))
        )
        node = _node(
            step, operation, _integer(width, 0, MAX_WIDTH, "a width"), details, [nodes[i] for i in arguments]
        )
        nodes.append(node)
        depths.append(1 + max((depths[i] for i in arguments), default=0))
        latest.append(
            max(
                (latest[i] for i in arguments),
                default=node.place.number if node.place.kind == "product" else -1,
            )
        )
        _require(
            condition=depths[-1] <= MAX_DEPTH,
            fault=f"its equations are more than {MAX_DEPTH} operations deep",
        )
    for number, (map_number, operand) in enumerate(uses):
        if number < len(step.inputs):
            _require(
                condition=map_number == number and not operand, fault="the inputs' products must come first"
            )
            continue
        _require(condition=map_number >= len(step.inputs), fault="an input's map is used twice")
        step.products[number] = Product(map_number, pieces(operand, step.maps[map_number].channels))
        _require(
            condition=all(latest[node] < number for node in operand), fault="a product needs its own result"
        )
    _require(
        condition=len(uses) >= len(step.inputs) and len(plain["new"]) == len(step.states),
        fault="a result is missing",
    )
    step.new = list(map(pieces, plain["new"], step.states, strict=False))


def _node(step: StepGraph, operation: Any, width: int, details: list[Any], arguments: list[Node]) -> Node:
    if operation == "constant":
        return step.graph.constant(_number(details[0]))
    if operation == "read":
        kind, number, start = details
        _require(
            condition=kind in ("state", "product", "weight", "numbers"),
            fault=f"it reads the unknown {kind!r:.30}",
        )
        place = Place(kind, _integer(number, 0, MAX_TENSORS, "a tensor's number"))
        _require(condition=width > 0 or kind == "numbers", fault="it reads no column")
        return step.graph.read(
            place, _integer(start, 0, step.width(place) - max(width, 1), "a column"), width
        )
    _require(
        condition=len(arguments) == {"sum": 1, **ARITIES}.get(operation),
        fault=f"it has no operation {operation!r:.30}",
    )
    widths = {argument.width for argument in arguments}
    if operation in ("sum", "spread"):
        _require(
            condition=(0 in widths) == (operation == "spread") == (width > 0),
            fault=f"a {operation} has the wrong width",
        )
    else:
        _require(
            condition=widths <= {0, width} and max(widths) == width,
            fault="an operation joins different widths",
        )
    return step.graph.node(operation, tuple(arguments), width)
