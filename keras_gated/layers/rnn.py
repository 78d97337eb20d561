"""`RNN`: runs a cell over time."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_gated.cells.base import Cell
from keras_gated.common import arguments
from keras_gated.common.tensors import ON_TENSORFLOW, Tensor, Tensors, dimensions, reverse_steps
from keras_gated.common.types import Nested, Shape
from keras_gated.compat import private
from keras_gated.layers import foreign
from keras_gated.loop import choice, masks
from keras_gated.loop.interface import Loop, Result, Run

STOCK_MASKING = (False, True, "with_state")


class Start(NamedTuple):
    """Where a run starts.

    Attributes:
        state: The flat state. Its first tensor is the last output.
        is_zero: Whether that is sure to be all zeros.
        has_stepped: The rows that had a valid step in an earlier chunk; None for none. True means that it
            makes no difference, as the first chunk starts at zero.
        keep: Stores the run's last state for the next run.
    """

    state: Tensors
    is_zero: bool = False
    has_stepped: Any = None
    keep: Callable[[Tensors], None] | None = None


def step_mask(mask: Any) -> Any:
    """A mask of shape (batch, steps). `Masking` judges each pixel; a frame is valid if any pixel is."""
    mask = keras.tree.flatten(mask)[0]
    if mask is None:
        return None
    mask = ops.cast(mask, "bool")
    return ops.any(mask, tuple(range(2, len(mask.shape)))) if len(mask.shape) > 2 else mask


def mask_of(layer: Any, sequences: Tensor, initial_state: Any, mask: Any) -> Tensor | None:
    """The mask of a call. Keras does not pass on the input's own when there is an initial state too."""
    if keras.tree.flatten(mask)[0] is None and not (layer.stock_masking and initial_state is not None):
        mask = private.get_keras_mask(sequences)
    return step_mask(mask)


def added_config(layer: Any) -> dict[str, Any]:
    """The arguments that stock Keras's layers lack. A config leaves them out while they are not used."""
    return {
        name: value
        for name in ("stock_masking", "feature_names", "repeat_at_mask")
        if (value := getattr(layer, name))
    }


@keras.saving.register_keras_serializable("keras_gated")
class RNN(keras.layers.RNN):
    """Runs a cell over a sequence, in place of `keras.layers.RNN`:

        output[t], states = cell(x[t], states), where a masked step leaves the states as they were

    On a CPU, a `kg.Cell` runs on a compiled kernel; a Keras cell, or a list of cells, on a plain loop.
    `kg.explain` says which.

    Args:
        cell: A `kg.Cell`, any Keras cell, or a list of cells to stack.
        return_sequences: Return every step's output, and not the last only.
        return_state: Return the last states after the output.
        go_backwards: Read the steps, and return them, in reverse.
        stateful: Start each call from the states of the call before.
        unroll: Write the steps out, with no loop.
        zero_output_for_mask: Give zeros at a masked step, and not the last output again.
        stock_masking: Lose the mask where stock Keras does: after this layer, and when it is called with
            an initial state. `convert` sets this, to keep a trained model's results. With "with_state" the
            mask is ignored in the second case only, as in Keras 3.0 to 3.15.
        feature_names: Where `Trainer` keeps the columns of the DataFrames that the model was trained on.
        repeat_at_mask: Give the state at every masked step, as Keras did up to 2.2, and never zeros.

    Shapes:
        input: (batch, steps, ..., features), with an optional `mask` of (batch, steps).
        output: The cell's, or with `return_sequences`, with steps after the batch axis.
        states: The cell's, as `initial_state` takes and `return_state` gives them.

    Example:
        >>> tuple(kg.RNN([kg.GRUCell(4), kg.LSTMCell(8)])(keras.ops.ones((2, 7, 3))).shape)
        (2, 8)
    """

    def __init__(
        self,
        cell: Any,
        return_sequences: bool = False,
        return_state: bool = False,
        go_backwards: bool = False,
        stateful: bool = False,
        unroll: bool = False,
        zero_output_for_mask: bool = False,
        *,
        stock_masking: bool | str = False,
        feature_names: dict[str, list[str]] | None = None,
        repeat_at_mask: bool = False,
        **kwargs: Any,
    ) -> None:
        if isinstance(cell, keras.layers.RNN):
            raise ValueError(
                f"`RNN` takes a cell, and {type(cell).__name__} is a whole layer. Use it by itself, or give "
                "its cell, such as `kg.GRUCell(units)`."
            )
        super().__init__(
            cell,
            return_sequences,
            return_state,
            go_backwards,
            stateful,
            unroll,
            zero_output_for_mask,
            **kwargs,
        )
        self.stock_masking = arguments.choice("stock_masking", stock_masking, STOCK_MASKING)
        self.repeat_at_mask = arguments.flag("repeat_at_mask", repeat_at_mask)
        self.__dict__["feature_names"] = feature_names  # not for Keras to track
        self.supports_masking = True
        self.has_our_cell = isinstance(self.cell, Cell) and not self.cell.overrides("call")
        self.started: keras.Variable | None = None
        self.loop: Loop | None = None  # in place of the one that `choose` would give

    # Shapes.

    def inward(self, x: Any, lead: int = 1) -> Any:
        """See `Cell.inward`."""
        return self.cell.inward(x, lead) if self.has_our_cell else x

    def outward(self, x: Any, lead: int = 1) -> Any:
        """See `Cell.outward`."""
        return self.cell.outward(x, lead) if self.has_our_cell else x

    def build(self, sequences_shape: Shape, initial_state_shape: Nested[Shape] | None = None) -> None:
        if len(sequences_shape) < 3 + (getattr(self.cell, "rank", None) or 0):
            raise ValueError(
                f"'{self.name}' takes (batch, steps, ..., features), with any axes of a frame. "
                f"Received: {tuple(sequences_shape)}. "
                "If a recurrent layer comes before it, give that one return_sequences=True. "
                "For one feature a step, add an axis of size 1."
            )
        super().build(sequences_shape)
        if self.has_our_cell:
            channels = {2 if self.cell.channels_first else -1: self.cell.input_shape_built[-1]}
            self.input_spec = keras.InputSpec(ndim=len(self.cell.kernel_shape) + 3, axes=channels)
        if self.stateful and self.started is None:
            with private.untracked():  # like the states, it is no weight
                self.started = keras.Variable(False, dtype="bool", trainable=False, name="started")

    def compute_output_shape(
        self, sequences_shape: Shape, initial_state_shape: Nested[Shape] | None = None
    ) -> Any:
        if not self.has_our_cell:
            return super().compute_output_shape(sequences_shape)
        batch, steps, *frame = sequences_shape
        output, states = self.cell.compute_output_shape((batch, *frame))
        output = (batch, steps, *output[1:]) if self.return_sequences else output
        return (output, *states) if self.return_state else output

    def compute_mask(self, inputs: Nested[Tensor], mask: Tensor | None) -> Any:
        return None if self.stock_masking is True else super().compute_mask(inputs, step_mask(mask))

    # Running.

    def call(
        self,
        sequences: Tensor,
        initial_state: Nested[Tensor] | None = None,
        mask: Tensor | None = None,
        training: bool | None = False,
        in_order: bool = False,
    ) -> Any:
        """With `in_order`, a layer that goes backwards returns its steps in the order of the inputs."""
        mask, x = mask_of(self, sequences, initial_state, mask), self.inward(sequences, 2)
        start = self._kept_start(x, initial_state) if self.stateful else self.start(x, initial_state)
        return self.run(x, start, mask, training=bool(training), in_order=in_order)

    def start(self, x: Tensor, given: Any) -> Start:
        """Start from the given state, or else from the cell's own."""
        is_zero = given is None and self.has_our_cell and self.cell.starts_at_zero
        return Start(self.starting_state(x, given), is_zero, is_zero or None)

    def starting_state(self, x: Tensor, given: Any) -> list[Tensor]:
        """A given state, checked and in the loop's form, or else the cell's own."""
        if not self.has_our_cell:
            return foreign.starting_state(self, x, given)
        dtype = self.compute_dtype
        if dtype in ("float16", "bfloat16") and ON_TENSORFLOW and not choice.on_gpu():
            dtype = "float32"  # which is faster on a CPU
        batch, _, *frame = dimensions(x)
        if given is None:
            with private.AutocastScope(None):
                return self.cell.starting_state([batch, *frame], dtype)
        state = [private.read(s) if isinstance(s, keras.Variable) else s for s in keras.tree.flatten(given)]
        state = [self.inward(ops.cast(ops.convert_to_tensor(s), dtype)) for s in state]
        shapes = self.cell.state_shapes([x.shape[0], *x.shape[2:]])
        if len(state) != len(shapes) or not all(map(_fits, state, shapes, strict=True)):
            raise ValueError(
                f"The state of '{self.name}' must have the shapes {[self.outward(s) for s in shapes]}, for "
                f"{self.cell.states}. Received: {[tuple(s.shape) for s in keras.tree.flatten(given)]}"
                + (". A stateful layer keeps the batch size it was built with." if self.stateful else "")
            )
        return state

    def _kept_start(self, x: Tensor, given: Any) -> Start:
        """The last call's state. Only the first call since a reset starts from a given or learned one."""
        with private.AutocastScope(None):
            kept = self.starting_state(x, self.states)
        if (started := self.started) is None:
            return Start(kept)
        if given is not None or (self.has_our_cell and not self.cell.starts_at_zero):
            pairs = zip(kept, self.starting_state(x, given), strict=True)
            kept = [ops.where(private.read(started), old, first) for old, first in pairs]

        def keep(state: Tensors) -> None:
            for variable, value in zip(keras.tree.flatten(self.states), self.visible(state), strict=True):
                variable.assign(ops.cast(value, variable.dtype))
            started.assign(value=True)

        return Start(kept, keep=keep)

    def reset_state(self) -> None:
        if variables := keras.tree.flatten(self.states or []):
            initial = keras.tree.flatten(self.get_initial_state(variables[0].shape[0]))
            for variable, value in zip(variables, initial, strict=True):
                variable.assign(ops.cast(value, variable.dtype))
        if self.started is not None:
            self.started.assign(value=False)

    def bind(
        self, x: Tensor, state: Tensors, mask: Any, training: bool = False, from_zero: bool = False
    ) -> Run:
        """The cell, bound to a batch, with this layer's options."""
        if mask is not None and any(
            have == 1 != size for have, size in zip(mask.shape, x.shape, strict=False)
        ):
            mask = ops.broadcast_to(mask, dimensions(x)[:2])
        if self.has_our_cell:
            batch, _, *frame = dimensions(x)
            noise = (
                self.cell.draw_noise([batch, *frame], dimensions(state[0]), state[0].dtype)
                if training
                else None
            )
            recurrence = self.cell.recurrence(x, state, noise)
        else:
            recurrence = foreign.recurrence(self, x, mask, training)
        options = self.go_backwards, self.return_sequences, self.zero_output_for_mask, from_zero, self.unroll
        return Run(
            recurrence, state, mask, *map(bool, [*options, getattr(self, "use_cudnn", "auto"), training])
        )

    def run(
        self,
        x: Tensor,
        start: Start,
        mask: Any,
        training: bool = False,
        in_order: bool = False,
        loop: Loop | None = None,
    ) -> Any:
        """Run the cell over a batch, on the given loop or else on the one that suits it, and `finish`."""
        with contextlib.nullcontext() if self.has_our_cell else foreign.dropout_held(self, x, start.state):
            run = self.bind(x, start.state, mask, training, from_zero=start.is_zero)
            result = (loop or self.loop or choice.choose(run).loop)(run)
        return self.finish(start, result, mask, in_order)

    def visible(self, state: Tensors) -> list[Tensor]:
        """The loop's state as the caller sees it."""
        return [self.outward(s) for s in state] if self.has_our_cell else list(state[1:])

    def finish(self, start: Start, result: Result, mask: Any, in_order: bool = False) -> Any:
        """Store the last state if it is carried, and make what the layer returns.

        At a masked step Keras repeats the last output, which is zero before the first valid step.
        """
        if start.keep:
            start.keep(result.state)
        has_stepped = start.has_stepped
        output, shown = result.outputs if self.return_sequences else result.state[0], None
        if mask is not None and self.zero_output_for_mask:  # a loop does this for sequences itself
            shown = None if self.return_sequences else mask[:, 0 if self.go_backwards else -1]
        elif mask is not None and has_stepped is not True and not self.repeat_at_mask:
            shown = (
                masks.has_stepped(mask, reverse=self.go_backwards)
                if self.return_sequences
                else ops.any(mask, 1)
            )
            shown = (
                shown
                if has_stepped is None
                else shown | (has_stepped[:, None] if self.return_sequences else has_stepped)
            )
        output = output if shown is None else masks.where(shown, output)
        if self.return_sequences and self.go_backwards and not in_order:
            output = reverse_steps(output)
        output = ops.cast(self.outward(output, 1 + self.return_sequences), self.compute_dtype)
        if not self.return_state:
            return output
        states = [ops.cast(s, self.compute_dtype) for s in self.visible(result.state)]
        return (output, *(states if self.has_our_cell else foreign.nested(self, states)))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | added_config(self)


def _fits(tensor: Tensor, shape: list[Any]) -> bool:
    pairs = zip(tensor.shape, shape, strict=False)
    return len(tensor.shape) == len(shape) and all(None in pair or pair[0] == pair[1] for pair in pairs)


def reset_states(model: keras.Layer) -> None:
    """Reset every stateful recurrent layer in a model, ours or stock."""
    for layer in private.all_layers(model):
        if isinstance(layer, keras.layers.RNN) and layer.stateful:
            layer.reset_state()
