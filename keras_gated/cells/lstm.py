"""The long short-term memory."""

from typing import Any

import keras
from keras import ops

from keras_gated import arguments
from keras_gated.cells.base import Cell
from keras_gated.cells.binding import Recur, normalize
from keras_gated.tensors import Tensor, Tensors


class LSTMEquations(Cell):
    """The LSTM with a forget gate (Gers et al. 2000), with any linear maps W and U:

        i = sigmoid(Wi x + Ui h)
        f = sigmoid(Wf x + Uf h)
        g = tanh(Wg x + Ug h)
        o = sigmoid(Wo x + Uo h)
        c' = f * c + i * g
        h' = o * tanh(c')

    With `layer_norm`, c' is normalized on its way to h' but carried as it is (Ba et al. 2016), by
    `cell_gain` and `cell_offset`, both (units,).

    Args:
        peepholes: Let i and f see c, and o see c', through one weight a unit (Gers and Schmidhuber 2000,
            as in ONNX). `peephole` is (3, units), in the order i, f, o.
        projection: Map h' linearly to this width (Sak et al. 2014; PyTorch's `proj_size`).
            `projection_kernel` is (units, projection).
    """

    gates = ("i", "f", "g", "o")
    states = ("h", "c")

    def __init__(
        self,
        units: int,
        *,
        recurrent_activation: Any = "sigmoid",
        unit_forget_bias: bool = True,
        peepholes: bool = False,
        projection: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(units, **kwargs)
        self.recurrent_activation = recurrent_activation
        self.unit_forget_bias = unit_forget_bias
        self.peepholes = arguments.flag("peepholes", peepholes)
        self.projection = None if projection is None else arguments.count("projection", projection)

    def step(self, x: Tensors, state: Tensors, recur: Recur) -> dict[str, Tensor]:
        h, c = state
        i, f, g, o = (from_x + from_h for from_x, from_h in zip(x, recur(h), strict=True))
        i = self.recurrent_activation(self._peep(i, 0, c))
        f = self.recurrent_activation(self._peep(f, 1, c))
        g = self.activation(g)
        c = f * c + i * g
        o = self.recurrent_activation(self._peep(o, 2, c))
        h = o * self.activation(normalize(c, self.cell_gain) + self.cell_offset if self.layer_norm else c)
        h = recur.through(self.projection_kernel, h) if self.projection else h
        return {"h": h, "c": c, "i": i, "f": f, "g": g, "o": o}

    def _peep(self, gate: Tensor, row: int, c: Tensor) -> Tensor:
        return gate + c * ops.unstack(self.peephole)[row] if self.peepholes else gate

    @property
    def state_widths(self) -> list[int]:
        return [self.projection or self.units, self.units]

    def initial_bias(self, shape: tuple[int, ...], dtype: Any = None) -> Tensor:
        if not self.unit_forget_bias:
            return super().initial_bias(shape, dtype)
        first, last = (self.bias_initializer((n * self.units,), dtype=dtype) for n in (1, 2))
        return ops.concatenate([first, ops.ones_like(first), last])

    def add_weights(self, channels: int) -> None:
        super().add_weights(channels)
        if self.layer_norm:
            self.cell_gain = self.add_weight(name="cell_gain", shape=(self.units,), initializer="ones")
            self.cell_offset = self.add_weight(name="cell_offset", shape=(self.units,), initializer="zeros")
        if self.peepholes:
            self.peephole = self.add_weight(name="peephole", shape=(3, self.units), initializer="zeros")
        if self.projection:
            self.projection_kernel = self.add_weight(
                name="projection_kernel",
                shape=(self.units, self.projection),
                initializer=self.kernel_initializer.clone(),
                regularizer=self.kernel_regularizer,
                constraint=self.kernel_constraint,
            )


@keras.saving.register_keras_serializable("keras_gated")
@arguments.positional_like(keras.layers.LSTMCell)
class LSTMCell(LSTMEquations):
    """The dense LSTM cell. Takes the arguments of `keras.layers.LSTMCell` and the options of `Cell`,
    with `peepholes` and `projection`."""
