"""Arranges what the user gives as the model's inputs and outputs are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras

from keras_gated.common import nests
from keras_gated.compat import private
from keras_gated.layers import feature_names
from keras_gated.training.records import Column


@dataclass(eq=False)
class _Given:
    values: Any
    name: str


class ColumnNames(NamedTuple):
    """The columns of the DataFrames of each flat input and each flat target, by its position."""

    inputs: dict[int, Sequence[str]]
    targets: dict[int, Sequence[str]]

    @classmethod
    def recall(cls, model: keras.Model) -> ColumnNames:
        return cls({**feature_names.recall(model)}, {**feature_names.recall(model, targets=True)})

    def remember(self, model: keras.Model) -> None:
        feature_names.remember(model, self.inputs)
        feature_names.remember(model, self.targets, targets=True)

    def with_those_of(self, columns: Any) -> ColumnNames:
        """Add what `as_columns` found. A single target column cannot be out of order, so its name is free."""
        inputs, targets = (enumerate(nests.flatten(part)) for part in columns[:2])
        return ColumnNames(
            self.inputs | {index: column.features for index, column in inputs if column.features},
            self.targets | {index: column.features for index, column in targets if len(column.features) > 1},
        )


def in_output_order(model: keras.Model, values: Any) -> Any:
    """Targets or weights that are given by the outputs' names, as the model returns those outputs."""
    names = getattr(model, "output_names", None) or []
    returns_dict = bool(private.declared_inputs(model)) and isinstance(getattr(model, "output", None), dict)
    if returns_dict or not isinstance(values, dict) or values.keys() != set(names):
        return values
    return tuple(values[name] for name in names) if len(names) > 1 else values[names[0]]


def as_columns(model: keras.Model, data: Sequence[Any], names: ColumnNames) -> tuple[Any, Any, Any]:
    """Nest (x, y, weight) as the model's inputs and outputs are, with a `Column` for each."""
    x, y, weight = data
    declared = keras.tree.flatten(private.declared_inputs(model))
    outputs = len(model.outputs) if declared else 0
    is_wrapped = len(declared) == 1 and isinstance(x, list | tuple) and len(x) == 1
    if is_wrapped and len(getattr(x[0], "shape", ())) == len(declared[0].shape):  # as `fit` allows
        x = x[0]

    def split(values: Any, name: str, expected: int) -> Any:
        if isinstance(values, dict):
            return {key: split(value, f"{name}[{key!r}]", 1) for key, value in values.items()}
        several = isinstance(values, tuple) and expected != 1
        if several or (isinstance(values, list) and 1 < expected == len(values)):
            return tuple(split(value, f"{name}[{i}]", 1) for i, value in enumerate(values))
        return None if values is None else _Given(values, name)

    parts = (
        split(x, "x", len(declared)),
        split(in_output_order(model, y), "y", outputs),
        split(in_output_order(model, weight), "sample_weight", outputs),
    )
    features = {
        given: known.get(index, ())
        for part, known in zip(parts, names, strict=False)
        for index, given in enumerate(nests.flatten(part))
    }
    parts = nests.each(lambda given: _column(given, model.variable_dtype, features.get(given, ())), parts)
    first, *others = nests.flatten(parts)
    if declared and len(nests.flatten(parts[0])) != len(declared):
        raise ValueError(
            f"The model has {len(declared)} inputs. Pass x as a tuple or dict with the records of each."
        )
    for column in nests.flatten(parts[0]):
        column.require_values()
    for column in others:
        if len(column) != len(first):
            raise ValueError(f"{column.name} has {len(column)} records, but {first.name} has {len(first)}.")
    return parts


def _column(given: _Given, floats: str, features: Sequence[str]) -> Column:
    if not isinstance(given.values, Column):
        return Column(given.values, given.name, floats, features)
    if features and given.values.features and tuple(features) != tuple(given.values.features):
        raise ValueError(
            f"The model was trained on the columns {list(features)}, but the dataset gives "
            f"{list(given.values.features)}. Give it the same names in the same order."
        )
    return given.values
