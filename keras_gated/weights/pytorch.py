"""`load_torch_weights`: the state of PyTorch's recurrent modules."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_gated.cells.base import Cell
from keras_gated.weights import arrays
from keras_gated.weights.gates import TORCH_ORDERS


def load_torch_weights(
    layers: keras.Layer | Sequence[keras.Layer], state_dict: Mapping[str, Any], *, prefix: str = ""
) -> None:
    """Load the state of an `nn.RNN`, `nn.LSTM` or `nn.GRU`. Nothing is changed if any of it does not fit.

    Args:
        layers: A built layer; for `num_layers` above 1, a list of them or a model that holds them in
            order. Use `Bidirectional` for `bidirectional=True`, `projection` for `proj_size`, and
            `activation="relu"` for that nonlinearity, which the state does not record.
        state_dict: Arrays, or CPU tensors, under PyTorch's names.
        prefix: What precedes those names, such as "encoder.rnn.". Other entries are ignored.
    """
    remaining = {
        name.removeprefix(prefix): value for name, value in state_dict.items() if name.startswith(prefix)
    }
    changes: arrays.Assignments = []
    for depth, layer in enumerate(_recurrent_layers(layers)):
        pair = isinstance(layer, keras.layers.Bidirectional)
        halves = {"": layer.forward_layer, "_reverse": layer.backward_layer} if pair else {"": layer}
        for suffix, half in halves.items():
            changes += _prepare(half.cell, remaining, f"_l{depth}{suffix}")
    if remaining or not changes:
        raise ValueError(
            f"No layer takes {sorted(remaining)}. Give a layer for each of `num_layers`, Bidirectional for "
            "`_reverse` entries and `projection` for `weight_hr`; `prefix` selects one module."
        )
    arrays.assign(changes)


def _recurrent_layers(layers: Any) -> list[Any]:
    if isinstance(layers, keras.layers.RNN | keras.layers.Bidirectional):
        return [layers]
    inside = layers if isinstance(layers, list | tuple) else getattr(layers, "layers", [])
    return [layer for item in inside for layer in _recurrent_layers(item)]


def _prepare(cell: Any, remaining: dict[str, Any], suffix: str) -> arrays.Assignments:
    """Take one direction of one layer out of `remaining`."""

    def take(name: str, required: bool = True) -> Any:
        if name + suffix in remaining:
            return np.asarray(remaining.pop(name + suffix)).T
        if required:
            prefixes = sorted({m[1] for key in remaining if (m := re.fullmatch(r"(.+)weight_ih_l0", key))})
            hint = f" Pass prefix={prefixes[0]!r}." if prefixes else " Check the number and kind of layers."
            raise ValueError(f"The state has no entry '{name}{suffix}' for '{cell.name}'.{hint}")
        return None

    order = TORCH_ORDERS.get("".join(cell.gates)) if isinstance(cell, Cell) else None
    foreign = [name for name in ("layer_norm", "peepholes", "rank") if getattr(cell, name, None)]
    if order is None or foreign or not getattr(cell, "reset_after", True):
        raise ValueError(
            f"PyTorch has no module like '{cell.name}'. Use kg.SimpleRNN, kg.LSTM, or kg.GRU with "
            "reset_after=True, without layer_norm or peepholes."
        )
    biases = [take(name, required=False) for name in ("bias_ih", "bias_hh")]
    changes = arrays.prepare(cell, take("weight_ih"), take("weight_hh"), biases, order)
    if getattr(cell, "projection", None):
        weight = cell.projection_kernel
        changes.append((weight, arrays.fitted(cell, "projection_kernel", take("weight_hr"), weight.shape)))
    return changes
