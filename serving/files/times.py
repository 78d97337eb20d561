"""Reads a long table's times by one format for the whole column. Nothing is guessed cell by cell."""

import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from serving.errors import ServingError
from serving.files import labels, time_formats
from serving.files.database import Database
from serving.files.numbers import Cells, in_growing_parts, numbers
from serving.files.source import ReadOptions

MAX_LENGTH = 100
_DAY = 86_400 * 10**6
_YEAR_2000 = 10_957 * _DAY
_ISO = [pa.timestamp(unit, zone) for unit in ("ns", "us") for zone in (None, "UTC")]


@dataclass(frozen=True)
class Reading:
    """One way to read a column.

    Attributes:
        name: What --time-format calls it, or else how people do.
        read: From cells to numbers that sort as the times do, with null where a cell does not fit.
        wraps: The turn, of the day, year or century, that this reading takes the times to run over.
    """

    name: str
    read: Callable[[pa.Array], pa.Array]
    wraps: str = ""


class _Fit(NamedTuple):
    """How far a reading gets: the cells that it read, and the row and text of the first that it cannot."""

    reading: Reading
    cells: int
    misfit: tuple[int, str] | None = None


class TimeColumn:
    """Finds the readings of a column.

    Args:
        kind: The column's type.
        cells: Reads the whole column, as often as it is called.
        place: Tells a person where a row is.
        mark: The decimal mark.
        options: The user's format, or order of day and month.
        database: Applies formats.
    """

    def __init__(
        self,
        kind: pa.DataType,
        cells: Callable[[], Iterable[Cells]],
        place: Callable[[int], str],
        mark: str,
        options: ReadOptions,
        database: Database,
    ) -> None:
        self._kind, self._cells, self._place = kind, cells, place
        self._options, self._database = options, database
        self._number = Reading("number", partial(numbers, mark=mark))

    def readings(self) -> list[Reading]:
        """Return every reading that fits all the cells. They must then agree on each sequence's order."""
        given = self._options.time_format
        if not labels.is_text(self._kind):
            if given not in (None, "number") and pa.types.is_integer(self._kind):
                read = self._formatted(given)
                return self._cycles(replace(read, read=lambda cells: read.read(cells.cast(pa.string()))))
            return [
                Reading("number", labels.to_storage) if pa.types.is_temporal(self._kind) else self._number
            ]
        if given and given != "number":
            return self._cycles(self._formatted(given))
        whole = self._fit(Reading("number", partial(_cast, pa.int64())))
        if given:
            return [self._number if whole.misfit else whole.reading]
        if self._example is None:
            return self._without_digits()
        number = self._fit(self._number) if whole.misfit else whole
        if not number.misfit:
            return self._numbers_or_dates(number.reading)
        for kind in _ISO:
            if not (iso := self._fit(Reading("ISO 8601", partial(_cast, kind)))).misfit:
                return [iso.reading]
        names = time_formats.candidates(self._example, self._options.dates)
        fits = [self._fit(self._formatted(name)) for name in names]
        if fitting := [fit.reading for fit in fits if not fit.misfit]:
            return [cycle for reading in fitting for cycle in self._cycles(reading)]
        raise self._no_format(max([number, *fits], key=lambda fit: fit.cells))

    @cached_property
    def _example(self) -> str | None:
        """Of the first cells with digits, the longest of the commonest layout, which has all its parts."""
        for cells, _ in self._parts():
            if len(written := _written(cells).drop_null()):
                layouts = pc.replace_substring_regex(written, r"\d+|\pL+", "0")
                counts = pc.value_counts(layouts).to_pylist()
                usual = max(counts, key=lambda entry: entry["counts"])["values"]
                longest = written.filter(pc.starts_with(layouts, usual)).to_pylist()
                return max(longest, key=len)[:MAX_LENGTH].strip()
        return None

    def _parts(self) -> Iterator[Cells]:
        return in_growing_parts(self._cells())

    def _fit(self, reading: Reading) -> _Fit:
        """A cell without a digit, such as "n/a", is no time in any format. It is its own row's fault."""
        count = 0
        for cells, rows in self._parts():
            if (times := reading.read(cells)).null_count:
                first = pc.index(pc.and_(times.is_null(), _written(cells).is_valid()), True).as_py()
                if first >= 0:
                    return _Fit(
                        reading, count + len(times) - times.null_count, (rows[first], cells[first].as_py())
                    )
            count += len(times) - times.null_count
        return _Fit(reading, count)

    def _without_digits(self) -> list[Reading]:
        for cells, rows in self._parts():
            if (first := pc.index(pc.not_equal(cells, ""), True).as_py()) >= 0:
                raise self._no_format(_Fit(self._number, 0, (rows[first], cells[first].as_py())))
        return [self._number]

    def _numbers_or_dates(self, number: Reading) -> list[Reading]:
        """11.2023 is a number, and a month too."""
        names = [
            name
            for name, pattern in time_formats.LIKE_NUMBERS.items()
            if re.match(pattern, self._example or "")
            and not self._fit(Reading(name, partial(_matching, pattern))).misfit
        ]
        order = {"day-first": "%d.?%m", "month-first": "%m%d"}.get(self._options.dates or "")
        said = [name for name in names if order and re.match(order, name)]
        fits = [self._fit(self._formatted(name)) for name in said or names]
        dates = [cycle for fit in fits if not fit.misfit for cycle in self._cycles(fit.reading)]
        return dates if said and dates else [number, *dates]

    def _formatted(self, name: str) -> Reading:
        forms = [name] if self._options.time_format else time_formats.shortenings(name)
        return Reading(name, partial(_strptime, self._database, forms))

    def _cycles(self, reading: Reading) -> list[Reading]:
        """Times without a century, year or date may run over the turn of one.

        A second reading therefore puts the turn half a cycle later. It counts unless the times lie well clear
        of the usual turn. Two-digit years that lie within fifty years take the reading that keeps them so.
        """
        if re.search("%[YGcx]", reading.name):
            return [reading]
        turn, start, period = "midnight", _YEAR_2000, _DAY
        if "%y" in reading.name:
            turn, start, period = "the turn of a century", -365 * _DAY, 36_525 * _DAY
        elif re.search("%[mbBj]", reading.name):
            turn, period = "New Year", 366 * _DAY
        if self._options.time_format and "%y" not in reading.name:
            return [reading]

        def turned(times: pa.Array) -> pa.Array:
            return pc.if_else(pc.less(times, start + period // 2), pc.add(times, period), times)

        bounds: list[list[Any]] = [[], []]
        for cells, _ in self._parts():
            times = reading.read(cells).drop_null()
            for found, values in zip(bounds, (times, turned(times)), strict=True):
                found += pc.min_max(values).as_py().values() if len(values) else []
        usual, later = (np.ptp(found or [0]) / period for found in bounds)
        other = Reading(reading.name, lambda cells: turned(reading.read(cells)), turn)
        if usual < 1 / 2 or usual <= min(later, 3 / 4):
            return [reading]
        if "%y" in reading.name and later < 1 / 2:
            return [replace(other, wraps="")]
        return [reading] if self._options.time_format else [reading, other]

    def _no_format(self, best: _Fit) -> ServingError:
        row, text = best.misfit or (0, "")
        remedy = "Give it with --time-format, in strptime's codes, such as '%d.%m.%Y %H:%M'."
        if best.cells:
            remedy = (
                f"Others are written as {best.reading.name}. Mend it, or add --time-format "
                f"{shlex.quote(best.reading.name)}, and a row that does not fit spoils its sequence only."
            )
        return ServingError(
            f"No one format fits all the times: {self._place(row)} has {text!r:.60}. {remedy}"
        )


def disagreement(first: Reading, second: Reading, where: str) -> ServingError:
    """The error for two readings that both fit, and that put the steps at `where` in different orders."""
    option = f"--time-format {shlex.quote(first.name)}"
    if first.name == second.name:
        return ServingError(
            f"{where} may lie either side of {second.wraps}, and the order of the steps depends on it. "
            f"Write the times in full or, if none runs over it, add {option}."
        )
    dates = ", or with --dates day-first or month-first" * all("%d" in r.name for r in (first, second))
    return ServingError(
        f"{where} come in one order as {first.name} and in another as {second.name}. "
        f"Say which is meant with {option} or --time-format {shlex.quote(second.name)}{dates}."
    )


def _written(cells: pa.Array) -> pa.Array:
    return _matching(r"\d", cells)


def _matching(pattern: str, cells: pa.Array) -> pa.Array:
    return pc.if_else(pc.match_substring_regex(cells, pattern), cells, None)


def _cast(kind: pa.DataType, cells: pa.Array) -> pa.Array:
    """Arrow converts all the cells or none."""
    for prepare in (lambda text: text, lambda text: pc.utf8_trim_whitespace(_written(text))):
        with suppress(pa.ArrowInvalid):
            return prepare(cells).cast(kind).view(pa.int64())
    return pa.nulls(len(cells), pa.int64())


def _strptime(database: Database, forms: list[str], cells: pa.Array) -> pa.Array:
    """Return microseconds. Arrow's `strptime` has no fractions, and reads 31 February as a day in March."""
    text = "cell"
    if re.search("%[bB]", forms[0]) and not re.search("st|nd|rd|th", forms[0]):
        text = rf"regexp_replace({text}, '{time_formats.ORDINAL}', '\1')"
    if "%f" in forms[0]:
        text = rf"regexp_replace({text}, '([.,]\d{{6}})\d+', '\1')"
    if not re.search("%[YyGcx]", forms[0]):  # a leap year, so that 29 February is a day
        text, forms = f"'2000 ' || {text}", [f"%Y {form}" for form in forms]
    quoted = ", ".join("'" + form.replace("'", "''") + "'" for form in forms)
    # %Y would take the 24 of 1.2.24 for the year 24.
    short = r"time < TIMESTAMP '0100-01-01' AND NOT regexp_matches(cell, '\d{4}')"
    return database.compute(
        cells, f"cell, try_strptime({text}, [{quoted}]) AS time", f"if({short}, NULL, epoch_us(time))"
    )
