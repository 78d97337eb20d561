"""What stock Keras layers do along the time axis. Types are exact: a subclass may do anything."""

import inspect
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from keras_gated.tensors import merge_steps, split_steps

_EACH_VALUE = {
    *(layers.Activation, layers.ReLU, layers.LeakyReLU, layers.ELU, layers.Identity, layers.Rescaling),
    *(
        layers.Dropout,
        layers.SpatialDropout1D,
        layers.GaussianNoise,
        layers.GaussianDropout,
        layers.AlphaDropout,
    ),
    *(layers.Add, layers.Subtract, layers.Multiply, layers.Average, layers.Maximum, layers.Minimum),
    *(layers.Embedding, layers.TimeDistributed, layers.ActivityRegularization),
}
_ALONG_AXIS = {
    *(layers.Dense, layers.Masking, layers.Softmax, layers.Concatenate, layers.Normalization),
    *(
        layers.LayerNormalization,
        layers.BatchNormalization,
        layers.UnitNormalization,
        layers.RMSNormalization,
    ),
}
_CONVOLUTIONS = {layers.Conv1D, layers.Conv2D, layers.Conv3D, layers.SeparableConv1D, layers.DepthwiseConv1D}


def is_stepwise(layer: Any, rank: int) -> bool:
    """Whether each step of the output depends on the same step of the input alone."""
    if rank < 3 and getattr(layer, "activation", None) in (
        keras.activations.softmax,
        keras.activations.log_softmax,
    ):
        return False
    if type(layer) in _ALONG_AXIS:
        return all(
            axis % rank > 1 for axis in keras.tree.flatten(getattr(layer, "axis", -1)) if axis is not None
        )
    return type(layer) in _EACH_VALUE or reach(layer) == 0


def reach(layer: Any) -> int | None:
    """For a convolution that keeps the number of steps, how many other steps each output reads."""
    if type(layer) not in _CONVOLUTIONS or layer.data_format != "channels_last" or layer.strides[0] != 1:
        return None
    others = (layer.kernel_size[0] - 1) * layer.dilation_rate[0]
    return None if others and layer.padding == "valid" else others


def pooling(layer: Any) -> str | None:
    """ "average" or "max" for a layer that pools over all steps."""
    kind = {layers.GlobalAveragePooling1D: "average", layers.GlobalMaxPooling1D: "max"}.get(type(layer))
    return kind if kind and layer.data_format == "channels_last" else None


def time_distributed(layer: Any, inputs: tf.Tensor, training: Any = None, mask: Any = None) -> tf.Tensor:
    """`TimeDistributed.call`, in one call for all steps.

    Where the number of steps is unknown, Keras 3.16's own returns as many steps as there are rows.
    """
    takes = inspect.signature(layer.layer.call).parameters
    options = {"training": training, "mask": None if mask is None else merge_steps(mask)}
    given = {name: value for name, value in options.items() if name in takes and value is not None}
    return split_steps(layer.layer.call(merge_steps(inputs), **given), inputs)
