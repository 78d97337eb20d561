"""What a cell hands to a time loop: a pure step function and the tensors that it runs on."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from keras_gated.cells.linear import Linear

Tensors = Sequence[tf.Tensor]
Maps = Sequence[Linear | Callable[[tf.Tensor], tf.Tensor]]
Step = Callable[[Tensors, Tensors, Maps, Tensors, Tensors], tuple[list[tf.Tensor], dict[str, tf.Tensor]]]


@dataclass(frozen=True)
class Recurrence:
    """One run of a cell over a batch.

    Attributes:
        step: `(projected, state, maps, weights, constants) -> (state, values by name)`. The first
            state is the output. Rows must not affect one another.
        inputs: Tensors of shape (batch, steps, ...), or (batch, ...) for a single step.
        feeds: For each input, the map that projects it, or None if the step reads it as it is.
        maps: The linear maps that the step applies.
        weights: Other weights that the step reads.
        constants: Tensors of shape (batch, ...) that hold for every step: dropout masks.
        variant: Equal for two runs of one cell only if their steps compute the same thing.
        cache: Lives as long as the cell, for a loop to keep what it has compiled.
    """

    step: Step
    inputs: Tensors
    feeds: Sequence[Linear | None]
    maps: Sequence[Linear] = ()
    weights: Tensors = ()
    constants: Tensors = ()
    variant: Hashable = None
    cache: dict[Any, Any] = field(default_factory=dict)

    def project(self, t: int | None = None) -> list[tf.Tensor]:
        """Project step `t` of the inputs, or the inputs of a single step."""
        pairs = zip(self.inputs if t is None else [x[:, t] for x in self.inputs], self.feeds, strict=True)
        return [x if feed is None else feed(tf.cast(x, feed.kernel.dtype)) for x, feed in pairs]

    def advance(self, projected: Tensors, state: Tensors) -> tuple[list[tf.Tensor], dict[str, tf.Tensor]]:
        """Take one step."""
        return self.step(projected, state, self.maps, self.weights, self.constants)

    def then(self, other: "Recurrence") -> "Recurrence":
        """The recurrence that takes a step of this one and then one of `other`, on the same state."""
        first, second = self.step, other.step
        a, b, c, d = map(len, (self.inputs, self.maps, self.weights, self.constants))

        def step(xs: Tensors, state: Tensors, maps: Maps, weights: Tensors, constants: Tensors) -> Any:
            state, early = first(xs[:a], state, maps[:b], weights[:c], constants[:d])
            state, late = second(xs[a:], state, maps[b:], weights[c:], constants[d:])
            return state, {f"first_{name}": value for name, value in early.items()} | late

        joined = {
            name: [*getattr(self, name), *getattr(other, name)]
            for name in ("inputs", "feeds", "maps", "weights", "constants")
        }
        return Recurrence(step, **joined, variant=(self.variant, other.variant), cache=self.cache)
