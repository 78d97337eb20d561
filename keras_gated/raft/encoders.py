"""The network that takes a frame to 1/8 resolution, for features and for context."""

from typing import Any

import keras
import tensorflow as tf

from keras_gated.raft.blocks import Conv, ConvNorm
from keras_gated.raft.sizes import Size


class Block(keras.layers.Layer):
    """A residual block, plain or bottleneck. Unlike in ResNet, a ReLU also comes before the sum."""

    def __init__(
        self, channels: int, filters: int, stride: int, bottleneck: bool, norm: str | None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if bottleneck:
            narrow = filters // 4
            shapes = [(channels, narrow, 1, 1), (narrow, narrow, 3, stride), (narrow, filters, 1, 1)]
        else:
            shapes = [(channels, filters, 3, stride), (filters, filters, 3, 1)]
        dtype = self.dtype_policy
        self.branch = [ConvNorm(*shape, norm, dtype=dtype) for shape in shapes]
        self.shortcut = ConvNorm(channels, filters, 1, stride, norm, dtype=dtype) if stride > 1 else None
        self.built = True

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        y = x
        for layer in self.branch:
            y = tf.nn.relu(layer(y, training=training))
        return tf.nn.relu(y + (x if self.shortcut is None else self.shortcut(x, training=training)))


class Encoder(keras.layers.Layer):
    """A stem, three stages of two blocks, and a linear map to `filters` channels."""

    def __init__(self, size: Size, filters: int, norm: str | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        dtype, (first, second, third) = self.dtype_policy, size.stages
        self.stem = ConvNorm(3, first, 7, 2, norm, dtype=dtype)
        self.blocks = [
            Block(*shape, size.bottleneck, norm, dtype=dtype)
            for channels, width, stride in ((first, first, 1), (first, second, 2), (second, third, 2))
            for shape in ((channels, width, stride), (width, width, 1))
        ]
        self.head = Conv(third, filters, 1, encoder=True, dtype=dtype)
        self.built = True

    def call(self, frames: tf.Tensor, training: bool = False) -> tf.Tensor:
        x = tf.nn.relu(self.stem(frames, training=training))
        for block in self.blocks:
            x = block(x, training=training)
        return self.head(x)
