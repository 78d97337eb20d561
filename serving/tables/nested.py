"""Converts between Arrow's nested lists and one NumPy array a row."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from serving.signature import Tensor
from serving.tables.labels import is_text, plain_type

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


def depth(kind: pa.DataType) -> int:
    """The number of axes of the array in each row of such a column."""
    if isinstance(kind, pa.FixedShapeTensorType):
        return len(kind.shape)
    return 1 + depth(kind.value_type) if isinstance(kind, _LISTS) else 0


def holds_text(kind: pa.DataType) -> bool:
    """Whether a column holds strings, or lists of them."""
    return holds_text(kind.value_type) if isinstance(kind, _LISTS) else is_text(plain_type(kind))


def to_rows(column: pa.Array, with_gaps: bool = False) -> list[Any]:
    """Return each row as an array, or as lists (which the checks refuse) if it is uneven or has nulls.

    `with_gaps` has a null in place of one number read as NaN.
    """
    if (regular := _regular(column, with_gaps)) is not None:
        values, lengths = regular
        if lengths is None:
            return [values[row, ...] for row in range(len(column))]
        return [values[start:stop] for start, stop in pairwise([0, *lengths.cumsum().tolist()])]
    if len(column) == 1:
        return column.to_pylist()
    return to_rows(column[: len(column) // 2], with_gaps) + to_rows(column[len(column) // 2 :], with_gaps)


def to_block(column: pa.Array, with_gaps: bool = False) -> np.ndarray | None:
    """Return the rows as one array, or None if they differ in shape or have nulls."""
    if (regular := _regular(column, with_gaps)) is None:
        return None
    values, lengths = regular
    if lengths is None:
        return values
    if len(lengths) and lengths.min() != lengths.max():
        return None
    return values.reshape(len(column), lengths[0] if len(lengths) else 0, *values.shape[1:])


def to_array(column: pa.Array, shape: tuple[int, ...], with_gaps: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows as one array, and which are null or of another shape. Those become zeros."""
    bad = column.is_null().to_numpy(zero_copy_only=False)
    present = to_block(column.drop_null(), with_gaps)
    if present is None or present.shape[1:] != shape:
        rows = to_rows(column, with_gaps)
        bad = np.array([getattr(row, "shape", None) != shape for row in rows], bool)
        present = np.array([row for row, is_bad in zip(rows, bad, strict=True) if not is_bad]).reshape(
            -1, *shape
        )
    if not bad.any():
        return present, bad
    values = np.zeros((len(bad), *shape), present.dtype if present.size else float)
    values[~bad] = present
    return values, bad


def _regular(column: pa.Array, with_gaps: bool) -> tuple[np.ndarray, np.ndarray | None] | None:
    """The rows' items end to end, and each row's count of them if the rows are lists."""
    kind = column.type
    if column.null_count and (depth(kind) or not with_gaps):
        return None
    if isinstance(kind, pa.FixedShapeTensorType):
        if (block := to_block(column.storage, with_gaps)) is None:
            return None
        axes = kind.permutation or range(len(kind.shape))
        return block.reshape(len(column), *kind.shape).transpose(0, *(axis + 1 for axis in axes)), None
    if not isinstance(kind, _LISTS):
        return (column.cast(pa.float64()) if pa.types.is_decimal(kind) else column).to_numpy(
            zero_copy_only=False
        ), None
    if isinstance(kind, pa.FixedSizeListType):
        lengths = np.full(len(column), kind.list_size)
        items = column.values[column.offset * kind.list_size :][: len(column) * kind.list_size]
    elif isinstance(kind, pa.ListViewType | pa.LargeListViewType):
        lengths, items = column.sizes.to_numpy(), column.flatten()
    else:  # `flatten` would load pyarrow.compute, which takes longer than a small job
        offsets = column.offsets.to_numpy()
        lengths, items = np.diff(offsets), column.values[int(offsets[0]) : int(offsets[-1])]
    block = to_block(items, with_gaps)
    return None if block is None else (block, lengths)


def arrow_type(tensor: Tensor) -> pa.DataType:
    """The type of a column that holds one such tensor a row."""
    kind = pa.string() if tensor.is_text else pa.from_numpy_dtype(np.dtype(tensor.dtype))
    for _ in tensor.shape:
        kind = pa.list_(kind)
    return kind


def from_rows(tensor: Tensor, rows: Sequence[np.ndarray]) -> pa.Array:
    """Build a nested column from arrays that may differ on any axis."""
    if not rows:
        return pa.nulls(0, arrow_type(tensor))
    column = pa.array(np.concatenate(rows, axis=None), pa.string() if tensor.is_text else None)
    shapes = np.array([row.shape for row in rows], np.int64)
    for axis in reversed(range(len(tensor.shape))):
        sizes = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
        column = pa.ListArray.from_arrays(pa.array(np.append(0, sizes.cumsum()), pa.int32()), column)
    return column
