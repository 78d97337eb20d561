"""Dropout, DropConnect and zoneout. All randomness is drawn before the loop starts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_gated import arguments
from keras_gated.cells.recurrence import Tensors


class Noise(NamedTuple):
    """Scaled masks that hold for a whole sequence: none, one, or one for each gate."""

    inputs: Tensors
    state: Tensors
    recurrent_kernel: Tensors


def draw(cell: Any, input_shape: Sequence[Any], state_shape: Sequence[Any], dtype: Any) -> Noise:
    """Draw a cell's masks in stock Keras's order, so that one seed gives both the same masks."""

    def masks(shape: Sequence[Any], rate: float, count: int) -> list[tf.Tensor]:
        draws = range(count if rate else 0)
        return [keras.random.dropout(tf.ones(shape, dtype), rate, seed=cell.seed_generator) for _ in draws]

    count = len(cell.gates) if cell.mask_each_gate else 1
    return Noise(
        masks(input_shape, cell.dropout, count),
        masks(state_shape, cell.recurrent_dropout, count),
        masks(cell.recurrent_kernel.shape, cell.drop_connect, 1),
    )


def zoneout_rates(value: Any, states: Sequence[str]) -> float | tuple[float, ...]:
    """Check the `zoneout` argument."""
    if isinstance(value, str) or not isinstance(value, Sequence):
        return arguments.rate("zoneout", value)
    if len(value) != len(states):
        raise ValueError(
            f"`zoneout` must be one rate, or one for each of {states}. Received: zoneout={value!r}"
        )
    return tuple(arguments.rate("zoneout", rate) for rate in value)


def zone(new: tf.Tensor, old: tf.Tensor, rate: float, frozen: tf.Tensor | None) -> tf.Tensor:
    """Apply zoneout: by the draw `frozen` in training, otherwise in expectation."""
    return new + rate * (old - new) if frozen is None else tf.where(frozen, old, new)
