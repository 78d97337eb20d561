"""Ordinary Keras cells in our loop. Their output need not be a state, so it is carried before them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
from keras import ops

from keras_gated.cells.recurrence import Recurrence
from keras_gated.common.tensors import Tensor, Tensors, dimensions
from keras_gated.compat import private
from keras_gated.loop import masks


def nested(layer: keras.layers.RNN, flat: Tensors) -> list[Any]:
    """Give flat states the nesting that the cell expects."""
    sizes = layer.state_size
    return (
        keras.tree.pack_sequence_as(sizes, flat)
        if len(keras.tree.flatten(sizes)) == len(flat)
        else list(flat)
    )


def starting_state(layer: keras.layers.RNN, x: Tensor, given: Any) -> list[Tensor]:
    """A zero output, then the cell's states."""
    batch, _, *frame = dimensions(x)
    initial = layer.get_initial_state(batch) if given is None else given
    state = [ops.cast(ops.convert_to_tensor(s), layer.compute_dtype) for s in keras.tree.flatten(initial)]
    with private.without_updates(layer.cell):
        output, _ = layer.cell(ops.zeros([batch, *frame], x.dtype), nested(layer, state))
    return [ops.zeros(dimensions(output), layer.compute_dtype), *state]


def recurrence(layer: keras.layers.RNN, x: Tensor, mask: Tensor | None, training: bool) -> Recurrence:
    """Bind an ordinary cell to a batch."""
    options = {"training": training} if private.takes_training(layer.cell) else {}

    def step(xs: Tensors, state: Tensors, *_: Any) -> Any:
        output, states = layer.cell(xs[0], nested(layer, state[1:]), **options)
        new = [ops.cast(s, layer.compute_dtype) for s in (output, *keras.tree.flatten(states))]
        return new, {"output": new[0]} | {f"state_{i}": s for i, s in enumerate(new[1:])}

    return Recurrence(step, [x if mask is None else masks.where(mask, x)], [None])


@contextlib.contextmanager
def dropout_held(layer: keras.layers.RNN, x: Tensor, state: Tensors) -> Iterator[None]:
    """Keep one draw of the cell's dropout masks for the whole sequence."""
    batch, _, *frame = dimensions(x)
    private.draw_dropout_masks(layer, ops.zeros([batch, *frame], x.dtype), nested(layer, state[1:]))
    try:
        yield
    finally:
        private.forget_dropout_masks(layer)
