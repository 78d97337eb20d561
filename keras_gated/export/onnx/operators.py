"""Runs layers on ONNX's own RNN, GRU and LSTM operators."""

from collections.abc import Sequence
from copy import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_gated.cells.activations import keras_2_hard_sigmoid
from keras_gated.cells.gru import GRUCell
from keras_gated.cells.lstm import LSTMCell
from keras_gated.cells.simple import SimpleRNNCell
from keras_gated.common.onnx_ops import onnx_op
from keras_gated.common.tensors import dimensions, merge_steps, reverse_steps, swap
from keras_gated.layers.rnn import RNN
from keras_gated.loop import masks
from keras_gated.loop.interface import Result, Run
from keras_gated.weights.gates import ONNX_ORDERS, reorder

OPERATORS = {SimpleRNNCell: "RNN", GRUCell: "GRU", LSTMCell: "LSTM"}
# An operator's name for each activation, then its alpha and beta if it has them.
_ACTIVATIONS: dict[Any, tuple[Any, ...]] = {
    keras.activations.tanh: ("Tanh",),
    keras.activations.sigmoid: ("Sigmoid",),
    keras.activations.relu: ("Relu",),
    keras.activations.softsign: ("Softsign",),
    keras.activations.hard_sigmoid: ("HardSigmoid", 1 / 6, 0.5),
    keras_2_hard_sigmoid: ("HardSigmoid", 0.2, 0.5),
    keras.activations.linear: ("Affine", 1.0, 0.0),
}


def _activations(cell: Any) -> list[Any]:
    gate = [cell.recurrent_activation] if len(cell.gates) > 1 else []
    return gate + [cell.activation] * len(cell.states)


def obstacle(layer: RNN) -> str:
    """Why no operator can run a layer. Empty if one can."""
    cell = layer.cell
    if type(cell) not in OPERATORS:
        return f"ONNX has no operator for a {type(cell).__name__}"
    operator = f"ONNX's {OPERATORS[type(cell)]} operator"
    for option in ("layer_norm", "zoneout", "projection"):
        if np.any(getattr(cell, option, None)):
            return f"{operator} has no {option}"
    for activation in _activations(cell):
        if activation not in _ACTIVATIONS:
            return f"{operator} lacks the activation {getattr(activation, '__name__', activation)}"
    if operator == "ONNX's RNN operator" and len(_ACTIVATIONS[cell.activation]) > 1:
        return f"onnxruntime's RNN operator lacks the activation {cell.activation.__name__}"
    return "" if layer.compute_dtype == "float32" else f"onnxruntime runs {operator} in float32 only"


def can_pair(forward: RNN, backward: RNN) -> bool:
    """Whether one bidirectional operator can run both layers."""

    def traits(cell: Any) -> tuple[Any, ...]:
        options = (getattr(cell, name, None) for name in ("reset_after", "peepholes"))
        return type(cell), cell.units, _activations(cell), *options

    usable = not (obstacle(forward) or obstacle(backward) or forward.go_backwards)
    return usable and traits(forward.cell) == traits(backward.cell)


def _weights(cell: Any) -> list[np.ndarray]:
    """W, R and B, and P for peepholes, in the operator's layout."""
    bias = np.zeros((2, len(cell.gates) * cell.units), np.float32)
    if cell.use_bias:
        bias[: 1 + cell.has_recurrent_bias] = cell.bias.numpy()
    order = ONNX_ORDERS["".join(cell.gates)]
    w, r, b = (
        reorder(a, cell.gates, order) for a in (cell.kernel.numpy(), cell.recurrent_kernel.numpy(), bias)
    )
    peephole = (
        [reorder(cell.peephole.numpy().ravel(), "ifo", "iof")] if getattr(cell, "peepholes", False) else []
    )
    return [w.T, r.T, b.ravel(), *peephole]


def _backwards(run: Run, is_strict: bool) -> Result:
    """Go forwards over the reversed steps."""
    recurrence = replace(run.recurrence, inputs=[reverse_steps(run.recurrence.inputs[0])])
    ((outputs, state),) = loops(
        [replace(run, recurrence=recurrence, mask=reverse_steps(run.mask), reverse=False)],
        None,
        is_strict,
    )
    return Result(None if outputs is None else reverse_steps(outputs), state)


def loops(runs: Sequence[Run], lengths: Any, is_strict: bool) -> list[Result]:
    """Do one run, or a forward and a backward one of the same input, in one operator.

    The operator knows only lengths, so under a mask the valid steps are moved to the front. Rows that are
    only padded can have `lengths` in place of a mask, and their outputs past those are zero.

    OpenVINO's fast operators ignore the lengths. Under a mask the results are therefore read from the outputs
    of a forward operator. `is_strict` is for results that cannot be, such as an LSTM's memory: a `clip` that
    changes no value makes OpenVINO use its general loop.
    """
    if runs[0].mask is not None and any(run.reverse for run in runs):
        return [
            _backwards(run, is_strict) if run.reverse else loops([run], None, is_strict)[0] for run in runs
        ]
    cells = [run.recurrence.cell for run in runs]
    cell, x, mask = cells[0], runs[0].recurrence.inputs[0], runs[0].mask
    states = [None if run.from_zero else run.state for run in runs]
    batch, steps, _ = dimensions(x)
    if mask is None:
        packed = swap(x)
    else:
        order, counts = masks.packing(mask)
        packed = tf.gather(merge_steps(x), tf.transpose(order) + tf.range(batch) * steps)
        lengths = counts[:, -1]

    with tf.init_scope():
        arrays = list(map(_weights, cells))
    w, r, b, *peephole = (tf.constant(np.stack(a)) for a in zip(*arrays, strict=True))
    first: list[Any] = [None] * len(cell.states)
    if any(state is not None for state in states):
        filled = [state or [tf.zeros([batch, cell.units])] * len(first) for state in states]
        first = [tf.stack(parts) for parts in zip(*filled, strict=True)]
    activations = [_ACTIVATIONS[a] for cell in cells for a in _activations(cell)]
    attributes: dict[str, Any] = {"hidden_size": cell.units}
    gate = getattr(cell, "recurrent_activation", keras.activations.sigmoid)
    is_default = (cell.activation, gate) == (keras.activations.tanh, keras.activations.sigmoid)
    if not is_default:  # OpenCV fails on some lists
        attributes["activations"] = [a[0] for a in activations]
    attributes["direction"] = "bidirectional" if len(runs) > 1 else ("forward", "reverse")[runs[0].reverse]
    if scaled := [a for a in activations if len(a) > 1]:
        attributes |= {"activation_alpha": [a[1] for a in scaled], "activation_beta": [a[2] for a in scaled]}
    if is_strict and lengths is not None:
        attributes["clip"] = float(np.finfo(np.float32).max)
    if isinstance(cell, GRUCell):
        attributes["linear_before_reset"] = int(cell.reset_after)
    state_spec = tf.TensorSpec([len(runs), x.shape[0], cell.units])
    specs = [tf.TensorSpec([x.shape[1], *state_spec.shape])] + [state_spec] * len(first)
    y, *last = onnx_op(
        OPERATORS[type(cell)], [packed, w, r, b, lengths, *first, *peephole], specs, **attributes
    )

    def direction(tensor: tf.Tensor, index: int, axis: int) -> tf.Tensor:
        return tf.squeeze(tensor, axis) if len(runs) == 1 else tf.gather(tensor, index, axis=axis)

    results: list[Result] = []
    for index, (run, state) in enumerate(zip(runs, states, strict=True)):
        final = [direction(s, index, 0) for s in last]
        if mask is not None:
            rows = tf.maximum(counts - 1, 0) * batch + tf.range(batch)[:, None]
            flat = tf.reshape(y, [-1, cell.units])
            final[0] = masks.where(lengths > 0, tf.gather(flat, rows[:, -1]), None)
        if state is not None and lengths is not None:  # the operator gives an empty row zeros
            final = masks.hold(lengths > 0, final, state)
        if not run.sequences:
            outputs = None
        elif mask is None:
            outputs = swap(direction(y, index, 1))
        else:  # a masked step repeats the one processed before it
            taken = tf.gather(flat, rows)
            outputs = masks.where(counts > 0, taken, None if state is None else state[0][:, None])
        results.append(run.result(outputs, final))
    return results
