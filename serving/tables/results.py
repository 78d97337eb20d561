"""Spreads results over named columns, with a row for each record or, if they have steps, for each step."""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from serving.errors import ServingError
from serving.runtime.decoding.classes import LABEL_SEPARATOR
from serving.signature import NEW_TIME_AXIS, TEXT, Tensor
from serving.tables import labels, nested
from serving.tables.source import POSITIONS, Source


class FlatResults:
    """Flattens the tables of `Accounts.results`.

    Args:
        source: Where the records come from.
        outputs: What each has.
        horizon: The steps of each forecast, or 0.

    Attributes:
        keys: How many columns say which record and step a row is.
    """

    def __init__(self, source: Source, outputs: Sequence[Tensor], horizon: int) -> None:
        self._source, self._outputs, self._horizon = source, outputs, horizon
        stepped = [tensor for tensor in outputs if self._has_steps(tensor)]
        axes = {"horizon" if horizon and t.targets else (t.time_axis, t.resizes) for t in stepped}
        if len(axes) > 1 or any(None in self._cell(tensor) for tensor in outputs):
            raise ServingError(
                "This model's outputs have no fixed set of columns. Export it with those that you need, or "
                "without `table=` write .parquet or .jsonl."
            )
        self._is_numbered = bool(stepped) and not (source.has_layout and source.times_field)
        self._has_id = not (source.has_layout and source.id_field is POSITIONS)  # one series needs none
        fields = [
            source.id_field if self._has_id else None,
            source.end_field,
            source.times_field if stepped else None,
        ]
        self.keys = sum(len(labels.columns_of(field)) for field in fields if field) + self._is_numbered

    def __call__(self, table: pa.Table, times: pa.Array | None) -> pa.Table:
        """`times` are those of all the records' steps, end to end."""
        split = table.num_columns - len(self._outputs)
        results = [column.combine_chunks() for column in table.columns[split:]]
        stepped = [(t, r) for t, r in zip(self._outputs, results, strict=True) if self._has_steps(t)]
        keys = list(zip(table.column_names, table.columns[:split], strict=False))[not self._has_id :]
        owners, steps = None, None
        if stepped:
            tensor, first = stepped[0]
            lengths = (
                np.full(len(table), self._horizon)
                if tensor.time_axis is None
                else first.value_lengths().to_numpy()
            )
            owners = np.arange(len(table)).repeat(
                np.maximum(lengths, 1)
            )  # a record with no steps keeps a row
            is_empty = lengths[owners] == 0
            steps = pa.array(np.cumsum(~is_empty) - 1, mask=is_empty) if is_empty.any() else None
            keys = [(name, column.take(owners)) for name, column in keys]
            if self._is_numbered:
                keys.append(
                    (
                        "step",
                        pa.array(np.arange(len(owners)) - np.searchsorted(owners, owners), mask=is_empty),
                    )
                )
            if times is not None:
                keys += labels.unpack(times, self._source.times_field)
        named: list[tuple[str, pa.Array]] = []
        for tensor, result in zip(self._outputs, results, strict=True):
            rows = steps if self._has_steps(tensor) else owners
            cells = [
                column if rows is None else column.take(rows) for column in self._columns(tensor, result)
            ]
            named += zip(self._names(tensor), cells, strict=True)
        columns: dict[str, pa.Array] = {}
        for name, column in keys + named:
            while name in columns:
                name = f"{name}_output"
            columns[name] = column
        return pa.table(columns)

    def _has_steps(self, tensor: Tensor) -> bool:
        return not _is_list(tensor) and (
            tensor.time_axis is not None or bool(self._horizon and tensor.targets)
        )

    def _cell(self, tensor: Tensor) -> tuple[int | None, ...]:
        """The shape of what one row has of an output."""
        if _is_list(tensor):
            return ()
        if tensor.time_axis is not None or not self._has_steps(tensor):
            return tensor.step_shape
        if tensor.shape[:1] == (self._horizon,) and (len(tensor.shape) > 1 or self._horizon > 1):
            return tensor.shape[1:]
        return (math.prod(size or 0 for size in tensor.shape) // self._horizon,)

    def _columns(self, tensor: Tensor, result: pa.Array) -> list[pa.Array]:
        if _is_list(tensor):
            return [
                pc.binary_join(result.cast(pa.list_(pa.string())), LABEL_SEPARATOR if tensor.is_text else " ")
            ]
        while nested.depth(result.type):
            result = result.flatten()
        block = result.to_numpy(zero_copy_only=False).reshape(
            -1, math.prod(size or 0 for size in self._cell(tensor))
        )
        return [pa.array(values, result.type) for values in block.T]

    def _names(self, tensor: Tensor) -> list[str]:
        shape = [size or 0 for size in self._cell(tensor)]
        size, targets = math.prod(shape), tensor.targets
        rivals = [t for t in self._outputs if t is not tensor and t.is_text == tensor.is_text]
        if tensor.classes and size == shape[-1]:
            prefix = f"{tensor.name}_" if any(t.classes for t in rivals) else ""
            return [prefix + name for name in tensor.classes[-size:]]
        if targets and size % len(targets) == 0:
            suffix = f"_{tensor.name}" if any(set(t.targets) & set(targets) for t in rivals) else ""
            parts = [f"_q{100 * quantile:g}" for quantile in tensor.quantiles]
            parts = parts or (
                [""] if size == len(targets) else [f"_{i}" for i in range(size // len(targets))]
            )
            if len(targets) == 1 or size == len(targets) or shape[-2:-1] == [len(targets)]:
                return [f"{target}{suffix}{part}" for target in targets for part in parts]
        return ["_".join([tensor.name, *map(str, index)]) for index in np.ndindex(*shape)]


def _is_list(tensor: Tensor) -> bool:
    """Generated tokens and labels share one cell."""
    return tensor.time_axis == NEW_TIME_AXIS and tensor.dtype in ("int64", TEXT)
