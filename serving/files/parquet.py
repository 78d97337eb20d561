"""Reads a Parquet file or a folder of them, with a row for each sequence or for each step."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from serving.errors import ServingError
from serving.files.filling import fill
from serving.files.opening import list_files
from serving.names import find_column
from serving.runtime.records import Origin, Record
from serving.signature import Layout, Tensor
from serving.tables import labels, nested
from serving.tables.columns import choose_features, find_id, find_ids, require_column, width
from serving.tables.options import ReadOptions
from serving.tables.source import POSITIONS, Source
from serving.tables.table import Rows, Table

# Rows are decoded a few at a time, as one row group may hold gigabytes.
BATCH_SEQUENCES, BATCH_VALUES = 1024, 2**20
NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def read(path: Path, inputs: Sequence[Tensor], options: ReadOptions, layout: Layout | None) -> Source | Table:
    """Open a file or folder."""
    notes: list[str] = []
    parts = [_Part(path, file) for file in list_files(path, notes)]
    schema, total = parts[0].schema, sum(part.rows for part in parts)
    ids = find_ids(schema.names, options)
    depths = {field.name: nested.depth(field.type) for field in schema if field.name not in ids}
    if _is_long(depths, inputs, options) or (layout and _has_flat_features(depths, inputs)):
        return _long_table(parts, notes)
    id_name = find_id(schema.names, options)
    id_field = _common_schema(parts, [id_name]).field(id_name) if id_name else POSITIONS
    candidates = {name: depth for name, depth in depths.items() if depth} or depths
    if inputs[0].is_text:
        candidates = {name: d for name, d in depths.items() if nested.holds_text(schema.field(name).type)}
    features = choose_features(inputs, schema.names, candidates, options)
    wanted = [*filter(None, [id_name]), *(name for names in features for name in names)]

    def records() -> Iterator[Record]:
        for part, before in zip(parts, accumulate([0, *(part.rows for part in parts)]), strict=False):
            for rows, batch in part.batches(wanted, BATCH_SEQUENCES):
                keys = labels.to_values(batch[id_name].cast(id_field.type)) if id_name else None
                columns = [
                    zip(
                        *(nested.to_rows(batch[name], with_gaps=tensor.allow_missing) for name in names),
                        strict=True,
                    )
                    for tensor, names in zip(inputs, features, strict=True)
                ]
                for index, (row, *values) in enumerate(zip(rows, *columns, strict=True)):
                    key = before + row if keys is None else keys[index]
                    record = Record(origin=Origin(key, f"{part.name}, row {row + 1}"))
                    if key is None:
                        record.fault = f"column {id_name!r} is empty. Fill it in."
                    yield record if record.fault else fill(record, inputs, values)

    return Source(records(), lambda: total, total, features, id_field, notes=notes)


def open_table(path: Path) -> Table:
    """Open a file or folder as a long table."""
    notes: list[str] = []
    return _long_table([_Part(path, file) for file in list_files(path, notes)], notes)


def _has_flat_features(depths: dict[str, int], inputs: Sequence[Tensor]) -> bool:
    found = (find_column(list(depths), name) for tensor in inputs for name in tensor.features)
    return all(name and not depths[name] for name in found)


def _is_long(depths: dict[str, int], inputs: Sequence[Tensor], options: ReadOptions) -> bool:
    """Whether a row is a step: a time column is named, or no column has lists and a record needs steps."""
    if options.time_column is not None or options.time_format:
        return True
    if any(depths.values()):
        return False
    if any(tensor.time_axis is not None or len(tensor.shape) > 1 for tensor in inputs):
        return True
    # An input of (24,) is 24 steps of one column, or a vector of 24 columns, of which the time is not one.
    vectors = [tensor for tensor in inputs if tensor.shape not in ((), (1,))]
    is_series = any(len(t.features) == 1 or (not t.features and len(depths) < width(t)) for t in vectors)
    return is_series and find_column(list(depths), "time") is not None


class _Part:
    """One file, with the columns that are not stored in it as columns.

    A partitioned folder spells some in its path, as NAME=VALUE. pandas keeps an index of evenly spaced
    whole numbers in the metadata alone.
    """

    def __init__(self, root: Path, file: Path) -> None:
        self.file = file
        relative = file.relative_to(root) if root.is_dir() else Path(file.name)
        self.name = str(relative)
        with self._open() as reader:
            stored, self.rows = reader.schema_arrow, reader.metadata.num_rows
        pairs = [map(unquote, folder.partition("=")) for folder in relative.parts[:-1] if "=" in folder]
        self._keys = {k: None if v == NULL_PARTITION else v for k, _, v in pairs if k not in stored.names}
        self._ranges = {
            str(index["name"]): range(index["start"], index["stop"], index["step"])
            for index in (stored.pandas_metadata or {}).get("index_columns", ())
            if isinstance(index, dict) and index["name"] is not None and index["name"] not in stored.names
        }
        self.schema = pa.schema(
            [(f.name, labels.plain_type(f.type)) for f in stored if not f.name.startswith("__index_level_")]
            + [(key, pa.string()) for key in self._keys]
            + [(name, pa.int64()) for name in self._ranges]
        )

    def batches(self, names: Sequence[str], most: int) -> Iterator[tuple[range, dict[str, pa.Array]]]:
        """Yield runs of at most so many rows: their positions in this file, and the named columns."""
        spelled = {n: require_column(self.schema.names, n, f"--features ({self.name})") for n in names}
        stored = [name for name in spelled.values() if name not in self._keys and name not in self._ranges]
        rows = range(0)
        with self._open() as reader:
            for index in range(reader.num_row_groups):
                group = reader.metadata.row_group(index)
                values = sum(group.column(i).num_values for i in range(group.num_columns))
                size = max(1, min(most, BATCH_VALUES * group.num_rows // max(values, 1)))
                for batch in reader.iter_batches(size, [index], stored, use_threads=False):
                    rows = range(rows.stop, rows.stop + batch.num_rows)
                    yield (
                        rows,
                        {
                            name: self._column(stored_name, batch, rows)
                            for name, stored_name in spelled.items()
                        },
                    )

    def _column(self, name: str, batch: pa.RecordBatch, rows: range) -> pa.Array:
        if name in self._keys:
            return pa.repeat(pa.scalar(self._keys[name], pa.string()), len(rows))
        if name in self._ranges:
            if len(index := self._ranges[name]) != self.rows:
                raise ServingError(
                    f"{self.name} has {self.rows} rows, but its pandas index {name!r} has {len(index)}, so "
                    "the two cannot be paired. Save the table again after `reset_index()`."
                )
            return pa.array(index.start + index.step * np.arange(rows.start, rows.stop))
        kind = self.schema.field(name).type
        return batch[name] if batch[name].type == kind else batch[name].cast(kind)

    def _open(self) -> pq.ParquetFile:
        try:
            return pq.ParquetFile(
                self.file, buffer_size=2**16, pre_buffer=False, page_checksum_verification=True
            )
        except pa.ArrowInvalid as error:
            raise ServingError(
                f"{self.name} is damaged or not a Parquet file ({error}). In a folder, a file whose name "
                f"begins with _ is left out."
            ) from error


def _common_schema(parts: Sequence[_Part], names: Sequence[str] | None = None) -> pa.Schema:
    """Files of one folder may spell a column differently, or store it in a narrower type."""
    first = parts[0].schema.names
    fields = [[f.with_name(find_column(first, f.name) or f.name) for f in part.schema] for part in parts]
    schemas = [pa.schema(f for f in each if names is None or f.name in names) for each in fields]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive")
    except pa.ArrowTypeError as error:
        raise ServingError(
            f"Its files hold one column in different types. Save them alike. ({error})"
        ) from None


def _long_table(parts: Sequence[_Part], notes: list[str]) -> Table:
    schema, starts = _common_schema(parts), [0, *accumulate(part.rows for part in parts)]

    def batches(names: Sequence[str]) -> Iterator[Rows]:
        for part, before in zip(parts, starts, strict=False):
            present = [name for name in names if find_column(part.schema.names, name)]
            for rows, batch in part.batches(present, BATCH_VALUES):
                cells = {n: batch.get(n, pa.nulls(len(rows))).cast(schema.field(n).type) for n in names}
                yield Rows(cells, np.arange(rows.start, rows.stop) + before + 1)

    def place(row: int) -> str:
        index = bisect_left(starts, row) - 1
        return f"{parts[index].name}, row {row - starts[index]}"

    return Table(schema, batches, place, lambda: starts[-1], notes)
