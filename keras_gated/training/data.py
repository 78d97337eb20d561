"""What `Trainer.fit` is given, as a source of padded batches that suits the model."""

import itertools
import operator
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_gated import feature_names, nests, private
from keras_gated.training.records import Column, plan_batches
from keras_gated.training.survey import Surveyor


class Batch(NamedTuple):
    """Inputs, targets and weights, each nested, and the row lengths of each flat input that is padded."""

    x: Any
    y: Any
    weight: Any
    lengths: tuple[Any, ...]


class Layout(NamedTuple):
    """All that a compiled step depends on.

    Attributes:
        specs: Those of a `Batch`.
        timed: For each flat input, whether its axis 1 is time.
        carried: The specs of the state that passes between windows.
    """

    specs: Batch
    timed: tuple[bool, ...]
    carried: tuple[tf.TensorSpec, ...]


class Data:
    """Training or validation data. See `Trainer.fit` for the arguments.

    Attributes:
        layout: The form of the batches.
        batches: How many an epoch has, or None if that is not known.
        records: How many records there are, or None for a dataset.
        features: The columns of each flat input that was given as DataFrames.
    """

    def __init__(
        self, survey: Surveyor, x: Any, y: Any, weight: Any, batch_size: int, windowed: bool
    ) -> None:
        self._size = batch_size
        self.features: dict[int, Sequence[str]] = {}
        self._dataset = x if isinstance(x, tf.data.Dataset) else None
        if self._dataset is not None:
            if y is not None or weight is not None:
                raise ValueError(
                    "A dataset must yield its own targets and weights, as (x, y) or (x, y, weight)."
                )
            given = keras.utils.unpack_x_y_sample_weight(x.element_spec)
            ragged = [isinstance(spec, tf.RaggedTensorSpec) for spec in tf.nest.flatten(given[0])]
            specs = nests.each(lambda s: tf.TensorSpec([None, *s.shape[1:]], s.dtype), given)
        else:
            self._columns = given = _columns(survey.model, x, y, weight)
            self.features = {i: c.features for i, c in enumerate(tf.nest.flatten(given[0])) if c.features}
            ragged = [column.is_ragged for column in tf.nest.flatten(given[0])]
            specs = nests.each(lambda column: column.spec, given)
        timed, sources, unsafe, carried = survey(specs[0], ragged, windowed, specs[2] is not None)
        if unsafe and any(ragged):
            if self._dataset is not None:
                raise ValueError(f"Ragged batches cannot be padded, as {unsafe}. Pass a list of sequences.")
            warnings.warn(f"Only sequences of equal length will share a batch, as {unsafe}.", stacklevel=4)
            ragged = [False] * len(ragged)
        self._padded = ragged
        lengths = tuple(tf.TensorSpec([None], tf.int32) if pad else None for pad in ragged)
        self.layout = Layout(Batch._make((*specs, lengths)), timed, carried)
        if self._dataset is None:
            self._group(sources)
            self.records, self.batches = (
                len(self._fixed),
                len(plan_batches(self._fixed, None, batch_size, None)),
            )
        else:
            count = int(x.cardinality())
            self.records, self.batches = None, count if count >= 0 else None
            self.is_endless = count == tf.data.INFINITE_CARDINALITY

    is_endless = False
    records: int | None
    batches: int | None

    def _group(self, sources: Sequence[int | None]) -> None:
        """Check that lengths agree, and note which sizes must be equal within a batch."""
        inputs, targets, weights = (nests.flatten(part) for part in self._columns)
        follows = dict(zip(inputs, sources, strict=False))
        for columns in (targets, weights):
            if len(columns) == len(sources) - len(inputs):
                pairs = zip(columns, sources[len(inputs) :], strict=True)
                follows |= {c: source for c, source in pairs if columns is targets or c.spec.shape.rank > 1}
        fixed = []
        for column in (*inputs, *targets, *weights):
            source = follows.get(column)
            if source is not None:
                _check_steps(column, inputs[source])
            fixed.append(column.shapes[:, int(source is not None and self._padded[source]) :])
        self._fixed = np.concatenate(fixed, axis=1)
        steps = [column.shapes[:, 0] for column, pad in zip(inputs, self._padded, strict=True) if pad]
        self._lengths = np.sum(steps, axis=0) if steps else None

    def epoch(self, random: np.random.Generator | None, skip: int = 0) -> Iterator[Batch]:
        """One pass over the data, without its first `skip` batches."""
        if self._dataset is not None:
            for element in itertools.islice(self._dataset, skip, None):
                parts = keras.utils.unpack_x_y_sample_weight(element)
                pairs = zip(tf.nest.flatten(parts[0]), self._padded, strict=True)
                lengths = tuple(tf.cast(x.row_lengths(), tf.int32) if pad else None for x, pad in pairs)
                dense = nests.each(lambda t: t.to_tensor() if isinstance(t, tf.RaggedTensor) else t, parts)
                yield Batch._make((*dense, lengths))
            return
        inputs = list(zip(tf.nest.flatten(self._columns[0]), self._padded, strict=True))
        for records in plan_batches(self._fixed, self._lengths, self._size, random)[skip:]:
            lengths = tuple(c.shapes[records, 0].astype(np.int32) if pad else None for c, pad in inputs)
            yield Batch._make((*nests.each(operator.methodcaller("take", records), self._columns), lengths))

    def pass_over(self, epochs: int) -> None:
        """Bring a dataset that reshuffles itself to where it would be after some epochs."""
        for _ in range(epochs if self._dataset is not None else 0):
            next(self.epoch(None), None)


@dataclass(eq=False)
class _Given:
    values: Any
    name: str


def _columns(model: keras.Model, x: Any, y: Any, weight: Any) -> tuple[Any, Any, Any]:
    """Nest the data as the model's inputs and outputs are, with a `Column` for each."""
    declared = private.declared_inputs(model)
    inputs, names = len(keras.tree.flatten(declared)), getattr(model, "output_names", None) or []
    outputs = len(names)
    returns_dict = bool(declared) and isinstance(getattr(model, "output", None), dict)

    def split(values: Any, name: str, expected: int) -> Any:
        if isinstance(values, dict):
            return {key: split(value, f"{name}[{key!r}]", 1) for key, value in values.items()}
        several = isinstance(values, tuple) and expected != 1
        if several or (isinstance(values, list) and 1 < expected == len(values)):
            return tuple(split(value, f"{name}[{i}]", 1) for i, value in enumerate(values))
        return None if values is None else _Given(values, name)

    def in_output_order(values: Any) -> Any:
        by_name = isinstance(values, dict) and not returns_dict and values.keys() == set(names)
        ordered = tuple(values[name] for name in names) if by_name else values
        return ordered[0] if by_name and outputs == 1 else ordered

    parts = (
        split(x, "x", inputs),
        split(in_output_order(y), "y", outputs),
        split(in_output_order(weight), "sample_weight", outputs),
    )
    known = feature_names.recall(model)
    features = {given: known.get(index, ()) for index, given in enumerate(nests.flatten(parts[0]))}
    parts = nests.each(lambda g: Column(g.values, g.name, model.variable_dtype, features.get(g, ())), parts)
    first, *others = nests.flatten(parts)
    if declared and len(nests.flatten(parts[0])) != inputs:
        raise ValueError(
            f"The model has {inputs} inputs. Pass x as a tuple or dict with the records of each."
        )
    for column in others:
        if len(column) != len(first):
            raise ValueError(f"{column.name} has {len(column)} records, but {first.name} has {len(first)}.")
    return parts


def _check_steps(column: Column, source: Column) -> None:
    if column.spec.shape.rank < 2:
        raise ValueError(
            f"The model returns a value for each step, but {column.name} has one for each sequence. Give a "
            "target for each step, or set return_sequences=False on the last recurrent layer."
        )
    wrong = np.flatnonzero(column.shapes[:, 0] != source.shapes[:, 0])
    if wrong.size:
        counts = column.shapes[wrong[0], 0], source.shapes[wrong[0], 0]
        raise ValueError(
            f"Record {wrong[0]} has {counts[0]} steps in {column.name} but {counts[1]} in {source.name}."
        )
