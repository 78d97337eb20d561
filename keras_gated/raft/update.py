"""One iteration: encode the motion, step the GRU, and read off a correction to the flow."""

from typing import Any

import keras
import tensorflow as tf

from keras_gated.cells.conv import ConvGRUCell, SepConvGRUCell
from keras_gated.common.tensors import Tensors
from keras_gated.raft.blocks import Conv, initializer
from keras_gated.raft.correlation import LEVELS
from keras_gated.raft.sizes import Size


class Chain(keras.layers.Layer):
    """Convolutions, given as (filters, window), with a ReLU after each except a `linear` last one."""

    def __init__(self, channels: int, *shapes: tuple[int, int], linear: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.convs = []
        for number, (filters, window) in enumerate(shapes, 1):
            activation = None if linear and number == len(shapes) else "relu"
            self.convs.append(Conv(channels, filters, window, activation=activation, dtype=self.dtype_policy))
            channels = filters
        self.built = True

    def call(self, x: tf.Tensor) -> tf.Tensor:
        for conv in self.convs:
            x = conv(x)
        return x


class UpdateBlock(keras.layers.Layer):
    """The motion encoder, the GRU and the flow head. The GRU's input is [context, motion, flow]."""

    def __init__(self, size: Size, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        dtype, samples = self.dtype_policy, LEVELS * (2 * size.radius + 1) ** 2
        self.correlation_branch = Chain(
            samples, *zip(size.correlation_branch, (1, 3), strict=False), dtype=dtype
        )
        self.flow_branch = Chain(2, *zip(size.flow_branch, (7, 3), strict=True), dtype=dtype)
        branches = size.correlation_branch[-1] + size.flow_branch[-1]
        self.merge = Chain(branches, (size.motion - 2, 3), dtype=dtype)
        cell, window = (SepConvGRUCell, 5) if size.separable else (ConvGRUCell, 3)
        self.gru = cell(
            size.hidden,
            window,
            padding="same",
            data_format="channels_last",
            kernel_initializer=initializer(),
            recurrent_initializer=initializer(),
            dtype=dtype,
        )
        self.gru.build((None, None, None, size.context + size.motion))
        self.flow_head = Chain(size.hidden, (size.head, 3), (2, 3), linear=True, dtype=dtype)
        self.built = True

    def call(
        self, hidden: tf.Tensor, correlation: tf.Tensor, flow: tf.Tensor, context: Tensors
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the new state and the correction. `context` is from `gru.project_constant`."""
        motion = self.merge(tf.concat([self.correlation_branch(correlation), self.flow_branch(flow)], -1))
        hidden, _ = self.gru(tf.concat([motion, flow], -1), hidden, constant=context, training=False)
        return hidden, self.flow_head(hidden)
