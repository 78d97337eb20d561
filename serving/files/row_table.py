"""Reads a CSV table whose rows are whole records, as they are for a model that takes one text each."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from serving.errors import ServingError
from serving.files.filling import fill
from serving.runtime.records import Origin, Record
from serving.signature import Tensor
from serving.tables import labels, numbers
from serving.tables.columns import choose_features, find_id
from serving.tables.faults import RowFaults
from serving.tables.options import ReadOptions
from serving.tables.source import POSITIONS, Source
from serving.tables.table import Rows, Table


def suits(inputs: Sequence[Tensor], options: ReadOptions) -> bool:
    """Whether the model takes text, and nothing that has steps."""
    is_flat = all(tensor.time_axis is None and len(tensor.shape) < 2 for tensor in inputs)
    return is_flat and any(t.is_text for t in inputs) and not (options.time_column or options.time_format)


def read(table: Table, inputs: Sequence[Tensor], options: ReadOptions) -> Source:
    """Give the rows in order."""
    if options.window:
        raise ServingError("--window needs a model that takes steps, and this one takes a single row.")
    names = table.schema.names
    id_name = find_id(names, options)
    features = choose_features(inputs, names, {name: 0 for name in names if name != id_name}, options)
    numeric = [name for t, group in zip(inputs, features, strict=True) if not t.is_text for name in group]
    reader = numbers.Numbers(table, numeric, options.decimal)

    def values(tensor: Tensor, name: str, rows: Rows, faults: RowFaults) -> list[Any]:
        cells = rows.cells[name]
        if tensor.is_text:
            return [cell or None for cell in cells.to_pylist()] if tensor.is_category else cells.to_pylist()
        found = reader.read(cells, rows.numbers, is_whole="int" in tensor.dtype)
        is_bad = found.is_null().to_numpy(zero_copy_only=False)
        faults.blame(name, is_bad & ~numbers.gaps(cells) if tensor.allow_missing else is_bad, "a number")
        return found.to_pylist()

    def records() -> Iterator[Record]:
        position = 0
        for rows in table.batches(names):
            count = len(rows.numbers)
            ids = (
                labels.without_blanks(rows.cells[id_name]).to_pylist()
                if id_name
                else range(position, position + count)
            )
            faults = RowFaults(rows.cells, count, rows.faults)
            columns = [
                zip(*(values(tensor, name, rows, faults) for name in group), strict=True)
                for tensor, group in zip(inputs, features, strict=True)
            ]
            position, causes = position + count, faults.causes.to_pylist()
            for key, line, fault, *given in zip(ids, rows.numbers.tolist(), causes, *columns, strict=True):
                fault = f"column {id_name!r} is empty. Fill it in." if key is None else fault
                record = Record((), Origin(key, table.place(line)), fault)
                yield record if fault else fill(record, inputs, given)

    id_field = pa.field(id_name, pa.string()) if id_name else POSITIONS
    return Source(records(), table.rows, None, features, id_field, notes=table.notes)
