"""The loop in the backend's ordinary operations. It runs any cell, with derivatives of any order."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_gated.cells.linear import Linear
from keras_gated.common.tensors import (
    ON_TENSORFLOW,
    Tensor,
    Tensors,
    dimensions,
    merge_steps,
    split_steps,
    swap,
)
from keras_gated.compat import private
from keras_gated.loop import masks
from keras_gated.loop.interface import Result, Run

if ON_TENSORFLOW:
    import tensorflow as tf

Advance = Callable[[Tensors, Tensors], Tensors]
"""From the state and one step of each sequence, to the next state."""
Repeat = Callable[[Advance, Tensors, Tensors, Run], Result]
"""Takes all the steps, from a state and time-major sequences."""


def loop(run: Run, hoist: bool = False, repeat: Repeat | None = None) -> Result:
    """A `Loop`. Dense inputs are projected before the first step if that is faster, or with `hoist`."""
    is_eager = tf.executing_eagerly() if ON_TENSORFLOW else keras.backend.backend() != "jax"
    # Compiled inference projects a narrow input faster step by step, as its projection is the larger.
    is_wide = (run.recurrence.inputs[0].shape[-1] or 0) > (run.state[0].shape[-1] or 0)
    hoist = hoist or is_eager or (ON_TENSORFLOW and (run.training or is_wide))  # on JAX it slows an LSTM
    recurrence, valid = run.recurrence, None if run.mask is None else swap(run.mask)
    inputs, input_maps = [swap(x) for x in recurrence.inputs], list(recurrence.input_maps)
    # A convolution is large enough step by step, and its result for every step would take much memory.
    for index, (x, input_map) in enumerate(zip(inputs, input_maps, strict=True)):
        if hoist and input_map is not None and not input_map.geometry.strides:
            inputs[index], input_maps[index] = (
                split_steps(input_map(merge_steps(_cleaned(x, input_map, valid))), x),
                None,
            )

    def advance(old: Tensors, given: Tensors) -> Tensors:
        keep = None if valid is None else given[-1]
        xs = [
            x if input_map is None else input_map(_cleaned(x, input_map, keep))
            for x, input_map in zip(given, input_maps, strict=False)
        ]
        return masks.hold(keep, recurrence.advance(xs, old)[0], old)

    is_unrolled = inputs[0].shape[0] is not None and (run.unroll or is_eager)
    repeat = repeat or (_unrolled if is_unrolled else _while_loop if ON_TENSORFLOW else _scan)
    return run.result(*repeat(advance, list(run.state), inputs + ([] if valid is None else [valid]), run))


def _cleaned(x: Tensor, input_map: Linear, mask: Tensor | None) -> Tensor:
    """Input in its map's type, with zeros where it is masked."""
    x = ops.cast(x, input_map.kernel.dtype)
    return x if mask is None else masks.where(mask, x)


def _unrolled(advance: Advance, state: Tensors, sequences: Tensors, run: Run) -> Result:
    order, outputs = -1 if run.reverse else 1, []
    if not sequences[0].shape[0]:
        return Result(ops.expand_dims(state[0], 1)[:, :0] if run.sequences else None, state)
    for given in list(zip(*map(ops.unstack, sequences), strict=True))[::order]:
        state = advance(state, given)
        outputs += [state[0]] if run.sequences else []
    return Result(ops.stack(outputs[::order], 1) if run.sequences else None, state)


def _scan(advance: Advance, state: Tensors, sequences: Tensors, run: Run) -> Result:
    def body(old: Tensors, given: Tensors) -> tuple[Tensors, Tensor | None]:
        new = advance(old, given)
        return new, new[0] if run.sequences else None

    state, outputs = ops.scan(body, state, sequences, reverse=run.reverse)
    return Result(swap(outputs) if run.sequences else None, state)


def _while_loop(advance: Advance, state: Tensors, sequences: Tensors, run: Run) -> Result:
    steps = dimensions(sequences[0])[0]
    # The gradient of indexing is as large as the whole sequence; that of a TensorArray is one step.
    readers = [
        x if x.dtype == tf.bool else tf.TensorArray(x.dtype, steps, element_shape=x.shape[1:]).unstack(x)
        for x in sequences
    ]
    cell, adds_losses = run.recurrence.cell, run.recurrence.adds_losses
    final = steps - 1  # tf2onnx changes the type of a known `steps`, so the loop must not read it

    def body(t: Tensor, old: Tensors, arrays: list[Any], losses: Tensors) -> Any:
        at = final - t if run.reverse else t
        # No tensor can leave a loop's body, so the losses that the step adds are summed on the way.
        diverting: Any = private.diverting_losses(cell) if adds_losses else contextlib.nullcontext([])
        with diverting as added:
            new = advance(old, [tf.gather(x, at) if tf.is_tensor(x) else x.read(at) for x in readers])
        for after, before in zip(new, old, strict=True):
            after.set_shape(before.shape)
        losses = [total + sum(tf.reduce_sum(tf.cast(x, total.dtype)) for x in added) for total in losses]
        return (
            t + 1,
            new,
            [array.write(t, new[0]) for array in arrays],
            losses,
        )  # ONNX can write only in order

    arrays = [tf.TensorArray(state[0].dtype, steps, element_shape=state[0].shape)] if run.sequences else []
    _, last, arrays, losses = tf.while_loop(
        lambda t, *_: t <= final,
        body,
        (tf.constant(0), state, arrays, [tf.zeros((), state[0].dtype)] if adds_losses else []),
        parallel_iterations=32,
        maximum_iterations=steps,
    )
    if adds_losses:
        cell.add_loss(losses)
    if not run.sequences:
        return Result(None, last)
    outputs = arrays[0].stack()
    shape = run.recurrence.inputs[0].shape[:2] + state[0].shape[1:]
    return Result(tf.ensure_shape(swap(tf.reverse(outputs, [0]) if run.reverse else outputs), shape), last)
