"""The plain recurrent cell."""

import keras

from keras_gated.arguments import positional_like
from keras_gated.cells.base import Cell
from keras_gated.cells.binding import Recur
from keras_gated.tensors import Tensor, Tensors


@keras.saving.register_keras_serializable("keras_gated")
@positional_like(keras.layers.SimpleRNNCell)
class SimpleRNNCell(Cell):
    """Elman's (1990) cell: `h' = tanh(W x + U h + b)`.

    Takes the arguments of `keras.layers.SimpleRNNCell` and the options of `Cell`.
    """

    gates = ("h",)

    def step(self, x: Tensors, state: Tensors, recur: Recur) -> dict[str, Tensor]:
        return {"h": self.activation(x[0] + recur(state[0])[0])}
