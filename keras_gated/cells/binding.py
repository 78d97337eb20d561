"""Turns a cell's equations, weights and options into a `Recurrence`."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import keras
import tensorflow as tf

from keras_gated import private
from keras_gated.cells.linear import Geometry, Linear
from keras_gated.cells.noise import Noise, zone
from keras_gated.cells.recurrence import Maps, Recurrence, Tensors
from keras_gated.tensors import dimensions

NORM_EPSILON = 1e-5

Block = tuple[int, int]  # a range of gates


class Recur(Protocol):
    """The linear maps that `Cell.step` is given."""

    def __call__(self, h: tf.Tensor, *gates: str) -> Sequence[tf.Tensor]:
        """The contribution of `h` to each of `gates`, or to all gates if none is named."""

    def through(self, kernel: keras.Variable, h: tf.Tensor) -> tf.Tensor:
        """`h` times a (channels, channels) weight of the cell, at each position."""


def normalize(x: tf.Tensor, gain: Any) -> tf.Tensor:
    """Layer normalization over the channels."""
    centred = x - tf.reduce_mean(x, -1, keepdims=True)
    return centred * tf.math.rsqrt(tf.reduce_mean(centred * centred, -1, keepdims=True) + NORM_EPSILON) * gain


class _Maps:
    def __init__(self, gates: Sequence[str], recur: Callable[..., Any], through: Callable[..., Any]) -> None:
        self._gates, self._recur, self.through = tuple(gates), recur, through

    def __call__(self, h: tf.Tensor, *gates: str) -> Sequence[tf.Tensor]:
        gates = gates or self._gates
        start = self._gates.index(gates[0]) if gates[0] in self._gates else 0
        if self._gates[start : start + len(gates)] != gates:
            raise ValueError(
                f"`recur` takes adjacent gates, in the order of {self._gates}. Received: {gates}"
            )
        return self._recur(h, (start, start + len(gates)))


class Binding:
    """What is worked out once for a built cell.

    Attributes:
        blocks: The ranges of gates that the step asks `recur` for.
        kernels: The cell's own weights that the step applies with `recur.through`.
        weights: The weights that the step may read directly.
    """

    def __init__(self, cell: Any) -> None:
        self.cell = cell
        self.cache: dict[Any, Any] = {}
        self.blocks: list[Block] = []
        self.kernels: list[keras.Variable] = []
        with private.AutocastScope(None):
            tf.function(self._rehearse, autograph=False).get_concrete_function()
        elsewhere = [cell.kernel, cell.recurrent_kernel, *self.kernels, *getattr(cell, "initial_state", ())]
        elsewhere += [w for layer in private.all_layers(cell)[1:] for w in layer.weights]
        elsewhere += [] if cell.layer_norm else [cell.bias]
        self.weights = [w for w in cell.weights if not any(w is other for other in elsewhere)]

    def _rehearse(self) -> None:
        """Run the step on blanks, to learn which maps it uses and to check what it returns."""
        cell = self.cell

        def blank(width: int) -> tf.Tensor:
            return tf.zeros([1] * (len(cell.window) + 1) + [width], cell.variable_dtype)

        def recur(_: tf.Tensor, block: Block) -> Tensors:
            self.blocks += [] if block in self.blocks else [block]
            return [blank(cell.units)] * (block[1] - block[0])

        def through(kernel: keras.Variable, _: tf.Tensor) -> tf.Tensor:
            self.kernels += [] if any(kernel is k for k in self.kernels) else [kernel]
            return blank(kernel.shape[-1])

        state = [blank(width) for width in cell.state_widths]
        values = cell.step([blank(cell.units)] * len(cell.gates), state, _Maps(cell.gates, recur, through))
        if not isinstance(values, dict) or not set(cell.states) <= values.keys():
            raise TypeError(
                f"`{type(cell).__name__}.step` must return a dict with an entry for each of {cell.states}. "
                f"Received: {list(values) if isinstance(values, dict) else type(values).__name__}"
            )

    def recurrence(self, x: tf.Tensor, state: Tensors, noise: Noise | None, start: int) -> Recurrence:
        """See `Cell.recurrence`."""
        cell, dtype = self.cell, state[0].dtype
        units, rank = cell.units, len(cell.window)
        training, noise = noise is not None, noise or Noise((), (), ())
        with private.AutocastScope(None):
            weights = [tf.convert_to_tensor(w) for w in self.weights]
            kernel, recurrent, *others = (
                tf.cast(tf.convert_to_tensor(w), dtype)
                for w in (cell.kernel, cell.recurrent_kernel, *self.kernels)
            )
            biases = (None, None) if cell.layer_norm else self._biases(dtype)
        if x.shape[-1] != kernel.shape[-2]:
            kernel = kernel[..., start : start + x.shape[-1], :]
        for mask in noise.recurrent_kernel:
            recurrent *= mask

        lead = dimensions(x)[: x.shape.rank - rank - 1]
        inputs = [x * tf.cast(m[:, None] if len(lead) == 2 else m, x.dtype) for m in noise.inputs] or [x]
        feed, width = Linear(cell.geometry, kernel, biases[0]), kernel.shape[-1] // len(inputs)
        feeds: list[Linear | None] = [feed.columns(i * width, (i + 1) * width) for i in range(len(inputs))]
        fed = len(feeds)

        rates = cell.zoneout if isinstance(cell.zoneout, Sequence) else [cell.zoneout] * len(state)
        zoned = [i for i, rate in enumerate(rates) if rate]
        for i in zoned if training else ():
            draws = keras.random.uniform([*lead, *dimensions(state[i])[1:]], seed=cell.seed_generator)
            inputs.append(draws < rates[i])
            feeds.append(None)

        # With a dropout mask for each gate, the gates cannot share a product.
        apart = len(noise.state) > 1
        pieces = [(g, g + 1) for g in range(len(cell.gates))] if apart else self.blocks
        whole = Linear(Geometry.same(rank), recurrent, biases[1])
        maps = [whole.columns(a * units, b * units) for a, b in pieces]
        maps += [Linear(Geometry.same(rank), tf.reshape(k, [1] * rank + k.shape.as_list())) for k in others]

        def step(xs: Tensors, old: Tensors, maps: Maps, given: Tensors, masks: Tensors) -> Any:
            def recur(h: tf.Tensor, block: Block) -> Tensors:
                ranges = [(g, g + 1) for g in range(*block)] if apart else [block]
                parts = [maps[pieces.index(r)](h * masks[r[0] % len(masks)] if masks else h) for r in ranges]
                return self._gates(parts, block, side=1)

            def through(kernel: keras.Variable, h: tf.Tensor) -> tf.Tensor:
                return maps[len(pieces) + [id(k) for k in self.kernels].index(id(kernel))](h)

            # A compiled loop hands the step stand-ins for the weights.
            stand_ins = [
                (w, g) for w, g, own in zip(self.weights, given, weights, strict=True) if g is not own
            ]
            scope = keras.StatelessScope(stand_ins, initialize_variables=False) if stand_ins else None
            with scope or contextlib.nullcontext(), private.AutocastScope(dtype.name):
                gates = self._gates(xs[:fed], (0, len(cell.gates)), side=0)
                values = cell.step(gates, old, _Maps(cell.gates, recur, through))
            new = [values[name] for name in cell.states]
            for i, frozen in zip(zoned, xs[fed:] or [None] * len(zoned), strict=True):
                new[i] = zone(new[i], old[i], rates[i], frozen)
            return new, values | dict(zip(cell.states, new, strict=True))

        return Recurrence(step, inputs, feeds, maps, weights, noise.state, training, self.cache)

    def _biases(self, dtype: Any) -> tuple[tf.Tensor | None, tf.Tensor | None]:
        """The input's bias and the state's."""
        if self.cell.bias is None:
            return None, None
        bias = tf.cast(tf.convert_to_tensor(self.cell.bias), dtype)
        return tuple(tf.unstack(bias)) if self.cell.has_recurrent_bias else (bias, None)

    def _gates(self, parts: Tensors, block: Block, side: int) -> list[tf.Tensor]:
        """Split the input's (side 0) or the state's (side 1) products by gate, normalized if asked."""
        cell, units = self.cell, self.cell.units
        count = (block[1] - block[0]) // len(parts)
        if not cell.layer_norm:
            return [gate for part in parts for gate in (tf.split(part, count, -1) if count > 1 else [part])]
        whole = tf.concat(parts, -1)
        gain = tf.convert_to_tensor((cell.input_gain, cell.recurrent_gain)[side])
        bias = self._biases(whole.dtype)[side]
        edges = block if side else sorted({*block, *(edge for b in self.blocks for edge in b)})
        sizes = [(b - a) * units for a, b in itertools.pairwise(edges)]
        gates = []
        for first, size, group in zip(edges, sizes, tf.split(whole, sizes, -1), strict=False):
            columns = slice(first * units, first * units + size)
            group = normalize(group, gain[columns])
            gates += tf.split(group if bias is None else group + bias[columns], size // units, -1)
        return gates
