"""Finds the table in a CSV file."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import pyarrow as pa

from serving.errors import ServingError
from serving.files import row_table
from serving.files.csv_rows import CsvRows, Header, parser
from serving.files.opening import open_text
from serving.names import as_names, canonical, split_names
from serving.signature import Layout, Tensor
from serving.tables.options import ReadOptions
from serving.tables.source import Source
from serving.tables.table import Rows, Table

SEPARATORS = ",;\t| "
HEADER_LINES, HEADER_LENGTH = 100, 2**20
# Choosing a format for the times takes a pass of its own. A file up to this size is kept between passes.
KEPT_BYTES = 2**27


def read(path: Path, inputs: Sequence[Tensor], options: ReadOptions, layout: Layout | None) -> Source | Table:
    """Open a table with a row for each step or, for a model that takes one text, for each record."""
    options = options.with_defaults(layout)
    choices = [options.features] if isinstance(options.features, str) else options.features
    chosen = [name for choice in choices for name in split_names(choice.rpartition("=")[2])]
    features = chosen or [name for tensor in inputs for name in tensor.features or [tensor.name]]
    if row_table.suits(inputs, options):
        return row_table.read(open_table(path, options, [*features, "text"], has_time=False), inputs, options)
    return open_table(path, options, features)


def open_table(path: Path, options: ReadOptions, features: Sequence[str], has_time: bool = True) -> Table:
    """Open the table whose header names the most of its ids, its times and the `features`."""
    with open_text(path, options) as text:
        lines = list(islice(iter(lambda: text.readline(HEADER_LENGTH), ""), HEADER_LINES))
    if not any(map(str.strip, lines)):
        raise ServingError("It is empty.")
    file = CsvRows(path, header := _header(lines, options, features, has_time), options)
    size = path.stat().st_size * (10 if path.suffix.lower() == ".gz" else 1)
    kept = list(file.batches()) if size <= KEPT_BYTES else None

    def batches(names: Sequence[str]) -> Iterator[Rows]:
        return file.batches() if kept is None else iter(kept)

    # A column without a name is a trailing separator or a saved row index.
    schema = pa.schema([(name, pa.string()) for name in header.names if name])
    return Table(
        schema,
        batches,
        lambda line: f"{path.name}, line {line}",
        file.rows,
        file.notes,
        header.separator == ";",
    )


def _header(lines: Sequence[str], options: ReadOptions, features: Sequence[str], has_time: bool) -> Header:
    def spellings(given: str | Sequence[str] | None, default: str) -> list[str]:
        names = (
            [default] if given is None else [*as_names(given), *([given] if isinstance(given, str) else [])]
        )
        return [canonical(name) for name in names if name]

    ids, times = (
        spellings(options.id_column, "id"),
        spellings(options.time_column, "time") if has_time else [],
    )
    wanted, given = {*ids, *times, *map(canonical, features)}, as_names(options.columns)
    found = [
        (number, separator, next(parser([line], separator, is_padded=True, strict=False)))
        for number, line in enumerate(lines, 1)
        for separator in SEPARATORS
        if line.strip() and (separator in line or separator == ",")
    ]
    if given:
        fitting = [
            f for f in found if len(f[2]) >= len(given) and not any(map(str.strip, f[2][len(given) :]))
        ]
        if not fitting and given[1:]:
            raise ServingError(f"--columns has {len(given)} names, but it starts {lines[0].strip()[:200]!r}.")
        number, separator, cells = fitting[0] if given[1:] else (1, ",", given)
        names = [*given, *[""] * (len(cells) - len(given))]
    else:
        # A title may mention a column too, but seldom so many, or among more cells. Spaces come last.
        def rank(split: tuple[int, str, list[str]]) -> tuple[bool, int, int]:
            hits = len(wanted & {canonical(cell) for cell in split[2]})
            is_prose = split[1] == " " and (hits < 2 or not has_time)
            return (
                not is_prose and (split[1] != " " or hits > 1),
                hits * 2 - (split[1] == " "),
                sum(map(bool, split[2])),
            )

        number, separator, cells = max(found, key=rank)
        names = [cell.lstrip("\ufeff").strip() for cell in cells]
        if wanted.isdisjoint(map(canonical, names)) and not (options.features or has_time):
            raise ServingError(
                f"None of its first {HEADER_LINES} lines is a header that names {features[0]!r} or an id. "
                f"It starts {lines[0].strip()[:200]!r}. Name the column of text with --features, or if the "
                f"file has no header, name its columns with --columns."
            )
    if len(names) == 1:  # then a comma is part of the text
        separator = "\x1f"
    is_padded = len(names) > 1 and (
        separator == " " or f"{separator} " in lines[number - 1] or f" {separator}" in lines[number - 1]
    )
    spelled = list(map(canonical, names))
    time, key = (
        next((spelled.index(name) for name in each if name in spelled), None) for each in (times, ids)
    )
    return Header(number - 1 if given else number, separator, names, time, key, is_padded)
