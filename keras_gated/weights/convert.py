"""`convert`: a trained stock model on our layers."""

import functools
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_gated.analysis import probes
from keras_gated.analysis.stand_ins import on_plain_loop, standing_in, stateless
from keras_gated.common.types import Example
from keras_gated.compat import private
from keras_gated.layers import feature_names
from keras_gated.layers.time_distributed import WRAPPERS
from keras_gated.weights import stock


def convert(model: keras.Model, *, example: Example | None = None) -> keras.Model:
    """Return a copy of a Sequential or functional model with our recurrent layers in place of stock ones.

    The copy has its own weights and is not compiled. Its outputs are checked against the model's.
    Stock Keras loses the mask after a recurrent layer, and the trained weights have learned to live with
    that, so converted layers lose it too: they have `stock_masking=True`.

    Args:
        model: A built model. It may have nested models, and shared and bidirectional layers.
        example: A typical batch for the check. Needed only where random values are not valid inputs.
    """
    if model.built and not private.declared_inputs(model):
        raise ValueError(
            f"'{model.name}' is a subclassed model, whose code makes its layers. Change the import "
            "there and call `set_weights`; or pass it to `export_onnx` as it is."
        )
    specs = probes.input_specs(model, example)
    copies: dict[int, Any] = {}

    def copy(layer: Any) -> Any:
        if id(layer) not in copies:
            if isinstance(layer, keras.Model) and private.declared_inputs(layer):
                copies[id(layer)] = keras.models.clone_model(layer, clone_function=copy)
            elif type(layer) in WRAPPERS:
                copies[id(layer)] = type(layer)(**layer.get_config() | {"layer": copy(layer.layer)})
            else:
                copies[id(layer)] = stock.twin(layer)
        return copies[id(layer)]

    converted = copy(model)
    converted.set_weights(model.get_weights())
    old, new = (
        [k for k in private.all_layers(m) if isinstance(k, keras.layers.RNN)] for m in (model, converted)
    )
    for source, target in zip(old, new, strict=True):
        for a, b in zip(
            keras.tree.flatten(source.states or []), keras.tree.flatten(target.states or []), strict=True
        ):
            b.assign(a.numpy())
    feature_names.remember(converted, dict(feature_names.recall(model)))
    _check(model, converted, specs, example)
    return converted


def _check(model: keras.Model, converted: keras.Model, specs: Any, example: Any) -> None:
    random = np.random.default_rng(0)
    layers = private.all_layers(model)
    vocabulary = min((k.input_dim for k in layers if isinstance(k, keras.layers.Embedding)), default=None)

    def make(spec: tf.TensorSpec, declared: Any) -> np.ndarray:
        shape = [declared.shape[0] or 3, *(n or 32 for n in spec.shape[1:])]
        return probes.make_input(random, model, spec, shape, vocabulary if len(shape) < 3 else None)

    inputs = (
        keras.tree.map_structure(make, specs, private.declared_inputs(model)[0])
        if example is None
        else example
    )
    inputs = keras.tree.map_structure(tf.convert_to_tensor, inputs)

    def run(which: keras.Model) -> Any:
        with standing_in(which, stateless, on_plain_loop) as stand_in:
            return stand_in(inputs)

    with tf.device("CPU"):
        actual, expected = (
            tf.function(functools.partial(run, m), autograph=False)() for m in (converted, model)
        )
    probes.check_same(
        actual, expected, probes.tolerance(model), "The converted model differs from the original"
    )
