"""The one interface for running a cell over time."""

import dataclasses
from collections.abc import Callable, Iterable
from copy import replace
from typing import NamedTuple

from keras_gated.cells.linear import Linear
from keras_gated.cells.recurrence import Recurrence
from keras_gated.common.tensors import Tensor, Tensors
from keras_gated.loop import masks


@dataclasses.dataclass(frozen=True)
class Run:
    """All that a loop needs.

    Attributes:
        recurrence: The cell, bound to a batch.
        state: What it starts from. The first is the output.
        mask: Of shape (batch, steps), or None if every step is valid.
        reverse: Whether the last step is taken first.
        sequences: Whether the output of every step is wanted.
        zero_masked: Whether that is zero at a masked step. Otherwise it is the state, as the step left it.
        from_zero: Whether the state is known to be zero, and so needs no gradient.
        unroll: Whether a graph must hold each step, and no loop, if their number is known.
        use_cudnn: Whether cuDNN is allowed.
        training: Whether a gradient is likely to follow.
    """

    recurrence: Recurrence
    state: Tensors
    mask: Tensor | None = None
    reverse: bool = False
    sequences: bool = False
    zero_masked: bool = False
    from_zero: bool = False
    unroll: bool = False
    use_cudnn: bool = False
    training: bool = False

    def result(self, outputs: Tensor | None, state: Tensors) -> Result:
        """What a loop returns, given the state that each step left, or None."""
        if not self.sequences:
            return Result(None, state)
        return Result(
            masks.where(self.mask, outputs) if self.zero_masked and self.mask is not None else outputs, state
        )

    def operands(self) -> list[Tensor]:
        """The inputs, the states, the kernels, the biases, the other weights and the constants."""
        recurrence = self.recurrence
        linears = [linear for linear in (*recurrence.input_maps, *recurrence.maps) if linear is not None]
        biases = [linear.bias for linear in linears if linear.bias is not None]
        return [
            *recurrence.inputs,
            *self.state,
            *(linear.kernel for linear in linears),
            *biases,
            *recurrence.weights,
            *recurrence.constants,
        ]

    def learned(self) -> list[int]:
        """The positions of the operands that have gradients: all but the random draws."""
        recurrence = self.recurrence
        fed = [index for index, input_map in enumerate(recurrence.input_maps) if input_map is not None]
        return [*fed, *range(len(recurrence.inputs), len(self.operands()) - len(recurrence.constants))]

    def with_operands(self, mask: Tensor, operands: Iterable[Tensor]) -> Run:
        """The same run of other tensors. The mask counts only if this run has one."""
        recurrence, given = self.recurrence, iter(operands)

        def take(like: Tensors) -> list[Tensor]:
            return [next(given) for _ in like]

        inputs, state = take(recurrence.inputs), take(self.state)
        linears = [m and m._replace(kernel=next(given)) for m in (*recurrence.input_maps, *recurrence.maps)]
        linears = [m and Linear(*m[:2], None if m.bias is None else next(given)) for m in linears]
        input_maps, maps = (
            linears[: len(recurrence.input_maps)],
            [m for m in linears[len(recurrence.input_maps) :] if m],
        )
        recurrence = replace(
            recurrence,
            inputs=inputs,
            input_maps=input_maps,
            maps=maps,
            weights=take(recurrence.weights),
            constants=take(recurrence.constants),
        )
        return replace(self, recurrence=recurrence, state=state, mask=None if self.mask is None else mask)


class Result(NamedTuple):
    """The output of each step, if asked for, in the order of the inputs; and the last state."""

    outputs: Tensor | None
    state: Tensors


Loop = Callable[[Run], Result]
