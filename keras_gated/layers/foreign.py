"""Ordinary Keras cells in our loop. Their output need not be a state, so it is carried before them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_gated import private
from keras_gated.cells.recurrence import Recurrence, Tensors
from keras_gated.tensors import dimensions


class Flag:
    """A boolean variable that is no weight of the layer that holds it."""

    def __init__(self) -> None:
        self.variable = keras.Variable(False, dtype="bool", trainable=False, name="started")


def nested(layer: keras.layers.RNN, flat: Tensors) -> list[Any]:
    """Give flat states the nesting that the cell expects."""
    sizes = layer.state_size
    return (
        keras.tree.pack_sequence_as(sizes, flat)
        if len(keras.tree.flatten(sizes)) == len(flat)
        else list(flat)
    )


def starting_state(layer: keras.layers.RNN, x: tf.Tensor, given: Any) -> list[tf.Tensor]:
    """A zero output, then the cell's states."""
    batch, _, *frame = dimensions(x)
    initial = layer.get_initial_state(batch) if given is None else given
    state = [tf.cast(tf.convert_to_tensor(s), layer.compute_dtype) for s in keras.tree.flatten(initial)]
    with keras.StatelessScope():
        output, _ = layer.cell(tf.zeros([batch, *frame], x.dtype), nested(layer, state))
    return [tf.zeros(dimensions(output), layer.compute_dtype), *state]


def recurrence(layer: keras.layers.RNN, x: tf.Tensor, training: bool) -> Recurrence:
    """Bind an ordinary cell to a batch."""
    options = {"training": training} if private.takes_training(layer.cell) else {}

    def step(xs: Tensors, state: Tensors, *_: Any) -> Any:
        output, states = layer.cell(xs[0], nested(layer, state[1:]), **options)
        new = [tf.cast(s, layer.compute_dtype) for s in (output, *keras.tree.flatten(states))]
        return new, {"output": new[0]} | {f"state_{i}": s for i, s in enumerate(new[1:])}

    return Recurrence(step, [x], [None])


@contextlib.contextmanager
def dropout_held(layer: keras.layers.RNN, x: tf.Tensor, state: Tensors) -> Iterator[None]:
    """Keep one draw of the cell's dropout masks for the whole sequence."""
    batch, _, *frame = dimensions(x)
    private.draw_dropout_masks(layer, tf.zeros([batch, *frame], x.dtype), nested(layer, state[1:]))
    try:
        yield
    finally:
        private.forget_dropout_masks(layer)
