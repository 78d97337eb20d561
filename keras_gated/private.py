"""Every private Keras or TensorFlow name that the package uses. tests/test_private.py pins each one."""

import contextlib
import traceback
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common.autocast_scope import AutocastScope
from keras.src.backend.common.masking import get_keras_mask
from keras.src.layers.rnn.dropout_rnn_cell import DropoutRNNCell
from tensorflow.compiler.tf2xla.python.xla import dynamic_slice, dynamic_update_slice, optimization_barrier
from tensorflow.python.eager import record
from tensorflow.python.ops import control_flow_util

__all__ = [
    "AutocastScope",
    "DropoutRNNCell",
    "dynamic_slice",
    "dynamic_update_slice",
    "get_keras_mask",
    "optimization_barrier",
]


def is_watched(tensors: Sequence[tf.Tensor]) -> bool:
    """Whether a gradient tape is recording any of `tensors`."""
    return bool(record.should_record_backprop(list(tensors)))


def unrecorded() -> contextlib.AbstractContextManager[None]:
    """Pause every gradient tape."""
    return record.stop_recording()


def inside_xla() -> bool:
    """Whether the function being traced will be compiled as a whole."""
    return not tf.executing_eagerly() and control_flow_util.GraphOrParentsInXlaContext(
        tf.compat.v1.get_default_graph()
    )


def inside_exporter() -> bool:
    """Whether `model.export`, tf2onnx or the LiteRT converter is tracing. None of them says so itself."""
    exporters = ("keras.src.export.", "tf2onnx.", "tensorflow.lite.")
    return not tf.executing_eagerly() and any(
        frame.f_globals.get("__name__", "").startswith(exporters) for frame, _ in traceback.walk_stack(None)
    )


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """A layer and every layer inside it."""
    return layer._flatten_layers()


def takes_training(layer: Any) -> bool:
    """Whether a layer's `call` has a `training` argument."""
    return getattr(layer, "_call_has_training_arg", False)


def draw_dropout_masks(layer: keras.layers.RNN, step: tf.Tensor, state: Any) -> None:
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


def policy_change(layer: keras.Layer, policy: keras.DTypePolicy) -> tuple[Any, str, Any]:
    """The object, attribute and value that give a built layer another dtype policy."""
    return layer, "_dtype_policy", policy


def with_logits_of(probabilities: tf.Tensor, chosen: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """Let a selection from a softmax or sigmoid keep the logits that Keras's cross-entropies prefer."""
    if hasattr(probabilities, "_keras_logits"):
        chosen._keras_logits = tf.gather_nd(probabilities._keras_logits, places)
    return chosen


def compute_loss(model: keras.Model, x: Any, y: Any, y_pred: Any, weight: Any, training: bool) -> tf.Tensor:
    """`model.compute_loss`, whether or not an override of it takes `training`."""
    return model._compute_loss(x, y, y_pred, weight, training)


def build_metrics(model: keras.Model, y: Any, y_pred: Any) -> None:
    """Make the variables of a model's compiled metrics, and of those that track each output's loss."""
    for part in (model._compile_metrics, model._compile_loss):
        if part is not None and not part.built:
            with tf.init_scope():
                part.build(y, y_pred)
