"""Every private Keras name that the package uses. tests/test_private.py pins each one."""

import functools
from typing import Any

import keras
from keras.src import backend
from keras.src.backend.common.autocast_scope import AutocastScope
from keras.src.backend.common.masking import get_keras_mask
from keras.src.layers.rnn.dropout_rnn_cell import DropoutRNNCell
from keras.src.utils.tracking import DotNotTrackScope as untracked

__all__ = ["AutocastScope", "DropoutRNNCell", "get_keras_mask", "untracked"]

Tensor = Any


def fused_lstm(*arguments: Any, **options: Any) -> Any:
    """What the stock LSTM tries before its loop. Raises NotImplementedError where the backend has none."""
    return backend.rnn.lstm(*arguments, **options)


def fused_gru(*arguments: Any, **options: Any) -> Any:
    return backend.rnn.gru(*arguments, **options)


def has_cudnn() -> bool:
    return bool(backend.rnn.cudnn_ok(keras.activations.tanh, keras.activations.sigmoid, False, True))


def read(weight: keras.Variable) -> Tensor:
    """A weight's value now, as a tensor. On TensorFlow, `value` is the variable itself."""
    return weight.__tf_tensor__() if hasattr(weight, "__tf_tensor__") else weight.value


def without_updates(layer: keras.Layer) -> keras.StatelessScope:
    """A scope in which nothing that is assigned lasts, and the layer's variables keep their values."""
    return keras.StatelessScope([(variable, variable.value) for variable in layer.variables])


@functools.cache
def layer_attributes() -> frozenset[str]:
    """The attributes in which Keras keeps its books on a layer."""
    layer = keras.layers.Identity(name="blank")
    return frozenset(vars(layer)) | {"_called", "_build_shapes_dict"}


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """A layer and every layer inside it."""
    return layer._flatten_layers()


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """The layers that a layer holds directly, in order."""
    return layer._flatten_layers(include_self=False, recursive=False)


def takes_training(layer: Any) -> bool:
    """Whether a layer's `call` has a `training` argument."""
    return getattr(layer, "_call_has_training_arg", False)


def draw_dropout_masks(layer: keras.layers.RNN, step: Tensor, state: Any) -> None:
    """Have an ordinary Keras cell draw the masks that it keeps for a whole sequence."""
    layer._maybe_config_dropout_masks(layer.cell, step, state)


def forget_dropout_masks(layer: keras.layers.RNN) -> None:
    """Undo `draw_dropout_masks`."""
    layer._maybe_reset_dropout_masks(layer.cell)


def declared_inputs(model: keras.Model) -> list[Any]:
    """The nested symbolic inputs of a Sequential or functional model in a list, or else an empty list."""
    functional = getattr(model, "_functional", None) or model
    return [functional._inputs_struct] if hasattr(functional, "_inputs_struct") else []


def input_name(tensor: keras.KerasTensor) -> str:
    """The name of a symbolic input's layer, which unlike the tensor's own is kept by saving."""
    return tensor._keras_history.operation.name


def policy_change(policy: keras.DTypePolicy) -> dict[str, Any]:
    """The attribute that gives a built layer another dtype policy."""
    return {"_dtype_policy": policy}


def compute_loss(model: keras.Model, x: Any, y: Any, y_pred: Any, weight: Any, training: bool) -> Tensor:
    """`model.compute_loss`, whether or not an override of it takes `training`."""
    return model._compute_loss(x, y, y_pred, weight, training)
