"""`RNN`: runs a cell over time."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_gated import arguments, private
from keras_gated.cells.base import Cell
from keras_gated.cells.recurrence import Recurrence, Tensors
from keras_gated.layers import cudnn, foreign
from keras_gated.scan import masks
from keras_gated.scan.fast import is_portable, scan
from keras_gated.scan.plain import scan_plain
from keras_gated.tensors import dimensions


def step_mask(mask: Any) -> Any:
    """A mask of shape (batch, steps). `Masking` judges each pixel; a frame is valid if any pixel is."""
    mask = keras.tree.flatten(mask)[0]
    if mask is None:
        return None
    mask = keras.ops.cast(mask, "bool")
    return keras.ops.any(mask, tuple(range(2, len(mask.shape)))) if len(mask.shape) > 2 else mask


def mask_of(layer: Any, sequences: tf.Tensor, initial_state: Any, mask: Any) -> tf.Tensor | None:
    """The mask of a call. Keras does not pass on the input's own when there is an initial state too."""
    if keras.tree.flatten(mask)[0] is None and not (layer.stock_masking and initial_state is not None):
        mask = private.get_keras_mask(sequences)
    return step_mask(mask)


def own_config(layer: Any) -> dict[str, Any]:
    """The arguments that stock Keras's layers lack. A config leaves them out while they are not used."""
    return {name: value for name in ("stock_masking", "feature_names") if (value := getattr(layer, name))}


@keras.saving.register_keras_serializable("keras_gated")
class RNN(keras.layers.RNN):
    """Runs a cell over a sequence. Takes the arguments of `keras.layers.RNN`.

    A `kg.Cell` runs on the compiled loop; an ordinary Keras cell, or a list of cells, on a plain one.
    `unroll` is accepted and changes nothing.

    Args:
        stock_masking: Lose the mask where stock Keras does: after this layer, and when it is called with
            an initial state. `convert` sets this, to keep a trained model's results.
        feature_names: Where `Trainer` keeps the columns of the DataFrames that the model was trained on.
    """

    def __init__(
        self, cell: Any, *args: Any, stock_masking: bool = False, feature_names: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(cell, *args, **kwargs)
        self.stock_masking = arguments.flag("stock_masking", stock_masking)
        self.__dict__["feature_names"] = feature_names  # not for Keras to track
        self.supports_masking = True
        self.native = isinstance(self.cell, Cell)
        self.started: foreign.Flag | None = None
        self.usual_steps: int | None = None

    # Shapes.

    def inward(self, x: Any, lead: int = 1) -> Any:
        """See `Cell.inward`."""
        return self.cell.inward(x, lead) if self.native else x

    def outward(self, x: Any, lead: int = 1) -> Any:
        """See `Cell.outward`."""
        return self.cell.outward(x, lead) if self.native else x

    def build(self, sequences_shape: Any, initial_state_shape: Any = None) -> None:
        if len(sequences_shape) < 3:
            raise ValueError(
                f"'{self.name}' takes (batch, steps, ..., features). Received: {tuple(sequences_shape)}. "
                "For one feature a step, add an axis of size 1."
            )
        super().build(sequences_shape)
        self.usual_steps = sequences_shape[1]
        if self.native:
            channels = {2 if self.cell.channels_first else -1: self.cell.input_shape_built[-1]}
            self.input_spec = keras.InputSpec(ndim=len(self.cell.window) + 3, axes=channels)
            if self.stateful and self.cell.learn_initial_state and self.started is None:
                self.started = foreign.Flag()

    def compute_output_shape(self, sequences_shape: Any, initial_state_shape: Any = None) -> Any:
        if not self.native:
            return super().compute_output_shape(sequences_shape)
        batch, steps, *frame = sequences_shape
        output, states = self.cell.compute_output_shape((batch, *frame))
        output = (batch, steps, *output[1:]) if self.return_sequences else output
        return (output, *states) if self.return_state else output

    def compute_mask(self, inputs: Any, mask: Any) -> Any:
        return None if self.stock_masking else super().compute_mask(inputs, step_mask(mask))

    # Running.

    def call(
        self, sequences: tf.Tensor, initial_state: Any = None, mask: Any = None, training: Any = False
    ) -> Any:
        mask = mask_of(self, sequences, initial_state, mask)
        x = self.inward(sequences, 2)
        state: Tensors
        if initial_state is None and self.stateful:
            state = self._kept_state(x)
        else:
            state = self.starting_state(x, initial_state)
        from_zero = self.starts_at_zero(initial_state) and not self.stateful
        outputs, state = self.run(x, state, mask, bool(training), from_zero)
        results = self.results(outputs, state, mask, from_zero or None)
        if self.stateful:
            for variable, value in zip(keras.tree.flatten(self.states), self.visible(state), strict=True):
                variable.assign(tf.cast(value, variable.dtype))
            if self.started is not None:
                self.started.variable.assign(True)
        return results

    def starting_state(self, x: tf.Tensor, given: Any) -> list[tf.Tensor]:
        """The flat state that the loop starts from. Its first tensor is the last output."""
        if not self.native:
            return foreign.starting_state(self, x, given)
        # Half precision is slower than single on a CPU.
        dtype = (
            self.compute_dtype if cudnn.on_gpu() else keras.backend.result_type(self.compute_dtype, "float32")
        )
        batch, _, *frame = dimensions(x)
        if given is None:
            with private.AutocastScope(None):
                return self.cell.starting_state([batch, *frame], dtype)
        state = [self.inward(tf.cast(tf.convert_to_tensor(s), dtype)) for s in keras.tree.flatten(given)]
        shapes = self.cell.state_shapes([x.shape[0], *x.shape[2:]])
        if len(state) != len(shapes) or not all(
            map(tf.TensorShape.is_compatible_with, (s.shape for s in state), shapes)
        ):
            raise ValueError(
                f"The state of '{self.name}' must have the shapes {[self.outward(s) for s in shapes]}, for "
                f"{self.cell.states}. Received: {[tuple(s.shape) for s in keras.tree.flatten(given)]}"
                + (". A stateful layer keeps the batch size it was built with." if self.stateful else "")
            )
        return state

    def starts_at_zero(self, given: Any) -> bool:
        """Whether `starting_state` is sure to be all zeros."""
        return given is None and self.native and not self.cell.learn_initial_state

    def _kept_state(self, x: tf.Tensor) -> list[tf.Tensor]:
        with private.AutocastScope(None):
            kept = self.starting_state(x, self.states)
        if self.started is None:
            return kept
        pairs = zip(kept, self.starting_state(x, None), strict=True)
        return [tf.where(self.started.variable, old, learned) for old, learned in pairs]

    def reset_state(self) -> None:
        for variable in keras.tree.flatten(self.states or []):
            variable.assign(keras.ops.zeros(variable.shape, variable.dtype))
        if self.started is not None:
            self.started.variable.assign(False)

    def recurrence(self, x: tf.Tensor, state: Tensors, training: bool) -> Recurrence:
        """The cell, bound to a batch."""
        if not self.native:
            return foreign.recurrence(self, x, training)
        batch, _, *frame = dimensions(x)
        noise = (
            self.cell.draw_noise([batch, *frame], dimensions(state[0]), state[0].dtype) if training else None
        )
        return self.cell.recurrence(x, state, noise)

    def run(
        self, x: tf.Tensor, state: Tensors, mask: Any, training: bool, from_zero: bool = False
    ) -> tuple[Tensors, Tensors]:
        """Run the loop. See `scan`."""
        options = {"reverse": self.go_backwards, "sequences": self.return_sequences}
        if not self.native:
            with foreign.dropout_held(self, x, state):
                clean = x if mask is None else masks.where(mask, x)
                return scan_plain(self.recurrence(clean, state, training), state, mask, **options)
        portable = is_portable()
        if cudnn.on_gpu() and not portable and cudnn.is_eligible(self):
            return cudnn.run(self, x, state, mask, training)
        if cudnn.on_gpu() or portable:
            return scan_plain(self.recurrence(x, state, training), state, mask, **options)
        return scan(
            self.recurrence(x, state, training),
            state,
            mask,
            **options,
            usual_steps=self.usual_steps,
            from_zero=from_zero,
        )

    def visible(self, state: Tensors) -> list[tf.Tensor]:
        """The loop's state as the caller sees it."""
        return [self.outward(s) for s in state] if self.native else list(state[1:])

    def results(self, outputs: Sequence[tf.Tensor], state: Tensors, mask: Any, begun: Any = None) -> Any:
        """What the layer returns.

        At a masked step Keras repeats the last output, which is zero before the first valid step.
        `begun` marks the rows that had one in an earlier chunk. True means that no row needs zeroing
        for that reason, as the state starts at zero.
        """
        output = outputs[0] if self.return_sequences else state[0]
        if mask is not None and (self.zero_output_for_mask or begun is not True):
            mask = tf.reverse(mask, [1]) if self.go_backwards else mask
            if self.zero_output_for_mask:
                shown = mask if self.return_sequences else mask[:, -1]
            elif self.return_sequences:
                shown = masks.begun(mask) if begun is None else masks.begun(mask) | begun[:, None]
            else:
                shown = tf.reduce_any(mask, 1) if begun is None else tf.reduce_any(mask, 1) | begun
            output = masks.where(shown, output)
        output = tf.cast(self.outward(output, 1 + self.return_sequences), self.compute_dtype)
        if not self.return_state:
            return output
        states = [tf.cast(s, self.compute_dtype) for s in self.visible(state)]
        return (output, *(states if self.native else foreign.nested(self, states)))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | own_config(self)


def reset_states(model: keras.Layer) -> None:
    """Reset every stateful recurrent layer in a model, ours or stock."""
    for layer in private.all_layers(model):
        if isinstance(layer, keras.layers.RNN) and layer.stateful:
            layer.reset_state()
