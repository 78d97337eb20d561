"""The gated recurrent unit."""

from typing import Any

import keras
import tensorflow as tf

from keras_gated import arguments
from keras_gated.cells.base import Cell
from keras_gated.cells.binding import Recur
from keras_gated.cells.recurrence import Tensors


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
        self.recurrent_activation = keras.activations.get(recurrent_activation)
        self.reset_after = self.has_recurrent_bias = arguments.flag("reset_after", reset_after)

    def step(self, x: Tensors, state: Tensors, recur: Recur) -> dict[str, tf.Tensor]:
        (h,) = state
        x_z, x_r, x_n = x
        # Layer normalization treats the candidate apart from the two gates.
        h_z, h_r, *h_n = recur(h) if self.reset_after and not self.layer_norm else recur(h, "z", "r")
        z = self.recurrent_activation(x_z + h_z)
        r = self.recurrent_activation(x_r + h_r)
        past = r * (h_n or recur(h, "n"))[0] if self.reset_after else recur(r * h, "n")[0]
        n = self.activation(x_n + past)
        return {"h": n + z * (h - n), "z": z, "r": r, "n": n}


@keras.saving.register_keras_serializable("keras_gated")
@arguments.positional_like(keras.layers.GRUCell)
class GRUCell(GRUEquations):
    """The dense GRU cell. Takes the arguments of `keras.layers.GRUCell` and the options of `Cell`."""
