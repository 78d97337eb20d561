"""The columns that feed one input or target, and the conversion of their cells."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from serving.errors import ServingError
from serving.runtime.records import describe_shape, with_unit_axis
from serving.signature import TEXT, Tensor
from serving.tables import nested, numbers
from serving.tables.faults import RowFaults
from serving.tables.table import Rows, Table


class Group(NamedTuple):
    """How columns feed a tensor.

    Attributes:
        tensor: One of the model's inputs, or a description of its targets.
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

    @classmethod
    def of(cls, tensor: Tensor, columns: Sequence[str], table: Table) -> Group:
        """Work out what one row gives a tensor."""
        kinds, is_several = [table.type_of(name) for name in columns], len(columns) > 1
        depth = max(map(nested.depth, kinds))
        spare = len(tensor.shape) - depth - is_several
        has_steps = tensor.time_axis is not None or not (spare == 0 or (spare == 1 and tensor.shape[-1] == 1))
        shape = tensor.shape[has_steps:]
        cell = shape[:-1] if is_several or (len(shape) == depth + 1 and shape[-1] == 1) else shape
        if len(cell) != depth or (is_several and shape[-1:] not in ((len(columns),), (None,))):
            raise ServingError(
                f"The columns {list(columns)} cannot feed input {tensor.name!r}, which takes "
                f"{describe_shape(tensor)}. Choose its columns with --features."
            )
        if None in cell:  # a free axis gets the size that it has in the first sound row
            rows = nested.to_rows(table.first_cells(columns[:1])[columns[0]])
            cell = next((row.shape for row in rows if isinstance(row, np.ndarray) and row.size), ())
        if tensor.is_text and cell:
            raise ServingError(
                f"The columns {list(columns)} hold lists. In a long table, a cell holds one string."
            )
        # Other types keep their exact values, for the check of each record to judge.
        is_whole = (
            np.dtype(tensor.dtype).kind in "iu"
            and not any(pa.types.is_floating(k) for k in kinds)
            and not depth
        )
        dtype = tensor.dtype if tensor.dtype in ("float32", TEXT) else "int64" if is_whole else "float64"
        blank = np.zeros((1, *(size or 1 for size in cell), len(columns)), dtype)
        row = with_unit_axis(tensor, blank if is_several else blank[..., 0], len(shape) + 1)
        return cls(tensor, columns, has_steps, blank.shape[1:-1], row.shape[1:], blank.dtype)

    def convert(self, rows: Rows, reader: numbers.Numbers, faults: RowFaults) -> pa.StructArray:
        """Each row's `values`, and in `missing` which column, from 1, is the first to have none.

        A missing value is NaN, 0 or "". Any other bad cell is a fault of its row.
        """
        count = len(rows.numbers)
        if self.tensor.is_text:
            texts = [_as_text(name, rows.cells[name]) for name in self.columns]
            values = pa.StructArray.from_arrays(texts, list(map(str, range(len(texts)))))
            gaps = [pc.equal(text, "").to_numpy(zero_copy_only=False) for text in texts]
        else:
            block, gaps = np.empty((count, *self.cell, len(self.columns)), self.dtype), []
            for position, name in enumerate(self.columns):
                block[..., position], gap = self._numbers(name, rows, reader, faults)
                gaps.append(gap)
            kind = pa.binary(self.dtype.itemsize * math.prod(self.shape))
            values = pa.Array.from_buffers(kind, count, [None, pa.py_buffer(block)])
        missing = np.zeros(count, np.min_scalar_type(len(gaps)))
        for position, gap in reversed(list(enumerate(gaps, 1))):
            missing[gap] = position
        return pa.StructArray.from_arrays([values, missing], ["values", "missing"])

    def values(self, converted: pa.StructArray) -> np.ndarray:
        """What `convert` made, as an array."""
        column = converted.field("values")
        if self.tensor.is_text:
            encoded = [text.dictionary_encode() for text in column.flatten()]  # equal words are one object
            texts = [
                text.dictionary.to_numpy(zero_copy_only=False)[text.indices.to_numpy()] for text in encoded
            ]
            return np.stack(texts, -1).reshape(len(column), *self.shape)
        size = column.type.byte_width
        content = column.buffers()[1][column.offset * size :][: len(column) * size]
        return np.frombuffer(content, self.dtype).reshape(len(column), *self.shape)

    def _numbers(
        self, name: str, rows: Rows, reader: numbers.Numbers, faults: RowFaults
    ) -> tuple[np.ndarray, np.ndarray]:
        cells, is_whole = rows.cells[name], self.dtype.kind == "i"
        read = reader.read(cells, rows.numbers, is_whole)
        values, bad = nested.to_array(read, self.cell, with_gaps=self.tensor.allow_missing)
        if values.size and values.dtype.kind not in "fiub":
            raise ServingError(
                f"Column {name!r} holds {cells.type}, not numbers. Choose columns with --features."
            )
        with np.errstate(over="ignore"):
            values = values.astype(self.dtype, copy=False)
        if self.cell:
            wrong = np.isinf(values) if self.tensor.allow_missing else ~np.isfinite(values)
            bad |= wrong.any(tuple(range(1, values.ndim)))
            faults.blame(name, bad, f"an array of finite numbers of shape {self.cell}")
            return values, np.zeros(len(bad), bool)
        gaps = numbers.gaps(cells) if bad.any() else np.isnan(values)
        faults.blame(
            name, (bad & ~gaps) | np.isinf(values), "a whole number" if is_whole else "a finite number"
        )
        return values if is_whole or not gaps.any() else np.where(gaps, np.nan, values), gaps


def _as_text(name: str, cells: pa.Array) -> pa.Array:
    """Only text, whole numbers and dates have one spelling in every library and file."""
    kinds = (pa.types.is_floating, pa.types.is_boolean, pa.types.is_timestamp, pa.types.is_duration)
    if any(is_kind(cells.type) for is_kind in kinds) and cells.null_count < len(cells):
        raise ServingError(
            f"Column {name!r} holds {cells.type} values, but the model takes it as text, and such values "
            "have several spellings. Convert it to the text that the vocabulary has, as with `astype(str)`."
        )
    return cells.cast(pa.string()).fill_null("")
