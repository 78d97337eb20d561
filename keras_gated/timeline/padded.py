"""Calls a model on a padded batch so that each row gets the result it would get alone.

Keras masks cannot do this: a model need not make one, and many layers drop it. So each layer is
intercepted and told the rows' lengths in the way that it needs.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_gated import private
from keras_gated.layers.rnn import RNN, mask_of, step_mask
from keras_gated.loop import masks
from keras_gated.tensors import dimensions
from keras_gated.timeline import stock
from keras_gated.timeline.carry import Carry, Resumed
from keras_gated.timeline.labels import Clock, Kind, Label, Labels
from keras_gated.timeline.stand_ins import Changes, routed, standing_in

RECURRENT = (keras.layers.RNN, keras.layers.Bidirectional)


def valid_steps(lengths: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """The mask of the steps of `x` that are not padding."""
    return tf.range(dimensions(x)[1]) < lengths[:, None]


def without_padding(mask: tf.Tensor | None, lengths: tf.Tensor | None, x: tf.Tensor) -> tf.Tensor | None:
    """Narrow a mask to the steps that are not padding."""
    if lengths is None:
        return mask
    return valid_steps(lengths, x) if mask is None else mask & valid_steps(lengths, x)


def take_steps(x: tf.Tensor, steps: tf.Tensor) -> tf.Tensor:
    """From each row of `x`, the steps in the same row of `steps`."""
    batch, length, *rest = dimensions(x)
    return tf.gather(tf.reshape(x, [batch * length, *rest]), steps + tf.range(batch)[:, None] * length)


class PaddedCall:
    """One traced call of a model.

    Args:
        model: Any Keras model.
        carry: If given, the call is one chunk of longer sequences.
        changes: For the stand-ins of the model's layers.

    Attributes:
        unsafe: Why padding could still change a result. Empty if it cannot.
        looks_ahead: Why the model cannot run chunk by chunk. Empty if no reason was found.
        recurrent, initial: The clocks that reached a recurrent layer as its sequence, or as its state.
    """

    def __init__(self, model: keras.Model, carry: Carry | None = None, *changes: Changes) -> None:
        self.model, self.carry, self.changes = model, carry, changes
        self.labels = Labels()
        self.unsafe = self.looks_ahead = ""
        self.recurrent: list[Clock] = []
        self.initial: list[Clock] = []
        self._following = True
        self._lost_masks: dict[object, tf.Tensor | None] = {}

    def __call__(self, inputs: Any, clocks: Sequence[Clock | None], training: bool) -> Any:
        """Call the model. `clocks` has an entry for each flat input: None unless its axis 1 is time."""
        for tensor, clock in zip(keras.tree.flatten(inputs), clocks, strict=True):
            self.labels.set(tensor, clock or Kind.STATIC)
        with standing_in(self.model, *self.changes, routed(self._handle)) as model:
            return model(inputs, **{"training": training} if private.takes_training(model) else {})

    def clock_of(self, tensor: tf.Tensor) -> Clock | None:
        """The clock whose steps are the tensor's axis 1."""
        label = self.labels.of(tensor)
        return label.root if isinstance(label, Clock) else None

    def mask_of(self, output: tf.Tensor) -> tf.Tensor | None:
        """An output's Keras mask, even if a last `TimeDistributed` has lost it."""
        return self._lost_masks.get(output.ref(), private.get_keras_mask(output))

    def _handle(self, layer: keras.Layer, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        labels = self.labels
        if "in_order" in kwargs:  # half of a `Bidirectional`, which was handled as a whole
            return call(*args, **kwargs)
        if isinstance(layer, RECURRENT):
            result = self._recurrent(layer, call, *args, **kwargs)
        elif self._following and args and (known := self._known(layer, call, args, kwargs)):
            result, label = known
            for tensor in keras.tree.flatten(result):
                labels.set(tensor, label)
        else:
            result = self.run_other(layer, call, *args, **kwargs)
        if not self._following:
            return result
        if any(labels.of(t) is Kind.OPAQUE for t in keras.tree.flatten(result)):
            self.unsafe = (
                self.unsafe or f"{describe(layer)} may combine steps in a way that padding would change"
            )
        if labels.summary_meets_steps:
            self._note_ahead(layer, "applies a summary of the whole sequence to each step")
        if layer.activity_regularizer is not None:
            result = keras.tree.map_structure(self._blank_padding, result)
        return result

    def _note_ahead(self, layer: keras.Layer, reason: str) -> None:
        self.looks_ahead = self.looks_ahead or f"{describe(layer)} {reason}"

    def _blank_padding(self, x: tf.Tensor, fill: tf.Tensor | None = None) -> tf.Tensor:
        clock = self.clock_of(x)
        if clock is None or clock.lengths is None:
            return x
        blanked = masks.where(valid_steps(clock.lengths, x), x, fill)
        self.labels.set(blanked, clock)
        return blanked

    def _unfollowed(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run the inside of a layer that is understood as a whole."""
        following, self._following = self._following, False
        try:
            return function(*args, **kwargs)
        finally:
            self._following = following

    def _known(
        self, layer: Any, call: Callable[..., Any], args: Any, kwargs: Any
    ) -> tuple[Any, Label] | None:
        """Run a stock layer whose treatment of steps is known, and label its result."""
        x, *_ = tensors = keras.tree.flatten(args[0]) or [None]
        clock = next(filter(None, map(self.clock_of, tensors)), None)
        if clock is None:
            return None
        run = functools.partial(self._unfollowed, self.run_other, layer, call)
        pooling = stock.pooling(layer)
        if (
            pooling == "average" or type(layer) is keras.layers.BatchNormalization
        ) and clock.lengths is not None:
            valid, mask = valid_steps(clock.lengths, x), kwargs.get("mask")
            every = tf.ones(dimensions(x)[:-1], tf.bool) if mask is None else tf.cast(mask, tf.bool)
            kwargs = kwargs | {
                "mask": every & tf.reshape(valid, dimensions(valid) + [1] * (x.shape.rank - 3))
            }
        if stock.is_stepwise(layer, x.shape.rank):
            return run(*args, **kwargs), self.labels.join(tensors, x.shape.rank)
        if pooling:
            self._note_ahead(layer, "pools over the whole sequence")
            fill = tf.constant(x.dtype.min, x.dtype) if pooling == "max" else None
            return run(self._blank_padding(x, fill), **kwargs), Kind.SUMMARY
        reach = stock.reach(layer)
        if reach is None:
            return None
        if layer.padding != "causal":
            self._note_ahead(layer, 'reads later steps (padding="causal" would not)')
            return run(self._blank_padding(x), **kwargs), clock
        if self.carry is None:
            return run(x, **kwargs), clock
        batch, steps, channels = dimensions(x)
        past = self.carry.open(f"{layer.name}_past", tf.zeros([batch, reach, channels], x.dtype))
        joined = tf.concat([past.value, x], 1)
        ends = tf.fill([batch], steps) if clock.lengths is None else clock.lengths
        past.value = tf.ensure_shape(take_steps(joined, ends[:, None] + tf.range(reach)), past.value.shape)
        return run(joined, **kwargs)[:, reach:], clock

    def _recurrent(self, layer: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(call).bind(*args, **kwargs).arguments
        x, initial_state, training = (
            given["sequences"],
            given.get("initial_state"),
            bool(given.get("training")),
        )
        ours = hasattr(layer, "stock_masking")
        mask = mask_of(layer, x, initial_state, given.get("mask")) if ours else step_mask(given.get("mask"))
        if not self._following:
            return self.run_recurrent(layer, call, x, initial_state, mask, None, training, None)

        label = self.labels.of(x)
        clock = label.root if isinstance(label, Clock) else None
        if clock and (other := self.clock_of(given.get("mask"))):  # a mask that is an input of its own
            clock.merge(other)
        lengths = clock and clock.lengths
        states = [self.labels.of(s) for s in keras.tree.flatten(initial_state)]
        self.recurrent += [clock] if clock else []
        self.initial += [s for s in states if isinstance(s, Clock)]
        carried = clock is not None or label is Kind.OPAQUE
        backwards = getattr(layer, "forward_layer", layer).go_backwards
        if carried and (backwards or isinstance(layer, keras.layers.Bidirectional)):
            self._note_ahead(layer, "reads the sequence backwards")
        if carried and Kind.SUMMARY in states:
            self._note_ahead(
                layer, "starts from a summary of a whole sequence; export the two parts separately"
            )
        carry = self.carry if carried and not self.looks_ahead else None
        result = self._unfollowed(
            self.run_recurrent, layer, call, x, initial_state, mask, lengths, training, carry
        )

        flat = keras.tree.flatten(result)
        sequences = layer.return_sequences * (2 if getattr(layer, "merge_mode", "") is None else 1)
        if backwards and sequences and lengths is not None:  # the padding was processed first
            steps = dimensions(x)[1]
            source = tf.minimum(tf.range(steps) + (steps - lengths)[:, None], steps - 1)
            flat[:sequences] = [take_steps(y, source) for y in flat[:sequences]]
        last_is_blanked = getattr(layer, "zero_output_for_mask", False) and not sequences
        kinds = [Kind.OPAQUE if isinstance(s, Clock) else s for s in states] + [Kind.OPAQUE] * last_is_blanked
        worst = max([*kinds, Kind.SUMMARY if isinstance(label, Clock) else label])
        for index, tensor in enumerate(flat):
            self.labels.set(
                tensor, clock if clock and index < sequences and worst is not Kind.OPAQUE else worst
            )
        return keras.tree.pack_sequence_as(result, flat)

    # An exporter overrides these two.

    def run_other(self, layer: keras.Layer, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run a layer that is not recurrent."""
        if type(layer) is keras.layers.TimeDistributed:
            result = stock.time_distributed(layer, *args, **kwargs)
            self._lost_masks[result.ref()] = kwargs.get("mask")
            return result
        return call(*args, **kwargs)

    def run_recurrent(
        self,
        layer: Any,
        call: Callable[..., Any],
        sequences: tf.Tensor,
        initial_state: Any,
        mask: tf.Tensor | None,
        lengths: tf.Tensor | None,
        training: bool,
        carry: Carry | None,
    ) -> Any:
        """Run a recurrent layer on the steps that both `mask` and `lengths` allow."""
        mask = without_padding(mask, lengths, sequences)
        if carry is None:
            return call(sequences, initial_state=initial_state, mask=mask, training=training)
        if not isinstance(layer, RNN):
            raise ValueError(
                f"{describe(layer)} is a stock layer. Carry state on `kg.convert(model)` instead."
            )
        x = layer.inward(sequences, 2)
        resumed = Resumed(
            carry, layer, layer.starting_state(x, initial_state), layer.starts_at_zero(initial_state)
        )
        result = layer.run(x, resumed.state, mask, training)
        resumed.keep(result.state, None if mask is None else tf.reduce_any(mask, 1))
        return layer.results(result, mask, True if resumed.begun is None else resumed.begun)


def describe(layer: keras.Layer) -> str:
    """A layer's name and type, for a message."""
    return f"layer '{layer.name}' ({type(layer).__name__})"
