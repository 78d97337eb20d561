"""The ConvLSTM layers. Their arguments have the names and order of Keras's ConvLSTM."""

from collections.abc import Sequence
from typing import Any, ClassVar

import keras

from keras_gated.cells.conv import ConvLSTMCell
from keras_gated.cells.convolutional import PerAxis
from keras_gated.common import arguments
from keras_gated.common.types import Activation, Constraint, Initializer, Regularizer
from keras_gated.layers.built_in_cell import WithBuiltInCell


class ConvLSTM(WithBuiltInCell):
    """The constructor of `ConvLSTM1D`, `ConvLSTM2D` and `ConvLSTM3D`."""

    cell_class, cell_name = ConvLSTMCell, "conv_lstm_cell"

    def __init__(
        self,
        filters: int,
        kernel_size: PerAxis,
        strides: PerAxis = 1,
        padding: str = "valid",
        data_format: str | None = None,
        dilation_rate: PerAxis = 1,
        activation: Activation = "tanh",
        recurrent_activation: Activation = "sigmoid",
        use_bias: bool = True,
        kernel_initializer: Initializer = "glorot_uniform",
        recurrent_initializer: Initializer = "orthogonal",
        bias_initializer: Initializer = "zeros",
        unit_forget_bias: bool = True,
        kernel_regularizer: Regularizer = None,
        recurrent_regularizer: Regularizer = None,
        bias_regularizer: Regularizer = None,
        activity_regularizer: Regularizer = None,
        kernel_constraint: Constraint = None,
        recurrent_constraint: Constraint = None,
        bias_constraint: Constraint = None,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        seed: int | None = None,
        return_sequences: bool = False,
        return_state: bool = False,
        go_backwards: bool = False,
        stateful: bool = False,
        *,
        unroll: bool = False,
        layer_norm: bool = False,
        zoneout: float | Sequence[float] = 0.0,
        drop_connect: float = 0.0,
        learn_initial_state: bool = False,
        peepholes: bool = False,
        projection: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**arguments.passed(locals()))


@keras.saving.register_keras_serializable("keras_gated")
class ConvLSTM1D(ConvLSTM):
    """The ConvLSTM of Shi et al. (2015), with no peepholes unless asked. W and U are 1-D convolutions:

        i = sigmoid(Wi x + Ui h + bi)
        f = sigmoid(Wf x + Uf h + bf)
        g = tanh(Wg x + Ug h + bg)
        o = sigmoid(Wo x + Uo h + bo)
        c' = f * c + i * g
        h' = o * tanh(c')

    Frames may have any size. Strides and padding change it as in a convolution.

    Args:
        filters: The number of channels in each gate and state.
        kernel_size: The size of both kernels, for all spatial axes or for each.
        strides, padding, dilation_rate: Those of the input's convolution. The state's keeps its size.
        data_format: "channels_last" or "channels_first".
        activation: Takes the place of tanh.
        recurrent_activation: Takes the place of the sigmoid.
        use_bias: Whether there is a bias b.
        unit_forget_bias: Whether f's bias starts at 1.
        kernel_initializer, recurrent_initializer, bias_initializer: For W, U and b.
        kernel_regularizer, recurrent_regularizer, bias_regularizer: For W, U and b.
        activity_regularizer: For the output.
        kernel_constraint, recurrent_constraint, bias_constraint: For W, U and b.
        dropout, recurrent_dropout: The share of x and of h dropped in training, once for a whole sequence.
        seed: For all random masks.
        return_sequences: Return every step's h, and not the last only.
        return_state: Return the last states after the output.
        go_backwards: Read the steps, and return them, in reverse.
        stateful: Start each call from the states of the call before.
        unroll: Write the steps out, with no loop.
        layer_norm, zoneout, drop_connect, learn_initial_state: See `Cell`.
        peepholes: Let i and f see c, and o see c', through one weight a unit (Gers and Schmidhuber 2000).
        projection: Map h' linearly to this width (Sak et al. 2014; PyTorch's `proj_size`).

    Shapes:
        input: (batch, steps, length, channels), with an optional `mask` of (batch, steps).
        output: (batch, length, filters), or with `return_sequences`, (batch, steps, length, filters).
        states: h and c, of shape (batch, length, filters), as `initial_state` takes and `return_state` gives
            them.
        weights: `kernel` (*kernel_size, channels, 4 * filters), `recurrent_kernel` (*kernel_size, filters, 4
            * filters) and `bias` (4 * filters,), in the order i, f, g, o.

    Example:
        >>> tuple(kg.ConvLSTM1D(8, 3, padding="same")(keras.ops.ones((2, 7, 6, 3))).shape)
        (2, 6, 8)
    """

    fixed: ClassVar = {"rank": 1}


@keras.saving.register_keras_serializable("keras_gated")
class ConvLSTM2D(ConvLSTM):
    """The ConvLSTM of Shi et al. (2015), with no peepholes unless asked. W and U are 2-D convolutions:

        i = sigmoid(Wi x + Ui h + bi)
        f = sigmoid(Wf x + Uf h + bf)
        g = tanh(Wg x + Ug h + bg)
        o = sigmoid(Wo x + Uo h + bo)
        c' = f * c + i * g
        h' = o * tanh(c')

    Frames may have any size. Strides and padding change it as in a convolution.

    Args:
        filters: The number of channels in each gate and state.
        kernel_size: The size of both kernels, for all spatial axes or for each.
        strides, padding, dilation_rate: Those of the input's convolution. The state's keeps its size.
        data_format: "channels_last" or "channels_first".
        activation: Takes the place of tanh.
        recurrent_activation: Takes the place of the sigmoid.
        use_bias: Whether there is a bias b.
        unit_forget_bias: Whether f's bias starts at 1.
        kernel_initializer, recurrent_initializer, bias_initializer: For W, U and b.
        kernel_regularizer, recurrent_regularizer, bias_regularizer: For W, U and b.
        activity_regularizer: For the output.
        kernel_constraint, recurrent_constraint, bias_constraint: For W, U and b.
        dropout, recurrent_dropout: The share of x and of h dropped in training, once for a whole sequence.
        seed: For all random masks.
        return_sequences: Return every step's h, and not the last only.
        return_state: Return the last states after the output.
        go_backwards: Read the steps, and return them, in reverse.
        stateful: Start each call from the states of the call before.
        unroll: Write the steps out, with no loop.
        layer_norm, zoneout, drop_connect, learn_initial_state: See `Cell`.
        peepholes: Let i and f see c, and o see c', through one weight a unit (Gers and Schmidhuber 2000).
        projection: Map h' linearly to this width (Sak et al. 2014; PyTorch's `proj_size`).

    Shapes:
        input: (batch, steps, height, width, channels), with an optional `mask` of (batch, steps).
        output: (batch, height, width, filters), or with `return_sequences`, (batch, steps, height, width,
            filters).
        states: h and c, of shape (batch, height, width, filters), as `initial_state` takes and `return_state`
            gives them.
        weights: `kernel` (*kernel_size, channels, 4 * filters), `recurrent_kernel` (*kernel_size, filters, 4
            * filters) and `bias` (4 * filters,), in the order i, f, g, o.

    Example:
        >>> tuple(kg.ConvLSTM2D(8, 3, padding="same")(keras.ops.ones((2, 7, 6, 5, 3))).shape)
        (2, 6, 5, 8)
    """

    fixed: ClassVar = {"rank": 2}


@keras.saving.register_keras_serializable("keras_gated")
class ConvLSTM3D(ConvLSTM):
    """The ConvLSTM of Shi et al. (2015), with no peepholes unless asked. W and U are 3-D convolutions:

        i = sigmoid(Wi x + Ui h + bi)
        f = sigmoid(Wf x + Uf h + bf)
        g = tanh(Wg x + Ug h + bg)
        o = sigmoid(Wo x + Uo h + bo)
        c' = f * c + i * g
        h' = o * tanh(c')

    Frames may have any size. Strides and padding change it as in a convolution.

    Args:
        filters: The number of channels in each gate and state.
        kernel_size: The size of both kernels, for all spatial axes or for each.
        strides, padding, dilation_rate: Those of the input's convolution. The state's keeps its size.
        data_format: "channels_last" or "channels_first".
        activation: Takes the place of tanh.
        recurrent_activation: Takes the place of the sigmoid.
        use_bias: Whether there is a bias b.
        unit_forget_bias: Whether f's bias starts at 1.
        kernel_initializer, recurrent_initializer, bias_initializer: For W, U and b.
        kernel_regularizer, recurrent_regularizer, bias_regularizer: For W, U and b.
        activity_regularizer: For the output.
        kernel_constraint, recurrent_constraint, bias_constraint: For W, U and b.
        dropout, recurrent_dropout: The share of x and of h dropped in training, once for a whole sequence.
        seed: For all random masks.
        return_sequences: Return every step's h, and not the last only.
        return_state: Return the last states after the output.
        go_backwards: Read the steps, and return them, in reverse.
        stateful: Start each call from the states of the call before.
        unroll: Write the steps out, with no loop.
        layer_norm, zoneout, drop_connect, learn_initial_state: See `Cell`.
        peepholes: Let i and f see c, and o see c', through one weight a unit (Gers and Schmidhuber 2000).
        projection: Map h' linearly to this width (Sak et al. 2014; PyTorch's `proj_size`).

    Shapes:
        input: (batch, steps, depth, height, width, channels), with an optional `mask` of (batch, steps).
        output: (batch, depth, height, width, filters), or with `return_sequences`, (batch, steps, depth,
            height, width, filters).
        states: h and c, of shape (batch, depth, height, width, filters), as `initial_state` takes and
            `return_state` gives them.
        weights: `kernel` (*kernel_size, channels, 4 * filters), `recurrent_kernel` (*kernel_size, filters, 4
            * filters) and `bias` (4 * filters,), in the order i, f, g, o.

    Example:
        >>> tuple(kg.ConvLSTM3D(8, 3, padding="same")(keras.ops.ones((2, 7, 6, 5, 4, 3))).shape)
        (2, 6, 5, 4, 8)
    """

    fixed: ClassVar = {"rank": 3}
