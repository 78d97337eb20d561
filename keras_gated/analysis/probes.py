"""Made-up inputs for a model, and the comparison of two runs on them."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_gated.compat import private

TOLERANCE = {"float16": 2e-2, "bfloat16": 5e-2, "float32": 2e-4, "float64": 1e-6}
_UNKNOWN = ["zq-unknown", "Ünknöwn\u00a0İ", "未知", "<br />x.y"]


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
        is_text = isinstance(x, np.ndarray) and x.dtype.kind in "OSUT"
        dtype = "string" if is_text else keras.backend.standardize_dtype(x.dtype)
        dtype = model.variable_dtype if isinstance(x, np.ndarray) and dtype == "float64" else dtype
        return tf.TensorSpec([None, *x.shape[1:]], dtype, name or getattr(x, "name", None))

    if not model.built:
        raise ValueError(
            f"Model '{model.name}' has no weights yet. Start it with `keras.Input`, or call it once."
        )
    if example is not None:
        given = keras.tree.map_structure(lambda x: spec(x if _is_spec(x) else np.asarray(x)), _whole(example))
        flat, declared = keras.tree.flatten(given), keras.tree.flatten(private.declared_inputs(model))
        is_data = not any(map(_is_spec, keras.tree.flatten(example)))
        if is_data and [x.shape.rank for x in flat] == [len(x.shape) for x in declared]:
            # The model knows which axes are free.
            return keras.tree.pack_sequence_as(given, list(map(spec, declared)))
        fits = len(flat) == len(declared) and all(map(_fits, flat, declared, strict=True))
        if is_data and declared and not fits:
            wanted = " and one of ".join(str(x.shape) for x in declared)
            raise ValueError(
                f"`example` must be one batch, with an array of shape {wanted}. Stack records of one length, "
                "as in `np.stack(records)` or `record[None]`."
            )
        return given
    if declared := private.declared_inputs(model):
        return keras.tree.map_structure(spec, declared[0])
    shape = (model.get_build_config() or {}).get("input_shape")
    if shape is None:
        raise ValueError(f"The inputs of model '{model.name}' are not known. Pass a batch as `example=`.")
    return keras.tree.map_shape_structure(
        lambda s: tf.TensorSpec([None, *s[1:]], model.variable_dtype), shape
    )


def example_arrays(example: Any, specs: Sequence[tf.TensorSpec]) -> list[np.ndarray]:
    """The flat values of an example, in the types of `specs`. None if it has only specs."""
    given = [] if example is None else keras.tree.flatten(_whole(example))
    if any(map(_is_spec, given)):
        return []
    return [np.asarray(x).astype(s.dtype.as_numpy_dtype) for x, s in zip(given, specs, strict=False)]


def _fits(given: tf.TensorSpec, declared: keras.KerasTensor) -> bool:
    """Keras adds or drops a last axis of size 1."""
    shorter, longer = sorted((tuple(given.shape), declared.shape), key=len)
    return len(longer) == len(shorter) or (len(longer) == len(shorter) + 1 and longer[-1] == 1)


def _is_spec(x: Any) -> bool:
    return isinstance(x, tf.TensorSpec | keras.KerasTensor)


def _whole(example: Any) -> Any:
    """A list of strings is one batch, and not several inputs."""
    if isinstance(example, dict):
        return {key: _whole(value) for key, value in example.items()}
    if not isinstance(example, list | tuple):
        return example
    is_text = all(isinstance(value, str) for value in keras.tree.flatten(example))
    return (
        np.array(example, object)
        if is_text and isinstance(example, list)
        else type(example)(map(_whole, example))
    )


def make_input(
    random: np.random.Generator,
    model: keras.Model,
    spec: tf.TensorSpec,
    shape: Sequence[int],
    vocabulary: int | None,
    words: int = 9,
    masked: float = 0.25,
) -> np.ndarray:
    """Random values, with a share of the steps set to each value that the model masks.

    A text that the model cuts into tokens has at least so many `words`.
    """
    dtype = spec.dtype.as_numpy_dtype
    if spec.dtype == tf.string:
        return _make_text(random, model, shape, words)
    if not (vocabulary or spec.dtype.is_floating) and (
        keys := _keys(model, keras.layers.IntegerLookup, [-7, 2**30])
    ):
        return random.choice(keys, shape).astype(dtype)
    if vocabulary or not spec.dtype.is_floating:
        tokens = random.integers(min(1, (vocabulary or 1) - 1), vocabulary or 2, shape)
        return np.where(_gaps(random, shape, masked), 0, tokens).astype(dtype)
    values = random.normal(0, 0.7, shape)
    for layer in private.all_layers(model):
        if isinstance(layer, keras.layers.Masking) and len(shape) > 2:
            values[_gaps(random, shape[:2], masked)] = layer.mask_value
    return values.astype(dtype)


def _gaps(random: np.random.Generator, shape: Sequence[int], share: float) -> np.ndarray:
    """The first row has none, as in a batch that is padded to its longest row."""
    gaps = random.random(shape) < share
    gaps[:1] = False
    return gaps


def padding_value(x: np.ndarray, mask_value: float) -> Any:
    """What a batch is padded with, in a model whose `Masking` has this value."""
    if x.dtype.kind == "O":
        return ""
    return mask_value if x.dtype.kind == "f" and x.ndim > 2 else 0


def _keys(model: keras.Model, kind: type, unknown: list[Any]) -> list[Any]:
    """Values that the model's lookups of a kind know, and others if they all take those."""
    lookups: list[Any] = [layer for layer in private.all_layers(model) if isinstance(layer, kind)]
    lookups = [layer for layer in lookups if not layer.invert]
    known = [layer.get_vocabulary(include_special_tokens=False) for layer in lookups]
    closed = [set(words) for words, layer in zip(known, lookups, strict=True) if not layer.num_oov_indices]
    if closed:
        return sorted(set.intersection(*closed))
    return [key for words in known for key in [*words[:20], *words[-5:], *unknown]]


def _make_text(
    random: np.random.Generator, model: keras.Model, shape: Sequence[int], words: int
) -> np.ndarray:
    keys = np.array(_keys(model, keras.layers.StringLookup, _UNKNOWN) or _UNKNOWN, object)
    if (
        len(shape) > 2
        or shape[1:] not in ([], [1])
        or not any(isinstance(layer, keras.layers.TextVectorization) for layer in private.all_layers(model))
    ):
        return random.choice(keys, shape)
    styles = (str, str, str.upper, "{}, ".format, " ({}!)\t".format)
    texts = [
        " ".join(
            styles[random.integers(len(styles))](key)
            for key in random.choice(keys, 2 * words + 3 * (row % 4))
        )
        for row in range(shape[0])
    ]
    return np.array(texts, object).reshape(shape)


def is_finite(output: Any) -> bool:
    values = np.asarray(output)
    return values.dtype.kind != "f" or bool(np.isfinite(values).all())


def scale_of(output: Any) -> float:
    """The largest finite magnitude in an output."""
    if np.asarray(output).dtype.kind == "O":
        return 0.0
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
        if np.asarray(pair[1]).dtype.kind == "O":  # strings count as numbers that are equal or not
            words: dict[bytes, int] = {}
            number = np.vectorize(lambda s, w=words: w.setdefault(tf.compat.as_bytes(s), len(w)), [int])
            pair = number(pair[0]), number(pair[1])
        got, want = (np.asarray(x).astype(np.float64) for x in pair)
        if got.shape != want.shape:
            raise MismatchError(f"{what}: output {index} has the shape {got.shape}, not {want.shape}.")
        finite = np.isfinite(want)
        if want.size and not finite.any():
            raise MismatchError(
                f"{what}: Keras itself gives no finite value for output {index}. Check the weights, or pass "
                "typical inputs as `example=` (--example)."
            )
        scale = max(scale_of(want), scales[index] if scales else 0, float(np.finfo(np.float32).tiny))
        error = np.abs(got[finite] - want[finite]).max(initial=0) / scale
        if not error <= tolerance:
            raise MismatchError(
                f"{what}: output {index} differs by {error:.2g} of its scale, above {tolerance:g}."
            )
        worst = max(worst, float(error))
    return worst
