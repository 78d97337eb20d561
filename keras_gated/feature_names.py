"""The names of a model's features, as training on DataFrames found them.

Keras saves nothing of ours for a model, so they are kept, by input, on its first recurrent layer. Our
layers put them in their config, and a .keras file then has them too.
"""

from collections.abc import Sequence
from typing import Any

import keras

from keras_gated import private


def recall(model: keras.Model) -> dict[int, tuple[str, ...]]:
    """The known names, by the position of their input among the model's flat inputs."""
    stored = getattr(_keeper(model), "feature_names", None) or {}
    if keys := _keys(model):
        return {index: tuple(stored[key]) for index, key in enumerate(keys) if key in stored}
    return {int(key): tuple(names) for key, names in stored.items() if key.isdecimal()}


def remember(model: keras.Model, names: dict[int, Sequence[str]]) -> None:
    """Add to what `recall` returns."""
    keeper, keys = _keeper(model), _keys(model)
    if new := {keys[index] if keys else str(index): list(own) for index, own in names.items()}:
        vars(keeper)["feature_names"] = (getattr(keeper, "feature_names", None) or {}) | new


def _keeper(model: keras.Model) -> Any:
    layers = [
        k for k in private.all_layers(model) if isinstance(k, keras.layers.RNN | keras.layers.Bidirectional)
    ]
    return next((k for k in layers if hasattr(k, "stock_masking")), model)


def _keys(model: keras.Model) -> list[str]:
    """The inputs' names, so that another model that shares the layer does not take these for its own."""
    return [private.input_name(tensor) for tensor in keras.tree.flatten(private.declared_inputs(model))]
