"""Finds the long table in a CSV file."""

import io
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import pyarrow as pa

from serving.errors import ServingError
from serving.files import long_table
from serving.files.csv_rows import CsvRows, Header, split
from serving.files.long_table import Rows
from serving.files.source import ReadOptions, Source, open_bytes
from serving.names import canonical
from serving.signature import Tensor

SEPARATORS = ",;\t|"
HEADER_LINES, HEADER_LENGTH = 100, 2**20
# Choosing a format for the times takes a pass of its own. A file up to this size is kept between passes.
KEPT_BYTES = 2**27


def read(path: Path, inputs: Sequence[Tensor], options: ReadOptions, scratch: Path) -> Source:
    """Open a long table. Its header is the first line that names the time column, and the id if any does."""
    header = _find_header(path, options)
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
    return long_table.read(table, inputs, options, scratch)


def _find_header(path: Path, options: ReadOptions) -> Header:
    with io.TextIOWrapper(open_bytes(path), encoding="utf-8-sig") as file:
        lines = list(islice(iter(lambda: file.readline(HEADER_LENGTH), ""), HEADER_LINES))
    if not lines:
        raise ServingError("It is empty.")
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
