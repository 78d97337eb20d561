"""Reads a Parquet file or a folder of them, with a row for each sequence or for each step."""

from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from serving.errors import ServingError
from serving.files import nested
from serving.files.source import (
    POSITIONS,
    Item,
    ReadOptions,
    Source,
    choose_features,
    find_id,
    list_files,
    require_column,
)
from serving.signature import Tensor

# Rows are decoded a few at a time, as one row group may hold gigabytes.
BATCH_ROWS, BATCH_VALUES = 128, 2**20


def read(path: Path, inputs: Sequence[Tensor], options: ReadOptions) -> Source:
    """Open a file or folder. It is a long table if it has no list columns or a time column is named."""
    parts = [_Part(path, file) for file in list_files(path)]
    schema = parts[0].schema
    lists = [field.name for field in schema if nested.is_nested(field.type)]
    if options.time_column or (not lists and any(tensor.clock is not None for tensor in inputs)):
        return _read_long(parts, inputs, options)
    id_name = find_id(schema.names, options)
    candidates = lists or [name for name in schema.names if name != id_name]
    features = choose_features(inputs, schema.names, candidates, options)
    id_field = POSITIONS if id_name is None else schema.field(id_name)
    if pa.types.is_dictionary(id_field.type):
        id_field = id_field.with_type(id_field.type.value_type)

    def items() -> Iterator[Item]:
        positions = count()
        for part in parts:
            rows = count(1)
            for batch in part.batches([*filter(None, [id_name]), *(n for names in features for n in names)]):
                ids = positions if id_name is None else batch[id_name].cast(id_field.type).to_pylist()
                columns = [zip(*(nested.to_rows(batch[n]) for n in names), strict=True) for names in features]
                for values, key, row in zip(zip(*columns, strict=True), ids, rows, strict=False):
                    yield Item(key, part.place(row), values)

    return Source(items(), sum(part.rows for part in parts), features, id_field.with_nullable(True))


class _Part:
    """One file, and the columns that a partitioned folder spells in its path as NAME=VALUE."""

    def __init__(self, root: Path, file: Path) -> None:
        self.file = file
        relative = file.relative_to(root) if root.is_dir() else Path(file.name)
        self.name = str(relative)
        with self._open() as reader:
            self.schema, self.rows = reader.schema_arrow, reader.metadata.num_rows
        pairs = [folder.partition("=") for folder in relative.parts[:-1] if "=" in folder]
        self.keys = {key: unquote(value) for key, _, value in pairs if key not in self.schema.names}
        for key in self.keys:
            self.schema = self.schema.append(pa.field(key, pa.string()))

    def place(self, row: int) -> str:
        return f"{self.name}, row {row}"

    def batches(self, names: Sequence[str]) -> Iterator[dict[str, pa.Array]]:
        spelled = {
            name: require_column(self.schema.names, name, f"--features ({self.name})") for name in names
        }
        stored = [name for name in spelled.values() if name not in self.keys]
        with self._open() as reader:
            for index in range(reader.num_row_groups):
                group = reader.metadata.row_group(index)
                values = sum(group.column(i).num_values for i in range(group.num_columns))
                size = max(1, min(BATCH_ROWS, BATCH_VALUES * group.num_rows // max(values, 1)))
                for batch in reader.iter_batches(size, [index], stored, use_threads=False):
                    batch = self._with_keys(batch)
                    yield {name: batch[own] for name, own in spelled.items()}

    def table(self) -> pa.Table:
        with self._open() as reader:
            return self._with_keys(reader.read())

    def _with_keys(self, table: pa.Table | pa.RecordBatch) -> pa.Table | pa.RecordBatch:
        for key, value in self.keys.items():
            table = table.append_column(key, pa.repeat(value, table.num_rows))
        return table

    def _open(self) -> pq.ParquetFile:
        try:
            return pq.ParquetFile(
                self.file, buffer_size=2**16, pre_buffer=False, page_checksum_verification=True
            )
        except pa.ArrowException as error:
            raise ServingError(f"{self.name} is damaged or not a Parquet file ({error}).") from error


def _read_long(parts: Sequence[_Part], inputs: Sequence[Tensor], options: ReadOptions) -> Source:
    from serving.files import long_table

    table = pa.concat_tables([part.table() for part in parts], promote_options="permissive")

    def place(row: int) -> str:
        for part in parts:
            if row < part.rows:
                break
            row -= part.rows
        return part.place(row + 1)

    stored_index = [name for name in table.column_names if name.startswith("__index_level_")]
    return long_table.read(table.drop_columns(stored_index), place, inputs, options)
