"""Builds a `StepGraph` from operations on whole tensors, each a list of pieces side by side."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from copy import replace

from gated_kernel.graph.nodes import Graph, Node, Place, with_starts
from gated_kernel.graph.step import Product, StepGraph

Pieces = list[Node]
"""A tensor's columns. One node of width 0 stands for a tensor whose columns are all alike."""


def build(empty: StepGraph, equations: Callable[[StepBuilder], list[Pieces]]) -> StepGraph:
    """The step whose new states `equations` gives. `empty` has its sizes and its maps.

    No two reads of a stored value may overlap in part. So the equations run again until they cut none anew.
    """
    cuts: dict[Place, set[int]] = defaultdict(set)
    while True:
        known = sum(map(len, cuts.values()))
        projections = [Product(i, ()) for i, linear in enumerate(empty.maps) if linear.input is not None]
        step = replace(empty, graph=Graph(), maps=list(empty.maps), products=projections, numbers=[])
        step.new = equations(StepBuilder(step, cuts))
        if known == sum(map(len, cuts.values())):
            return step


class StepBuilder:
    def __init__(self, step: StepGraph, cuts: dict[Place, set[int]]) -> None:
        self.step, self._graph, self._cuts = step, step.graph, cuts
        self._part = functools.cache(self._cut)

    def read(self, place: Place, start: int = 0, width: int | None = None) -> Pieces:
        """Columns of a stored value, by default all."""
        stop = self.step.width(place) if width is None else start + width
        self._cuts[place] |= {start, stop}
        edges = sorted(cut for cut in self._cuts[place] if start <= cut <= stop)
        return [self._graph.read(place, a, b - a) for a, b in itertools.pairwise(edges)]

    def numbers(self, values: Sequence[float]) -> Pieces:
        """Constants that may change with no new code."""
        start, is_one = len(self.step.numbers), len(set(map(repr, values))) == 1
        self.step.numbers += values[:1] if is_one else values
        return [self._graph.read(Place("numbers"), start, 0 if is_one else len(values))]

    def product(self, map_number: int, operand: Pieces) -> Pieces:
        """A map applied to a tensor."""
        channels = self.step.maps[map_number].channels
        self.step.products.append(Product(map_number, [piece.spread(channels) for piece in operand]))
        return self.read(Place("product", len(self.step.products) - 1))

    def columns(self, pieces: Pieces, start: int, stop: int) -> Pieces:
        if not pieces[0].width:
            return pieces
        spans = [
            (piece, max(start - at, 0), min(stop - at, piece.width)) for at, piece in with_starts(pieces)
        ]
        return [self._part(piece, a, b - a) for piece, a, b in spans if a < b]

    def elementwise(self, compute: Callable[..., Node], *arguments: Pieces) -> Pieces:
        """`compute` on each run of columns in which every argument is one node."""
        edges = sorted({at + piece.width for x in arguments for at, piece in with_starts(x)} | {0})
        spans = list(itertools.pairwise(edges)) or [(0, 0)]
        return [compute(*(self.columns(x, a, b)[0] for x in arguments)).spread(b - a) for a, b in spans]

    @staticmethod
    def row_sum(pieces: Pieces) -> Node:
        by_width = itertools.groupby(pieces, lambda piece: piece.width)
        totals = [functools.reduce(Node.__add__, alike).total() for _, alike in by_width]
        return functools.reduce(Node.__add__, totals)

    def _cut(self, node: Node, start: int, width: int) -> Node:
        """Some columns of a node, as the same operation on those columns of its arguments."""
        if node.width in (0, width):
            return node
        if node.operation == "read":
            self._cuts[node.place] |= {node.start + start, node.start + start + width}
            return self._graph.read(node.place, node.start + start, width)
        return self._graph.node(
            node.operation, tuple(self._part(x, start, width) for x in node.arguments), width
        )
