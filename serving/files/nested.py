"""Converts between Arrow's nested lists and one NumPy array a row."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from serving.signature import Tensor


def is_nested(kind: pa.DataType) -> bool:
    """Whether a column of this type holds an array in each row."""
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.FixedShapeTensorType)


def to_rows(column: pa.Array) -> list[Any]:
    """Return each row as an array, or as lists (which the checks refuse) if it is uneven or has nulls."""
    if isinstance(column.type, pa.FixedShapeTensorType) and not column.storage.flatten().null_count:
        return list(column.to_numpy_ndarray()) if not column.null_count else column.to_pylist()
    if (rows := _regular_rows(column)) is not None:
        return rows
    if len(column) == 1:
        return column.to_pylist()
    return to_rows(column[: len(column) // 2]) + to_rows(column[len(column) // 2 :])


def _regular_rows(values: pa.Array) -> list[Any] | None:
    """Slice all rows out of the flat values, or return None if they differ past their first axis."""
    count, levels = len(values), []
    while is_nested(values.type) and not isinstance(values.type, pa.ExtensionType) and not values.null_count:
        if isinstance(values.type, pa.FixedSizeListType):
            offsets = (values.offset + np.arange(len(values) + 1)) * values.type.list_size
        else:
            offsets = values.offsets.to_numpy()
        levels.append(offsets - offsets[0])
        values = values.values[int(offsets[0]) : int(offsets[-1])]
    widths = [np.diff(offsets) for offsets in levels[1:]]
    if values.null_count or any(len(width) and width.min() != width.max() for width in widths):
        return None
    flat = (values.cast(pa.float64()) if pa.types.is_decimal(values.type) else values).to_numpy(False)
    if not levels:
        return [flat[row, ...] for row in range(count)]
    steps = flat.reshape(levels[0][-1], *(width[0] if len(width) else 0 for width in widths))
    return [steps[start:stop] for start, stop in pairwise(levels[0].tolist())]


def arrow_type(tensor: Tensor) -> pa.DataType:
    """The type of a column that holds one such tensor a row."""
    kind = pa.from_numpy_dtype(np.dtype(tensor.dtype))
    for _ in tensor.shape:
        kind = pa.list_(kind)
    return kind


def from_rows(tensor: Tensor, rows: Sequence[np.ndarray]) -> pa.Array:
    """Build a nested column from arrays that may differ on any axis."""
    if not rows:
        return pa.nulls(0, arrow_type(tensor))
    column = pa.array(np.concatenate(rows, axis=None))
    shapes = np.array([row.shape for row in rows], np.int64)
    for axis in reversed(range(len(tensor.shape))):
        sizes = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
        column = pa.ListArray.from_arrays(pa.array(np.append(0, sizes.cumsum()), pa.int32()), column)
    return column
