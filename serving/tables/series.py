"""Turns a long table, in any order of rows, into blocks of sorted and checked series."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from serving.errors import ServingError
from serving.tables import labels
from serving.tables import work_columns as work
from serving.tables.database import Database
from serving.tables.faults import RowFaults
from serving.tables.groups import Group
from serving.tables.numbers import Numbers
from serving.tables.options import ReadOptions
from serving.tables.sorting import sort
from serving.tables.source import POSITIONS
from serving.tables.table import Rows, Table
from serving.tables.times import NUMBER, TimeColumn


class SeriesReader:
    """Reads the id and time columns of a table, and some groups of its other columns."""

    def __init__(
        self,
        table: Table,
        ids: Sequence[str],
        times: Sequence[str],
        groups: Sequence[Group],
        options: ReadOptions,
        database: Database,
        time_format: str | None = None,
    ) -> None:
        self.table, self.ids, self.groups, self._database = table, ids, groups, database
        for name in (*ids, *times):
            if pa.types.is_nested(getattr(kind := table.type_of(name), "storage_type", kind)):
                raise ServingError(
                    f"Column {name!r} holds {kind}, which cannot be an id or a time. Convert it to text, or "
                    "give each of its parts a column."
                )
        numeric = [name for group in groups if not group.tensor.is_text for name in group.columns]
        self._numbers = Numbers(table, [*numeric, *times], options.decimal)
        self.time = TimeColumn(table, times, self._numbers, options, time_format, database)
        self.id_field = labels.field_of(table.schema, ids) if ids else POSITIONS
        # A timestamp is its own time, and so is held once.
        self.label_names = () if pa.types.is_timestamp(self.time.field.type) else times
        self._counts_by: set[Any] = {1}

    def blocks(self, can_resume: Callable[[Block], int] | None = None) -> Iterator[Block]:
        """Yield whole series, in the order in which their ids first appear.

        Args:
            can_resume: Lets a long series come in parts. Given a block that holds the start of one series,
                it returns how many rows the next block need not repeat, or 0 to wait for more.
        """
        names = [*self.ids, *self.time.names, *(name for group in self.groups for name in group.columns)]
        converted = map(self._convert, self.table.batches(list(dict.fromkeys(names))))
        batches = sort(
            converted,
            [work.id_part(i) for i in range(len(self.ids))],
            self._database,
            whole_series=not can_resume,
        )
        held: list[pa.RecordBatch] = []
        before: Block | None = None
        for batch in batches if self.time.names else _numbered(batches):
            sequences = batch[work.SEQUENCE].to_numpy()
            last = int(np.argmax(sequences == sequences[-1]))
            if last or (held and held[-1][work.SEQUENCE][-1].as_py() != sequences[0]):
                yield self._checked(Block(self, [*held, batch[:last]], before))
                held, before = [batch[last:]], None
                continue
            held.append(batch)
            if can_resume and held[1:] and (done := can_resume(block := Block(self, held, before))):
                block.done = done
                yield self._checked(block)
                held, before = [block.batch[done:]], block
        if held:
            yield self._checked(Block(self, held, before))

    def _convert(self, rows: Rows) -> pa.RecordBatch:
        faults, columns = RowFaults(rows.cells, len(rows.numbers), rows.faults), {work.ROW: rows.numbers}
        for index, name in enumerate(self.ids):
            ids = labels.without_blanks(rows.cells[name])
            faults.blame(name, ids.is_null().to_numpy(zero_copy_only=False), "an id", "Fill it in.")
            columns[work.id_part(index)] = labels.to_storage(ids)
        for index, name in enumerate(self.label_names):
            columns[work.written_time(index)] = labels.to_storage(rows.cells[name])
        written = self.time.joined(rows.cells) if self.time.names else pa.array(rows.numbers)
        for index, reading in enumerate(self.time.readings):
            times = reading.read(written, rows.numbers)
            times = times.cast(pa.float64()) if pa.types.is_floating(reading.kind) else times
            values = times.fill_null(lowest := _lowest(times.type)).to_numpy()
            if (bad := (values == lowest) | ~np.isfinite(values)).any():
                remedy = "Fill it in, remove the row, or give its --time-format."
                faults.blame(
                    ",".join(self.time.names), bad, f"a time written as {reading.name}", remedy, written
                )
                values = np.where(bad, lowest, values)
            columns[work.time(index)] = values
        for index, group in enumerate(self.groups):
            columns[work.group(index)] = group.convert(rows, self._numbers, faults)
        return pa.record_batch(columns | {work.FAULT: faults.causes})

    def _checked(self, block: Block) -> Block:
        """Stop unless the order of the steps is certain."""
        time, pairs = block.time, block.is_pair
        for index, rival in enumerate(self.time.readings[1:], 1):
            other = block.batch[work.time(index)].to_numpy()
            for step in np.flatnonzero(pairs & (np.sign(np.diff(other)) != np.sign(np.diff(time))))[:1]:
                raise self.time.disagreement(block.describe_pair(step), rival)
        reading = self.time.readings[0]
        if reading.is_certain:
            return block
        moved = pairs & (np.diff(block.rows) < 0)
        if block.before and block.before.disorder:
            block.disorder = block.before.disorder
        if not (moved.any() or block.disorder or block.done):
            return block
        is_moved = np.logical_or.reduceat(np.append(moved, False), block.starts)
        is_even = self._are_counts(block) if reading.name == NUMBER else np.zeros_like(is_moved)
        if block.before:
            is_moved[0] |= bool(block.disorder)
            is_even[0] &= block.before.is_even
        for series in np.flatnonzero(is_moved & (~is_even | bool(block.done)))[:1]:
            start = block.starts[series]
            where = (series == 0 and block.disorder) or block.describe_pair(start + moved[start:].argmax())
            if not is_even[series]:
                raise self.time.doubt(where)
            block.disorder = where
        block.is_even = bool(is_even[-1])
        return block

    def _are_counts(self, block: Block) -> np.ndarray:
        """Whether each series is evenly spaced. Two rows show that only with a step that is known."""
        steps = np.append(np.diff(block.time).astype(float), np.nan)
        steps[:-1][~block.is_pair | block.is_tie] = np.nan
        least, most = np.fmin.reduceat(steps, block.starts), np.fmax.reduceat(steps, block.starts)
        is_even = np.isclose(least, most, rtol=1e-6, atol=0)
        is_long = np.add.reduceat(~np.isnan(steps), block.starts, dtype=int) > 1
        self._counts_by.update(np.unique(least[is_even & is_long])[:100].tolist())
        has_no_time = block.has_no_time[block.starts]  # such a series is a bad record anyway
        return has_no_time | (is_even & (is_long | np.isin(least, list(self._counts_by))))


class Block:
    """Consecutive series, each in order of time. A step is a position among all their rows.

    Attributes:
        starts, stops: Each series' steps.
        rows, time: Each step's number in the table, and its time by the first reading.
        before: The block that had the first series' earlier steps, if any.
        done: If the block is part of one series, how many steps the next block does not repeat.
        disorder, is_even: For such a part, where the series' rows were first moved, and whether it is evenly
            spaced so far.
    """

    def __init__(self, reader: SeriesReader, batches: Sequence[pa.RecordBatch], before: Block | None) -> None:
        batches = [batch for batch in batches if len(batch)]
        self.batch = pa.concat_batches(batches) if batches[1:] else batches[0]
        self.reader, self.before = reader, before
        self.rows, self.time = self.batch[work.ROW].to_numpy(), self.batch[work.TIME].to_numpy()
        sequences = self.batch[work.SEQUENCE].to_numpy()
        self.starts = np.append(0, np.flatnonzero(sequences[1:] != sequences[:-1]) + 1)
        self.stops = np.append(self.starts[1:], len(self.rows))
        self.done, self.disorder, self.is_even = 0, "", True
        if before:
            before.before = None

    @cached_property
    def values(self) -> list[np.ndarray]:
        """Those of each group, with a step on the first axis."""
        return [group.values(self.batch[work.group(i)]) for i, group in enumerate(self.reader.groups)]

    def missing(self, group: int) -> np.ndarray:
        """For each step, which of a group's columns is the first to have no value, from 1, or else 0."""
        return self.batch[work.group(group)].field("missing").to_numpy()

    def changes(self, group: int) -> np.ndarray:
        """The steps at which a group's values differ from the step before, where both have them."""
        values, is_present = self.values[group].reshape(len(self.rows), -1), self.missing(group) == 0
        differs = (values[:-1] != values[1:]) & (values[1:] == values[1:])
        return np.append(False, self.is_pair & is_present[:-1] & is_present[1:] & differs.any(1))

    @cached_property
    def has_no_time(self) -> np.ndarray:
        """Such steps come first in their series."""
        return self.time == _lowest(self.batch[work.TIME].type)

    @cached_property
    def is_pair(self) -> np.ndarray:
        """Whether each step and the next belong to one series that has an id, and have times."""
        is_pair = ~self.has_no_time[:-1]
        is_pair[self.starts[1:] - 1] = False
        for index in range(len(self.reader.ids)):
            is_pair &= self.batch[work.id_part(index)].is_valid().to_numpy(zero_copy_only=False)[1:]
        return is_pair

    @cached_property
    def is_tie(self) -> np.ndarray:
        """Whether each step and the next are a pair with one time."""
        return self.is_pair & (self.time[:-1] == self.time[1:])

    @cached_property
    def is_bad(self) -> np.ndarray:
        """The steps that have a `fault`."""
        is_twin = np.append(self.is_tie, False) | np.append(False, self.is_tie)
        return is_twin | self.batch[work.FAULT].is_valid().to_numpy(zero_copy_only=False)

    def fault(self, step: int) -> tuple[int, str]:
        """What is wrong at a step, and the number of the row to blame."""
        if cause := self.batch[work.FAULT][step].as_py():
            return self.rows[step], cause
        later = step + 1 if step < len(self.is_tie) and self.is_tie[step] else step
        remedy = "." if self.reader.ids else ", or name the sequences with --id-column."
        cause = f"the time {self.spell(step)} comes twice in this sequence. Remove one of the rows{remedy}"
        return self.rows[later], cause

    @cached_property
    def ids(self) -> pa.Array:
        """Each series' id."""
        if not self.reader.ids:
            return pa.array([0])
        columns = [self.batch[work.id_part(i)].take(self.starts) for i in range(len(self.reader.ids))]
        return labels.unstored(columns, self.reader.id_field)

    @cached_property
    def labels(self) -> pa.Array:
        """Each step's time as it is written."""
        columns = [self.batch[work.written_time(i)] for i in range(len(self.reader.label_names))]
        return labels.unstored(
            columns or [pa.array(self.time, mask=self.has_no_time)], self.reader.time.field
        )

    def spell(self, step: int) -> Any:
        return labels.spell(labels.to_values(self.labels[step : step + 1])[0])

    def describe_pair(self, step: int) -> str:
        return (
            f"{self.reader.table.place(self.rows[step])}: {self.spell(step)!r} and {self.spell(step + 1)!r}"
        )


def _lowest(kind: pa.DataType) -> Any:
    """The time of a row that has none."""
    return -np.inf if pa.types.is_floating(kind) else np.iinfo(np.int64).min


def _numbered(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Give each sorted row its position in its series as its time."""
    previous, count = -1, 0
    for batch in batches:
        sequences, steps = batch[work.SEQUENCE].to_numpy(), np.arange(len(batch))
        time = steps - np.maximum.accumulate(
            np.where(np.diff(sequences, prepend=previous) != 0, steps, -count)
        )
        previous, count = sequences[-1], time[-1] + 1
        yield batch.set_column(batch.schema.get_field_index(work.TIME), work.TIME, pa.array(time))
