"""Writes tables, whose first column is the id, as Parquet, JSON Lines or CSV."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

import pyarrow as pa

from serving.errors import ServingError
from serving.tables import labels, nested

Write = Callable[[pa.Table], object]
Writer = Callable[[Path, pa.Schema, int], AbstractContextManager[Write]]
"""Opens a file for tables of a schema, of which so many columns come before the results."""


def choose_writer(path: Path, spreadsheet: bool = False) -> Writer:
    """Return the writer for a file's name. That of CSV takes no lists."""
    ending = path.suffix.lower()
    if ending in (".parquet", ".parq", ".pq"):
        return _parquet
    if ending in (".jsonl", ".ndjson"):
        return _jsonl
    if ending != ".csv":
        raise ServingError(
            f"Cannot write {path}: its name must end in .parquet, .jsonl or .csv, or for audio .wav."
        )
    return partial(_csv, spreadsheet=spreadsheet)


@contextmanager
def _parquet(path: Path, schema: pa.Schema, keys: int) -> Iterator[Write]:
    import pyarrow.parquet as pq

    # Model outputs neither repeat nor compress, and trying costs more than writing them.
    plain = schema.names[:keys]
    with pq.ParquetWriter(
        path, schema, use_dictionary=False, write_statistics=plain, compression=dict.fromkeys(plain, "snappy")
    ) as writer:
        yield writer.write_table


@contextmanager
def _jsonl(path: Path, schema: pa.Schema, keys: int) -> Iterator[Write]:
    from serving import jsonio

    def write(table: pa.Table) -> None:
        columns = [_label(column).to_pylist() for column in table.columns[:keys]]
        columns += [
            [row if row is None else jsonio.array(row) for row in nested.to_rows(column.combine_chunks())]
            for column in table.columns[keys:]
        ]
        for row in zip(*columns, strict=True):
            file.write(jsonio.dumps(dict(zip(schema.names, row, strict=True))) + b"\n")

    with path.open("wb") as file:
        yield write


@contextmanager
def _csv(path: Path, schema: pa.Schema, keys: int, spreadsheet: bool) -> Iterator[Write]:
    import pyarrow.csv

    def as_cells(table: pa.Table) -> pa.Table:
        columns = [
            _as_text(_label(column), spreadsheet=spreadsheet and (not index or labels.is_text(column.type)))
            for index, column in enumerate(table.columns[:keys])
        ]
        columns += [
            _as_text(c, spreadsheet=False) if labels.is_text(c.type) else c for c in table.columns[keys:]
        ]
        return pa.table(columns, _as_text(pa.array(schema.names), spreadsheet=False).to_pylist())

    with (
        path.open("wb") as file,
        pyarrow.csv.CSVWriter(file, as_cells(schema.empty_table()).schema) as writer,
    ):
        yield lambda table: writer.write_table(as_cells(table))


def _label(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Whole numbers stay as they are, and any other id or time becomes text."""
    if pa.types.is_integer(column.type) or pa.types.is_string(column.type):
        return column
    encoded = labels.to_storage(
        column.combine_chunks()
    ).dictionary_encode()  # times repeat, and are slow to spell
    distinct = labels.to_values(labels.from_storage(encoded.dictionary, column.type))
    spelled = pa.array([str(labels.spell(value)) for value in distinct], pa.string())
    return pa.chunked_array([spelled.take(encoded.indices)])


def _as_text(column: pa.ChunkedArray, spreadsheet: bool) -> pa.ChunkedArray:
    """Keep a spreadsheet from running text as a formula and, on request, from reading 007 as 7."""
    import pyarrow.compute as pc

    if spreadsheet:
        return pc.binary_join_element_wise(
            '="', pc.replace_substring(column.cast(pa.string()), '"', '""'), '"', ""
        )
    if pa.types.is_integer(column.type):
        return column
    risky = pc.and_not(
        pc.match_substring_regex(column, r"^(\s*[=+\-@]|[\t\r\n])"),
        pc.match_substring_regex(column, r"^-\d+([.,]\d+)?$"),
    )
    return pc.if_else(risky, pc.binary_join_element_wise("'", column, ""), column)
