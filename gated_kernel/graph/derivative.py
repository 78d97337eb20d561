"""The derivative of a step, by the chain rule, and which of its values the forward pass saves for that."""

import math
from collections.abc import Callable, Collection, Sequence

from gated_kernel.graph.nodes import Node, Place, ordered, with_starts
from gated_kernel.graph.step import StepGraph

# For each operation, from the gradient d of its result y, and its arguments, to their gradients.
RULES: dict[str, Callable[..., Sequence[Node | None]]] = {
    "add": lambda d, y, a, b: (d, d),
    "subtract": lambda d, y, a, b: (d, -d),
    "multiply": lambda d, y, a, b: (d * b, d * a),
    "divide": lambda d, y, a, b: (d / b, -(d / b) * y),
    "negative": lambda d, y, x: (-d,),
    "abs": lambda d, y, x: (d * (x.graph.apply("less", 0, x) - x.apply("less", 0)),),
    # As in TensorFlow, these three pass on a gradient of zero even where their slope is infinite or NaN.
    "sqrt": lambda d, y, x: (d.where(d * 0.5 / y, 0),),
    "rsqrt": lambda d, y, x: (d.where(d * y * y * y * -0.5, 0),),
    "reciprocal": lambda d, y, x: (d.where(-(d * y * y), 0),),
    "exp": lambda d, y, x: (d * y,),
    "expm1": lambda d, y, x: (d * (y + 1),),
    "log": lambda d, y, x: (d / x,),
    "log1p": lambda d, y, x: (d / (x + 1),),
    "erf": lambda d, y, x: (d * (-x * x).apply("exp") * (2 / math.sqrt(math.pi)),),
    "erfc": lambda d, y, x: (d * (-x * x).apply("exp") * (-2 / math.sqrt(math.pi)),),
    "sin": lambda d, y, x: (d * x.apply("cos"),),
    "cos": lambda d, y, x: (-d * x.apply("sin"),),
    "pow": lambda d, y, a, b: (
        d * b * a.apply("pow", b - 1),
        d * y * a.graph.apply("less", 0, a).where(a.apply("log"), 0),
    ),
    "sigmoid": lambda d, y, x: (d * (y * (1 - y)),),
    "tanh": lambda d, y, x: (d * (1 - y * y),),
    "relu": lambda d, y, x: (d * y.graph.apply("less", 0, y),),
    "where": lambda d, y, condition, a, b: (None, condition.where(d, 0), condition.where(0, d)),
    "sum": lambda d, y, x: (d.spread(x.width),),
    "spread": lambda d, y, x: (d,),
    "stop_gradient": lambda d, y, x: (None,),
    **dict.fromkeys(("less", "less_equal", "equal"), lambda d, y, a, b: (None, None)),
}
# These take no more than a few cycles, so are repeated instead of saved.
CHEAP = {
    *("add", "subtract", "multiply", "negative", "abs", "less", "less_equal", "equal", "where", "spread"),
    *("stop_gradient", "constant"),
}


def gradients(step: StepGraph) -> dict[Place, list[Node]]:
    """The gradient of each state, weight and product's result, in pieces that cover it.

    They read ("d_new", i), the gradient of a new state, and ("d_operand", i), that of what a product is of.
    """
    graph, found = step.graph, dict[Node, Node]()

    def add(node: Node, gradient: Node) -> None:
        gradient = gradient if node.width else gradient.total()
        found[node] = found[node] + gradient if node in found else gradient

    results = {Place("d_new", i): pieces for i, pieces in enumerate(step.new)}
    results |= {Place("d_operand", i): list(product.operand) for i, product in enumerate(step.products)}
    for place, pieces in results.items():
        for start, piece in with_starts(pieces):
            add(piece, graph.read(place, start, piece.width))
    for node in reversed(ordered(list(found))):
        if node in found and node.arguments:
            parts = RULES[node.operation](found[node], node, *node.arguments)
            for argument, part in zip(node.arguments, parts, strict=True):
                if part is not None:
                    add(argument, part)

    def covering(place: Place) -> list[Node]:
        reads = sorted((node for node in found if node.place == place), key=lambda node: node.start)
        pieces, at = [], 0
        for start, piece in [*((node.start, found[node]) for node in reads), (step.width(place), None)]:
            if start > at:
                pieces.append(graph.constant(0).spread(start - at))
            if piece:
                pieces.append(piece)
            at = start + (piece.width if piece else 0)
        return pieces

    places = [Place("state", i) for i in range(len(step.states))] + [
        Place("product", i) for i in range(len(step.products))
    ]
    return {place: covering(place) for place in [*places, *weights_read(step)]}


def weights_read(step: StepGraph) -> list[Place]:
    """The weights that the step reads outside its products."""
    return sorted({node.place for node in step.nodes() if node.place.kind == "weight"})


def to_save(step: StepGraph, needed: Collection[Node]) -> list[Node]:
    """Few forward values from which, with the states before and after, the needed nodes are quick to get."""
    new = [piece for pieces in step.new for piece in pieces]
    forward = set(step.nodes())
    costly = {n for n in forward if n.place.kind == "product" or n.operation not in {*CHEAP, "read"}} - set(
        new
    )

    def reached(stops: set[Node]) -> list[Node]:
        return [node for node in ordered(needed, {*stops, *new}) if node in stops]

    def size(stops: set[Node]) -> int:
        return sum(node.width or 1 for node in reached(stops))

    least = size(costly)
    for node in ordered(needed, new):
        # A sum may stand for two values; an activation of a value that is at hand need not be saved.
        is_candidate = node in forward and node.width and node.operation not in {*CHEAP, "read"} - {"add"}
        if is_candidate and (other := size(costly ^ {node})) < least:
            costly, least = costly ^ {node}, other
    return reached(costly)
