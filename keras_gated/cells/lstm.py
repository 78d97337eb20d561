"""The long short-term memory."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_gated.cells.base import Cell
from keras_gated.cells.binding import Recur, normalize
from keras_gated.common import arguments
from keras_gated.common.tensors import Tensor, Tensors
from keras_gated.common.types import Activation, Constraint, Initializer, Regularizer


class LSTMEquations(Cell):
    """The step and weights of `LSTMCell`, with any linear maps W and U."""

    gates = ("i", "f", "g", "o")
    states = ("h", "c")

    def __init__(
        self,
        units: int,
        *,
        recurrent_activation: Activation = "sigmoid",
        unit_forget_bias: bool = True,
        peepholes: bool = False,
        projection: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(units, **kwargs)
        self.recurrent_activation: Any = recurrent_activation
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

    def initial_bias(self, shape: tuple[int, ...], dtype: str | None = None) -> Tensor:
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
class LSTMCell(LSTMEquations):
    """One step of the long short-term memory, with a forget gate (Gers et al. 2000):

        i = sigmoid(Wi x + Ui h + bi)
        f = sigmoid(Wf x + Uf h + bf)
        g = tanh(Wg x + Ug h + bg)
        o = sigmoid(Wo x + Uo h + bo)
        c' = f * c + i * g
        h' = o * tanh(c')

    With `layer_norm`, c' is normalized on its way to h' but carried as it is (Ba et al. 2016), by `cell_gain`
    and `cell_offset`, both (units,). `peephole` is (3, units), in the order i, f, o, and `projection_kernel`
    is (units, projection).

    Args:
        units: The width of each gate and state.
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
        input: (batch, features).
        output and states: h and c, of shape (batch, units). The output is h.
        weights: `kernel` (features, 4 * units), `recurrent_kernel` (units, 4 * units) and `bias` (4 *
            units,), in the order i, f, g, o.

    Example:
        >>> output, states = kg.LSTMCell(8)(keras.ops.ones((2, 3)))
        >>> tuple(output.shape), len(states)
        ((2, 8), 2)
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
