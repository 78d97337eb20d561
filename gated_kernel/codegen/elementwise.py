"""The machine code of a stage: the element-wise work of a step, for a run of rows."""

from collections.abc import Callable, Sequence

from gated_kernel.codegen import ir, vectors
from gated_kernel.codegen.arrays import Matrix
from gated_kernel.codegen.control import Variable, for_range, if_
from gated_kernel.codegen.elementary import OPERATIONS
from gated_kernel.codegen.ir import Bool, Int
from gated_kernel.codegen.layout import SizeTable
from gated_kernel.codegen.vectors import Floats, Mask, Vector
from gated_kernel.graph.nodes import Node, ordered
from gated_kernel.graph.schedule import ColumnRange, FusedLoop, Stage, Store, is_summed


def run(
    stage: Stage,
    locate: Callable[[ColumnRange], Matrix],
    first: Int,
    stop: Int,
    table: SizeTable,
    saving: Bool | None,
) -> None:
    """Do a stage for some rows, whose columns `locate` finds. ("saved", i) is written only if `saving`."""
    for row in for_range(first, stop):
        for_row: dict[Node, Vector] = {}
        for loop in stage.loops:
            _write_loop(loop, lambda column_range: locate(column_range).row(row), table, saving, for_row)


def cost(stage: Stage) -> int:
    """About how many multiplications of a product take as long as one row of a stage."""
    return sum(loop.width * (40 + 4 * len(_nodes(loop))) for loop in stage.loops)


def _nodes(loop: FusedLoop) -> list[Node]:
    return ordered((s.node.arguments[0] if is_summed(s) else s.node for s in loop.stores), loop.loads)


def _write_loop(
    loop: FusedLoop,
    locate: Callable[[ColumnRange], Floats],
    table: SizeTable,
    saving: Bool | None,
    for_row: dict[Node, Vector],
) -> None:
    nodes = _nodes(loop)
    ranges = {
        n: loop.loads.get(n) or ColumnRange(n.place, n.start)
        for n in nodes
        if n in loop.loads or n.operation == "read"
    }
    sources = {node: locate(column_range) for node, column_range in ranges.items()}
    targets = [(store, locate(store.column_range)) for store in loop.stores]

    def compute(node: Node, values: dict[Node, Vector]) -> Vector:
        if node.operation == "constant":
            return vectors.as_vector(node.value)
        return OPERATIONS[node.operation](*(values[argument] for argument in node.arguments))

    for node in nodes:
        if not node.width and node not in for_row:
            for_row[node] = sources[node].broadcast() if node in sources else compute(node, for_row)
    if not loop.width:
        for store, target in targets:
            with if_(
                saving if saving is not None and store.column_range.place.kind == "saved" else Bool("true")
            ):
                target.store_one(for_row[store.node])
        return

    sums = {store.node: Variable(vectors.as_vector(0)) for store in loop.stores if is_summed(store)}
    width = table(loop.width)
    for column in for_range(0, width, ir.lanes()):
        values, mask = dict(for_row), vectors.first_lanes(width - column)
        with ir.interleaved():
            for node in nodes:
                if node.width:
                    values[node] = (
                        (sources[node] + column).load() if node in sources else compute(node, values)
                    )
        for store in loop.stores:
            if is_summed(store):
                sums[store.node].value += ir.select(mask, values[store.node.arguments[0]], 0)
        written = [(store, target + column) for store, target in targets if not is_summed(store)]
        if ir.lanes() == 16:
            _write(written, values, saving, mask)
            continue
        is_whole = width - column >= ir.lanes()  # here, a masked store first waits for what it replaces
        with if_(is_whole):
            _write(written, values, saving, None)
        with if_(~is_whole):
            _write(written, values, saving, mask)
    for store, target in targets:
        if is_summed(store):
            for_row[store.node] = sums[store.node].value.total()
            target.store_one(for_row[store.node])


def _write(
    targets: Sequence[tuple[Store, Floats]],
    values: dict[Node, Vector],
    saving: Bool | None,
    mask: Mask | None,
) -> None:
    def write(store: Store, target: Floats) -> None:
        value = values[store.node]
        value = target.load() + value if store.column_range.place.kind == "d_weight" else value
        if mask is None:
            target.store(value)
        else:
            target.update(value, mask)

    for store, target in targets:
        if store.column_range.place.kind != "saved":
            write(store, target)
    if saving is not None:
        with if_(saving):
            for store, target in targets:
                if store.column_range.place.kind == "saved":
                    write(store, target)
