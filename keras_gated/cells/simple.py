"""The plain recurrent cell."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_gated.cells.base import Cell
from keras_gated.cells.binding import Recur
from keras_gated.common import arguments
from keras_gated.common.tensors import Tensor, Tensors
from keras_gated.common.types import Activation, Constraint, Initializer, Regularizer


@keras.saving.register_keras_serializable("keras_gated")
class SimpleRNNCell(Cell):
    """One step of Elman's (1990) recurrent network:

        h' = tanh(W x + U h + b)

    Args:
        units: The width of each gate and state.
        activation: Takes the place of tanh.
        use_bias: Whether there is a bias b.
        kernel_initializer, recurrent_initializer, bias_initializer: For W, U and b.
        kernel_regularizer, recurrent_regularizer, bias_regularizer: For W, U and b.
        kernel_constraint, recurrent_constraint, bias_constraint: For W, U and b.
        dropout, recurrent_dropout: The share of x and of h dropped in training, once for a whole sequence.
        seed: For all random masks.
        layer_norm, zoneout, drop_connect, learn_initial_state: See `Cell`.

    Shapes:
        input: (batch, features).
        output and states: h, of shape (batch, units). The output is h.
        weights: `kernel` (features, units), `recurrent_kernel` (units, units) and `bias` (units,).

    Example:
        >>> output, states = kg.SimpleRNNCell(8)(keras.ops.ones((2, 3)))
        >>> tuple(output.shape), len(states)
        ((2, 8), 1)
    """

    gates = ("h",)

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
        kernel_constraint: Constraint = None,
        recurrent_constraint: Constraint = None,
        bias_constraint: Constraint = None,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        seed: int | None = None,
        *,
        layer_norm: bool = False,
        zoneout: float | Sequence[float] = 0.0,
        drop_connect: float = 0.0,
        learn_initial_state: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**arguments.passed(locals()))

    def step(self, x: Tensors, state: Tensors, recur: Recur) -> dict[str, Tensor]:
        return {"h": self.activation(x[0] + recur(state[0])[0])}
