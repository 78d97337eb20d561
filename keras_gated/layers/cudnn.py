"""On a GPU, hands eligible layers to stock Keras, which runs them on cuDNN."""

import functools
from typing import Any

import keras
import tensorflow as tf

from keras_gated import private
from keras_gated.cells.config import OPTIONS
from keras_gated.cells.gru import GRUCell
from keras_gated.cells.lstm import LSTMCell
from keras_gated.cells.recurrence import Tensors
from keras_gated.scan import masks
from keras_gated.tensors import dimensions

_STOCK: dict[Any, Any] = {LSTMCell: keras.layers.LSTM, GRUCell: keras.layers.GRU}


def on_gpu() -> bool:
    """Whether TensorFlow has a GPU to place the layers on."""
    return bool(tf.config.get_visible_devices("GPU"))


def supports(cell: Any) -> bool:
    """Whether cuDNN has this cell's equations."""
    return (
        type(cell) in _STOCK
        and cell.activation is keras.activations.tanh
        and cell.recurrent_activation is keras.activations.sigmoid
        and cell.use_bias
        and getattr(cell, "reset_after", True)
        and not cell.mask_each_gate
        and not any(getattr(cell, name, None) for name in OPTIONS if name != "learn_initial_state")
    )


def is_eligible(layer: Any) -> bool:
    """Whether this call of the layer should run on cuDNN, which XLA cannot compile."""
    return bool(getattr(layer, "use_cudnn", "auto")) and supports(layer.cell) and not private.inside_xla()


@functools.cache
def _stock_layer(kind: Any, features: int, units: int, dtype: str) -> keras.Layer:
    """A stock layer whose own weights are never used, so that one serves every layer of its size."""
    blank = {"kernel_initializer": "zeros", "recurrent_initializer": "zeros", "seed": 0}
    with tf.init_scope(), tf.device("CPU"):
        stock = kind(units, return_sequences=True, return_state=True, dtype=dtype, **blank)
        stock.build((None, None, features))
    return stock


def run(layer: Any, x: tf.Tensor, state: Tensors, mask: Any, training: bool) -> tuple[Tensors, Tensors]:
    """Do the work of `RNN.run` in a stock layer that borrows our weights."""
    cell = layer.cell
    if training and cell.dropout:
        batch, _, features = dimensions(x)
        x *= cell.draw_noise([batch, features], dimensions(state[0]), x.dtype).inputs[0][:, None]
    if layer.go_backwards:
        x, mask = tf.reverse(x, [1]), None if mask is None else tf.reverse(mask, [1])
    stock = _stock_layer(_STOCK[type(cell)], x.shape[-1], cell.units, layer.dtype_policy.name)
    weights = [tf.convert_to_tensor(w) for w in (cell.kernel, cell.recurrent_kernel, cell.bias)]
    seeds = [tf.zeros(v.shape, v.dtype) for v in stock.non_trainable_variables]

    def call(x: tf.Tensor, mask: Any) -> Any:
        return stock.stateless_call(weights, seeds, x, initial_state=list(state), mask=mask)[0]

    if mask is None:
        outputs, *final = call(x, None)
    else:  # cuDNN takes only rows that are padded at the end and not empty
        order, counts = masks.packing(mask)
        packed = tf.gather(masks.where(mask, x), order, batch_dims=1)
        outputs, *final = call(packed, tf.sequence_mask(tf.maximum(counts[:, -1], 1), dimensions(x)[1]))
        outputs = tf.gather(tf.concat([state[0][:, None], outputs], 1), counts, batch_dims=1)
        final = masks.hold(counts[:, -1] > 0, final, state)
    return [outputs][: layer.return_sequences], final
