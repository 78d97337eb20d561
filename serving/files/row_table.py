"""Reads a CSV table whose rows are whole records, as they are for a model that takes one text each."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from serving.errors import ServingError
from serving.files import numbers
from serving.files.columns import choose_features, fill, find_id
from serving.files.faults import RowFaults
from serving.files.long_table import Table, decimal_mark
from serving.files.source import POSITIONS, ReadOptions, Source
from serving.runtime.records import Record
from serving.signature import Tensor


def suits(inputs: Sequence[Tensor], options: ReadOptions) -> bool:
    """Whether the model takes text, and nothing that has steps."""
    is_flat = all(tensor.clock is None and len(tensor.shape) < 2 for tensor in inputs)
    return is_flat and any(t.is_text for t in inputs) and not (options.time_column or options.time_format)


def read(table: Table, inputs: Sequence[Tensor], options: ReadOptions) -> Source:
    """Give the rows in order."""
    if options.window:
        raise ServingError("--window needs a model that takes steps, and this one takes a single row.")
    names = table.schema.names
    id_name = find_id(names, options)
    features = choose_features(inputs, names, {name: 0 for name in names if name != id_name}, options)
    mark = decimal_mark(table, inputs, features, options)

    def values(tensor: Tensor, name: str, cells: pa.Array, faults: RowFaults) -> list[Any]:
        if not tensor.is_text:
            found = numbers.numbers(cells, mark, tensor.allow_missing)
            faults.blame(name, found.is_null().to_numpy(False), "a number")
            return found.to_pylist()
        return [cell or None for cell in cells.to_pylist()] if tensor.is_category else cells.to_pylist()

    def records() -> Iterator[Record]:
        position = 0
        for rows in table.batches(names):
            count = len(rows.numbers)
            ids = rows.cells[id_name].to_pylist() if id_name else range(position, position + count)
            faults = RowFaults(rows.cells, count, rows.faults)
            columns = [
                zip(*(values(tensor, name, rows.cells[name], faults) for name in group), strict=True)
                for tensor, group in zip(inputs, features, strict=True)
            ]
            position, causes = position + count, faults.causes.to_pylist()
            for key, line, fault, *own in zip(ids, rows.numbers.tolist(), causes, *columns, strict=True):
                fault = f"column {id_name!r} is empty. Fill it in." if key == "" else fault
                record = Record((), None if key == "" else key, table.place(line), fault)
                yield record if fault else fill(record, inputs, own)

    id_field = pa.field(id_name, pa.string()) if id_name else POSITIONS
    return Source(records(), table.rows, None, features, id_field, notes=table.notes)
