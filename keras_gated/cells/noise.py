"""Dropout, DropConnect and zoneout. All randomness is drawn before the loop starts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_gated.common import arguments
from keras_gated.common.tensors import Tensor, Tensors, dimensions

RATES = ("dropout", "recurrent_dropout", "drop_connect", "zoneout")


class Noise(NamedTuple):
    """Scaled masks that hold for a whole sequence: none, one, or one for each gate."""

    inputs: Tensors
    state: Tensors
    recurrent_kernel: Tensors


def draw(cell: Any, input_shape: Sequence[Any], state_shape: Sequence[Any], dtype: Any) -> Noise:
    """Draw a cell's masks in stock Keras's order, so that one seed gives both the same masks."""

    def masks(shape: Sequence[Any], rate: float, count: int) -> list[Tensor]:
        draws = range(count if rate else 0)
        return [keras.random.dropout(ops.ones(shape, dtype), rate, seed=cell.seed_generator) for _ in draws]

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


def zoneout_draws(cell: Any, x: Tensor, state: Tensors, has_steps: bool) -> list[Tensor]:
    """For each state that has zoneout, a uniform draw for each unit and step."""
    lead = dimensions(x)[: 1 + has_steps]
    shapes = [[*lead, *dimensions(state[index])[1:]] for index in _zoned(cell)]
    return [keras.random.uniform(shape, seed=cell.seed_generator) for shape in shapes]


def zone(cell: Any, new: Tensors, old: Tensors, draws: Tensors) -> list[Tensor]:
    """Apply zoneout: by the draws in training, otherwise in expectation."""
    state = list(new)
    for position, (i, rate) in enumerate(_zoned(cell).items()):
        state[i] = (
            ops.where(draws[position] < rate, old[i], new[i]) if draws else new[i] + rate * (old[i] - new[i])
        )
    return state


def _zoned(cell: Any) -> dict[int, float]:
    rates = cell.zoneout if isinstance(cell.zoneout, Sequence) else [cell.zoneout] * len(cell.states)
    return {index: rate for index, rate in enumerate(rates) if rate}
