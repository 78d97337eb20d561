"""The gated recurrent unit."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_gated.cells.base import Cell
from keras_gated.cells.binding import Recur
from keras_gated.common import arguments
from keras_gated.common.tensors import Tensor, Tensors
from keras_gated.common.types import Activation, Constraint, Initializer, Regularizer


class GRUEquations(Cell):
    """The step of `GRUCell`, with any linear maps W and U."""

    gates = ("z", "r", "n")

    def __init__(
        self,
        units: int,
        *,
        recurrent_activation: Activation = "sigmoid",
        reset_after: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(units, **kwargs)
        self.recurrent_activation: Any = recurrent_activation
        self.reset_after = arguments.flag("reset_after", reset_after)

    @property
    def has_recurrent_bias(self) -> bool:
        return self.reset_after

    def step(self, x: Tensors, state: Tensors, recur: Recur) -> dict[str, Tensor]:
        (h,) = state
        x_z, x_r, x_n = x
        h_z, h_r = recur(h, "z", "r")
        z = self.recurrent_activation(x_z + h_z)
        r = self.recurrent_activation(x_r + h_r)
        n = self.activation(x_n + (r * recur(h, "n")[0] if self.reset_after else recur(r * h, "n")[0]))
        return {"h": n + z * (h - n), "z": z, "r": r, "n": n}


@keras.saving.register_keras_serializable("keras_gated")
class GRUCell(GRUEquations):
    """One step of the gated recurrent unit (Cho et al. 2014):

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
        kernel_constraint, recurrent_constraint, bias_constraint: For W, U and b.
        dropout, recurrent_dropout: The share of x and of h dropped in training, once for a whole sequence.
        seed: For all random masks.
        layer_norm, zoneout, drop_connect, learn_initial_state: See `Cell`.

    Shapes:
        input: (batch, features).
        output and states: h, of shape (batch, units). The output is h.
        weights: `kernel` (features, 3 * units), `recurrent_kernel` (units, 3 * units) and `bias` (3 *
            units,), in the order z, r, n. With `reset_after`, `bias` is (2, 3 * units).

    Example:
        >>> output, states = kg.GRUCell(8)(keras.ops.ones((2, 3)))
        >>> tuple(output.shape), len(states)
        ((2, 8), 1)
    """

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
        kernel_constraint: Constraint = None,
        recurrent_constraint: Constraint = None,
        bias_constraint: Constraint = None,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        reset_after: bool = True,
        seed: int | None = None,
        *,
        layer_norm: bool = False,
        zoneout: float | Sequence[float] = 0.0,
        drop_connect: float = 0.0,
        learn_initial_state: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**arguments.passed(locals()))
