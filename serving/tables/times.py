"""Reads a long table's times by one format for the whole column, and knows whether they are certain."""

import datetime
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import replace
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from serving.errors import ServingError
from serving.signature import Spacing
from serving.tables import labels, time_formats
from serving.tables.database import Database
from serving.tables.numbers import Numbers, in_growing_parts
from serving.tables.options import ReadOptions
from serving.tables.table import Cells, Table

MAX_LENGTH = 100
NUMBER, ISO, TYPED = "number", "ISO 8601", "a date or time"
_ISO_TYPES = [pa.timestamp(unit, zone) for unit in ("us", "ns") for zone in (None, "UTC")]


@dataclass(frozen=True)
class Reading:
    """One way to read the times.

    Attributes:
        name: What --time-format calls it, or else how people do.
        kind: int64, float64 or a timestamp type. The times themselves are always numbers.
        read: From cells and their rows to times, with null where a cell does not fit.
        is_certain: Whether rows may be reordered by it. Any other reading can only confirm their order.
    """

    name: str
    kind: pa.DataType
    read: Callable[[pa.Array, np.ndarray], pa.Array]
    is_certain: bool = False


class _Fit(NamedTuple):
    """How far a reading gets: the cells that it read, and the row and text of the first that it cannot."""

    reading: Reading
    cells: int
    misfit: tuple[int, str] | None = None


class TimeColumn:
    """The time of a table, which may span several columns. With none, it is each row's position.

    `known_format` is the one that training found. It holds if it fits every cell.
    """

    def __init__(
        self,
        table: Table,
        names: Sequence[str],
        numbers: Numbers,
        options: ReadOptions,
        known_format: str | None,
        database: Database,
    ) -> None:
        self.names, self._table, self._options, self._database = names, table, options, database
        self._known_format, self._number = known_format, Reading(NUMBER, pa.float64(), numbers.read)
        self.field = labels.field_of(table.schema, names) if names else pa.field("time", pa.int64())

    def joined(self, cells: Mapping[str, pa.Array]) -> pa.Array:
        """The cells of the one column, or those of several with a space between them."""
        first, *others = (cells[name] for name in self.names)
        if not others:
            return first
        if pa.types.is_timestamp(first.type):
            first = first.cast(pa.date32())
        texts = [column.cast(pa.string()) for column in (first, *others)]
        texts = [pc.if_else(pc.equal(text, ""), None, text) for text in texts]
        return pc.binary_join_element_wise(*texts, " ")

    @cached_property
    def readings(self) -> list[Reading]:
        """Every reading that fits all the cells. They must then agree on each sequence's order."""
        given, kind = self._options.time_format, self.field.type
        if not self.names:
            return [Reading(NUMBER, kind, lambda cells, _: cells, is_certain=True)]
        if pa.types.is_temporal(kind):
            return [_typed(kind, is_vouched_for=bool(given))]
        if given:
            return [self._given(given)]
        if self._known_format and not self._fit(known := self._given(self._known_format)).misfit:
            return [known]
        if self._example is None:
            return self._without_digits()
        number = self._numbers()
        for iso in _ISO_TYPES if number.misfit and len(self.names) == 1 else ():
            if not (fit := self._fit(Reading(ISO, iso, partial(_cast, iso), is_certain=True))).misfit:
                return [fit.reading]
        names = time_formats.candidates(
            self._example, self._options.dates, self.names, is_number=not number.misfit
        )
        fits = [self._fit(self._formatted(name)) for name in names]
        if fitting := [fit.reading for fit in fits if not fit.misfit]:
            is_said = bool(self._options.dates) and len(fitting) == 1 and "%y" in fitting[0].name
            is_certain = is_said or all(time_formats.is_whole_date(reading.name) for reading in fitting)
            return [replace(reading, is_certain=is_certain) for reading in fitting]
        if number.misfit:
            raise self._no_format(max([number, *fits], key=lambda fit: fit.cells))
        return self._numbers_or_dates(number.reading)

    def _numbers_or_dates(self, number: Reading) -> list[Reading]:
        """11.2023 is a number, and a month too."""
        names = [
            name
            for name, pattern in time_formats.LIKE_NUMBERS.items()
            if re.match(pattern, self._example or "")
            and all(
                pc.all(pc.match_substring_regex(_written(c), pattern), min_count=0).as_py()
                for c, _ in self._parts()
            )
        ]
        order = {"day-first": "%d.?%m", "month-first": "%m%d"}.get(self._options.dates or "")
        if said := [name for name in names if order and re.match(order, name)]:
            return [self._given(said[0])]
        return [number, *map(self._formatted, names)]

    @cached_property
    def kind(self) -> pa.DataType:
        """That of the first reading. Text that has one offset throughout has its days in that zone."""
        kind = self.readings[0].kind
        return pa.timestamp(kind.unit, *self._offsets) if len(self._offsets) == 1 else kind

    @cached_property
    def _offsets(self) -> set[str]:
        """The offsets from UTC that the times are written with, each as +09:00."""
        reading, found = self.readings[0], set()
        has_offsets = "%z" in reading.name or (reading.name == ISO and reading.kind.tz)
        for cells, _ in self._parts() if has_offsets else ():
            endings = pc.utf8_slice_codeunits(pc.utf8_trim_whitespace(cells), -6).unique().drop_null()
            offsets = (re.search(r"Z$|([+-]\d\d):?(\d\d)?$", ending) for ending in endings.to_pylist())
            found |= {f"{offset[1] or '+00'}:{offset[2] or '00'}" for offset in offsets if offset}
        return found

    def doubt_of_steps(self, times: np.ndarray, spacing: Spacing | None) -> str:
        """Why these times, though they give an order, do not show which one comes next. Or else ""."""
        name, count = self.readings[0].name, "To count the rows as steps, add --time-column ''."
        if len(self._offsets) > 1 and spacing and spacing.unit != "second":
            return (
                "are days or months apart, but the offsets from UTC change, and no zone says when. Write the "
                "times without offsets, or use Parquet or a DataFrame, which keep the zone."
            )
        if self._options.time_format or self._known_format == name:
            return ""
        if time_formats.may_count_other_periods(name):
            return f"may not be months. If they are, add --time-format {name!r}. {count}"
        if name == "%Y%m":
            is_unclear = np.ptp(times.view("M8[us]").astype("M8[Y]").view(int)) == 0
        else:
            is_unclear = name == NUMBER and times.min() > 190_000 and times.max() < 210_000
            is_unclear = is_unclear and np.isin(times % 100, np.arange(1, 54)).all()
        choices = "--time-format '%Y%m' for months, --time-format '%G%V' for weeks or --time-format 'number'"
        return f"could be of a calendar or of a count. Add {choices}." if is_unclear else ""

    def write(self, times: np.ndarray, unknown: np.ndarray) -> pa.Array:
        """Times as the table writes its own, with null where they are `unknown`."""
        reading, values = self.readings[0], pa.array(times, mask=unknown)
        if reading.name == TYPED and not pa.types.is_timestamp(reading.kind):
            return labels.from_storage(values.cast(f"int{self.field.type.bit_width}"), self.field.type)
        if reading.name in (TYPED, NUMBER):
            return values.view(reading.kind).cast(self.field.type)
        form = reading.name if reading.name != ISO else time_formats.iso_format(self._example or "")
        moments = pc.local_timestamp(values.view(self.kind)).cast(pa.timestamp("us"), safe=False)
        form = form.replace("%z", min(self._offsets) if len(self._offsets) == 1 else "+00:00")
        written = f"strftime(cell, {_quoted(form.replace('%q', '%%q'))})"
        written = f"replace({written}, '%q', quarter(cell)::VARCHAR)" if "%q" in form else written
        text = self._database.compute(moments, written)
        if len(self.names) == 1:
            return text.cast(self.field.type)
        parts = pc.split_pattern(text, " ", max_splits=len(self.names) - 1)
        columns = []
        for index, name in enumerate(self.names):
            part = pc.list_element(parts, index)
            if name in self._unpadded:
                part = pc.replace_substring_regex(part, r"^0(\d)$", r"\1")
            columns.append(_as_typed(part, self._table.type_of(name)))
        return labels.pack(columns, self.field)

    @cached_property
    def _unpadded(self) -> set[str]:
        """The columns of text in which no number has a leading zero."""
        return {
            name
            for name, cells in self._table.first_cells(self.names).items()
            if labels.is_text(cells.type)
            and not pc.any(pc.match_substring_regex(cells, r"^\s*0\d+\s*$")).as_py()
        }

    def parse(self, time: Any) -> Any:
        """One time that a user gives, as a number like the table's."""
        reading = self.readings[0]
        cells, rows = pa.array([str(time)]), np.zeros(1, int)
        if not pa.types.is_timestamp(reading.kind):
            if isinstance(time, int | float | np.number):
                return time
            raise ServingError(f"The table's times are numbers, so give one instead of {time!r}.")
        if "%" in reading.name and (found := reading.read(cells, rows)[0]).is_valid:
            return found.as_py()
        with suppress(ValueError):
            moment = pa.scalar(datetime.datetime.fromisoformat(str(time)))
            if self.kind.tz and not moment.type.tz:
                moment = pc.assume_timezone(moment, self.kind.tz)
            if len(self._offsets) < 2 or datetime.datetime.fromisoformat(str(time)).tzinfo:
                return moment.cast(self.kind, safe=False).value
        if len(self._offsets) > 1:
            raise ServingError(
                f"The table's times have several offsets from UTC, so give one with its own, as in "
                f"'2024-01-31 00:00{min(self._offsets)}', instead of {time!r}."
            )
        raise ServingError(f"{time!r} is no time. Give a datetime, or text such as '2024-01-31'.")

    def doubt(self, where: str) -> ServingError:
        """The error for rows that are out of order by an uncertain reading."""
        name = NUMBER if self.readings[0].name == TYPED else self.readings[0].name
        whole = time_formats.spanning_columns(self._table.schema.names)
        remedy = f"If the time spans several columns, add --time-column {whole!r}. " if whole else ""
        return ServingError(
            f"{where} are out of order, and such times do not show the true order for certain. {remedy}To "
            f"sort the rows by them, add --time-format {name!r}, or the format that is meant. If the rows "
            f"are in order as they are, add --time-column ''."
        )

    def disagreement(self, where: str, rival: Reading) -> ServingError:
        """The error for a second reading that fits too, and that matters."""
        first, second = self.readings[0].name, rival.name
        dates = ", or with --dates 'day-first' or 'month-first'" if "%d" in first and "%d" in second else ""
        return ServingError(
            f"{where} mean one thing as {first} and another as {second}. Say which is meant with "
            f"--time-format {first!r} or --time-format {second!r}{dates}."
        )

    def _parts(self) -> Iterator[Cells]:
        return in_growing_parts((self.joined(r.cells), r.numbers) for r in self._table.batches(self.names))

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

    def _fit(self, reading: Reading) -> _Fit:
        """A cell without a digit, such as "n/a", is no time in any format. It is its own row's fault."""
        count = 0
        for cells, rows in self._parts():
            times = reading.read(cells, rows)
            count += len(times) - times.null_count
            if times.null_count:
                first = pc.index(pc.and_(times.is_null(), _written(cells).is_valid()), True).as_py()
                if first >= 0:
                    return _Fit(reading, count, (rows[first], cells[first].as_py()))
        return _Fit(reading, count)

    def _numbers(self) -> _Fit:
        """Whole numbers are read exactly."""
        if pa.types.is_floating(self.field.type) or pa.types.is_decimal(self.field.type):
            return _Fit(self._number, 0)
        whole = self._fit(Reading(NUMBER, pa.int64(), partial(_cast, pa.int64())))
        return self._fit(self._number) if whole.misfit else whole

    def _given(self, name: str) -> Reading:
        return replace(self._numbers().reading if name == NUMBER else self._formatted(name), is_certain=True)

    def _without_digits(self) -> list[Reading]:
        for cells, rows in self._parts():
            if (first := pc.index(pc.not_equal(cells.cast(pa.string()), ""), True).as_py()) >= 0:
                raise self._no_format(_Fit(self._number, 0, (rows[first], cells[first].as_py())))
        return [self._number]

    def _formatted(self, name: str) -> Reading:
        forms = [name] if self._options.time_format else time_formats.shortenings(name)
        read = partial(_strptime, self._database, forms)
        if "%y" in name:  # the century turns in the longest stretch of years that the table lacks
            found = (pc.year(read(0, *part).view(pa.timestamp("us"))).drop_null() for part in self._parts())
            years = np.unique(np.concatenate([[], *(part.unique().to_numpy() for part in found)]))
            widest = np.diff(years, append=years[:1] + 100).argmax() if len(years) else 0
            last = years[widest] if len(years) else 0
            return Reading(name, pa.timestamp("us"), partial(read, int(last)))
        return Reading(name, pa.timestamp("us"), partial(read, 0))

    def _no_format(self, best: _Fit) -> ServingError:
        row, text = best.misfit or (0, "")
        remedy = "Give it with --time-format, in strptime's codes, such as '%d.%m.%Y %H:%M'."
        if best.cells:
            remedy = (
                f"Others are written as {best.reading.name}. Mend it, or add --time-format "
                f"{best.reading.name!r}, and a row that does not fit spoils its sequence only."
            )
        return ServingError(
            f"No one format fits all the times: {self._table.place(row)} has {text!r:.60}. {remedy} If the "
            "rows are in order as they are, add --time-column ''."
        )


def _typed(kind: pa.DataType, is_vouched_for: bool) -> Reading:
    """A time of day may run over midnight."""
    wide = pa.timestamp("s") if pa.types.is_date(kind) else kind

    def read(cells: pa.Array, _: np.ndarray) -> pa.Array:
        return labels.to_storage(cells.cast(wide)).cast(pa.int64())

    is_certain = is_vouched_for or not pa.types.is_time(kind)
    return Reading(TYPED, wide if pa.types.is_timestamp(wide) else pa.int64(), read, is_certain)


def _as_typed(text: pa.Array, kind: pa.DataType) -> pa.Array:
    if pa.types.is_time(kind):
        return pc.binary_join_element_wise("1970-01-01 ", text, "").cast(pa.timestamp("us")).cast(kind)
    return text.cast(kind)


def _written(cells: pa.Array) -> pa.Array:
    text = cells if labels.is_text(cells.type) else cells.cast(pa.string())
    return pc.if_else(pc.match_substring_regex(text, r"\d"), text, None)


def _cast(kind: pa.DataType, cells: pa.Array, _: np.ndarray) -> pa.Array:
    """Arrow converts all the cells or none."""
    for prepare in (lambda text: text, lambda text: pc.utf8_trim_whitespace(_written(text))):
        with suppress(pa.ArrowInvalid):
            return prepare(cells).cast(kind).view(pa.int64())
    return pa.nulls(len(cells), pa.int64())


def _quoted(form: str) -> str:
    return "'" + form.replace("'", "''") + "'"


def _strptime(
    database: Database, forms: list[str], last_year: int, cells: pa.Array, _: np.ndarray
) -> pa.Array:
    """Return microseconds. Arrow's `strptime` has no fractions, and reads 31 February as a day in March.

    Years after a `last_year` go back by a century.
    """
    text, time = "cell", "time"
    if re.fullmatch("(%[YymdHMS])+", forms[0]):  # as a number, 01022024 has lost its zero
        width = len(forms[0]) + 2 * forms[0].count("Y")
        text = f"if(length(cell) < {width}, lpad(cell, {width}, '0'), cell)"
    if re.search("%[bB]", forms[0]) and not re.search("st|nd|rd|th", forms[0]):
        text = rf"regexp_replace({text}, '{time_formats.ORDINAL}', '\1')"
    if "%f" in forms[0]:
        text = rf"regexp_replace({text}, '([.,]\d{{6}})\d+', '\1')"
    if not re.search("%[YyGcx]", forms[0]):  # a leap year, so that 29 February is a day
        text, forms = f"'2000 ' || {text}", [f"%Y {form}" for form in forms]
    if "%q" in forms[0]:  # read as a month, and then moved to the quarter's first
        forms = [form.replace("%q", "%m") for form in forms]
        time = "if(month(time) > 4, NULL, time + to_months((2 * month(time) - 2)::INTEGER))"
    if last_year:
        time = f"if(year(time) > {last_year}, {time} - INTERVAL 100 YEAR, {time})"
    # %Y would take the 24 of 1.2.24 for the year 24.
    short = r"time < TIMESTAMP '0100-01-01' AND NOT regexp_matches(cell, '\d{4}')"
    return database.compute(
        cells.cast(pa.string()),
        f"cell, try_strptime({text}, [{', '.join(map(_quoted, forms))}]) AS time",
        f"if({short}, NULL, epoch_us({time}))",
    )
