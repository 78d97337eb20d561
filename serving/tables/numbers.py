"""Reads numbers as people spell them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from serving.errors import ServingError
from serving.tables.labels import is_text
from serving.tables.table import Cells, Table

NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
NUMBER_OR_GAP = r"(?i)^\s*([\d\s.,e+\x{2212}-]*\d|nan|n/?a|null|none|[+-]?inf)\s*$"
GAP = r"(?i)^\s*(|nan|#?n/?a|<na>|null|none)\s*$"
SPACES = "' \u00a0\u202f\u2019"  # these group thousands whatever the decimal mark
# Once one decimal mark leads by this many cells, the rest of the table is not asked.
CLEAR_LEAD = 1000
_ONE_GROUP = r"^\s*[+\x{2212}-]?[1-9]\d{0,2}[%s]\d{3}\s*$"


class Numbers:
    """The numbers in some columns of a table, which share a decimal mark. The user may have `given` it."""

    def __init__(self, table: Table, names: Sequence[str], given: str | None) -> None:
        self._table, self._given = table, given
        self._texts = [name for name in dict.fromkeys(names) if is_text(table.type_of(name))]

    def read(self, column: pa.Array, rows: np.ndarray, is_whole: bool = False) -> pa.Array:
        """A column as numbers, with null for any other cell. `is_whole` reads text exactly, as int64."""
        if pa.types.is_decimal(column.type) or pa.types.is_null(column.type):
            return column.cast(pa.float64())
        if not is_text(column.type):
            return column
        if (quick := _plain(column, self._mark, pa.int64() if is_whole else pa.float64())) is not None:
            return quick
        if (
            not self._given
            and (doubt := self._doubt((column, rows), _other(self._mark)))
            and not self._is_grouped
        ):
            raise doubt
        text = _normalized(column, self._mark)
        return _whole(text) if is_whole else text.cast(pa.float64())

    @cached_property
    def _mark(self) -> str:
        """The decimal mark, by the cells that can only be read one way, such as 0,25."""
        if self._given:
            return "." if self._given == "point" else ","
        lead, doubt, comma_likely = 0, None, self._table.comma_likely
        for text, rows in in_growing_parts(self._table.cells(self._texts) if self._texts else ()):
            comma_likely = comma_likely or b"," in characters(text)
            if b"," in characters(text) or b"." in characters(text):
                doubt = doubt or self._doubt((text, rows), ".,")
                lead += _normalized(text, ",").null_count - _normalized(text, ".").null_count
                if abs(lead) >= CLEAR_LEAD:
                    break
        if doubt and comma_likely and not lead:
            raise doubt
        return "," if lead < 0 and comma_likely else "."

    @cached_property
    def _is_grouped(self) -> bool:
        """Whether some cell, such as 1,234.5 or 1,234,567, shows that the table groups its thousands."""
        pattern = rf"\d[{_other(self._mark)}]\d{{3}}[.,]\d"
        cells = self._table.cells(self._texts)
        return any(pc.any(pc.match_substring_regex(text, pattern)).as_py() for text, _ in cells)

    def _doubt(self, cells: Cells, marks: str) -> ServingError | None:
        text, rows = cells
        if (row := pc.index(pc.match_substring_regex(text, _ONE_GROUP % marks), True).as_py()) < 0:
            return None
        return ServingError(
            f"{self._table.place(rows[row])}: {text[row].as_py()!r} could be a fraction or thousands. Say "
            "which with --decimal 'point' or 'comma'."
        )


def gaps(column: pa.Array) -> np.ndarray:
    """Which cells of a column of numbers are empty, or say that they are missing."""
    if is_text(column.type):
        return pc.match_substring_regex(column, GAP).fill_null(fill_value=True).to_numpy(zero_copy_only=False)
    return column.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)


def is_prose(column: pa.Array) -> bool:
    """Whether a column holds words and not one number, as remarks and categories do."""
    if not is_text(column.type):
        return False
    written = column.filter(~gaps(column))
    return len(written) > 0 and not pc.any(pc.match_substring_regex(written, NUMBER_OR_GAP)).as_py()


def in_growing_parts(cells: Iterable[Cells]) -> Iterator[Cells]:
    """Yield the first few cells apart, for a search that they will often settle."""
    for index, (column, rows) in enumerate(cells):
        first = 2 * CLEAR_LEAD if index == 0 else len(column)
        yield from (
            (column[part], rows[part]) for part in (slice(first), slice(first, None)) if len(rows[part])
        )


def characters(text: pa.Array) -> bytes:
    """The cells of a column of text end to end, in which a search is far quicker than cell by cell."""
    _, offsets, data = text.buffers()
    bounds = np.frombuffer(offsets, np.int32 if pa.types.is_string(text.type) else np.int64)
    return data[int(bounds[text.offset]) : int(bounds[text.offset + len(text)])].to_pybytes() if data else b""


def _other(mark: str) -> str:
    return "," if mark == "." else "."


def _plain(column: pa.Array, mark: str, kind: pa.DataType) -> pa.Array | None:
    """Arrow converts all the cells or none."""
    if mark == "." or b"." not in characters(column):
        with suppress(pa.ArrowInvalid):
            return (column if mark == "." else pc.replace_substring(column, ",", ".")).cast(kind)
    return None


def _normalized(column: pa.Array, mark: str) -> pa.Array:
    """Each number with a decimal point and no groups, and null for any other cell. True is 1 and False 0."""
    groups = f"[{_other(mark)}{SPACES}]"
    text = pc.replace_substring(pc.utf8_trim_whitespace(column), "\u2212", "-")
    for word, digit in (("true", "1"), ("false", "0")):
        text = pc.if_else(pc.equal(pc.ascii_lower(text), word), pa.scalar(digit, text.type), text)
    grouped = pc.match_substring_regex(text, rf"^[+-]?[1-9]\d{{0,2}}({groups}\d{{3}})+([{mark}]\d*)?$")
    text = pc.if_else(grouped, pc.replace_substring_regex(text, groups, ""), text)
    valid = pc.match_substring_regex(text, NUMBER.replace(r"\.", f"[{mark}]"))
    return pc.if_else(valid, pc.replace_substring(text, ",", "."), None)


def _whole(text: pa.Array) -> pa.Array:
    digits = pc.replace_substring_regex(text, r"\.0*$", "")
    wide = pc.if_else(pc.match_substring_regex(digits, r"^[+-]?\d{1,19}$"), digits, None).cast(
        pa.decimal128(20)
    )
    fits = pc.and_(pc.greater_equal(wide, -(2**63)), pc.less_equal(wide, 2**63 - 1))
    return pc.if_else(fits, wide, None).cast(pa.int64())
