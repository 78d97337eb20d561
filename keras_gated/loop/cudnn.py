"""Hands an LSTM or a GRU to Keras's own fused function, which on a GPU is cuDNN."""

from typing import Any

import keras
from keras import ops

from keras_gated.cells.config import OPTIONS
from keras_gated.cells.gru import GRUCell
from keras_gated.cells.lstm import LSTMCell
from keras_gated.common.tensors import ON_TENSORFLOW, Tensor, dimensions, reverse_steps
from keras_gated.compat import private
from keras_gated.loop import masks, plain
from keras_gated.loop.interface import Result, Run


def supports(cell: Any) -> bool:
    """Whether cuDNN has this cell's equations."""
    return (
        type(cell) in (LSTMCell, GRUCell)
        and cell.activation is keras.activations.tanh
        and cell.recurrent_activation is keras.activations.sigmoid
        and cell.use_bias
        and getattr(cell, "reset_after", True)
        and not cell.mask_each_gate
        and not any(getattr(cell, name, None) for name in OPTIONS if name != "learn_initial_state")
    )


def loop(run: Run) -> Result:
    """A `Loop`. On other backends than TensorFlow, it takes no mask."""
    x, mask, state = run.recurrence.inputs[0], run.mask, run.state
    if 0 in x.shape:
        return plain.loop(run)
    if run.reverse:
        x, mask = reverse_steps(x), None if mask is None else reverse_steps(mask)
    try:
        is_whole = mask is None and not (ON_TENSORFLOW and None in x.shape)
        outputs, state = _fused(run, x, state, None) if is_whole else _packed(run, x, mask)
    except NotImplementedError:  # as when TensorFlow was built without cuDNN
        return plain.loop(run)
    return run.result(reverse_steps(outputs) if run.reverse and run.sequences else outputs, state)


def _packed(run: Run, x: Tensor, mask: Tensor | None) -> Result:
    """cuDNN takes only rows that are padded at the end and not empty, and at least one of them."""
    rows, steps = dimensions(x)[:2]
    mask = ops.ones((rows, steps), "bool") if mask is None else mask
    order, counts = masks.packing(mask)
    lengths = ops.sum(ops.cast(mask, "int32"), 1)
    packed = ops.take_along_axis(masks.where(mask, x), order[..., None], 1)

    def filled(tensor: Tensor, axes: int) -> Tensor:
        missing = [(0, ops.maximum(1 - size, 0)) for size in (rows, steps)[:axes]]
        return ops.pad(tensor, missing + [(0, 0)] * (len(tensor.shape) - axes))

    valid = ops.arange(ops.maximum(steps, 1), dtype="int32") < ops.maximum(filled(lengths, 1), 1)[:, None]
    outputs, last = _fused(run, filled(packed, 2), [filled(s, 1) for s in run.state], valid)
    held = ops.concatenate([run.state[0][:, None], outputs[:rows]], 1) if run.sequences else None
    outputs = None if held is None else ops.take_along_axis(held, counts[..., None], 1)
    return Result(outputs, masks.hold(lengths > 0, [s[:rows] for s in last], run.state))


def _fused(run: Run, x: Tensor, state: Any, mask: Tensor | None) -> tuple[Tensor, Any]:
    input_map, recurrent = (m for m in (*run.recurrence.input_maps, *run.recurrence.maps) if m)
    options = {
        "activation": keras.activations.tanh,
        "recurrent_activation": keras.activations.sigmoid,
        "return_sequences": run.sequences,
    }
    if len(state) == 2:
        return private.fused_lstm(
            x, *state, mask, input_map.kernel, recurrent.kernel, input_map.bias, **options
        )[1:]
    bias = ops.stack([input_map.bias, recurrent.bias])
    return private.fused_gru(
        x, *state, mask, input_map.kernel, recurrent.kernel, bias, **options, reset_after=True
    )[1:]
