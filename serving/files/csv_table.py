"""Finds the table in a CSV file and reads its cells as text."""

import csv
import functools
import io
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from serving.errors import ServingError
from serving.files import long_table
from serving.files.source import Item, ReadOptions, Source, fold
from serving.signature import Tensor

SEPARATORS = ",;\t|"
HEADER_LINES, HEADER_LENGTH = 100, 2**20


def read(path: Path, inputs: Sequence[Tensor], options: ReadOptions) -> Source:
    """Open a long table. Its header is the first line that names the id and time columns."""
    keys = [fold(options.id_column or "id"), fold(options.time_column or "time")]
    header_line, separator, names = _find_header(path, keys)
    id_index = [fold(name) for name in names].index(keys[0])
    uneven: list[pyarrow.csv.InvalidRow] = []

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        uneven.append(row)
        return "skip"

    columns = [str(index) for index in range(len(names))]
    table = pyarrow.csv.read_csv(
        path,
        pyarrow.csv.ReadOptions(use_threads=False, skip_rows=header_line - 1, column_names=columns),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(columns, pa.string())),
    )
    lines = np.arange(table.num_rows + len(uneven)) + header_line
    lines = np.setdiff1d(lines, [row.number for row in uneven], assume_unique=True)
    cells = [pc.utf8_trim_whitespace(column) for column in table.columns]
    blank = functools.reduce(pc.and_, [pc.equal(column, "") for column in cells])
    header = functools.reduce(
        pc.and_, [pc.equal(column, column[0]) for column in cells]
    )  # joined files repeat it
    kept = pc.invert(pc.or_(blank, header))
    lines = lines[kept.to_numpy()]
    table = pa.table(cells, names).filter(kept)
    used = [i for i, name in enumerate(names) if name]  # not a trailing separator or a saved row index

    broken = []
    for row in uneven:
        if any(fields := _split(row.text, separator)):
            fault = f"the row has {len(fields)} cells and the header {len(names)}. Mend or remove it."
            key = fields[id_index] if id_index < len(fields) else None
            broken.append(Item(key, f"{path.name}, line {row.number}", fault=fault))
    return long_table.read(
        table.select(used),
        lambda row: f"{path.name}, line {lines[row]}",
        inputs,
        options,
        broken=broken,
        comma_likely=separator == ";",
    )


def _split(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _find_header(path: Path, keys: Sequence[str]) -> tuple[int, str, list[str]]:
    with io.TextIOWrapper(pa.input_stream(path), encoding="utf-8-sig") as file:
        lines = list(islice(iter(lambda: file.readline(HEADER_LENGTH), ""), HEADER_LINES))
    if not lines:
        raise ServingError("It is empty.")
    for number, line in enumerate(lines, 1):
        for separator in SEPARATORS:
            names = _split(line, separator) if separator in line else []
            if set(keys) <= set(map(fold, names)):
                return number, separator, names
    raise ServingError(
        f"None of its first {HEADER_LINES} lines is a header with the columns {keys[0]!r} and {keys[1]!r}, "
        f"split by commas, semicolons, tabs or bars. It starts {lines[0].strip()[:200]!r}. "
        "Name the columns with --id-column and --time-column."
    )
