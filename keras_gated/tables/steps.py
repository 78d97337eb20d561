"""A long table's values in memory, in order of series and time."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from serving.errors import ServingError
from serving.files import readers
from serving.signature import TEXT, Layout, Spacing, Tensor
from serving.tables import columns, labels, long_table, nested, numbers, windows
from serving.tables.database import Database
from serving.tables.groups import Group
from serving.tables.options import Names, ReadOptions, options_as_arguments
from serving.tables.series import Block, SeriesReader
from serving.tables.table import Table, from_memory
from serving.tables.times import TimeColumn
from serving.tables.windows import Spans

Role = Literal["features", "future_features", "targets"]


class Selection(NamedTuple):
    """The columns of one input or output. It has a `name` if the user gave a dict."""

    role: Role
    name: str | None
    columns: tuple[str, ...]

    @classmethod
    def all_of(cls, role: Role, given: Names | Mapping[str, Names] | None) -> list[Selection]:
        named = given if isinstance(given, Mapping) else {None: () if given is None else given}
        found = [
            cls(role, name, (c,) if isinstance(c, str) else tuple(map(str, c))) for name, c in named.items()
        ]
        return [selection for selection in found if selection.columns]


@dataclass
class Steps:
    """One row for each step of all the series.

    Attributes:
        values, is_missing: For each selection, its columns side by side, and the steps that lack any of them.
        changes: For each selection, where its values first change within a series, or "".
        classes: For each selection of targets that are text, their distinct values. `values` has indices.
        runs: The series or, with a horizon, their parts between gaps, up to the last known target.
    """

    layout: Layout
    time_column: TimeColumn
    time: np.ndarray
    runs: Spans
    values: list[np.ndarray]
    is_missing: list[np.ndarray]
    changes: list[str]
    classes: dict[int, tuple[str, ...]] = field(default_factory=dict)


class StepReader:
    """Reads a table's selections in the types that a model wants.

    Attributes:
        dtypes: Those that the columns suggest: text or float32.
        latest: What `read` last gave.
    """

    def __init__(
        self, source: Any, selections: Sequence[Selection], options: ReadOptions, horizon: int
    ) -> None:
        self._path = Path(source) if isinstance(source, str | os.PathLike) else None
        self._selections, self._options, self._horizon = selections, options, horizon
        self._latest_dtypes: Sequence[str] = ()
        with self._explained():
            wanted = [name for selection in selections for name in selection.columns]
            self._table = (
                readers.open_table(self._path, options, wanted) if self._path else from_memory(source)
            )
            names = self._table.schema.names
            self._ids, self._times = columns.find_ids(names, options), columns.find_times(names, options)
            self._columns = [
                [columns.require_column(names, c, f"`{s.role}`") for c in s.columns] for s in selections
            ]
            self.dtypes = [
                _suggested_type(self._table, *pair) for pair in zip(selections, self._columns, strict=True)
            ]

    def read(self, dtypes: Sequence[str]) -> Steps:
        if self._latest_dtypes != dtypes:
            with self._explained():
                self.latest, self._latest_dtypes = self._steps(dtypes), dtypes
        return self.latest

    @contextmanager
    def _explained(self) -> Iterator[None]:
        with options_as_arguments(), readers.explained(self._path) if self._path else nullcontext():
            yield

    def _steps(self, dtypes: Sequence[str]) -> Steps:
        wanted = list(zip(map(tuple, self._columns), dtypes, strict=True))
        distinct = list(dict.fromkeys(wanted))  # a target is often a feature too
        places = list(map(distinct.index, wanted))
        names = [self._selections[wanted.index(each)] for each in distinct]
        groups = [
            Group.of(Tensor(s.name or s.role, dtype, (None, len(columns)), 0), columns, self._table)
            for s, (columns, dtype) in zip(names, distinct, strict=True)
        ]
        reader = SeriesReader(self._table, self._ids, self._times, groups, self._options, Database(None))
        targets = [index for index, selection in enumerate(self._selections) if selection.role == "targets"]
        parts, changes, spacing = self._gather(reader, [places[index] for index in targets])
        arrays = []
        while parts:
            arrays.append(np.concatenate(parts.pop(0)))
            pa.default_memory_pool().release_unused()
        starts, stops, time, *others = arrays
        values = [others[place] for place in places]
        steps = Steps(
            self._layout(reader.time, spacing),
            reader.time,
            time,
            Spans(starts, stops),
            values,
            [others[len(groups) + place] for place in places],
            [changes[place] for place in places],
        )
        for index in (index for index in targets if dtypes[index] == TEXT):
            encoded = pa.array(values[index][:, 0]).dictionary_encode()
            steps.classes[index] = classes = tuple(sorted(set(encoded.dictionary.to_pylist()) - {""}))
            codes = np.searchsorted(
                np.array(classes, object), encoded.dictionary.to_numpy(zero_copy_only=False)
            )
            values[index] = codes[encoded.indices.to_numpy(), None].astype(np.int32)
        return steps

    def _gather(
        self, reader: SeriesReader, targets: Sequence[int]
    ) -> tuple[list[list[np.ndarray]], list[str], Spacing | None]:
        """Each block's runs, times, values and gaps; where each group first changes; and the spacing."""
        groups = range(len(reader.groups))
        parts: list[list[np.ndarray]] = [[] for _ in range(3 + 2 * len(groups))]
        changes, count, spacing = [""] * len(groups), 0, None
        for block in reader.blocks():
            self._require_sound(block)
            runs = Spans(block.starts, block.stops)
            if self._horizon:
                spacing = self._spacing(block, spacing)
                is_gap = windows.gaps(block, spacing) if spacing else np.zeros(len(block.rows), bool)
                runs = windows.unbroken_runs(block, is_gap, windows.known_stops(block, targets))
            for index in groups:
                if not changes[index] and (changed := block.changes(index)).any():
                    changes[index] = self._describe(*long_table.change(block, index, int(changed.argmax())))
            is_missing = [block.missing(index) > 0 for index in groups]
            arrays = [runs.starts + count, runs.stops + count, block.time, *block.values, *is_missing]
            for part, array in zip(parts, arrays, strict=True):
                part.append(array)
            count += len(block.rows)
        if not count:
            raise ServingError("The table has no rows.")
        if self._horizon and not spacing:
            raise ServingError(
                "Every series has one row, so there is nothing to forecast. Check --id-column."
            )
        return parts, changes, spacing

    def _spacing(self, block: Block, known: Spacing | None) -> Spacing | None:
        return (
            windows.require_even(block, known or windows.find_spacing(block))
            if block.is_pair.any()
            else known
        )

    def _require_sound(self, block: Block) -> None:
        if block.is_bad.any():
            raise ServingError(self._describe(*block.fault(int(block.is_bad.argmax()))))

    def _describe(self, row: int, cause: str) -> str:
        return f"{self._table.place(row)}: {cause}"

    def _layout(self, time: TimeColumn, spacing: Spacing | None) -> Layout:
        reading, options = time.readings[0], self._options
        is_known = (reading.is_certain or bool(spacing)) and "%" in reading.name and not time.readings[1:]
        return Layout(
            tuple(self._ids),
            tuple(self._times),
            int(options.window or 0),
            self._horizon,
            int(options.stride or 1) if options.window and not self._horizon else 0,
            spacing,
            options.time_format or (reading.name if is_known else None),
        )


def _suggested_type(table: Table, selection: Selection, names: Sequence[str]) -> str:
    """Numbers are written as text only in a table that has no other type, as from a CSV file."""
    if lists := [name for name in names if nested.depth(table.type_of(name))]:
        raise ServingError(f"Column {lists[0]!r} holds lists. Give the table a row for each step.")
    texts = [name for name in names if labels.is_text(table.type_of(name))]
    is_untyped = all(labels.is_text(column.type) for column in table.schema)
    words = [name for name, cells in table.first_cells(texts).items() if numbers.is_prose(cells)]
    words = words or ([] if is_untyped or selection.role != "targets" else texts)
    if words and (len(texts) < len(names) or (selection.role == "targets" and names[1:])):
        raise ServingError(
            f"Column {words[0]!r} holds text, so it cannot share a tensor with the other {selection.role} "
            f"{list(names)}. Give it one of its own in a dict, as in {selection.role}={{..., {words[0]!r}: "
            f"[{words[0]!r}]}}. An input of text has dtype='string' and a `StringLookup`."
        )
    return TEXT if words or (len(texts) == len(names) and not is_untyped) else "float32"
