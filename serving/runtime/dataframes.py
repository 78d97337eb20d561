"""Reads tables in memory by their columns' names: pandas, Polars, Arrow, structured arrays and dicts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from serving.names import find_features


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


def is_gap(value: Any) -> bool:
    """Whether a value is None, NaN or pandas's NA."""
    is_nan = isinstance(value, float | np.floating) and np.isnan(value)
    return value is None or bool(is_nan) or type(value).__name__ == "NAType"


def with_gaps_as_nan(values: np.ndarray) -> np.ndarray:
    """An array of objects as one of numbers, if it holds nothing else but gaps."""
    filled = [np.nan if is_gap(value) else value for value in values.flat]
    return np.array(filled).reshape(values.shape) if all(map(np.isscalar, filled)) else values


def _labels(table: Any) -> list[Any]:
    if isinstance(table, np.ndarray | np.void):
        return list(table.dtype.names or ())
    if isinstance(table, Mapping):
        return list(table)
    return list(getattr(table, "column_names", getattr(table, "columns", ())))
