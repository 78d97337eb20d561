"""Splits the lines under a CSV file's header into cells, and accounts for every line."""

import csv
import functools
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from serving.errors import ServingError
from serving.files.opening import open_text
from serving.names import canonical
from serving.tables.numbers import NUMBER_OR_GAP, characters
from serving.tables.options import ReadOptions
from serving.tables.table import Rows

# The most characters that one line or cell may hold, and so also how many are parsed at a time.
BLOCK = 2**22
csv.field_size_limit(max(BLOCK, csv.field_size_limit()))


class Header(NamedTuple):
    """A table's header.

    Attributes:
        line: Its number, or 0 if the user gave the names.
        time, id: The positions of the first time column and the first id column.
        is_padded: Whether it has spaces around its cells. Only then are those of other cells dropped.
    """

    line: int
    separator: str
    names: list[str]
    time: int | None
    id: int | None
    is_padded: bool


class _Parsed(NamedTuple):
    """Rows with any faults. `lines` has each one's first line, and then the line after the last."""

    cells: list[pa.Array]
    faults: pa.Array
    lines: np.ndarray


class CsvRows:
    """The rows of data in a file.

    Attributes:
        notes: What was made of it that a user may want to know of.
    """

    def __init__(self, path: Path, header: Header, options: ReadOptions) -> None:
        self._path, self._header, self._options = path, header, options
        self._canonical, self._rows = list(map(canonical, header.names)), 0
        self.notes: list[str] = []

    def rows(self) -> int:
        """After a whole pass: the rows, less headers, units and blank ones."""
        return self._rows

    def batches(self) -> Iterator[Rows]:
        """Read the file from its start."""
        order, at_top, count = list(range(len(self._header.names))), True, 0
        for cells, faults, lines in self._parsed():
            cells = [pc.utf8_trim_whitespace(c) for c in cells] if self._header.is_padded else cells
            headers = self._find_headers(cells, faults, lines)
            for start, stop in pairwise([0, *headers, len(faults)]):
                if start < stop and start in headers:
                    order, at_top, start = headers[start], True, start + 1
                ordered = {str(k): cells[i][start:stop] for k, i in enumerate(order)}
                part = Rows(ordered, lines[start:stop], faults[start:stop])
                if len(order) > 1:  # with one column, a blank line is an empty cell
                    part = _filtered(part, ~_blank(list(ordered.values())))
                if at_top and len(part.numbers):
                    part, at_top = self._without_units(part), False
                count += len(part.numbers)
                if len(part.numbers):
                    yield self._named(part)
        self._rows = count

    def _parsed(self) -> Iterator[_Parsed]:
        line = self._header.line + 1
        with open_text(self._path, self._options) as file:
            more = iter(lambda: file.readline(BLOCK), "")
            list(islice(more, line - 1))
            while text := file.read(BLOCK):
                text += (rest := next(more, ""))
                if len(rest) == BLOCK:
                    raise ServingError(f"A line after line {line} is longer than {BLOCK:,} characters.")
                if not rest and text.endswith(("\n\n", "\n\r\n")):
                    text = text.rstrip("\r\n")
                parsed = self._plain_rows(text, line) or self._any_rows(text, more, line)
                line = int(parsed.lines[-1])
                yield parsed

    def _plain_rows(self, text: str, line: int) -> _Parsed | None:
        """Arrow is much quicker, and agrees with the strict parser where each line is one regular row."""
        separator, names = self._header.separator, list(map(str, range(len(self._header.names))))
        cell = rf'(?:"(?:[^"\r\n]|"")*"|[^"{separator}\r\n]*)'
        if separator == " " or (
            '"' in text
            and not pc.match_substring_regex(text, rf"\A(?:{cell}[{separator}\r\n])*{cell}\z").as_py()
        ):
            return None
        with suppress(pa.ArrowInvalid):
            table = pyarrow.csv.read_csv(
                pa.py_buffer(content := text.encode()),
                pyarrow.csv.ReadOptions(use_threads=False, block_size=len(content) + 1, column_names=names),
                pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
            )
            cells = [column.combine_chunks() for column in table.columns]
            return _Parsed(cells, pa.nulls(len(table), pa.string()), line + np.arange(len(table) + 1))
        return None

    def _any_rows(self, text: str, more: Iterable[str], line: int) -> _Parsed:
        """Parse a text's lines, and as many `more` as its last row needs."""
        physical_lines, width = io.StringIO(text, newline="").readlines(), len(self._header.names)
        reader = parser(chain(physical_lines, more), self._header.separator, self._header.is_padded)
        rows, faults, lines = [], [], [line]
        try:
            while reader.line_num < len(physical_lines):
                row, fault = next(reader), None
                lines.append(line + reader.line_num)
                if lines[-1] - lines[-2] > 1:
                    self._check_tall(row, lines[-2], lines[-1] - 1)
                if any(map(str.strip, row[width:])) or (
                    len(row) < width and any(self._header.names[len(row) :])
                ):
                    fault = f"the row has {len(row)} cells and the header {width}. Mend or remove it."
                    row[width - 1 :] = ["".join(row[width - 1 :])]  # so that it does not pass for a blank one
                rows.append(row if len(row) == width else [*row, *[""] * width][:width])
                faults.append(fault)
        except csv.Error as error:
            raise _stray_quote(lines[-1], f"is not closed where its cell ends ({error})") from None
        cells = [pa.array(column, pa.string()) for column in zip(*rows, strict=True)]
        return _Parsed(cells, pa.array(faults, pa.string()), np.array(lines))

    def _check_tall(self, row: list[str], first: int, last: int) -> None:
        """Two stray quotes can make valid CSV. Stop if a row of several lines is uneven or holds rows."""
        separator, between = self._header.separator, len(self._header.names) - 1
        counts = [part.count(separator) for part in re.split(r"\r\n|\r|\n", separator.join(row))]
        if len(row) != between + 1 or (set(counts) == {between} and sum(counts) - between > 4):
            raise _stray_quote(first, f"swallows the rows up to line {last}")
        if not any("span" in note for note in self.notes):
            self.notes.append(f"Some quoted cells span several lines, first from line {first} to {last}.")

    def _find_headers(
        self, cells: Sequence[pa.Array], faults: pa.Array, lines: np.ndarray
    ) -> dict[int, list[int]]:
        """Joined files repeat the header. Return each one's row, and where it has the first one's columns."""
        header = self._header
        rows: set[int] = set()
        marks = [header.names[i] for i in (header.time, header.id) if i is not None]
        keys = [re.split(r"[\s_]+", name) for name in marks or filter(None, header.names)]
        spellings = "|".join(r"[\s_]+".join(map(re.escape, words)) for words in keys)
        words = [max(words, key=len).encode().lower() for words in keys]
        for column in cells:
            text = characters(column).lower()
            if any(word[:1] in text and word in text for word in words):  # one byte is far quicker to seek
                matches = pc.match_substring_regex(column, f'(?i)^\ufeff?"?({spellings})"?$')
                rows.update(np.flatnonzero(matches).tolist())
        found = {}
        for row in sorted(rows):
            names = [canonical(column[row].as_py().strip('\ufeff"')) for column in cells]
            if len(set(names) & set(self._canonical) - {""}) < 2:
                continue
            if faults[row].is_valid or sorted(names) != sorted(self._canonical):
                raise ServingError(
                    f"Line {lines[row]} is a second header, whose columns are not those of the first, "
                    f"{header.names}. Give the joined files the same columns, or run them one by one."
                )
            same = names == self._canonical
            found[row] = list(range(len(names))) if same else [names.index(name) for name in self._canonical]
        return found

    def _without_units(self, rows: Rows) -> Rows:
        """Drop a first row that has words such as m/s, no number, no time, and no sequence's id."""
        header, cells = self._header, [column[0].as_py() for column in rows.cells.values()]
        others = [
            cell
            for i, cell in enumerate(cells)
            if cell and i not in (header.time, header.id) and header.names[i]
        ]
        if header.time is None or not others or re.search(r"\d", cells[header.time]):
            return rows
        key = "" if header.id is None else cells[header.id]
        if pc.any(pc.match_substring_regex(others, NUMBER_OR_GAP)).as_py() or (
            key and pc.index(rows.cells[str(header.id)][1:], key).as_py() >= 0
        ):
            return rows
        if (note := f"Line {rows.numbers[0]} was taken for a row of units.") not in self.notes:
            self.notes.append(note)
        return _filtered(rows, np.arange(len(rows.numbers)) > 0)

    def _named(self, rows: Rows) -> Rows:
        """Name the columns. Of a row with the wrong number of cells, only the id is trusted."""
        faults = (
            rows.faults if rows.faults is not None and rows.faults.null_count < len(rows.faults) else None
        )
        cells = {
            name: column
            if faults is None or index == self._header.id
            else pc.if_else(faults.is_null(), column, None)
            for index, (name, column) in enumerate(zip(self._header.names, rows.cells.values(), strict=True))
        }
        return Rows(cells, rows.numbers, faults)


def parser(lines: Iterable[str], separator: str, is_padded: bool, strict: bool = True) -> Any:
    """The standard library's parser, for lines whose cells may have spaces around them."""
    if is_padded:
        lines = (
            re.sub(rf'" +(?=[{separator}\r\n])', '"', line) if separator != " " else line.strip()
            for line in lines
        )
    return csv.reader(lines, delimiter=separator, skipinitialspace=is_padded, strict=strict)


def _stray_quote(line: int, fault: str) -> ServingError:
    return ServingError(
        f"A quote opens at line {line} and {fault}. Put a cell that has a quote of its own in quotes, and "
        "double that quote. Or save the table as Parquet."
    )


def _blank(cells: Sequence[pa.Array]) -> np.ndarray:
    def narrow(blank: np.ndarray, column: pa.Array) -> np.ndarray:
        if not blank.any():
            return blank
        return blank & (
            (pc.binary_length(column).to_numpy() == 0)
            | pc.ascii_is_space(column).to_numpy(zero_copy_only=False)
        )

    return functools.reduce(narrow, cells, np.ones(len(cells[0]), bool))


def _filtered(rows: Rows, kept: np.ndarray) -> Rows:
    if kept.all():
        return rows
    cells = {name: column.filter(kept) for name, column in rows.cells.items()}
    return Rows(cells, rows.numbers[kept], rows.faults and rows.faults.filter(kept))
