"""Reads the numbers of a long table, as people spell them. Unreadable cells become null."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from serving.errors import ServingError
from serving.files.labels import is_text
from serving.files.nested import depth

NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
NUMBER_OR_GAP = r"(?i)^([\d\s.,e+\x{2212}-]*\d|nan|n/?a|null|none|[+-]?inf)$"
GAP = r"(?i)^\s*(|nan|#?n/?a|<na>|null|none)\s*$"
SPACES = "' \u00a0\u202f\u2019"  # these group thousands whatever the decimal mark
# Once one decimal mark leads by this many cells, the rest of the file is not asked.
CLEAR_LEAD = 1000

Cells = tuple[pa.Array, np.ndarray]
"""Some cells of one column, and the numbers of their rows."""


def is_prose(column: pa.Array) -> bool:
    """Whether a column holds words and not one number, as remarks do."""
    return (
        is_text(column.type)
        and bool(pc.any(pc.match_substring_regex(column, r"\pL{2}")).as_py())
        and not pc.any(pc.match_substring_regex(column, NUMBER_OR_GAP)).as_py()
    )


def in_growing_parts(cells: Iterable[Cells]) -> Iterator[Cells]:
    """Yield the first few cells apart, for a search that they will often settle."""
    for index, (column, rows) in enumerate(cells):
        first = 2 * CLEAR_LEAD if index == 0 else len(column)
        yield from (
            (column[part], rows[part]) for part in (slice(first), slice(first, None)) if len(rows[part])
        )


def decimal_mark(cells: Iterable[Cells], comma_likely: bool, place: Callable[[int], str]) -> str:
    """Return "point" or "comma", by the cells of text that can only be read one way, such as 0,25."""
    lead, doubt = 0, None
    for text, rows in in_growing_parts(cells):
        comma_likely = _holds(text, b",") or comma_likely
        if not (_holds(text, b",") or _holds(text, b".")):
            continue
        either = pc.match_substring_regex(text, r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$")
        if doubt is None and (row := pc.index(either, True).as_py()) >= 0:
            doubt = f"{place(rows[row])}: {text[row].as_py()!r}"
        lead += numbers(text, "comma").null_count - numbers(text, "point").null_count
        if abs(lead) >= CLEAR_LEAD:
            break
    if doubt and comma_likely and not lead:
        raise ServingError(
            f"{doubt} could be a fraction or thousands. Say which with --decimal point or comma."
        )
    return "comma" if lead < 0 and comma_likely else "point"


def numbers(column: pa.Array, mark: str, with_gaps: bool = False) -> pa.Array:
    """Return a column as numbers. `with_gaps` has cells that are empty, or say so, read as NaN."""
    if with_gaps and not depth(column.type):
        gaps = pc.match_substring_regex(column, GAP) if is_text(column.type) else column.is_null()
        values = numbers(pc.if_else(gaps, None, column) if is_text(column.type) else column, mark)
        return pc.if_else(gaps.fill_null(True), np.nan, values.cast(pa.float64(), safe=False))
    if pa.types.is_decimal(column.type) or pa.types.is_null(column.type):
        return column.cast(pa.float64())
    if not is_text(column.type):
        return column
    if mark == "point" or not _holds(column, b"."):
        with suppress(pa.ArrowInvalid):
            return (column if mark == "point" else pc.replace_substring(column, ",", ".")).cast(pa.float64())
    point, group = (".", ",") if mark == "point" else (",", ".")
    text = pc.replace_substring(pc.utf8_trim_whitespace(column), "\u2212", "-")
    grouped = pc.match_substring_regex(
        text, rf"^[+-]?[1-9]\d{{0,2}}([{group}{SPACES}]\d{{3}})+([{point}]\d*)?$"
    )
    text = pc.if_else(grouped, pc.replace_substring_regex(text, f"[{group}{SPACES}]", ""), text)
    valid = pc.match_substring_regex(text, NUMBER.replace(r"\.", f"[{point}]"))
    return pc.if_else(valid, pc.replace_substring(text, ",", "."), None).cast(pa.float64())


def characters(text: pa.Array) -> bytes:
    """The cells of a column of text end to end, in which a search is far quicker than cell by cell."""
    _, offsets, data = text.buffers()
    bounds = np.frombuffer(offsets, np.int32 if pa.types.is_string(text.type) else np.int64)
    return data[int(bounds[text.offset]) : int(bounds[text.offset + len(text)])].to_pybytes() if data else b""


def _holds(text: pa.Array, character: bytes) -> bool:
    return character in characters(text)
