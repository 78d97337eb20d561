"""Reads a table with a row for each step, in any order: chooses its columns and converts its cells."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from serving.errors import ServingError
from serving.files import labels, nested, numbers, sequences
from serving.files.columns import choose_features, find_id, require_column, width, with_unit_axis
from serving.files.database import Database
from serving.files.faults import RowFaults
from serving.files.sorting import sort
from serving.files.source import POSITIONS, ReadOptions, Source
from serving.files.times import Reading, TimeColumn
from serving.runtime.records import Record, describe_shape
from serving.signature import TEXT, Tensor


class Rows(NamedTuple):
    """Consecutive rows: their cells by column, their numbers, and why any could not be split into cells."""

    cells: dict[str, pa.Array]
    numbers: np.ndarray
    faults: pa.Array | None = None


@dataclass(frozen=True)
class Table:
    """A long table in a file.

    Attributes:
        schema: Its columns, with numbers and times typed or as text.
        batches: Reads the named columns from the start, as often as it is called.
        place: Tells a person where the row of a number is.
        rows, notes: As in `Source`.
        comma_likely: Whether the file's form suggests a decimal comma.
    """

    schema: pa.Schema
    batches: Callable[[Sequence[str]], Iterator[Rows]]
    place: Callable[[int], str]
    rows: Callable[[], int]
    notes: list[str] = field(default_factory=list)
    comma_likely: bool = False

    def text(self, names: Sequence[str]) -> Iterator[numbers.Cells]:
        """The cells of the named columns, a part of one column at a time."""
        return ((rows.cells[name], rows.numbers) for rows in self.batches(names) for name in names)


def read(table: Table, inputs: Sequence[Tensor], options: ReadOptions, scratch: Path) -> Source:
    """Give the sequences, or their windows, in the order in which their ids first appear."""
    schema = table.schema
    id_name = find_id(schema.names, options)
    time_name = require_column(schema.names, options.time_column or "time", "--time-column")
    features = _choose_features(table, inputs, options, id_name, time_name)
    used = list(dict.fromkeys([*(name for group in features for name in group), time_name]))
    mark = decimal_mark(table, inputs, features, options, time_name)
    id_field = pa.field(id_name, schema.field(id_name).type) if id_name else POSITIONS
    time_field = pa.field(time_name, schema.field(time_name).type)
    feeds = [_feed(tensor, group, table) for tensor, group in zip(inputs, features, strict=True)]
    if options.window and not any(feed.has_steps for feed in feeds):
        raise ServingError("--window needs a model that takes steps, and this one takes a single row.")

    def records() -> Iterator[Record]:
        database = Database(scratch)
        try:
            times = TimeColumn(
                time_field.type, lambda: table.text([time_name]), table.place, mark, options, database
            )
            readings = times.readings()
            if "%" in readings[0].name:
                table.notes.append(f"Column {time_name!r} was read as {readings[0].name}.")
            batches = table.batches(list(dict.fromkeys([*filter(None, [id_name]), *used])))
            converted = (_convert(rows, id_name, time_name, feeds, readings, mark) for rows in batches)
            gatherer = sequences.Gatherer(
                feeds, readings, id_field.type, time_field.type, table.place, bool(id_name)
            )
            yield from gatherer.records(sort(converted, database), options)
        finally:
            database.close()

    end_field = time_field if options.window else None
    return Source(records(), table.rows, None, features, id_field, end_field, table.notes)


def decimal_mark(
    table: Table,
    inputs: Sequence[Tensor],
    features: Sequence[Sequence[str]],
    options: ReadOptions,
    *more: str,
) -> str:
    """The mark of the numbers that are written as text, in the features and in `more` columns."""
    used = [
        name for tensor, group in zip(inputs, features, strict=True) if not tensor.is_text for name in group
    ]
    texts = [name for name in dict.fromkeys([*used, *more]) if labels.is_text(table.schema.field(name).type)]
    if options.decimal or not texts:
        return options.decimal or "point"
    return numbers.decimal_mark(table.text(texts), table.comma_likely, table.place)


def _choose_features(
    table: Table, inputs: Sequence[Tensor], options: ReadOptions, id_name: str | None, time_name: str
) -> list[list[str]]:
    names = table.schema.names
    others = {f.name: nested.depth(f.type) + 1 for f in table.schema if f.name not in (id_name, time_name)}
    candidates = others
    if not (options.features or inputs[0].features or inputs[0].is_text) and len(others) > min(
        width(inputs[0]), 1
    ):
        first = _first_cells(table, list(others))
        numeric = {name: rank for name, rank in others.items() if not numbers.is_prose(first[name])}
        candidates = others if len(others) == width(inputs[0]) else numeric
    features = choose_features(inputs, names, candidates, options)
    for group in features:
        for name in group:
            require_column(names, name, "--features")  # it must not be there twice
    if options.id_column is None and id_name is None:
        spare = [name for name, rank in others.items() if rank == 1 and not any(name in g for g in features)]
        for name, cells in _first_cells(table, spare).items():
            if _could_be_id(name, cells):
                raise ServingError(
                    f"It has no column 'id', but {name!r} could name its sequences. If so, add "
                    f"--id-column {name!r}. If it is one series, add --id-column ''."
                )
    return features


def _first_cells(table: Table, names: Sequence[str]) -> dict[str, pa.Array]:
    rows = next(table.batches(names), None) if names else None
    return rows.cells if rows else dict.fromkeys(names, pa.nulls(0))


def _could_be_id(name: str, cells: pa.Array) -> bool:
    """Whether a column is called an id, or has one of a few words in every row."""
    if re.search(r"(\b|_)(?i:id)(\b|_)|[a-z]I[dD]\b", name):
        return True
    if not labels.is_text(cells.type) or not len(cells):
        return False
    cells = cells.drop_null()
    repeats = 1 < len(cells.unique()) < len(cells)
    is_word = pc.and_not(
        pc.match_substring_regex(cells, r"^\S+$"), pc.match_substring_regex(cells, numbers.NUMBER_OR_GAP)
    )
    return repeats and bool(pc.all(is_word).as_py())


def _feed(tensor: Tensor, columns: Sequence[str], table: Table) -> sequences.InputColumns:
    """Work out what one row gives an input."""
    kinds = [table.schema.field(name).type for name in columns]
    rank = max(map(nested.depth, kinds)) + (len(columns) > 1)
    spare = len(tensor.shape) - rank
    has_steps = tensor.clock is not None or not (spare == 0 or (spare == 1 and tensor.shape[-1] == 1))
    shape = tensor.shape[has_steps:]
    cell = shape[:-1] if len(columns) > 1 or (len(shape) == rank + 1 and shape[-1] == 1) else shape
    if len(cell) != rank - (len(columns) > 1) or (
        len(columns) > 1 and shape[-1:] not in ((len(columns),), (None,))
    ):
        raise ServingError(
            f"The columns {list(columns)} cannot feed input {tensor.name!r}, which takes "
            f"{describe_shape(tensor)}. Choose its columns with --features."
        )
    if None in cell:  # a free axis gets the size that it has in the first sound row
        rows = nested.to_rows(_first_cells(table, columns[:1])[columns[0]])
        cell = next((row.shape for row in rows if isinstance(row, np.ndarray) and row.size), ())
    # Other types keep their exact values, for the check of each record to judge.
    exact = all(pa.types.is_integer(kind) for kind in kinds) and np.dtype(tensor.dtype).kind in "iu"
    dtype = tensor.dtype if tensor.dtype in ("float32", TEXT) else "int64" if exact else "float64"
    if tensor.is_text and cell:
        raise ServingError(
            f"The columns {list(columns)} hold lists. In a long table, a cell holds one string."
        )
    blank = np.zeros((1, *(size or 1 for size in cell), len(columns)), dtype)
    row = with_unit_axis(tensor, blank if len(columns) > 1 else blank[..., 0], len(shape) + 1)
    return sequences.InputColumns(tensor, columns, has_steps, blank.shape[1:-1], row.shape[1:], blank.dtype)


def _convert(
    rows: Rows,
    id_name: str | None,
    time_name: str,
    feeds: Sequence[sequences.InputColumns],
    readings: Sequence[Reading],
    mark: str,
) -> pa.RecordBatch:
    """Give rows the columns that `sequences.Gatherer` describes. Bad cells become zeros and a fault."""
    count = len(rows.numbers)
    faults = RowFaults(rows.cells, count, rows.faults)
    ids = rows.cells[id_name] if id_name else pa.array(np.zeros(count, np.int64))
    if labels.is_text(ids.type):
        ids = pc.if_else(pc.equal(ids, ""), None, ids)
    if id_name:
        faults.blame(id_name, ids.is_null().to_numpy(False), "an id", "Fill it in.")
    columns = {
        "id": labels.to_storage(ids),
        "row": rows.numbers,
        "label": labels.to_storage(rows.cells[time_name]),
    }
    for index, reading in enumerate(readings):
        times = reading.read(rows.cells[time_name])
        values, bad = _to_numpy(
            time_name, times, (), np.dtype(int if pa.types.is_integer(times.type) else float)
        )
        remedy = "Fill it in, remove the row, or give its --time-format."
        faults.blame(time_name, bad, f"a time written as {reading.name}", remedy)
        columns[f"time_{index}" if index else "time"] = np.where(
            bad, sequences.unknown_time(values.dtype), values
        )
    for index, feed in enumerate(feeds):
        if feed.tensor.is_text:
            for position, name in enumerate(feed.columns):
                text = columns[f"input_{index}_{position}"] = rows.cells[name].cast(pa.string()).fill_null("")
                if feed.tensor.is_category and not feed.tensor.allow_missing:
                    faults.blame(name, pc.equal(text, "").to_numpy(False), "text")
            continue
        block = np.empty((count, *feed.cell, len(feed.columns)), feed.dtype)
        for position, name in enumerate(feed.columns):
            cells = numbers.numbers(rows.cells[name], mark, feed.tensor.allow_missing)
            block[..., position], bad = _to_numpy(
                name, cells, feed.cell, feed.dtype, feed.tensor.allow_missing
            )
            faults.blame(
                name,
                bad,
                f"an array of finite numbers of shape {feed.cell}" if feed.cell else "a finite number",
            )
        kind = pa.binary(feed.dtype.itemsize * int(np.prod(feed.shape)))
        columns[f"input_{index}"] = pa.Array.from_buffers(kind, count, [None, pa.py_buffer(block)])
    return pa.record_batch(columns | {"fault": faults.causes})


def _to_numpy(
    name: str, column: pa.Array, shape: tuple[int, ...], dtype: np.dtype, with_gaps: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return a column's values, and which rows are null, of another shape or not finite."""
    bad = column.is_null().to_numpy(False)
    present = nested.to_block(column.drop_null(), with_gaps)
    if present is None or present.shape[1:] != shape:
        rows = nested.to_rows(column, with_gaps)
        bad = np.array([getattr(row, "shape", None) != shape for row in rows], bool)
        present = np.array([row for row, wrong in zip(rows, bad, strict=True) if not wrong]).reshape(
            -1, *shape
        )
    if present.size and present.dtype.kind not in "fiub":
        raise ServingError(
            f"Column {name!r} holds {column.type}, not numbers. Choose columns with --features."
        )
    with np.errstate(over="ignore"):
        values = present.astype(dtype, copy=False)
    if bad.any():
        values, present = np.zeros((len(bad), *shape), dtype), values
        values[~bad] = present
    wrong = np.isinf(values) if with_gaps else ~np.isfinite(values)
    return values, bad | wrong.any(tuple(range(1, values.ndim)))
