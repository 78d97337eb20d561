"""Reads tables in memory by their columns' names: pandas, Polars, Arrow, structured arrays and dicts."""

import re
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np

from serving.errors import RecordError
from serving.names import canonical, find_column, find_features
from serving.signature import Layout, Spacing, Tensor


def column_names(table: Any) -> list[str] | None:
    """The names of a table's columns. None for anything else, or for columns that are only numbered."""
    labels = _labels(table)
    return None if all(isinstance(label, int | np.integer) for label in labels) else list(map(str, labels))


def select(table: Any, features: Sequence[str]) -> np.ndarray:
    """The named columns side by side, on the last axis. Raise ServingError if one is missing."""
    labels = _labels(table)
    names = list(map(str, labels))
    chosen = [labels[names.index(name)] for name in find_features(names, features)]
    return np.stack([np.asarray(table[label]) for label in chosen], -1)


def filled_columns(table: Any, features: Sequence[str]) -> list[str]:
    """The features for which a table has any value."""
    names = column_names(table) or []
    found = {feature: name for feature in features if (name := find_column(names, feature))}
    return [f for f, name in found.items() if not all(map(is_gap, np.asarray(table[_label(table, name)])))]


def holds_lists(table: Any, name: str) -> bool:
    """Whether a column's first cell is a list or an array."""
    first: Any = next(iter(table[_label(table, name)]), None)
    first = first.as_py() if hasattr(first, "as_py") else first
    return isinstance(first, Sized) and not isinstance(first, str | bytes)


def lists(table: Any, names: Sequence[str]) -> Iterator[tuple[Any, ...]]:
    """Each row's cells in the named columns."""
    columns = [table[_label(table, name)] for name in find_features(column_names(table) or [], names)]
    return zip(*(c.to_pylist() if hasattr(c, "to_pylist") else c.to_list() for c in columns), strict=True)


def require_one_sequence(table: Any, layout: Layout | None, inputs: Sequence[Tensor]) -> None:
    """Raise RecordError if a table that is given as one record has several ids, or times out of order."""
    if isinstance(table, Mapping | np.ndarray) or not (names := column_names(table)):
        return
    features = {canonical(name) for tensor in inputs for name in tensor.features}
    ids = set(map(canonical, layout.id_columns if layout else ["id"])) - (set() if layout else features)
    times = {"time", *map(canonical, layout.time_columns[:1] if layout else ())} - features
    columns = {name: table[_label(table, name)] for name in names if canonical(name) not in features - ids}
    columns |= {"the index": table.index} if hasattr(table, "iloc") and table.index.dtype.kind == "M" else {}
    for name, column in columns.items():
        values = np.asarray(column)
        is_time = values.dtype.kind == "M" or (canonical(name) in times and values.dtype.kind in "iuf")
        if values.dtype.kind == "O" and len(values) and re.match(r"\d{4}-\d\d-\d\d", str(values[0])):
            is_time, values = True, values.astype(str)
        if (canonical(name) in ids and len(set(values.tolist())) > 1) or (
            is_time and (values[1:] < values[:-1]).any()
        ):
            fault = "has rows out of order" if canonical(name) not in ids else "holds several sequences"
            raise RecordError(
                f"by {name!r}, the table {fault}. Give a long table to `predict_table`, which groups and "
                f"sorts it. Or leave that column out."
            )
        if layout and layout.spacing and list(map(canonical, layout.time_columns)) == [canonical(name)]:
            _require_no_gap(name, column, layout.spacing, layout.window)


def _require_no_gap(name: str, column: Any, step: Spacing, window: int) -> None:
    """Typed times must be a step apart in the last window."""
    import pyarrow as pa

    from serving.runtime import spacing

    times = pa.chunked_array(pa.table({name: column})[name]).combine_chunks().drop_null()[-window:]
    times = times.cast(pa.timestamp("s")) if pa.types.is_date(times.type) else times
    if pa.types.is_integer(times.type) if step.unit == "number" else pa.types.is_timestamp(times.type):
        values = times.cast(pa.int64()).to_numpy()
        for row in np.flatnonzero(~spacing.follows(values[:-1], values[1:], times.type, step))[:1].tolist():
            raise RecordError(f"by {name!r}, {spacing.describe_gap(times[row], times[row + 1], step)}")


def is_gap(value: Any) -> bool:
    """Whether a value is None, NaN or pandas's NA."""
    is_nan = isinstance(value, float | np.floating) and np.isnan(value)
    return value is None or bool(is_nan) or type(value).__name__ == "NAType"


def with_gaps_as_nan(values: np.ndarray) -> np.ndarray:
    """An array of objects as one of numbers, if it holds nothing else but gaps."""
    filled = [np.nan if is_gap(value) else value for value in values.flat]
    return np.array(filled).reshape(values.shape) if all(map(np.isscalar, filled)) else values


def _label(table: Any, name: str) -> Any:
    return next(label for label in _labels(table) if str(label) == name)


def _labels(table: Any) -> list[Any]:
    if isinstance(table, np.ndarray | np.void):
        return list(table.dtype.names or ())
    if isinstance(table, Mapping):
        return list(table)
    return list(getattr(table, "column_names", getattr(table, "columns", ())))
