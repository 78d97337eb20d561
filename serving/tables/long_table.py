"""Makes a long table into the records that a model is served with."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from serving.errors import ServingError
from serving.runtime import spacing
from serving.runtime.records import Origin, Record, require_one_time_axis
from serving.signature import TEXT, Spacing, Tensor
from serving.tables import columns, labels, unnamed, windows
from serving.tables.database import Database
from serving.tables.groups import Group
from serving.tables.options import ReadOptions
from serving.tables.series import Block, SeriesReader
from serving.tables.source import Needs, Source
from serving.tables.table import Table
from serving.tables.windows import Spans


def read(table: Table, needs: Needs, given: ReadOptions, scratch: Path | None) -> Source:
    """Give the sequences or their windows, in the order in which the ids first appear."""
    layout, inputs, options = needs.layout, needs.inputs, given.with_defaults(needs.layout)
    if needs.horizon and layout:
        options = replace(options, stride=given.stride)
    elif options.stride and not options.window:
        raise ServingError("--stride is the distance between windows. Give --window too.")
    ids, times = (
        columns.find_ids(table.schema.names, options),
        columns.find_times(table.schema.names, options),
    )
    if layout is None and any(tensor.is_future for tensor in inputs):
        raise ServingError(
            "The model needs the known future, and the table does not say which columns that is. Export "
            "the model with `table=`."
        )
    features = unnamed.choose_features(table, inputs, options, [*ids, *times])
    if options.id_column is None and not ids:
        unnamed.require_one_series(table, [*times, *(name for names in features for name in names)])
    groups = [Group.of(tensor, names, table) for tensor, names in zip(inputs, features, strict=True)]
    if layout is None:
        require_one_time_axis([group.tensor for group in groups if group.has_steps])
    if options.window and not any(group.has_steps for group in groups):
        raise ServingError("--window needs a model that takes steps, and this one takes a single row.")
    targets = _targets(table, needs) if layout and needs.horizon else []
    database = Database(scratch)
    reader = SeriesReader(
        table, ids, times, groups + targets, options, database, layout.time_format if layout else None
    )
    cutter = _Cutter(reader, needs, options.window or 0, options.stride or 0)

    def records() -> Iterator[Record]:
        try:
            if "%" in (name := reader.time.readings[0].name):
                table.notes.append(f"Column {','.join(times)!r} was read as {name}.")
            is_sliding = options.window and not cutter.horizon
            for block in reader.blocks(cutter.steps_done if is_sliding else None):
                yield from cutter.records(block)
        finally:
            database.close()

    time = reader.time.field
    end = (labels.renamed(time, "origin") if cutter.has_times else time) if cutter.stride else None
    times_field = time if cutter.has_times else None
    return Source(
        records(), table.rows, None, features, reader.id_field, end, table.notes, times_field, bool(layout)
    )


def _targets(table: Table, needs: Needs) -> list[Group]:
    """The targets tell history from future. A table of history alone may lack those that are no features."""
    groups, has_future = [], any(tensor.is_future for tensor in needs.inputs)
    for name, is_class in {n: bool(t.classes) for t in needs.outputs for n in t.targets}.items():
        if found := columns.find_column(table.schema.names, name):
            dtype = TEXT if is_class and labels.is_text(table.type_of(found)) else "float32"
            groups.append(Group.of(Tensor(name, dtype, (None, 1), 0), [found], table))
        elif has_future:
            raise ServingError(
                f"There is no column {name!r}, whose last value marks where the future begins."
            )
    return groups


class _Cutter:
    """Makes a record of each window of a block, or of each series that has none."""

    def __init__(self, reader: SeriesReader, needs: Needs, window: int, stride: int) -> None:
        self._reader, self._window, self._inputs = reader, window, reader.groups[: len(needs.inputs)]
        self._spacing = needs.layout.spacing if needs.layout else None
        # Without a layout, a forecast continues whatever it is given.
        self.horizon, self._added = (needs.horizon, needs.horizon) if needs.layout else (0, needs.horizon)
        self.stride = stride if self.horizon else stride or int(bool(window))
        self._has_future = any(tensor.is_future for tensor in needs.inputs)
        time_axes = {tensor.time_axis for tensor in needs.inputs} - {None}
        has_steps = self._added or any(t.time_axis in time_axes and not t.resizes for t in needs.outputs)
        self.has_times = bool(has_steps and (needs.layout or (needs.has_times and not window)))

    def steps_done(self, block: Block) -> int:
        """The last two windows wait for the next block, which may hold a twin of this one's last time."""
        starts = self._sliding(block).starts
        return int(starts[-2]) - 1 if len(starts) > 3 and not block.has_no_time[0] else 0

    def records(self, block: Block) -> Iterator[Record]:
        spans, is_gap = self._spans(block)
        owners = np.searchsorted(block.starts, spans.starts, "right") - 1
        causes = self._causes(block, spans, owners, is_gap)
        firsts = np.searchsorted(owners, np.arange(len(block.starts) + 1)).tolist()
        ends = labels.to_values(block.labels.take(spans.stops - 1)) if self.stride else [None] * len(owners)
        times = self._times(block, spans, is_gap) if self.has_times else None
        starts, stops, rows = spans.starts.tolist(), spans.stops.tolist(), block.rows[spans.starts].tolist()
        sizes = [block.done] if block.done else (block.stops - block.starts).tolist()
        inputs, place = list(zip(self._inputs, block.values, strict=False)), self._reader.table.place
        is_lost = block.has_no_time[block.starts].tolist()
        for series, (key, size) in enumerate(zip(labels.to_values(block.ids), sizes, strict=True)):
            indices = range(firsts[series], firsts[series + 1])
            if not indices or (self.stride and is_lost[series]):
                row, cause = self._why_none(block, series)
                yield Record((), Origin(key, place(row), size), cause)
                continue
            for index in indices:
                start, stop = starts[index], stops[index]
                if index in causes:
                    row, cause = causes[index]
                    record = Record((), Origin(key, place(row), size, ends[index]), cause)
                else:
                    arrays = [
                        values[stop : stop + self.horizon] if group.tensor.is_future
                        else values[start:stop] if group.has_steps
                        else values[stop - 1, ...]
                        for group, values in inputs
                    ]  # fmt: skip
                    origin = Origin(
                        key, place(rows[index]), size, ends[index], times(index) if times else None
                    )
                    record = Record(arrays, origin)
                size = 0  # the first record accounts for all its series' rows
                yield record

    def _sliding(self, block: Block) -> Spans:
        """A block that continues a series repeats one step before its first window."""
        starts = block.starts.copy()
        if block.before:
            starts[0] += 1
        return windows.cut(Spans(starts, block.stops), self._window, 0, self.stride)

    def _spans(self, block: Block) -> tuple[Spans, np.ndarray | None]:
        if not self.horizon:
            starts, stops = self._sliding(block)
            return Spans(starts[:-2], stops[:-2]) if block.done else Spans(starts, stops), None
        if self._spacing is None or self._reader.time.readings[1:] or not self._reader.time.names:
            self._spacing = windows.require_even(block, windows.find_spacing(block))
        is_gap, known = windows.gaps(block, self._spacing), self._known_stops(block)
        if self.stride:
            runs = windows.unbroken_runs(block, is_gap, known)
            return windows.cut(runs, self._window, self.horizon, self.stride), is_gap
        if self._window:
            return windows.cut(Spans(block.starts, known), self._window, 0, 0), is_gap
        runs = windows.unbroken_runs(block, is_gap, known)
        is_last = np.isin(runs.stops, known) & (runs.starts < runs.stops)
        return Spans(runs.starts[is_last], runs.stops[is_last]), is_gap

    def _known_stops(self, block: Block) -> np.ndarray:
        return windows.known_stops(block, range(len(self._inputs), len(self._reader.groups)))

    def _causes(
        self, block: Block, past: Spans, owners: np.ndarray, is_gap: np.ndarray | None
    ) -> dict[int, tuple[int, str]]:
        """The row to blame, and the cause, for each window that cannot be run."""
        causes: dict[int, tuple[int, str]] = {}

        def blame(marks: np.ndarray, spans: Spans, explain: partial[tuple[int, str]]) -> None:
            steps = np.flatnonzero(marks)
            for index in np.flatnonzero(windows.count(marks, spans)).tolist():
                if index not in causes:
                    causes[index] = explain(steps[np.searchsorted(steps, spans.starts[index])])

        ahead = self.horizon if self._has_future else 0
        future = Spans(past.stops, np.minimum(past.stops + ahead, block.stops[owners]))
        blame(block.has_no_time, Spans(block.starts[owners], past.stops), partial(block.fault))
        blame(block.is_bad, Spans(past.starts, future.stops), partial(block.fault))
        for index in np.flatnonzero(future.stops - future.starts < ahead).tolist():
            cause = (
                f"it has {future.stops[index] - future.starts[index]} rows after its last known target, and "
                f"the model needs {ahead}. Add them, with the known columns filled in and the targets empty."
            )
            causes.setdefault(index, (block.rows[past.stops[index] - 1], cause))
        if is_gap is not None:
            blame(is_gap, Spans(past.starts + 1, future.stops), partial(_gap, block, self._spacing))
        for index, group in enumerate(self._inputs):
            tensor = group.tensor
            if not tensor.allow_missing and (tensor.is_category or not tensor.is_text):
                blame(
                    block.missing(index) > 0,
                    future if tensor.is_future else past,
                    partial(_missing, block, index),
                )
            if not group.has_steps:
                blame(block.changes(index), Spans(past.starts + 1, past.stops), partial(change, block, index))
        return causes

    def _why_none(self, block: Block, series: int) -> tuple[int, str]:
        start, stop = block.starts[series], block.stops[series]
        if block.is_bad[start]:
            return block.fault(start)
        if not self.horizon:
            return block.rows[start], f"it has {stop - start} steps, fewer than the window of {self._window}."
        steps, least = self._known_stops(block)[series] - start, self._window or 1
        need = (
            f"a backtest needs {least + self.horizon} without a gap"
            if self.stride
            else f"the model needs {least}"
        )
        return block.rows[start], f"it has {steps} steps up to its last known target, and {need}."

    def _times(self, block: Block, spans: Spans, is_gap: np.ndarray | None) -> partial[pa.Array]:
        """A function from a window's index to the times of its results."""
        if not self._added:
            return partial(_part, block.labels, spans.starts.tolist(), spans.stops.tolist())
        if self.horizon and (self.stride or self._has_future):
            return partial(_part, block.labels, spans.stops.tolist(), (spans.stops + self.horizon).tolist())
        time, count = self._reader.time, self._added
        step = self._spacing
        with suppress(ServingError):  # without a layout, times that are in doubt are not continued
            step = step or windows.find_spacing(block)
        if step is None:
            continued = pa.nulls(len(spans.stops) * count, time.field.type)
        else:
            is_gap = windows.gaps(block, step) if is_gap is None else is_gap
            unknown = (windows.count(is_gap, Spans(spans.starts + 1, spans.stops)) > 0) | block.has_no_time[
                spans.starts
            ]
            last = np.where(unknown, 0, block.time[spans.stops - 1]).repeat(count)
            steps = np.tile(np.arange(1, count + 1), len(unknown))
            continued = time.write(spacing.after(last, time.kind, step, steps), unknown.repeat(count))
        return partial(
            _part, continued, range(0, len(continued), count), range(count, len(continued) + 1, count)
        )


def change(block: Block, index: int, step: int) -> tuple[int, str]:
    """The fault of an input without steps whose values change."""
    group, values = block.reader.groups[index], block.values[index]
    name = group.columns[
        (values[step - 1, ...] != values[step, ...]).reshape(-1, len(group.columns)).any(0).argmax()
    ]
    cause = f"column {name!r} changes within the sequence, but input {group.tensor.name!r} has no steps."
    return block.rows[step], cause


def _missing(block: Block, index: int, step: int) -> tuple[int, str]:
    name = block.reader.groups[index].columns[block.missing(index)[step] - 1]
    return block.rows[step], f"column {name!r} is empty or marked as missing. Fill it in or remove the row."


def _gap(block: Block, step_size: Spacing | None, step: int) -> tuple[int, str]:
    return block.rows[step], spacing.describe_gap(block.spell(step - 1), block.spell(step), step_size)


def _part(times: pa.Array, starts: Sequence[int], stops: Sequence[int], index: int) -> pa.Array:
    return times.slice(starts[index], stops[index] - starts[index])
