"""Gathers the sorted rows of a long table into records, and checks each row against its neighbours."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from serving.files import labels, windows
from serving.files.source import ReadOptions
from serving.files.times import Reading, disagreement
from serving.files.windows import Fault, StepRun
from serving.runtime.records import Record
from serving.signature import Tensor


class InputColumns(NamedTuple):
    """How columns feed one of the model's inputs.

    Attributes:
        tensor: The input.
        columns: Their names.
        has_steps: Whether each row is a step of it. If not, all the rows of a sequence must be alike.
        cell: The shape of one cell.
        shape, dtype: Those of the values that one row gives.
    """

    tensor: Tensor
    columns: Sequence[str]
    has_steps: bool
    cell: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: np.dtype


def unknown_time(dtype: np.dtype) -> Any:
    """The time of a row that has none. It sorts first, so that its sequence is known to be bad at once."""
    return -np.inf if dtype.kind == "f" else np.iinfo(dtype).min


@dataclass(frozen=True)
class Gatherer:
    """Makes records of sorted batches.

    A batch has the columns `sequence`, `id`, `row`, `fault`, the time as it is written (`label`), the time by
    each reading (`time`, `time_1`, ...), and the bytes of each input's values (`input_0`, ...). An input
    of text has a column for each of its own (`input_0_0`, ...).
    """

    feeds: Sequence[InputColumns]
    readings: Sequence[Reading]
    id_type: pa.DataType
    time_type: pa.DataType
    place: Callable[[int], str]
    has_ids: bool

    def records(self, batches: Iterable[pa.RecordBatch], options: ReadOptions) -> Iterator[Record]:
        """Yield each sequence, or each of its windows. A sequence may span batches."""
        runs = chain.from_iterable(
            self._runs(*part, bool(options.window)) for part in _with_neighbours(batches)
        )
        timed = [feed.has_steps for feed in self.feeds]
        for (_, key), group in groupby(runs, itemgetter(0)):
            parts = (steps for _, steps in group)
            if options.window:
                yield from windows.slide(key, parts, timed, self.place, options)
            else:
                yield windows.whole(key, parts, timed, self.place)

    def _runs(
        self, batch: pa.RecordBatch, first: int, stop: int, with_times: bool
    ) -> Iterator[tuple[Any, StepRun]]:
        """Yield the rows from `first` to `stop`, cut where the id changes, each with its sequence and id."""
        sequences, rows = batch["sequence"].to_numpy(), batch["row"].to_numpy()
        values = [_values(batch, f"input_{index}", feed) for index, feed in enumerate(self.feeds)]
        faults = self._faults(batch, values)
        starts = np.flatnonzero(np.diff(sequences[first:stop], prepend=-1)) + first
        ids = labels.to_values(labels.from_storage(batch["id"].take(starts), self.id_type))
        times = labels.to_values(self._labels(batch)) if with_times else []
        bounds = [*starts.tolist(), stop]
        faulty = sorted(faults)
        firsts = np.searchsorted(faulty, bounds).tolist()
        for key, (a, b), (i, j) in zip(
            zip(sequences[starts].tolist(), ids, strict=True), pairwise(bounds), pairwise(firsts), strict=True
        ):
            own = [faults[step]._replace(step=step - a) for step in faulty[i:j]] if i < j else []
            yield key, StepRun([block[a:b] for block in values], rows[a:b], times[a:b], own)

    def _labels(self, batch: pa.RecordBatch) -> pa.Array:
        return labels.from_storage(batch["label"], self.time_type)

    def _faults(self, batch: pa.RecordBatch, values: Sequence[np.ndarray]) -> dict[int, Fault]:
        """The first fault of each row that has one."""
        rows, time, written = batch["row"].to_numpy(), batch["time"].to_numpy(), self._labels(batch)
        known = time != unknown_time(time.dtype)
        sound = batch["fault"].is_null().to_numpy(False)
        bad = np.flatnonzero(~sound)
        causes = zip(bad.tolist(), batch["fault"].take(bad).to_pylist(), strict=True)
        faults = {step: Fault(step, int(rows[step]), cause, not known[step]) for step, cause in causes}

        def spelled(step: int) -> Any:
            return labels.spell(labels.to_values(written[step : step + 1])[0])

        def blame(step: int, row: int, cause: str) -> None:
            faults.setdefault(step, Fault(step, int(rows[row]), cause))

        # Entry i of these is about row i and the one after it.
        paired = (
            (np.diff(batch["sequence"].to_numpy()) == 0)
            & known[:-1]
            & batch["id"].is_valid().to_numpy(False)[1:]
        )
        tied = time[:-1] == time[1:]
        for index, rival in enumerate(self.readings[1:], 1):
            other = batch[f"time_{index}"].to_numpy()
            for step in np.flatnonzero(
                paired & ((other[:-1] > other[1:]) | ((other[:-1] == other[1:]) != tied))
            )[:1]:
                where = f"{self.place(rows[step])}: {spelled(step)!r} and {spelled(step + 1)!r}"
                raise disagreement(self.readings[0], rival, where)
        remedy = "Remove one of the rows" + (
            "." if self.has_ids else ", or name the sequences with --id-column."
        )
        for step in np.flatnonzero(paired & tied).tolist():
            for twin in (step, step + 1):
                blame(twin, step + 1, f"the time {spelled(step)} comes twice in this sequence. {remedy}")
        for feed, block in zip(self.feeds, values, strict=True):
            if not feed.has_steps:
                changes = (
                    ((block[:-1] != block[1:]) & ((block[:-1] == block[:-1]) | (block[1:] == block[1:])))
                    .reshape(len(paired), block[:1].size // len(feed.columns), len(feed.columns))
                    .any(1)
                )
                for step in np.flatnonzero(paired & sound[:-1] & changes.any(1)).tolist():
                    name = feed.columns[changes[step].argmax()]
                    cause = f"changes within the sequence, but input {feed.tensor.name!r} has no steps."
                    blame(step + 1, step + 1, f"column {name!r} {cause}")
        return faults


def _values(batch: pa.RecordBatch, name: str, feed: InputColumns) -> np.ndarray:
    if feed.tensor.is_text:
        texts = [batch[f"{name}_{position}"].to_numpy(False) for position in range(len(feed.columns))]
        return np.stack(texts, -1).reshape(len(batch), *feed.shape)
    column, size = batch[name], batch[name].type.byte_width
    content = column.buffers()[1][column.offset * size :][: len(column) * size]
    return np.frombuffer(content, feed.dtype).reshape(len(column), *feed.shape)


def _with_neighbours(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[pa.RecordBatch, int, int]]:
    """Give each batch the row before it and the row after it, and say where its own rows are."""
    before: list[pa.RecordBatch] = []
    filled: Iterable[Any] = chain((batch for batch in batches if len(batch)), [None])
    for batch, following in pairwise(filled):
        after = [] if following is None else [following[:1]]
        joined = pa.concat_batches([*before, batch, *after]) if before or after else batch
        yield joined, len(before), len(before) + len(batch)
        before = [batch[-1:]]
