"""Copies of a model's stock recurrent layers as ours, which an export knows how to lower."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_gated.analysis.padded import RECURRENT
from keras_gated.analysis.stand_ins import original, routed, standing_in
from keras_gated.compat import private
from keras_gated.export.inference import for_inference
from keras_gated.weights import stock


def make_twins(model: keras.Model, specs: Any) -> dict[int, keras.Layer]:
    """By the stock layer's id. The model is traced on its nested specs, to learn what each layer is given."""
    twins: dict[int, keras.Layer] = {}

    def build(layer: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if _has_twin(layer) and id(original(layer)) not in twins:
            with tf.init_scope(), keras.name_scope("twin"):
                twins[id(original(layer))] = twin = stock.twin(layer)
                twin.build(tuple((args[0] if args else kwargs["sequences"]).shape))
                twin.set_weights(layer.get_weights())
        return call(*args, **kwargs)

    def trace(*inputs: tf.Tensor) -> None:
        with standing_in(model, for_inference, routed(build)) as stand_in:
            stand_in(keras.tree.pack_sequence_as(specs, inputs))

    if any(map(_has_twin, private.all_layers(model))):
        tf.function(trace, autograph=False).get_concrete_function(*keras.tree.flatten(specs))
    return twins


def _has_twin(layer: keras.Layer) -> bool:
    return isinstance(layer, RECURRENT) and stock.has_twin(layer)
