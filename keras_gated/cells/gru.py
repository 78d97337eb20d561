"""The gated recurrent unit."""

from typing import Any

import keras

from keras_gated import arguments
from keras_gated.cells.base import Cell
from keras_gated.cells.binding import Recur
from keras_gated.tensors import Tensor, Tensors


class GRUEquations(Cell):
    """The GRU of Cho et al. (2014), with any linear maps W and U:

        z = sigmoid(Wz x + Uz h)
        r = sigmoid(Wr x + Ur h)
        n = tanh(Wn x + Un (r * h)), or with `reset_after`, tanh(Wn x + r * (Un h))
        h' = z * h + (1 - z) * n

    With `reset_after`, the form that cuDNN and PyTorch use, U has its own bias: `bias` is (2, 3 * units).
    """

    gates = ("z", "r", "n")

    def __init__(
        self, units: int, *, recurrent_activation: Any = "sigmoid", reset_after: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(units, **kwargs)
        self.recurrent_activation = recurrent_activation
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
@arguments.positional_like(keras.layers.GRUCell)
class GRUCell(GRUEquations):
    """The dense GRU cell. Takes the arguments of `keras.layers.GRUCell` and the options of `Cell`."""
