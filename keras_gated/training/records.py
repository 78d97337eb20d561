"""Arrays and lists of sequences as batches of similar lengths."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from serving.runtime import dataframes


class Column:
    """One input, target or weight of every record.

    Attributes:
        shapes: Each record's shape, as the rows of an array.
        spec: That of a batch. An axis is free where records differ.
        features: If the records are DataFrames, their columns: those given, or else the first record's.
    """

    def __init__(self, values: Any, name: str, floats: str, features: Sequence[str] = ()) -> None:
        if isinstance(values, str | bytes):
            raise ValueError(f"{name} is one string. Pass a list of records, as in [{values[:20]!r}].")
        self.name = name
        values, self.features = _by_name(values, name, features)
        if isinstance(values, tf.RaggedTensor):
            values = [row.to_tensor() if isinstance(row, tf.RaggedTensor) else row for row in values]
        block = _array(values) if hasattr(values, "shape") or _is_text(values) else None
        if block is not None and (block.dtype != object or _is_text(block.flat)):
            self._block: np.ndarray | None = block
            shapes = np.broadcast_to(np.array(block.shape[1:], int), (len(values), block.ndim - 1))
            dtype = block.dtype
        else:
            self._block, self._rows = None, [_array(row) for row in values]
            # Steps and frame sizes may differ, but not the rank or the number of features.
            forms = [(row.ndim, row.shape[1:] if row.ndim == 2 else ()) for row in self._rows]
            odd = next((i for i, form in enumerate(forms) if form != forms[0]), None)
            if odd is not None:
                shape, usual = self._rows[odd].shape, self._rows[0].shape
                raise ValueError(f"Record {odd} of {name} has the shape {shape}, but record 0 has {usual}.")
            shapes = np.array([row.shape for row in self._rows], int)
            dtype = np.result_type(*{row.dtype for row in self._rows if row.size} or [float])
        if not len(shapes):
            raise ValueError(f"{name} has no records.")
        parts = [self._block] if self._block is not None else self._rows
        is_text = dtype.kind == "O" and name.startswith("x") and all(_is_text(part.flat) for part in parts)
        if dtype.kind not in "biuf" and not is_text:
            remedy = (
                "Give numbers alone, or text alone." if name.startswith("x") else "Encode text as integers."
            )
            raise ValueError(f"{name} must hold numbers, but has the type {dtype}. {remedy}")
        self.shapes = np.asarray(shapes)
        self.dtype = np.dtype(floats) if dtype.kind == "f" else dtype
        sizes = [int(axis[0]) if (axis == axis[0]).all() else None for axis in self.shapes.T]
        self.spec = tf.TensorSpec([None, *sizes], tf.string if is_text else self.dtype)

    def __len__(self) -> int:
        return len(self.shapes)

    @property
    def is_list(self) -> bool:
        """Whether the records came one by one, and not as one array."""
        return self._block is None

    @property
    def is_ragged(self) -> bool:
        """Whether the records differ in their number of steps."""
        return bool(self.spec.shape[1:2].as_list() == [None])

    def require_values(self) -> None:
        """Raise ValueError if a record is empty, as only CTC's labels may be."""
        if not self.shapes.all():
            raise ValueError(
                f"Record {np.argmin(self.shapes.all(axis=1))} of {self.name} is empty. Remove it."
            )

    def take(self, records: np.ndarray) -> np.ndarray:
        """A batch, padded at the end with zeros or empty strings."""
        if self._block is not None:
            return self._block[records].astype(self.dtype, copy=False)
        if not self.is_ragged:
            return np.array([self._rows[record] for record in records], self.dtype)
        blank = "" if self.dtype == object else 0
        batch = np.full((len(records), *self.shapes[records].max(axis=0)), blank, self.dtype)
        for row, record in zip(batch, records, strict=True):
            row[: len(self._rows[record])] = self._rows[record]
        return batch


def _is_text(values: Iterable[Any]) -> bool:
    """Whether there is a string, and nothing else but missing values."""
    present = (value for value in values if not dataframes.is_gap(value))
    return isinstance(next(present, None), str | bytes) and all(isinstance(x, str | bytes) for x in present)


def _array(values: Any) -> np.ndarray:
    """Numbers as they are, and text as objects, with "" where it is missing."""
    array = np.asarray(values, object if isinstance(values, list) and _is_text(values) else None)
    if array.dtype.kind not in "OSUT":
        return array
    array = array.astype(object)
    if not (_is_text(array.flat) or all(map(dataframes.is_gap, array.flat))):
        return array
    return np.array([x if isinstance(x, str | bytes) else "" for x in array.flat], object).reshape(
        array.shape
    )


def _by_name(values: Any, name: str, features: Sequence[str]) -> tuple[Any, Sequence[str]]:
    """Turn DataFrames into arrays with their columns in one order, and return that order."""
    is_whole = hasattr(values, "shape")
    records = [values] if is_whole else values if isinstance(values, tf.RaggedTensor) else list(values)
    found = [_names(record, name, features) for record in records] if isinstance(records, list) else []
    if not any(found):
        return values if is_whole else records, ()
    first = next(filter(None, found))
    order, arrays = features or first, []
    for index, (record, names) in enumerate(zip(records, found, strict=True)):
        try:
            if names and not features and len(names) > len(first):
                raise ValueError(f"It has the columns {names}, but the first has {first}.")
            arrays.append(
                dataframes.select(record.to_dict() if _is_series(record) else record, order)
                if names
                else record
            )
        except ValueError as error:
            raise ValueError(f"Record {index} of {name}: {error} Rename them, or pass arrays.") from None
    return arrays[0] if is_whole else arrays, order


def _names(record: Any, name: str, known: Sequence[str]) -> list[str] | None:
    """A table's column names. Targets are also matched by numbered columns, and a Series by its labels."""
    if _is_series(record):
        return list(known) if known and set(map(str, record.index)) == set(known) else None
    if name.startswith("y") and hasattr(record, "columns") and all(map(str.isdecimal, known)):
        return dataframes.column_names(record) or list(map(str, record.columns))
    return dataframes.column_names(record)


def _is_series(record: Any) -> bool:
    return getattr(record, "ndim", 0) == 1 and hasattr(record, "iloc")


def plan_batches(
    fixed: np.ndarray, lengths: np.ndarray | None, size: int, random: np.random.Generator | None
) -> Sequence[np.ndarray]:
    """Divide the records among batches.

    Args:
        fixed: For each record, the sizes that must be equal within a batch.
        lengths: Each record's steps, which should be close within a batch; None if all are equal.
        size: The most records in a batch.
        random: Shuffles, if given. Lengths are blurred a little, so that batches differ between epochs.
    """
    order = np.arange(len(fixed)) if random is None else random.permutation(len(fixed))
    if lengths is not None:
        blur = 1 if random is None else random.uniform(1, 1.1, len(order))
        order = order[np.argsort(lengths[order] * blur, kind="stable")]
    groups = [order]
    if (fixed != fixed[0]).any():
        kinds = np.unique(fixed, axis=0, return_inverse=True)[1].ravel()
        order = order[np.argsort(kinds[order], kind="stable")]
        groups = np.split(order, np.cumsum(np.bincount(kinds))[:-1])
    batches = [group[start : start + size] for group in groups for start in range(0, len(group), size)]
    return batches if random is None else [batches[i] for i in random.permutation(len(batches))]
