"""The convolutional LSTM and GRU cells."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_gated.cells import settings
from keras_gated.cells.convolutional import Convolutional, PerAxis
from keras_gated.cells.gru import GRUEquations
from keras_gated.cells.lstm import LSTMEquations
from keras_gated.cells.recurrence import Recurrence
from keras_gated.common import arguments
from keras_gated.common.tensors import Tensor, Tensors
from keras_gated.common.types import Activation, Constraint, Initializer, Regularizer, Shape


@keras.saving.register_keras_serializable("keras_gated")
class ConvLSTMCell(Convolutional, LSTMEquations):
    """One step of the ConvLSTM of Shi et al. (2015), with peepholes on request. W and U are convolutions:

        i = sigmoid(Wi x + Ui h + bi)
        f = sigmoid(Wf x + Uf h + bf)
        g = tanh(Wg x + Ug h + bg)
        o = sigmoid(Wo x + Uo h + bo)
        c' = f * c + i * g
        h' = o * tanh(c')

    Args:
        filters: The number of channels in each gate and state.
        kernel_size: The size of both kernels, for all spatial axes or for each.
        strides, padding, dilation_rate: Those of the input's convolution. The state's keeps its size.
        data_format: "channels_last" or "channels_first".
        rank: The number of spatial axes. By default, that of the first input.
        activation: Takes the place of tanh.
        recurrent_activation: Takes the place of the sigmoid.
        use_bias: Whether there is a bias b.
        unit_forget_bias: Whether f's bias starts at 1.
        kernel_initializer, recurrent_initializer, bias_initializer: For W, U and b.
        kernel_regularizer, recurrent_regularizer, bias_regularizer: For W, U and b.
        kernel_constraint, recurrent_constraint, bias_constraint: For W, U and b.
        dropout, recurrent_dropout: The share of x and of h dropped in training, once for a whole sequence.
        seed: For all random masks.
        layer_norm, zoneout, drop_connect, learn_initial_state: See `Cell`.
        peepholes: Let i and f see c, and o see c', through one weight a unit (Gers and Schmidhuber 2000).
        projection: Map h' linearly to this width (Sak et al. 2014; PyTorch's `proj_size`).

    Shapes:
        input: (batch, *frame, channels), with 1 to 3 spatial axes.
        output and states: h and c, of shape (batch, *frame, filters), after any strides and padding.
        weights: `kernel` (*kernel_size, channels, 4 * filters), `recurrent_kernel` (*kernel_size, filters, 4
            * filters) and `bias` (4 * filters,), in the order i, f, g, o.

    Example:
        >>> output, states = kg.ConvLSTMCell(8, 3, padding="same")(keras.ops.ones((2, 6, 5, 3)))
        >>> tuple(output.shape)
        (2, 6, 5, 8)
    """

    def __init__(
        self,
        filters: int,
        kernel_size: PerAxis,
        strides: PerAxis = 1,
        padding: str = "valid",
        data_format: str | None = None,
        dilation_rate: PerAxis = 1,
        *,
        rank: int | None = None,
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
        peepholes: bool = False,
        projection: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**arguments.passed(locals()))


@keras.saving.register_keras_serializable("keras_gated")
class ConvGRUCell(Convolutional, GRUEquations):
    """One step of the ConvGRU of Ballas et al. (2016). W and U are convolutions:

        z = sigmoid(Wz x + Uz h + bz)
        r = sigmoid(Wr x + Ur h + br)
        n = tanh(Wn x + Un (r * h) + bn), or with `reset_after`, tanh(Wn x + r * (Un h) + bn)
        h' = z * h + (1 - z) * n

    Args:
        filters: The number of channels in each gate and state.
        kernel_size: The size of both kernels, for all spatial axes or for each.
        strides, padding, dilation_rate: Those of the input's convolution. The state's keeps its size.
        data_format: "channels_last" or "channels_first".
        rank: The number of spatial axes. By default, that of the first input.
        activation: Takes the place of tanh.
        recurrent_activation: Takes the place of the sigmoid.
        use_bias: Whether there is a bias b.
        reset_after: Which form of n to use. With it, U has a bias of its own.
        kernel_initializer, recurrent_initializer, bias_initializer: For W, U and b.
        kernel_regularizer, recurrent_regularizer, bias_regularizer: For W, U and b.
        kernel_constraint, recurrent_constraint, bias_constraint: For W, U and b.
        dropout, recurrent_dropout: The share of x and of h dropped in training, once for a whole sequence.
        seed: For all random masks.
        layer_norm, zoneout, drop_connect, learn_initial_state: See `Cell`.

    Shapes:
        input: (batch, *frame, channels), with 1 to 3 spatial axes.
        output and states: h, of shape (batch, *frame, filters), after any strides and padding.
        weights: `kernel` (*kernel_size, channels, 3 * filters), `recurrent_kernel` (*kernel_size, filters, 3
            * filters) and `bias` (3 * filters,), in the order z, r, n. With `reset_after`, `bias` is (2, 3 *
            filters).

    Example:
        >>> output, states = kg.ConvGRUCell(8, 3, padding="same")(keras.ops.ones((2, 6, 5, 3)))
        >>> tuple(output.shape)
        (2, 6, 5, 8)
    """

    def __init__(
        self,
        filters: int,
        kernel_size: PerAxis,
        strides: PerAxis = 1,
        padding: str = "valid",
        data_format: str | None = None,
        dilation_rate: PerAxis = 1,
        *,
        rank: int | None = None,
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
        **kwargs: Any,
    ) -> None:
        super().__init__(**arguments.passed(locals()))


@keras.saving.register_keras_serializable("keras_gated")
class SepConvGRUCell(ConvGRUCell):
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
        kernel_constraint, recurrent_constraint, bias_constraint: For W, U and b.
        dropout, recurrent_dropout: The share of x and of h dropped in training, once for a whole sequence.
        seed: For all random masks.
        layer_norm, zoneout, drop_connect, learn_initial_state: See `Cell`.

    Shapes:
        input: (batch, height, width, channels). Frames keep their size, so there are no strides.
        output and state: h, of shape (batch, height, width, filters).
        weights: Those of a `ConvGRUCell` for `horizontal`, and then for `vertical`.

    Example:
        >>> output, states = kg.SepConvGRUCell(8)(keras.ops.ones((2, 6, 5, 3)))
        >>> tuple(output.shape)
        (2, 6, 5, 8)
    """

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
        **kwargs: Any,
    ) -> None:
        kwargs = {"padding": "same", "rank": 2} | kwargs
        super().__init__(**arguments.passed(locals()))
        arguments.choice("padding", self.padding, ("same",))
        arguments.choice("strides", self.geometry.strides, [(1, 1)])
        shared = self.arguments()
        shared.update(learn_initial_state=False, dtype=self.dtype_policy, trainable=self.trainable)
        height, width = self.kernel_shape
        shared.update(kernel_size=(1, width), name="horizontal")
        self.horizontal = ConvGRUCell(**shared)
        shared.update(
            kernel_size=(height, 1), name="vertical", seed=None if self.seed is None else self.seed + 1
        )
        self.vertical = ConvGRUCell(**shared)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in settings.CHANGEABLE and hasattr(self, "vertical"):
            for half in (self.horizontal, self.vertical):
                setattr(half, name, value)

    def add_weights(self, channels: int) -> None:
        for half in (self.horizontal, self.vertical):
            half.build(self.outward(self.input_shape_built))

    def draw_noise(self, input_shape: Shape, state_shape: Shape, dtype: str) -> Any:
        return [half.draw_noise(input_shape, state_shape, dtype) for half in (self.horizontal, self.vertical)]

    def recurrence(self, inputs: Tensor, state: Tensors, noise: Any, start: int = 0) -> Recurrence:
        first, second = noise or (None, None)
        across = self.horizontal.recurrence(inputs, state, first, start)
        return across.then(self.vertical.recurrence(inputs, state, second, start))
