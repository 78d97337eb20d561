"""The names of a model's features and targets, as training on DataFrames found them.

Keras saves nothing of ours for a model, so they are kept, by input and output, on its first recurrent layer.
Our layers put them in their config, and a .keras file then has them too.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import keras

from keras_gated.compat import private

_TARGET = "target:"


def recall(model: keras.Model, targets: bool = False) -> dict[int, tuple[str, ...]]:
    """The known names, by the position of their input, or their output, among the model's flat ones."""
    stored = getattr(_keeper(model), "feature_names", None) or {}
    prefix = _TARGET if targets else ""
    if keys := _keys(model, targets):
        return {i: tuple(stored[prefix + key]) for i, key in enumerate(keys) if prefix + key in stored}
    positions = {key.removeprefix(prefix): names for key, names in stored.items() if key.startswith(prefix)}
    return {int(key): tuple(names) for key, names in positions.items() if key.isdecimal()}


def remember(model: keras.Model, names: Mapping[int, Sequence[str]], targets: bool = False) -> None:
    """Add to what `recall` returns."""
    keeper, prefix = _keeper(model), _TARGET if targets else ""
    keys = dict(enumerate(_keys(model, targets)))
    if new := {f"{prefix}{keys.get(index, index)}": list(columns) for index, columns in names.items()}:
        vars(keeper)["feature_names"] = (getattr(keeper, "feature_names", None) or {}) | new


def _keeper(model: keras.Model) -> Any:
    layers = [
        k for k in private.all_layers(model) if isinstance(k, keras.layers.RNN | keras.layers.Bidirectional)
    ]
    return next((k for k in layers if hasattr(k, "stock_masking")), model)


def _keys(model: keras.Model, targets: bool) -> list[str]:
    """The inputs' or outputs' names, so that another model that shares the layer does not take these."""
    declared = keras.tree.flatten(private.declared_inputs(model))
    if not targets:
        return list(map(private.input_name, declared))
    outputs = keras.tree.flatten(model.outputs) if declared else []
    return [f"{private.input_name(tensor)}:{index}" for index, tensor in enumerate(outputs)]
