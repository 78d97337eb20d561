"""`load_arrays`: weights from plain arrays in any stated gate order."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from numpy.typing import ArrayLike

from keras_gated.cells.base import Cell
from keras_gated.cells.gru import GRUEquations
from keras_gated.common import arguments
from keras_gated.weights.gates import reorder

# Other names in common use for the candidate and the GRU's update gate.
_SYNONYMS = {"ifgo": {"c": "g", "j": "g"}, "zrn": {"h": "n", "q": "n", "c": "n", "u": "z"}}

Assignments = list[tuple[keras.Variable, np.ndarray]]


def load_arrays(
    layer: keras.Layer,
    kernel: ArrayLike,
    recurrent_kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    gate_order: str | Sequence[str],
    recurrent_bias: ArrayLike | None = None,
    z_weights: str = "old",
) -> None:
    """Set the weights of a built layer or cell. Nothing is changed if any array does not fit.

    Args:
        layer: A one-direction layer, or a cell.
        kernel: (..., inputs, gates * units). Transpose one that has its gates first.
        recurrent_kernel: (..., units, gates * units).
        bias: (gates * units,), or two such rows: the input's and the state's.
        gate_order: The order of the gates in the arrays, such as "fgio" or "rzn".
        recurrent_bias: The state's bias, if it is a separate array.
        z_weights: Which state a GRU's z multiplies in the source: "old" as in Keras and PyTorch, or
            "new" as in RAFT and many textbooks.
    """
    cell = getattr(layer, "cell", layer)
    assign(prepare(cell, kernel, recurrent_kernel, [bias, recurrent_bias], gate_order, z_weights))


def prepare(
    cell: Any,
    kernel: Any,
    recurrent_kernel: Any,
    biases: Sequence[Any],
    order: Sequence[str],
    z_weights: str = "old",
) -> Assignments:
    """Check arrays against a cell, and bring them to its layout."""
    if not isinstance(cell, Cell) or not hasattr(cell, "kernel"):
        raise ValueError(
            f"'{cell.name}' must be a built keras_gated layer or cell with one set of gates. Call it once "
            "first; for a Bidirectional layer, load `forward_layer` and `backward_layer`."
        )
    synonyms = _SYNONYMS.get("".join(cell.gates), {})
    names = [synonyms.get(name, name) for name in order if name not in (",", " ")]
    if sorted(names) != sorted(cell.gates):
        raise ValueError(f"`gate_order` must name each of {cell.gates} once. Received: gate_order={order!r}")
    sign = np.ones(len(names) * cell.units, np.float32)
    if (
        arguments.choice(
            "z_weights", z_weights, ("old", "new") if isinstance(cell, GRUEquations) else ("old",)
        )
        == "new"
    ):
        if cell.recurrent_activation not in (keras.activations.sigmoid, keras.activations.hard_sigmoid):
            raise ValueError(
                'z_weights="new" needs a sigmoid recurrent_activation, for which 1 - f(x) is f(-x).'
            )
        sign[: cell.units] = -1

    def arranged(name: str, values: Any, shape: tuple[int, ...]) -> np.ndarray:
        return reorder(fitted(cell, name, values, shape), names, cell.gates) * sign

    given = {"kernel": kernel, "recurrent_kernel": recurrent_kernel}
    changes = [(getattr(cell, n), arranged(n, values, getattr(cell, n).shape)) for n, values in given.items()]
    rows = [arranged("bias", row, sign.shape) for b in biases if b is not None for row in np.atleast_2d(b)]
    if len(rows) > 2 or (rows and cell.bias is None):
        raise ValueError(f"'{cell.name}' has no place for {len(rows)} bias vectors. Check its `use_bias`.")
    if isinstance(cell, GRUEquations) and len(rows) == 2 and not cell.reset_after:
        raise ValueError(
            f"Two bias vectors suggest a GRU that resets after the product, but '{cell.name}' resets before. "
            "Make it with reset_after=True, or pass the sum of the two."
        )
    if cell.bias is not None:
        both = np.stack([*rows, 0 * sign, 0 * sign][:2])
        changes.append((cell.bias, both if cell.has_recurrent_bias else both.sum(axis=0)))
    return changes


def fitted(cell: Cell, name: str, values: Any, shape: tuple[int, ...]) -> np.ndarray:
    """`values` as an array, if it has the given shape."""
    array = np.asarray(values)
    if array.shape != tuple(shape):
        hint = " Transpose it." if array.shape[::-1] == tuple(shape) else ""
        raise ValueError(
            f"The {name} of '{cell.name}' has the shape {tuple(shape)}. Received: {array.shape}.{hint}"
        )
    return array


def assign(changes: Assignments) -> None:
    """Make changes that have all been checked."""
    for variable, value in changes:
        variable.assign(value.astype(variable.dtype))
