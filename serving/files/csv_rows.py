"""Splits the lines under a CSV file's header into cells, and accounts for every line."""

import csv
import functools
import io
import re
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from serving.errors import ServingError
from serving.files.long_table import Rows
from serving.files.numbers import NUMBER_OR_GAP, characters
from serving.files.source import open_bytes
from serving.names import canonical

# The most that one row may hold, and so also how much is parsed at a time.
BLOCK_BYTES = 2**22
_LINE_END = r"\r\n|\r|\n"
_NUMBER_OR_TIME = re.compile(r'(?=\D*\d)[\d\s".,:/eETZ+\u2212-]+')


class Header(NamedTuple):
    """A table's header: its line, its separator, its cells, and which of them are the time and the id."""

    line: int
    separator: str
    names: list[str]
    time: int | None
    id: int | None


def split(line: str, separator: str) -> list[str]:
    """The cells of one line."""
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [cell.lstrip("\ufeff").strip() for cell in cells]


class CsvRows:
    """The rows of data in a file.

    Attributes:
        characters: The length of the file's text.
        notes: What was skipped that a user may want to know of.
    """

    def __init__(self, path: Path, header: Header) -> None:
        self._path, self._header = path, header
        self._canonical = list(map(canonical, header.names))
        self.notes: list[str] = []
        self.characters = self._lines = self._skipped = 0
        self._quoted, text = False, "\n"
        with io.TextIOWrapper(open_bytes(path), encoding="utf-8-sig") as file:
            for text in iter(lambda: file.read(2**20), ""):
                self.characters, self._lines = self.characters + len(text), self._lines + text.count("\n")
                self._quoted = self._quoted or '"' in text
        self._lines += not text.endswith("\n")

    def rows(self) -> int:
        """After a whole pass: the lines, less title, headers, blank lines and the later lines of cells."""
        return self._lines - self._skipped

    def batches(self) -> Iterator[Rows]:
        """Read the file from its start."""
        header = self._header
        skipped, order, at_top = header.line - 1, list(range(len(header.names))), True
        for cells, faults, lines in self._parsed():
            skipped += int(lines[-1] - lines[0]) - len(faults)
            headers = self._find_headers(cells, faults, lines)
            for start, stop in pairwise([0, *headers, len(faults)]):
                if start < stop and start in headers:
                    order, at_top = headers[start], True
                    start, skipped = start + 1, skipped + 1
                part = Rows(
                    {str(k): cells[i][start:stop] for k, i in enumerate(order)},
                    lines[start:stop],
                    faults[start:stop],
                )
                part = _filtered(part, ~_blank(list(part.cells.values())))
                if at_top and len(part.numbers):
                    part, at_top = self._without_units(part), False
                skipped += stop - start - len(part.numbers)
                if len(part.numbers):
                    yield self._named(part)
        self._skipped = skipped

    def _parsed(self) -> Iterator[tuple[list[pa.Array], pa.Array, np.ndarray]]:
        """Yield the rows from the header on: trimmed cells, faults, and first lines with the next one's."""
        header = self._header
        uneven: deque[pyarrow.csv.InvalidRow] = deque()

        def set_aside(row: pyarrow.csv.InvalidRow) -> str:
            uneven.append(row)
            return "skip"

        names = list(map(str, range(len(header.names))))
        line = number = header.line  # Arrow numbers rows, not lines
        try:
            with pyarrow.csv.open_csv(
                open_bytes(self._path),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=BLOCK_BYTES, skip_rows=header.line - 1, column_names=names
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=header.separator,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=set_aside,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            ) as reader:
                end = pa.RecordBatch.from_pylist([], reader.schema)
                for batch in chain(reader, [end]):
                    own: list[pyarrow.csv.InvalidRow] = []  # Arrow may have read further
                    while uneven and uneven[0].number <= number + len(batch) + len(own):
                        own.append(uneven.popleft())
                    *cells, faults = self._with_uneven(batch, own, number)
                    lines = line + np.append(0, np.cumsum(self._heights(cells, faults, line)))
                    line, number = int(lines[-1]), number + len(faults)
                    if len(faults):
                        yield [pc.utf8_trim_whitespace(column) for column in cells], faults, lines
        except pa.ArrowInvalid as error:
            if "straddl" not in str(error):
                raise
            raise ServingError(
                f"The row at line {line} is longer than {BLOCK_BYTES:,} bytes. If a quote opens there and "
                "is never closed, close or remove it."
            ) from None

    def _with_uneven(
        self, batch: pa.RecordBatch, uneven: Sequence[pyarrow.csv.InvalidRow], first: int
    ) -> list[pa.Array]:
        """Put rows with too few or too many cells back in place. Return the columns, then the faults."""
        columns, count = [*batch.columns, pa.nulls(len(batch), pa.string())], batch.num_columns
        if not uneven:
            return columns
        rows = []
        for row in uneven:
            # A row of several lines stays whole, for `_heights` to refuse.
            cells = [row.text] if re.search(_LINE_END, row.text) else split(row.text, self._header.separator)
            fault = f"the row has {len(cells)} cells and the header {count}. Mend or remove it."
            rest = "".join(cells[count:])  # kept, so that such a row does not pass for a blank one
            cells = [*cells, *[""] * count][:count]
            rows.append([*cells[:-1], cells[-1] or rest, fault])
        places = np.array([row.number - first for row in uneven])
        others = np.delete(np.arange(len(batch) + len(rows)), places)
        order = np.argsort(np.append(others, places))
        extras = (pa.array(cells, pa.string()) for cells in zip(*rows, strict=True))
        return [
            pa.concat_arrays([column, extra]).take(order)
            for column, extra in zip(columns, extras, strict=True)
        ]

    def _heights(self, cells: Sequence[pa.Array], faults: pa.Array, line: int) -> np.ndarray:
        """The number of lines of each row. Stop where a stray quote has made one cell of several rows."""
        heights = np.ones(len(faults), np.int64)
        texts = zip(cells, map(characters, cells), strict=True) if self._quoted else ()
        tall = [column for column, text in texts if b"\n" in text or b"\r" in text]
        for column in tall:
            heights += pc.count_substring_regex(column, _LINE_END).to_numpy()
        for row in np.flatnonzero(heights > 1).tolist():
            if faults[row].is_valid or any(self._holds_rows(column[row].as_py()) for column in tall):
                first = line + int(heights[:row].sum())
                raise ServingError(
                    f"A quote opens at line {first} and swallows the rows up to line "
                    f'{min(first + heights[row] - 1, self._lines)}. Close it, or write a lone quote as """".'
                )
        # A quote left open in the last row takes in the file's last line end.
        heights[-1:] = np.minimum(heights[-1:], max(1, self._lines + 1 - line - int(heights[:-1].sum())))
        return heights

    def _holds_rows(self, text: str) -> bool:
        """Whether a cell has as many separators as a row, and numbers between them, as remarks do not."""
        separator, count = self._header.separator, len(self._header.names)
        if not re.search(_LINE_END, text) or text.count(separator) < count - 1:
            return False
        if self._header.time is None:  # the cells are prose, so every later line must begin as a row does
            later = re.split(_LINE_END, text)[1:]
            return count > 1 and all(re.match(rf"\S*\d\S*?{re.escape(separator)}", line) for line in later)
        pieces = re.split(rf"{_LINE_END}|{re.escape(separator)}", text)
        return sum(bool(_NUMBER_OR_TIME.fullmatch(piece)) for piece in pieces) >= min(2, count - 2)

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
            if len(set(names) & set(self._canonical) - {""}) < 2 and lines[row] != header.line:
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
            for index, cell in enumerate(cells)
            if cell and index not in (header.time, header.id) and header.names[index]
        ]
        if (
            header.time is None
            or not others
            or re.search(r"\d", cells[header.time])
            or pc.any(pc.match_substring_regex(others, NUMBER_OR_GAP)).as_py()
        ):
            return rows
        if (
            header.id is not None
            and cells[header.id]
            and pc.index(rows.cells[str(header.id)][1:], cells[header.id]).as_py() >= 0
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


def _blank(cells: Sequence[pa.Array]) -> np.ndarray:
    def narrow(blank: np.ndarray, column: pa.Array) -> np.ndarray:
        return blank & (pc.binary_length(column).to_numpy() == 0) if blank.any() else blank

    return functools.reduce(narrow, cells, np.ones(len(cells[0]), bool))


def _filtered(rows: Rows, kept: np.ndarray) -> Rows:
    if kept.all():
        return rows
    cells = {name: column.filter(kept) for name, column in rows.cells.items()}
    return Rows(cells, rows.numbers[kept], rows.faults and rows.faults.filter(kept))
