"""What a cell hands to a time loop: a pure step function and the tensors that it runs on."""

from collections.abc import Callable, Hashable, Sequence
from copy import replace
from dataclasses import dataclass, field
from typing import Any

from keras import ops

from keras_gated.cells.linear import Linear
from keras_gated.common.tensors import Tensor, Tensors

Maps = Sequence[Linear | Callable[[Tensor], Tensor]]
StepFunction = Callable[[Tensors, Tensors, Maps, Tensors, Tensors], tuple[list[Tensor], dict[str, Tensor]]]


@dataclass(frozen=True)
class Recurrence:
    """One run of a cell over a batch.

    Attributes:
        step: `(projected, state, maps, weights, constants) -> (state, values by name)`. The first
            state is the output. Rows must not affect one another.
        inputs: Tensors of shape (batch, steps, ...), or (batch, ...) for a single step.
        input_maps: For each input, the map that projects it, or None if the step reads it as it is.
        maps: The linear maps that the step applies.
        weights: Other weights that the step reads. A cell's step reads the variables, whatever it is given.
        constants: Tensors of shape (batch, ...) that hold for every step: dropout masks.
        cell: The `Cell` whose step this is, or None for any other step.
        is_builtin: Whether the step is all this package's and Keras's code. Any other may read anything.
        adds_losses: Whether the step calls `add_loss`.
        has_effects: Whether it has been seen to change something in Python.
        variant: If it is built in, equal for two runs of one cell only if their steps compute the same thing.
        cache: Lives as long as the cell, for a loop to keep what it has compiled.
    """

    step: StepFunction
    inputs: Tensors
    input_maps: Sequence[Linear | None]
    maps: Sequence[Linear] = ()
    weights: Tensors = ()
    constants: Tensors = ()
    cell: Any = None
    is_builtin: bool = False
    adds_losses: bool = False
    has_effects: bool = False
    variant: Hashable = None
    cache: dict[Any, Any] = field(default_factory=dict)

    def project(self, t: int | None = None) -> list[Tensor]:
        """Project step `t` of the inputs, or the inputs of a single step."""
        pairs = zip(
            self.inputs if t is None else [x[:, t] for x in self.inputs], self.input_maps, strict=True
        )
        return [
            x if input_map is None else input_map(ops.cast(x, input_map.kernel.dtype))
            for x, input_map in pairs
        ]

    def advance(self, projected: Tensors, state: Tensors) -> tuple[list[Tensor], dict[str, Tensor]]:
        """Take one step."""
        return self.step(projected, state, self.maps, self.weights, self.constants)

    def then(self, other: Recurrence) -> Recurrence:
        """The recurrence that takes a step of this one and then one of `other`, on the same state."""
        first, second = self.step, other.step
        a, b, c, d = map(len, (self.inputs, self.maps, self.weights, self.constants))

        def step(xs: Tensors, state: Tensors, maps: Maps, weights: Tensors, constants: Tensors) -> Any:
            state, early = first(xs[:a], state, maps[:b], weights[:c], constants[:d])
            state, late = second(xs[a:], state, maps[b:], weights[c:], constants[d:])
            return state, {f"first_{name}": value for name, value in early.items()} | late

        joined: dict[str, Any] = {
            name: [*getattr(self, name), *getattr(other, name)]
            for name in ("inputs", "input_maps", "maps", "weights", "constants")
        }
        variant = self.variant, other.variant, other.cache.setdefault(None, object())  # new with either cache
        return replace(
            self,
            step=step,
            **joined,
            is_builtin=self.is_builtin and other.is_builtin,
            adds_losses=self.adds_losses or other.adds_losses,
            has_effects=self.has_effects or other.has_effects,
            variant=variant,
        )
