"""The machine code of a stage: the element-wise work of a step, for a run of rows."""

from collections.abc import Callable

from keras_gated.loop.kernel import ir
from keras_gated.loop.kernel.control import Variable, span, when
from keras_gated.loop.kernel.elementary import OPERATIONS
from keras_gated.loop.kernel.graph import Node, ordered
from keras_gated.loop.kernel.ir import Bool, Floats, Vector
from keras_gated.loop.kernel.layout import SizeTable
from keras_gated.loop.kernel.schedule import ColumnRange, Stage, Sweep, is_summed


def run(stage: Stage, locate: Callable[[ColumnRange], Floats], table: SizeTable, saving: Bool | None) -> None:
    """Do a stage for one row, whose columns `locate` finds. ("saved", i) is written only if `saving`."""
    for_row: dict[Node, Vector] = {}
    for sweep in stage.sweeps:
        _sweep(sweep, locate, table, saving, for_row)


def cost(stage: Stage) -> int:
    """About how many multiplications of a product take as long as one row of a stage."""
    return sum(sweep.width * (40 + 4 * len(_nodes(sweep))) for sweep in stage.sweeps)


def _nodes(sweep: Sweep) -> list[Node]:
    return ordered((s.node.arguments[0] if is_summed(s) else s.node for s in sweep.stores), sweep.loads)


def _sweep(
    sweep: Sweep,
    locate: Callable[[ColumnRange], Floats],
    table: SizeTable,
    saving: Bool | None,
    for_row: dict[Node, Vector],
) -> None:
    nodes = _nodes(sweep)
    ranges = {
        n: sweep.loads.get(n) or ColumnRange(n.place, n.start)
        for n in nodes
        if n in sweep.loads or n.operation == "read"
    }
    sources = {node: locate(column_range) for node, column_range in ranges.items()}
    targets = [(store, locate(store.column_range)) for store in sweep.stores]

    def compute(node: Node, values: dict[Node, Vector]) -> Vector:
        if node.operation == "constant":
            return ir.as_vector(node.value)
        return OPERATIONS[node.operation](*(values[argument] for argument in node.arguments))

    for node in nodes:
        if not node.width and node not in for_row:
            for_row[node] = sources[node].broadcast() if node in sources else compute(node, for_row)
    if not sweep.width:
        for store, target in targets:
            with when(
                saving if saving is not None and store.column_range.place.kind == "saved" else Bool("true")
            ):
                target.store_one(for_row[store.node])
        return

    sums = {store.node: Variable(ir.as_vector(0)) for store in sweep.stores if is_summed(store)}
    width = table(sweep.width)
    for column in span(0, width, ir.lanes()):
        values, mask = dict(for_row), ir.first_lanes(width - column)
        for node in nodes:
            if node.width:
                values[node] = (sources[node] + column).load() if node in sources else compute(node, values)
        for store, target in targets:
            if is_summed(store):
                sums[store.node].value += ir.select(mask, values[store.node.arguments[0]], 0)
            elif store.column_range.place.kind == "d_weight":
                (target + column).update((target + column).load() + values[store.node], mask)
            elif store.column_range.place.kind != "saved":
                (target + column).update(values[store.node], mask)
        if saving is not None:
            with when(saving):
                for store, target in targets:
                    if store.column_range.place.kind == "saved":
                        (target + column).update(values[store.node], mask)
    for store, target in targets:
        if is_summed(store):
            for_row[store.node] = sums[store.node].value.total()
            target.store_one(for_row[store.node])
