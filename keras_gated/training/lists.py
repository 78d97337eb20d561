"""Turns the lists of sequences in the batches of a generator or a `PyDataset` into ragged tensors."""

import types
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_gated.common import nests
from keras_gated.compat import private
from keras_gated.training.columns import ColumnNames, as_columns
from keras_gated.training.records import Column


class BatchConverter:
    """Gives every batch the form of the first, as a dataset needs.

    Attributes:
        names: The columns of the DataFrames in the first batch.
        first: That batch, once it has been seen.
    """

    def __init__(self, model: keras.Model) -> None:
        self._model, self.names = model, ColumnNames.recall(model)
        self._declared = keras.tree.flatten(private.declared_inputs(model))
        outputs = len(model.outputs) if self._declared else 0
        self._counts = len(self._declared), outputs, outputs
        self._forms: list[tuple[bool, np.dtype]] = []
        self.first: Any = None

    def source(self, batches: Any) -> Any:
        """The same source, with converted batches."""
        if isinstance(batches, keras.utils.PyDataset):
            return _Converted(batches, self)
        return (self(batch) for batch in batches) if isinstance(batches, types.GeneratorType) else batches

    def __call__(self, batch: Any) -> Any:
        parts = self._parts(batch)
        if self.first is None and any(map(self._has_records, parts, self._counts, strict=False)):
            columns = self._columns(parts)
            self._forms = list(zip(self._which_are_ragged(columns), self._types(columns), strict=True))
            self.names = self.names.with_those_of(columns)
        if self._forms:
            columns = self._columns(parts)
            flat = [_as_tensor(c, *form) for c, form in zip(nests.flatten(columns), self._forms, strict=True)]
            batch = nests.pack(columns, flat)[: len(parts)]
        elif any(map(self._has_records, parts, self._counts, strict=False)):
            raise ValueError("The first batch held arrays, and a later one lists. Give all the same form.")
        if self.first is None:
            self.first = batch
        return batch

    def _parts(self, batch: Any) -> tuple[Any, ...]:
        """A bare list of sequences is a batch of inputs, and any other list is (x, y, weight)."""
        if isinstance(batch, list) and len(self._declared) == 1:
            ranks = {len(getattr(record, "shape", ())) for record in batch}
            if len(batch) > 3 or ranks == {len(self._declared[0].shape) - 1}:
                return (batch,)
        return tuple(batch) if isinstance(batch, tuple | list) else (batch,)

    def _columns(self, parts: tuple[Any, ...]) -> Any:
        return as_columns(self._model, keras.utils.unpack_x_y_sample_weight(parts), self.names)

    def _has_records(self, part: Any, count: int) -> bool:
        """Whether records come one by one, or in a DataFrame. The model takes `count` tensors here."""
        if isinstance(part, dict) or (isinstance(part, tuple) and count != 1):
            return any(self._has_records(x, 1) for x in (part.values() if isinstance(part, dict) else part))
        if isinstance(part, np.ndarray):
            return part.dtype == object and part.size > 0 and np.ndim(part.flat[0]) > 0
        return isinstance(part, list | tuple) or hasattr(part, "columns")

    def _types(self, columns: Any) -> list[np.dtype]:
        """A first batch of whole numbers must not have the fractions of later ones cut off."""
        inputs, others = nests.flatten(columns[0]), nests.flatten(columns[1:])
        wanted = [x.dtype for x in self._declared] or [""] * len(inputs)
        floats = np.dtype(self._model.variable_dtype)
        return [
            floats if "float" in dtype and column.dtype != object else column.dtype
            for column, dtype in zip([*inputs, *others], wanted + ["float"] * len(others), strict=True)
        ]

    def _which_are_ragged(self, columns: Any) -> list[bool]:
        """The sequences of one batch may happen to be equally long, so the model's shapes count too."""
        inputs, targets, weights = map(nests.flatten, columns)
        if declared := self._declared:
            outputs = keras.tree.flatten(self._model.outputs)
            tensors = [*declared, *(outputs * len(targets))[: len(targets)], *(outputs * len(weights))]
            free = [tensor.shape[1:2] == (None,) for tensor in tensors]
        else:
            sequences = [x.shapes[:, 0] for x in inputs if x.is_ragged or x.shapes.shape[1] > 1]
            free = [
                any(np.array_equal(column.shapes[:, :1].ravel(), steps) for steps in sequences)
                for column in (*inputs, *targets, *weights)
            ]
        return [
            column.is_ragged or (is_free and column.is_list and column.shapes.shape[1] > 0)
            for column, is_free in zip((*inputs, *targets, *weights), free, strict=False)
        ]


class _Converted(keras.utils.PyDataset):
    def __init__(self, batches: keras.utils.PyDataset, convert: BatchConverter) -> None:
        super().__init__(batches.workers, batches.use_multiprocessing, batches.max_queue_size)
        self._batches, self._convert = batches, convert

    def __getitem__(self, index: int) -> Any:
        return self._convert(self._batches[index])

    @property
    def num_batches(self) -> int | None:
        return self._batches.num_batches

    def on_epoch_begin(self) -> None:
        self._batches.on_epoch_begin()

    def on_epoch_end(self) -> None:
        self._batches.on_epoch_end()


def _as_tensor(column: Column, is_ragged: bool, dtype: np.dtype) -> Any:
    if column.is_ragged and not is_ragged:
        raise ValueError(
            f"The records of {column.name} differ in length, but those of the first batch did not. Start the "
            "model with a `keras.Input` whose length is None, or pass all the records as one list."
        )
    if None in column.spec.shape[2:]:
        raise ValueError(f"The frames of {column.name} differ in size. Give each batch one size.")
    if column.dtype.kind == "f" and dtype.kind != "f":
        raise ValueError(
            f"{column.name} held integers in the first batch, and floats later. Give all one type."
        )
    padded = column.take(np.arange(len(column))).astype(dtype, copy=False)
    if is_ragged:
        return tf.RaggedTensor.from_tensor(padded, column.shapes[:, 0])
    return tf.constant(padded) if padded.dtype == object else padded
