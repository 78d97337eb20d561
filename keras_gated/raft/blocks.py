"""Convolution and normalization with PyTorch's conventions, which RAFT's weights assume."""

from typing import Any

import keras
import tensorflow as tf

from keras_gated.compat import private_tf
from keras_gated.raft.fused import EPSILON, instance_norm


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
        elif max(self.kernel_size) > 1 and not tf.config.get_visible_devices("GPU"):
            kernel = tf.convert_to_tensor(kernel)
            if private_tf.is_watched([kernel]):
                return _convolve(inputs, kernel)
        return super().convolution_op(inputs, kernel)


@tf.custom_gradient
def _convolve(x: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Any]:
    """A size-keeping convolution whose gradients are forward convolutions, the fastest kind on a CPU."""

    def gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        margins = [[0, 0], *([side // 2] * 2 for side in kernel.shape[:2]), [0, 0]]
        # With batch and channels exchanged, the upstream gradient is a kernel as large as the frame.
        images, window = tf.transpose(tf.pad(x, margins), [3, 1, 2, 0]), tf.transpose(upstream, [1, 2, 0, 3])
        of_kernel = tf.transpose(tf.nn.conv2d(images, window, 1, "VALID"), [1, 2, 0, 3])
        flipped = tf.transpose(tf.reverse(kernel, [0, 1]), [0, 1, 3, 2])
        return tf.nn.conv2d(upstream, flipped, 1, "SAME"), tf.ensure_shape(of_kernel, kernel.shape)

    return tf.nn.conv2d(x, kernel, 1, "SAME"), gradients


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
