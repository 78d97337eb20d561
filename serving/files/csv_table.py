"""Finds the table in a CSV file."""

import io
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import pyarrow as pa

from serving.errors import ServingError
from serving.files import long_table, row_table
from serving.files.csv_rows import CsvRows, Header, split
from serving.files.long_table import Rows
from serving.files.source import ReadOptions, Source, open_bytes
from serving.names import canonical, split_names
from serving.signature import Tensor

SEPARATORS = ",;\t|"
HEADER_LINES, HEADER_LENGTH = 100, 2**20
# Choosing a format for the times takes a pass of its own. A file up to this size is kept between passes.
KEPT_BYTES = 2**27


def read(path: Path, inputs: Sequence[Tensor], options: ReadOptions, scratch: Path) -> Source:
    """Open a table with a row for each step or, for a model that takes one text, for each record."""
    by_record = row_table.suits(inputs, options)
    with io.TextIOWrapper(open_bytes(path), encoding="utf-8-sig") as text:
        lines = list(islice(iter(lambda: text.readline(HEADER_LENGTH), ""), HEADER_LINES))
    if not lines:
        raise ServingError("It is empty.")
    header = _header_of_records(lines, inputs, options) if by_record else _header_of_steps(lines, options)
    file = CsvRows(path, header)
    kept = list(file.batches()) if file.characters <= KEPT_BYTES else None

    def batches(names: Sequence[str]) -> Iterator[Rows]:
        return file.batches() if kept is None else iter(kept)

    # A column without a name is a trailing separator or a saved row index.
    schema = pa.schema([(name, pa.string()) for name in header.names if name])
    table = long_table.Table(
        schema,
        batches,
        lambda line: f"{path.name}, line {line}",
        file.rows,
        file.notes,
        header.separator == ";",
    )
    if by_record:
        return row_table.read(table, inputs, options)
    return long_table.read(table, inputs, options, scratch)


def _header_of_records(lines: Sequence[str], inputs: Sequence[Tensor], options: ReadOptions) -> Header:
    """The first line that names the most of the id and the features."""
    given = [options.features] if isinstance(options.features, str) else options.features
    chosen = [name for choice in given for name in split_names(choice.rpartition("=")[2])]
    known = chosen or [name for tensor in inputs for name in tensor.features or [tensor.name]]
    key = canonical("id" if options.id_column is None else options.id_column)
    wanted = {*map(canonical, known), key} - {""}
    found = [(number, s, split(line, s)) for number, line in enumerate(lines, 1) for s in SEPARATORS]
    number, separator, names = max(found, key=lambda f: len(wanted & set(map(canonical, f[2]))))
    spelled = list(map(canonical, names))
    if wanted.isdisjoint(spelled):
        raise ServingError(
            f"None of its first {HEADER_LINES} lines is a header that names {known} or an id. It starts "
            f"{lines[0].strip()[:200]!r}. Name the column of text with --features."
        )
    if len(names) == 1:  # then a comma is part of the text
        separator = "\x1f"
    return Header(number, separator, names, None, spelled.index(key) if key and key in spelled else None)


def _header_of_steps(lines: Sequence[str], options: ReadOptions) -> Header:
    """The first line that names the time column, and the id if any does."""
    time, key = (
        canonical(options.time_column or "time"),
        canonical("id" if options.id_column is None else options.id_column),
    )
    found = [
        (number, separator, names, list(map(canonical, names)))
        for number, line in enumerate(lines, 1)
        for separator in SEPARATORS
        if separator in line and time in map(canonical, names := split(line, separator))
    ]
    if not found:
        raise ServingError(
            f"None of its first {HEADER_LINES} lines is a header with the column {time!r}, split by commas, "
            f"semicolons, tabs or bars. It starts {lines[0].strip()[:200]!r}. "
            "Name the columns with --id-column and --time-column."
        )
    # A title may mention the time too, but seldom with the id or among more cells.
    number, separator, names, spelled = max(found, key=lambda f: (key in f[3], sum(map(bool, f[2]))))
    return Header(
        number, separator, names, spelled.index(time), spelled.index(key) if key and key in spelled else None
    )
