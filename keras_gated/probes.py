"""Made-up inputs for a model, and the comparison of two runs on them."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_gated import private

TOLERANCE = {"float16": 2e-2, "bfloat16": 5e-2, "float32": 2e-4, "float64": 1e-6}


class MismatchError(ValueError):
    """Two versions of a model gave different results."""


def tolerance(model: keras.Model) -> float:
    """How far two computations of a model may differ, by its least precise layer."""
    return max(TOLERANCE.get(layer.compute_dtype, 0) for layer in private.all_layers(model))


def input_specs(model: keras.Model, example: Any = None) -> Any:
    """The model's inputs, as nested `tf.TensorSpec`s with a free batch axis.

    `example` may hold arrays or specs. A subclassed model needs it if its inputs are not float32.
    """

    def spec(x: Any, name: str | None = None) -> tf.TensorSpec:
        dtype = keras.backend.standardize_dtype(x.dtype)
        dtype = model.variable_dtype if isinstance(x, np.ndarray) and dtype == "float64" else dtype
        return tf.TensorSpec([None, *x.shape[1:]], dtype, name or getattr(x, "name", None))

    if not model.built:
        raise ValueError(
            f"Model '{model.name}' has no weights yet. Start it with `keras.Input`, or call it once."
        )
    if example is not None:
        return keras.tree.map_structure(lambda x: spec(x if hasattr(x, "name") else np.asarray(x)), example)
    if declared := private.declared_inputs(model):
        return keras.tree.map_structure(spec, declared[0])
    shape = (model.get_build_config() or {}).get("input_shape")
    if shape is None:
        raise ValueError(f"The inputs of model '{model.name}' are not known. Pass a batch as `example=`.")
    return keras.tree.map_shape_structure(
        lambda s: tf.TensorSpec([None, *s[1:]], model.variable_dtype), shape
    )


def make_input(
    random: np.random.Generator,
    model: keras.Model,
    spec: tf.TensorSpec,
    shape: Sequence[int],
    vocabulary: int | None,
) -> np.ndarray:
    """Random values, with some whole steps set to each value that the model masks."""
    dtype = spec.dtype.as_numpy_dtype
    if vocabulary or not spec.dtype.is_floating:
        tokens = random.integers(0, vocabulary or 2, shape)
        return np.where(random.random(shape) < 0.2, 0, tokens).astype(dtype)
    values = random.normal(0, 0.7, shape)
    for layer in private.all_layers(model):
        if isinstance(layer, keras.layers.Masking) and len(shape) > 2:
            values[random.random(shape[:2]) < 0.25] = layer.mask_value
    return values.astype(dtype)


def scale_of(output: Any) -> float:
    """The largest finite magnitude in an output."""
    values = np.abs(np.asarray(output).astype(np.float64))
    return float(values[np.isfinite(values)].max(initial=0))


def check_same(
    actual: Any, expected: Any, tolerance: float, what: str, scales: Sequence[float] = ()
) -> float:
    """Return the largest difference, relative to each output's scale. Raise if it is above `tolerance`.

    `scales` has those found on other inputs, which keep a value that happens to be near 0 from counting.
    """
    worst = 0.0
    for index, pair in enumerate(zip(keras.tree.flatten(actual), keras.tree.flatten(expected), strict=True)):
        got, want = (np.asarray(x).astype(np.float64) for x in pair)
        if got.shape != want.shape:
            raise MismatchError(f"{what}: output {index} has the shape {got.shape}, not {want.shape}.")
        finite = np.isfinite(want)
        if want.size and not finite.any():
            raise MismatchError(
                f"{what}: Keras itself gives no finite value for output {index}. Check the weights, or pass "
                "typical inputs as `example=`."
            )
        scale = max(scale_of(want), scales[index] if scales else 0, float(np.finfo(np.float32).tiny))
        error = np.abs(got[finite] - want[finite]).max(initial=0) / scale
        if not error <= tolerance:
            raise MismatchError(
                f"{what}: output {index} differs by {error:.2g} of its scale, above {tolerance:g}."
            )
        worst = max(worst, float(error))
    return worst
