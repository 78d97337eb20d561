"""Convolution and normalization with PyTorch's conventions, which RAFT's weights assume."""

from typing import Any

import keras
import tensorflow as tf

from keras_gated.raft.native import EPSILON, instance_norm


def initializer(encoder: bool = False) -> keras.Initializer:
    """He-normal by fan-out in an encoder, and PyTorch's default elsewhere."""
    if encoder:
        return keras.initializers.VarianceScaling(2, "fan_out", "untruncated_normal")
    return keras.initializers.VarianceScaling(1 / 3, "fan_in", "uniform")


class Conv(keras.layers.Conv2D):
    """A built convolution that pads both ends alike. At stride 2, Keras's "same" does not."""

    def __init__(
        self, channels: int, filters: int, window: int, stride: int = 1, encoder: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(
            filters,
            window,
            stride,
            padding="same" if stride == 1 else "valid",
            data_format="channels_last",
            kernel_initializer=initializer(encoder),
            **kwargs,
        )
        self.margin = 0 if stride == 1 else window // 2
        self.build((None, None, None, channels))

    def convolution_op(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        if self.margin:
            inputs = tf.pad(inputs, [[0, 0], [self.margin] * 2, [self.margin] * 2, [0, 0]])
        return super().convolution_op(inputs, kernel)


class ConvNorm(keras.layers.Layer):
    """An encoder's convolution, then "instance", "batch" or no normalization."""

    def __init__(
        self, channels: int, filters: int, window: int, stride: int, norm: str | None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.norm = norm
        self.conv = Conv(channels, filters, window, stride, encoder=True, dtype=self.dtype_policy)
        if norm == "batch":
            self.batch_norm = keras.layers.BatchNormalization(
                momentum=0.9, epsilon=EPSILON, dtype=self.dtype_policy
            )
            self.batch_norm.build((None, None, None, filters))
        self.built = True

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        x = self.conv(x)
        if self.norm == "batch":
            return self.batch_norm(x, training=training)
        return instance_norm(x) if self.norm == "instance" else x
