"""State that passes from one chunk of a sequence to the next."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from keras_gated.common.tensors import Tensors, dimensions
from keras_gated.layers.rnn import RNN, Start
from keras_gated.loop import masks


@dataclass
class Carried:
    """One carried tensor. It holds the value after the chunk once the model has run."""

    name: str
    value: tf.Tensor
    is_flag: bool = False


class Carry:
    """Hands out the values carried into a chunk, in the order that the model asks for them.

    Args:
        given: The last chunk's `values`, or zeros for a first chunk. None stands for zeros.
        flush: For each row, 1 if its sequence ends with this chunk and else 0. Only with this may layers have
            look-ahead.

    Attributes:
        is_delayed: Whether any layer does.
    """

    def __init__(self, given: Tensors | None = None, flush: tf.Tensor | None = None) -> None:
        self._given, self._flush, self._forbidden = given, flush, ""
        self.can_delay, self.is_delayed = flush is not None, False
        self.carried: list[Carried] = []

    @property
    def values(self) -> list[tf.Tensor]:
        """What to carry into the next chunk."""
        return [part.value for part in self.carried]

    @property
    def obstacle(self) -> str:
        """Why the model cannot run chunk by chunk, if that is so."""
        return f"{self._forbidden}, and a chunk may have none" if self._forbidden and self.is_delayed else ""

    def flush(self) -> tf.Tensor:
        """For a layer that has look-ahead."""
        self.is_delayed = True
        return self._flush

    def forbid_delays(self, reason: str) -> None:
        self._forbidden = self._forbidden or reason

    def open(self, name: str, like: tf.Tensor, is_flag: bool = False) -> Carried:
        """The next carried tensor, which has the shape and type of `like`."""
        value = tf.zeros_like(like) if self._given is None else self._given[len(self.carried)]
        if not like.shape[1:].is_fully_defined():  # a first state may have size 1 on its free axes
            value = tf.broadcast_to(value, dimensions(like))
        value.set_shape(like.shape)
        if any(part.name == name for part in self.carried):  # a shared layer
            name = f"{name}_{len(self.carried)}"
        self.carried.append(Carried(name, value, is_flag))
        return self.carried[-1]

    def resume(self, layer: RNN, first: Start, mask: tf.Tensor | None, lengths: Any = None) -> Start:
        """Where a recurrent layer starts this chunk. A row that has taken no step yet starts at `first`."""
        names: Sequence[Any] = (
            layer.cell.states if layer.has_our_cell else ["output", *range(len(first.state) - 1)]
        )
        parts = [
            self.open(f"{layer.name}_{n}", layer.outward(s)) for n, s in zip(names, first.state, strict=True)
        ]
        state = [layer.inward(part.value) for part in parts]

        def keep(last: Tensors) -> None:
            for part, value in zip(parts, last, strict=True):
                part.value = layer.outward(value)

        if first.is_zero:
            return Start(state, has_stepped=True, keep=keep)
        flag = self.open(f"{layer.name}_started", tf.zeros(dimensions(first.state[0])[:1]), is_flag=True)
        has_stepped = flag.value > 0
        if mask is None and lengths is None:
            flag.value = tf.ones_like(flag.value)
        else:
            steps_now = lengths > 0 if mask is None else tf.reduce_any(mask, 1)
            flag.value = tf.cast(has_stepped | steps_now, flag.value.dtype)
        return Start(masks.hold(has_stepped, state, first.state), has_stepped=has_stepped, keep=keep)
