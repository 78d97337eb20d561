"""`SimpleRNN`, `LSTM` and `GRU`. Their arguments have the names and order of their stock namesakes'."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_gated.cells.gru import GRUCell
from keras_gated.cells.lstm import LSTMCell
from keras_gated.cells.simple import SimpleRNNCell
from keras_gated.common import arguments
from keras_gated.common.types import Activation, Constraint, Initializer, Regularizer
from keras_gated.layers.built_in_cell import WithBuiltInCell, WithCudnn


@keras.saving.register_keras_serializable("keras_gated")
class SimpleRNN(WithBuiltInCell):
    """Elman's (1990) recurrent layer, in place of `keras.layers.SimpleRNN`:

        h' = tanh(W x + U h + b)

    Args:
        units: The width of each gate and state.
        activation: Takes the place of tanh.
        use_bias: Whether there is a bias b.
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
        input: (batch, steps, features), with an optional `mask` of (batch, steps).
        output: (batch, units), or with `return_sequences`, (batch, steps, units).
        states: h, of shape (batch, units), as `initial_state` takes and `return_state` gives them.
        weights: `kernel` (features, units), `recurrent_kernel` (units, units) and `bias` (units,).

    Example:
        >>> tuple(kg.SimpleRNN(8, return_sequences=True)(keras.ops.ones((2, 7, 3))).shape)
        (2, 7, 8)
    """

    cell_class, cell_name = SimpleRNNCell, "simple_rnn_cell"

    def __init__(
        self,
        units: int,
        activation: Activation = "tanh",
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
        return_sequences: bool = False,
        return_state: bool = False,
        go_backwards: bool = False,
        stateful: bool = False,
        unroll: bool = False,
        seed: int | None = None,
        *,
        layer_norm: bool = False,
        zoneout: float | Sequence[float] = 0.0,
        drop_connect: float = 0.0,
        learn_initial_state: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**arguments.passed(locals()))


@keras.saving.register_keras_serializable("keras_gated")
class LSTM(WithCudnn):
    """The long short-term memory, with a forget gate (Gers et al. 2000), in place of `keras.layers.LSTM`:

        i = sigmoid(Wi x + Ui h + bi)
        f = sigmoid(Wf x + Uf h + bf)
        g = tanh(Wg x + Ug h + bg)
        o = sigmoid(Wo x + Uo h + bo)
        c' = f * c + i * g
        h' = o * tanh(c')

    Args:
        units: The width of each gate and state.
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
        use_cudnn: On a GPU, "auto" uses cuDNN where it applies, and True insists.
        layer_norm, zoneout, drop_connect, learn_initial_state: See `Cell`.
        peepholes: Let i and f see c, and o see c', through one weight a unit (Gers and Schmidhuber 2000).
        projection: Map h' linearly to this width (Sak et al. 2014; PyTorch's `proj_size`).

    Shapes:
        input: (batch, steps, features), with an optional `mask` of (batch, steps).
        output: (batch, units), or with `return_sequences`, (batch, steps, units).
        states: h and c, of shape (batch, units), as `initial_state` takes and `return_state` gives them.
        weights: `kernel` (features, 4 * units), `recurrent_kernel` (units, 4 * units) and `bias` (4 *
            units,), in the order i, f, g, o.

    Example:
        >>> tuple(kg.LSTM(8, return_sequences=True)(keras.ops.ones((2, 7, 3))).shape)
        (2, 7, 8)
    """

    cell_class, cell_name = LSTMCell, "lstm_cell"

    def __init__(
        self,
        units: int,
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
        unroll: bool = False,
        use_cudnn: bool | str = "auto",
        *,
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
class GRU(WithCudnn):
    """The gated recurrent unit (Cho et al. 2014), in place of `keras.layers.GRU`:

        z = sigmoid(Wz x + Uz h + bz)
        r = sigmoid(Wr x + Ur h + br)
        n = tanh(Wn x + Un (r * h) + bn), or with `reset_after`, tanh(Wn x + r * (Un h) + bn)
        h' = z * h + (1 - z) * n

    Args:
        units: The width of each gate and state.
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
        use_cudnn: On a GPU, "auto" uses cuDNN where it applies, and True insists.
        layer_norm, zoneout, drop_connect, learn_initial_state: See `Cell`.

    Shapes:
        input: (batch, steps, features), with an optional `mask` of (batch, steps).
        output: (batch, units), or with `return_sequences`, (batch, steps, units).
        states: h, of shape (batch, units), as `initial_state` takes and `return_state` gives them.
        weights: `kernel` (features, 3 * units), `recurrent_kernel` (units, 3 * units) and `bias` (3 *
            units,), in the order z, r, n. With `reset_after`, `bias` is (2, 3 * units).

    Example:
        >>> tuple(kg.GRU(8, return_sequences=True)(keras.ops.ones((2, 7, 3))).shape)
        (2, 7, 8)
    """

    cell_class, cell_name = GRUCell, "gru_cell"

    def __init__(
        self,
        units: int,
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
        unroll: bool = False,
        reset_after: bool = True,
        use_cudnn: bool | str = "auto",
        *,
        layer_norm: bool = False,
        zoneout: float | Sequence[float] = 0.0,
        drop_connect: float = 0.0,
        learn_initial_state: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**arguments.passed(locals()))
