"""Reads the numbers and times of a long table, as people spell them. Unreadable cells become null."""

import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser

from serving.errors import ServingError

NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
SPACES = "' \u00a0\u202f\u2019"  # these group thousands whatever the decimal mark
DAY_AND_MONTH = re.compile(r"(\d{1,2})[./-](\d{1,2})[./-]\d{2}")


def is_text(column: pa.Array) -> bool:
    """Whether a column holds strings."""
    return column.type in (pa.string(), pa.large_string())


def is_prose(column: pa.Array) -> bool:
    """Whether a column holds words and not one number, as remarks do."""
    return (
        is_text(column)
        and bool(pc.any(pc.match_substring_regex(column, r"\pL{2}")).as_py())
        and not pc.any(pc.match_substring_regex(column, r"(?i)^([\d\s.,e+-]*\d|nan|n/?a|null)$")).as_py()
    )


def decimal_mark(columns: Sequence[pa.Array], comma_likely: bool, place: Callable[[int], str]) -> str:
    """Return "point" or "comma", by the cells that can only be read one way, such as 0,25."""
    texts = [column for column in columns if is_text(column)]
    if not comma_likely and not any(pc.any(pc.match_substring(text, ",")).as_py() for text in texts):
        return "point"
    votes, doubt = {"point": 0, "comma": 0}, None
    for text in texts:
        either = pc.match_substring_regex(text, r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$")
        if doubt is None and (row := pc.index(either, True).as_py()) >= 0:
            doubt = f"{place(row)}: {text[row].as_py()!r}"
        point, comma = (pc.is_valid(numbers(text, mark)) for mark in votes)
        votes["point"] += pc.sum(pc.and_not(point, comma)).as_py() or 0
        votes["comma"] += pc.sum(pc.and_not(comma, point)).as_py() or 0
    if doubt and votes["point"] == votes["comma"]:
        raise ServingError(
            f"{doubt} could be a fraction or thousands. Say which with --decimal point or comma."
        )
    return "comma" if votes["comma"] > votes["point"] else "point"


def numbers(column: pa.Array, mark: str) -> pa.Array:
    """Return a column as numbers."""
    if pa.types.is_decimal(column.type) or pa.types.is_null(column.type):
        return column.cast(pa.float64())
    if not is_text(column):
        return column
    if mark == "point":
        with suppress(pa.ArrowInvalid):
            return column.cast(pa.float64())
    point, group = (".", ",") if mark == "point" else (",", ".")
    text = pc.replace_substring(pc.utf8_trim_whitespace(column), "\u2212", "-")
    grouped = pc.match_substring_regex(
        text, rf"^[+-]?[1-9]\d{{0,2}}([{group}{SPACES}]\d{{3}})+([{point}]\d*)?$"
    )
    text = pc.if_else(grouped, pc.replace_substring_regex(text, f"[{group}{SPACES}]", ""), text)
    valid = pc.match_substring_regex(text, NUMBER.replace(r"\.", f"[{point}]"))
    return pc.if_else(valid, pc.replace_substring(text, ",", "."), None).cast(pa.float64())


def times(column: pa.Array, mark: str, dates: str | None, place: Callable[[int], str]) -> pa.Array:
    """Return numbers that sort as the column's times do."""
    if pa.types.is_temporal(column.type):
        return column.view(pa.int64() if column.type.bit_width == 64 else pa.int32())
    if not is_text(column):
        return numbers(column, mark)
    for kind in (pa.int64(), pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
        with suppress(pa.ArrowInvalid):
            return column.cast(kind).cast(pa.int64())
    if (plain := numbers(column, mark)).null_count * 2 <= len(column):
        return plain
    encoded = column.dictionary_encode()
    spellings = encoded.dictionary.to_pylist()
    return pa.array(_dates(spellings, dates, lambda text: place(pc.index(column, text).as_py()))).take(
        encoded.indices
    )


def _dates(spellings: list[str], order: str | None, place: Callable[[str], str]) -> list[int | None]:
    """Return microseconds for each spelling. 01/02/2024 follows `order`, or else the file's other dates."""
    pairs = {text: (int(m[1]), int(m[2])) for text in spellings if (m := DAY_AND_MONTH.match(text))}
    day_first = next((text for text, (first, _) in pairs.items() if first > 12), None)
    month_first = next((text for text, (_, second) in pairs.items() if second > 12), None)
    if order is None and day_first and month_first:
        raise ServingError(
            f"{place(day_first)} has {day_first!r} and {place(month_first)} has {month_first!r}: "
            "day and month change places. Write the dates one way, such as 2024-01-31."
        )

    def read(days_lead: bool) -> list[int | None]:
        impossible = {text for text, pair in pairs.items() if pair[days_lead] > 12}
        moments = [None if t in impossible else _moment(t, days_lead and t in pairs) for t in spellings]
        if len(zones := {m.tzinfo is None: t for m, t in zip(moments, spellings, strict=True) if m}) > 1:
            raise ServingError(
                f"{place(zones[True])}: {zones[True]!r} has no time zone and others do. Add it."
            )
        start = datetime(1970, 1, 1, tzinfo=UTC if False in zones else None)
        return [
            None if moment is None else (moment - start) // timedelta(microseconds=1) for moment in moments
        ]

    chosen = read(order == "day-first" if order else day_first is not None)
    if pairs and not (order or day_first or month_first) and _ranks(chosen) != _ranks(read(True)):
        example = next(text for text, (first, second) in pairs.items() if first != second)
        raise ServingError(
            f"{place(example)}: {example!r} could have the day or the month first, and the order of the "
            "steps depends on it. Say which with --dates day-first or month-first."
        )
    return chosen


def _moment(text: str, day_first: bool) -> datetime | None:
    if len(text) > 64 or len(re.findall(r"\d+|[^\W\d]{3,}", text)) < 2 or re.match(NUMBER, text):
        return None  # dateutil would make a date of "5" or "May"
    with warnings.catch_warnings(action="error"), suppress(ValueError, OverflowError, Warning):
        return parser.parse(text, default=datetime(2000, 1, 1), dayfirst=day_first)
    return None


def _ranks(moments: list[int | None]) -> list[int]:
    return np.unique([moment or 0 for moment in moments], return_inverse=True)[1].tolist()
