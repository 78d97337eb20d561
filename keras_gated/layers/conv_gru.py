"""The ConvGRU layers. Their arguments have the names and order of Keras's ConvLSTM."""

from collections.abc import Sequence
from typing import Any, ClassVar

import keras

from keras_gated.cells.conv import ConvGRUCell, SepConvGRUCell
from keras_gated.cells.convolutional import PerAxis
from keras_gated.common import arguments
from keras_gated.common.types import Activation, Constraint, Initializer, Regularizer
from keras_gated.layers.built_in_cell import WithBuiltInCell


class ConvGRU(WithBuiltInCell):
    """The constructor of `ConvGRU1D`, `ConvGRU2D` and `ConvGRU3D`."""

    cell_class, cell_name = ConvGRUCell, "conv_gru_cell"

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
        reset_after: bool = False,
        layer_norm: bool = False,
        zoneout: float | Sequence[float] = 0.0,
        drop_connect: float = 0.0,
        learn_initial_state: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**arguments.passed(locals()))


@keras.saving.register_keras_serializable("keras_gated")
class ConvGRU1D(ConvGRU):
    """The ConvGRU of Ballas et al. (2016). W and U are 1-D convolutions:

        z = sigmoid(Wz x + Uz h + bz)
        r = sigmoid(Wr x + Ur h + br)
        n = tanh(Wn x + Un (r * h) + bn), or with `reset_after`, tanh(Wn x + r * (Un h) + bn)
        h' = z * h + (1 - z) * n

    Frames may have any size. Strides and padding change it as in a convolution.

    Args:
        filters: The number of channels in each gate and state.
        kernel_size: The size of both kernels, for all spatial axes or for each.
        strides, padding, dilation_rate: Those of the input's convolution. The state's keeps its size.
        data_format: "channels_last" or "channels_first".
        activation: Takes the place of tanh.
        recurrent_activation: Takes the place of the sigmoid.
        use_bias: Whether there is a bias b.
        reset_after: Which form of n to use. With it, U has a bias of its own.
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

    Shapes:
        input: (batch, steps, length, channels), with an optional `mask` of (batch, steps).
        output: (batch, length, filters), or with `return_sequences`, (batch, steps, length, filters).
        states: h, of shape (batch, length, filters), as `initial_state` takes and `return_state` gives them.
        weights: `kernel` (*kernel_size, channels, 3 * filters), `recurrent_kernel` (*kernel_size, filters, 3
            * filters) and `bias` (3 * filters,), in the order z, r, n. With `reset_after`, `bias` is (2, 3 *
            filters).

    Example:
        >>> tuple(kg.ConvGRU1D(8, 3, padding="same")(keras.ops.ones((2, 7, 6, 3))).shape)
        (2, 6, 8)
    """

    fixed: ClassVar = {"rank": 1}


@keras.saving.register_keras_serializable("keras_gated")
class ConvGRU2D(ConvGRU):
    """The ConvGRU of Ballas et al. (2016). W and U are 2-D convolutions:

        z = sigmoid(Wz x + Uz h + bz)
        r = sigmoid(Wr x + Ur h + br)
        n = tanh(Wn x + Un (r * h) + bn), or with `reset_after`, tanh(Wn x + r * (Un h) + bn)
        h' = z * h + (1 - z) * n

    Frames may have any size. Strides and padding change it as in a convolution.

    Args:
        filters: The number of channels in each gate and state.
        kernel_size: The size of both kernels, for all spatial axes or for each.
        strides, padding, dilation_rate: Those of the input's convolution. The state's keeps its size.
        data_format: "channels_last" or "channels_first".
        activation: Takes the place of tanh.
        recurrent_activation: Takes the place of the sigmoid.
        use_bias: Whether there is a bias b.
        reset_after: Which form of n to use. With it, U has a bias of its own.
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

    Shapes:
        input: (batch, steps, height, width, channels), with an optional `mask` of (batch, steps).
        output: (batch, height, width, filters), or with `return_sequences`, (batch, steps, height, width,
            filters).
        states: h, of shape (batch, height, width, filters), as `initial_state` takes and `return_state` gives
            them.
        weights: `kernel` (*kernel_size, channels, 3 * filters), `recurrent_kernel` (*kernel_size, filters, 3
            * filters) and `bias` (3 * filters,), in the order z, r, n. With `reset_after`, `bias` is (2, 3 *
            filters).

    Example:
        >>> tuple(kg.ConvGRU2D(8, 3, padding="same")(keras.ops.ones((2, 7, 6, 5, 3))).shape)
        (2, 6, 5, 8)
    """

    fixed: ClassVar = {"rank": 2}


@keras.saving.register_keras_serializable("keras_gated")
class ConvGRU3D(ConvGRU):
    """The ConvGRU of Ballas et al. (2016). W and U are 3-D convolutions:

        z = sigmoid(Wz x + Uz h + bz)
        r = sigmoid(Wr x + Ur h + br)
        n = tanh(Wn x + Un (r * h) + bn), or with `reset_after`, tanh(Wn x + r * (Un h) + bn)
        h' = z * h + (1 - z) * n

    Frames may have any size. Strides and padding change it as in a convolution.

    Args:
        filters: The number of channels in each gate and state.
        kernel_size: The size of both kernels, for all spatial axes or for each.
        strides, padding, dilation_rate: Those of the input's convolution. The state's keeps its size.
        data_format: "channels_last" or "channels_first".
        activation: Takes the place of tanh.
        recurrent_activation: Takes the place of the sigmoid.
        use_bias: Whether there is a bias b.
        reset_after: Which form of n to use. With it, U has a bias of its own.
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

    Shapes:
        input: (batch, steps, depth, height, width, channels), with an optional `mask` of (batch, steps).
        output: (batch, depth, height, width, filters), or with `return_sequences`, (batch, steps, depth,
            height, width, filters).
        states: h, of shape (batch, depth, height, width, filters), as `initial_state` takes and
            `return_state` gives them.
        weights: `kernel` (*kernel_size, channels, 3 * filters), `recurrent_kernel` (*kernel_size, filters, 3
            * filters) and `bias` (3 * filters,), in the order z, r, n. With `reset_after`, `bias` is (2, 3 *
            filters).

    Example:
        >>> tuple(kg.ConvGRU3D(8, 3, padding="same")(keras.ops.ones((2, 7, 6, 5, 4, 3))).shape)
        (2, 6, 5, 4, 8)
    """

    fixed: ClassVar = {"rank": 3}


@keras.saving.register_keras_serializable("keras_gated")
class SepConvGRU2D(WithBuiltInCell):
    """A ConvGRU step with a 1 x k kernel, then one with k x 1, as in RAFT (Teed and Deng 2020). Each is:

        z = sigmoid(Wz x + Uz h + bz)
        r = sigmoid(Wr x + Ur h + br)
        n = tanh(Wn x + Un (r * h) + bn), or with `reset_after`, tanh(Wn x + r * (Un h) + bn)
        h' = z * h + (1 - z) * n

    Args:
        filters: The number of channels in each gate and state.
        kernel_size: The size of both kernels, for all spatial axes or for each.
        data_format: "channels_last" or "channels_first".
        activation: Takes the place of tanh.
        recurrent_activation: Takes the place of the sigmoid.
        use_bias: Whether there is a bias b.
        reset_after: Which form of n to use. With it, U has a bias of its own.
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

    Shapes:
        input: (batch, steps, height, width, channels), with an optional `mask` of (batch, steps).
        output: (batch, height, width, filters), or with `return_sequences`, (batch, steps, height, width,
            filters).
        states: h, of shape (batch, height, width, filters), as `initial_state` takes and `return_state` gives
            them.
        weights: Those of a `ConvGRUCell` for `horizontal`, and then for `vertical`.

    Example:
        >>> tuple(kg.SepConvGRU2D(8)(keras.ops.ones((2, 7, 6, 5, 3))).shape)
        (2, 6, 5, 8)
    """

    cell_class, cell_name = SepConvGRUCell, "sep_conv_gru_cell"
    fixed: ClassVar = {"rank": 2}

    def __init__(
        self,
        filters: int,
        kernel_size: PerAxis = 5,
        *,
        data_format: str | None = None,
        activation: Activation = "tanh",
        recurrent_activation: Activation = "sigmoid",
        use_bias: bool = True,
        reset_after: bool = False,
        kernel_initializer: Initializer = "glorot_uniform",
        recurrent_initializer: Initializer = "orthogonal",
        bias_initializer: Initializer = "zeros",
        kernel_regularizer: Regularizer = None,
        recurrent_regularizer: Regularizer = None,
        bias_regularizer: Regularizer = None,
        kernel_constraint: Constraint = None,
        recurrent_constraint: Constraint = None,
        bias_constraint: Constraint = None,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        seed: int | None = None,
        layer_norm: bool = False,
        zoneout: float | Sequence[float] = 0.0,
        drop_connect: float = 0.0,
        learn_initial_state: bool = False,
        activity_regularizer: Regularizer = None,
        return_sequences: bool = False,
        return_state: bool = False,
        go_backwards: bool = False,
        stateful: bool = False,
        unroll: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**arguments.passed(locals()))
