"""Turns a cell's equations, weights and options into a `Recurrence`."""

import functools
import itertools
import operator
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import keras
from keras import ops

from keras_gated.cells import effects
from keras_gated.cells import noise as noises
from keras_gated.cells.linear import Geometry, Linear
from keras_gated.cells.noise import Noise
from keras_gated.cells.recurrence import Maps, Recurrence
from keras_gated.common.tensors import Tensor, Tensors
from keras_gated.compat import private

NORM_EPSILON = 1e-5

GateRange = tuple[int, int]  # a range of gates


class Recur(Protocol):
    """The linear maps that `Cell.step` is given."""

    def __call__(self, h: Tensor, *gates: str) -> Sequence[Tensor]:
        """The contribution of `h` to each of `gates`, or to all gates if none is named."""

    def through(self, kernel: keras.Variable, h: Tensor) -> Tensor:
        """`h` times a (channels, channels) weight of the cell, at each position."""


def normalize(x: Tensor, gain: Any) -> Tensor:
    """Layer normalization over the channels."""
    centred = x - ops.mean(x, -1, keepdims=True)
    return centred * ops.rsqrt(ops.mean(centred * centred, -1, keepdims=True) + NORM_EPSILON) * gain


class _Maps:
    def __init__(self, gates: Sequence[str], recur: Callable[..., Any], through: Callable[..., Any]) -> None:
        self._gates, self._recur, self.through = tuple(gates), recur, through

    def __call__(self, h: Tensor, *gates: str) -> Sequence[Tensor]:
        gates = gates or self._gates
        start = self._gates.index(gates[0]) if gates[0] in self._gates else 0
        if self._gates[start : start + len(gates)] != gates:
            raise ValueError(
                f"`recur` takes adjacent gates, in the order of {self._gates}. Received: {gates}"
            )
        return self._recur(h, (start, start + len(gates)))


class _Usage(NamedTuple):
    """How a step uses the cell's weights.

    Attributes:
        blocks: Each range of gates that it asks `recur` for, and the range whose one product serves it.
            Adjacent ranges of the same tensor share a product.
        kernels: The cell's own weights that it applies with `recur.through`.
        weights: The weights that it may read directly.
        adds_losses: Whether it calls `add_loss`.
    """

    blocks: dict[GateRange, GateRange]
    kernels: list[keras.Variable]
    weights: list[keras.Variable]
    adds_losses: bool


class Binding:
    """Binds a cell to batches.

    What it learns of a built-in step holds until an attribute of the cell changes. A user's step may read
    anything in Python, so it is examined again for every batch.
    """

    def __init__(self, cell: Any) -> None:
        self.cell = cell
        self._known: tuple[list[Any], _Usage] | None = None
        self._cache: dict[Any, Any] = {}
        self._usage_with_effects: _Usage | None = None

    def recurrence(self, x: Tensor, state: Tensors, noise: Noise | None, start: int) -> Recurrence:
        """See `Cell.recurrence`."""
        cell, dtype = self.cell, keras.backend.standardize_dtype(state[0].dtype)
        is_builtin = has_builtin_step(cell)
        usage = self._builtin_usage() if is_builtin else self._watched_dry_run()
        training, noise = noise is not None, noise or Noise((), (), ())
        has_steps = len(x.shape) == len(cell.kernel_shape) + 3
        with private.AutocastScope(None):
            biases = (None, None) if cell.layer_norm else _biases(cell, dtype)
        inputs = [x * ops.cast(m[:, None] if has_steps else m, x.dtype) for m in noise.inputs] or [x]
        input_maps = self._input_maps(x, start, len(inputs), biases[0], dtype)
        draws = noises.zoneout_draws(cell, x, state, has_steps) if training else []
        # With a dropout mask for each gate, the gates cannot share a product.
        apart = len(noise.state) > 1
        pieces = [(g, g + 1) for g in range(len(cell.gates))] if apart else sorted({*usage.blocks.values()})
        whole = self._recurrent_map(noise, biases[1], dtype)
        maps = [whole.columns(a * cell.units, b * cell.units) for a, b in pieces]
        maps += [self._pointwise_map(kernel, dtype) for kernel in usage.kernels]
        step = _Step(cell, usage, pieces, len(input_maps), dtype, None if is_builtin else whole)
        return Recurrence(
            step,
            inputs + draws,
            [*input_maps, *[None] * len(draws)],
            maps,
            usage.weights,
            noise.state,
            cell,
            is_builtin=is_builtin,
            adds_losses=usage.adds_losses,
            has_effects=self._usage_with_effects is not None,
            variant=(training, is_builtin, tuple(pieces)),
            cache=self._cache,
        )

    def _input_maps(self, x: Tensor, start: int, count: int, bias: Tensor | None, dtype: str) -> list[Linear]:
        """The kernel's rows for the channels of `x`, in a map for each of `count` dropout masks."""
        with private.AutocastScope(None):
            kernel = _read(self.cell.kernel, dtype)
        if x.shape[-1] != kernel.shape[-2]:
            kernel = kernel[..., start : start + x.shape[-1], :]
        whole, width = Linear(self.cell.geometry, kernel, bias), kernel.shape[-1] // count
        return [whole.columns(i * width, (i + 1) * width) for i in range(count)]

    def _recurrent_map(self, noise: Noise, bias: Tensor | None, dtype: str) -> Linear:
        with private.AutocastScope(None):
            kernel = _read(self.cell.recurrent_kernel, dtype)
        for mask in noise.recurrent_kernel:
            kernel = kernel * mask
        return Linear(Geometry.same(len(self.cell.kernel_shape)), kernel, bias)

    def _pointwise_map(self, matrix: keras.Variable, dtype: str) -> Linear:
        rank = len(self.cell.kernel_shape)
        with private.AutocastScope(None):
            return Linear(
                Geometry.same(rank), ops.reshape(_read(matrix, dtype), [*[1] * rank, *matrix.shape])
            )

    def _builtin_usage(self) -> _Usage:
        now, known = _attributes(self.cell), self._known
        if (
            known is None
            or len(now) != len(known[0])
            or any(map(operator.is_not, now, known[0], strict=True))
        ):
            usage = self._dry_run()
            self._cache, known = {}, (_attributes(self.cell), usage)
            self._known = known
        return known[1]

    def _watched_dry_run(self) -> _Usage:
        """A step that changes something in Python is tried only once. Building a sublayer does not count."""
        if self._usage_with_effects:
            return self._usage_with_effects
        unbuilt = [layer for layer in private.all_layers(self.cell) if not layer.built]
        before = effects.python_state(self.cell)
        usage = self._dry_run()
        if not any(layer.built for layer in unbuilt) and effects.python_state(self.cell) != before:
            self._usage_with_effects = usage
        return usage

    def _dry_run(self) -> _Usage:
        """Run the step on dummy inputs, to learn which maps it uses and to check what it returns."""
        cell = self.cell
        asked: list[tuple[Tensor, GateRange]] = []
        kernels: list[keras.Variable] = []

        def dummy(width: int) -> Tensor:
            return ops.zeros([1] * (len(cell.kernel_shape) + 1) + [width], cell.variable_dtype)

        def recur(h: Tensor, block: GateRange) -> Tensors:
            asked.append((h, block))
            return [dummy(cell.units)] * (block[1] - block[0])

        def through(kernel: keras.Variable, _: Tensor) -> Tensor:
            if isinstance(kernel, keras.Variable) and not any(kernel is other for other in kernels):
                kernels.append(kernel)
            return dummy(kernel.shape[-1])

        with private.AutocastScope(cell.variable_dtype), private.without_updates(cell) as scope:
            state = [dummy(width) for width in cell.state_widths]
            values = cell.step(
                [dummy(cell.units)] * len(cell.gates), state, _Maps(cell.gates, recur, through)
            )
        if not isinstance(values, dict) or not set(cell.states) <= values.keys():
            raise TypeError(
                f"`{type(cell).__name__}.step` must return a dict with an entry for each of {cell.states}. "
                f"Received: {list(values) if isinstance(values, dict) else type(values).__name__}"
            )
        blocks: dict[GateRange, GateRange] = {}
        for h, (first, stop) in asked:
            others = sorted(block for other, block in asked if other is h)
            low = functools.reduce(
                lambda edge, block: block[0] if block[1] == edge else edge, others[::-1], first
            )
            high = functools.reduce(lambda edge, block: block[1] if block[0] == edge else edge, others, stop)
            blocks.setdefault((first, stop), (low, high))
        elsewhere = [cell.kernel, cell.recurrent_kernel, *kernels, *getattr(cell, "initial_state", ())]
        elsewhere += [] if cell.layer_norm else [cell.bias]
        floats = [w for w in cell.weights if keras.backend.is_float_dtype(w.dtype)]
        others = [w for w in floats if not any(w is other for other in elsewhere)]
        return _Usage(blocks, kernels, others, adds_losses=bool(scope.losses))


@dataclass(frozen=True)
class _Step:
    """A `recurrence.Step`: the cell's own, with its gates split, normalized and dropped, and with zoneout.

    `whole` is the recurrent map, for a user's step that asks for other gates than it did on dummy inputs.
    """

    cell: Any
    usage: _Usage
    pieces: list[GateRange]
    fed: int
    dtype: str
    whole: Linear | None

    def __call__(self, xs: Tensors, old: Tensors, maps: Maps, _weights: Tensors, masks: Tensors) -> Any:
        cell, usage = self.cell, self.usage
        taken: dict[tuple[int, GateRange], tuple[Tensor, list[Tensor]]] = {}

        def product(h: Tensor, piece: GateRange) -> list[Tensor]:
            if (id(h), piece) not in taken:
                dropped = h * masks[piece[0] % len(masks)] if masks else h
                if self.whole is None or piece in self.pieces:
                    linear = maps[self.pieces.index(piece)]
                else:
                    linear = self.whole.columns(piece[0] * cell.units, piece[1] * cell.units)
                taken[id(h), piece] = h, _split(linear(dropped), piece[1] - piece[0])
            return taken[id(h), piece][1]

        def recur(h: Tensor, block: GateRange) -> Tensors:
            if len(masks) > 1:
                return self._normalized([product(h, (g, g + 1))[0] for g in range(*block)], block, side=1)
            shared = usage.blocks.get(block, block)
            return self._normalized(
                product(h, shared)[block[0] - shared[0] : block[1] - shared[0]], block, side=1
            )

        def through(kernel: keras.Variable, h: Tensor) -> Tensor:
            known = [number for number, other in enumerate(usage.kernels) if other is kernel]
            return maps[len(self.pieces) + known[0]](h) if known else ops.matmul(h, kernel)

        with private.AutocastScope(self.dtype):
            gates = [gate for x in xs[: self.fed] for gate in _split(x, len(cell.gates) // self.fed)]
            gates = self._normalized(gates, (0, len(gates)), side=0)
            values = cell.step(gates, old, _Maps(cell.gates, recur, through))
        new = noises.zone(cell, [values[name] for name in cell.states], old, xs[self.fed :])
        return new, values | dict(zip(cell.states, new, strict=True))

    def _normalized(self, gates: list[Tensor], block: GateRange, side: int) -> list[Tensor]:
        """With `layer_norm`, normalize the input's (side 0) or the state's (side 1) part of some gates."""
        cell, units = self.cell, self.cell.units
        if not cell.layer_norm:
            return gates
        gain, bias = (
            _read((cell.input_gain, cell.recurrent_gain)[side], self.dtype),
            _biases(cell, self.dtype)[side],
        )
        edges = block if side else sorted({*block, *(edge for used in self.usage.blocks for edge in used)})
        results = []
        for first, stop in itertools.pairwise(edges):
            columns, group = slice(first * units, stop * units), gates[first - block[0] : stop - block[0]]
            joined = normalize(ops.concatenate(group, -1) if len(group) > 1 else group[0], gain[columns])
            results += _split(joined if bias is None else joined + bias[columns], stop - first)
        return results


def _split(x: Tensor, count: int) -> list[Tensor]:
    return list(ops.split(x, count, -1)) if count > 1 else [x]


def _read(weight: keras.Variable, dtype: str) -> Tensor:
    value = private.read(weight)
    return value if keras.backend.standardize_dtype(value.dtype) == dtype else ops.cast(value, dtype)


def _biases(cell: Any, dtype: str) -> tuple[Tensor | None, Tensor | None]:
    """The input's bias and the state's."""
    if cell.bias is None:
        return None, None
    bias = _read(cell.bias, dtype)
    return tuple(ops.unstack(bias)) if cell.has_recurrent_bias else (bias, None)


def has_builtin_step(cell: Any) -> bool:
    """Whether the class, step and activations are ours or Keras's, which read nothing but the cell."""
    activations = cell.activation, getattr(cell, "recurrent_activation", cell.activation)
    step = getattr(cell.step, "__func__", None)
    return all(
        isinstance(code, type | types.FunctionType)
        and (code.__module__.startswith("keras_gated.") or private.is_keras_code(code))
        for code in (type(cell), step, *activations)
    )


def _attributes(cell: keras.Layer) -> list[Any]:
    """The values of a cell's and its sublayers' own attributes, and the items of those that are lists."""
    values = [
        v
        for k in private.all_layers(cell)
        for name, v in vars(k).items()
        if name not in private.layer_attributes()
    ]
    return [*values, *(item for value in values if isinstance(value, list) for item in value)]
