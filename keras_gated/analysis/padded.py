"""Calls a model on a padded batch so that each row gets the result it would get alone.

Keras masks cannot do this: a model need not make one, and many layers drop it. So each layer and operation
is intercepted, and told the rows' lengths in the way that it needs.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_gated.analysis import rules, spectra, steps
from keras_gated.analysis.annotations import Annotation, TimeAxis, UntrackedError
from keras_gated.analysis.carry import Carry
from keras_gated.analysis.result import Lowering
from keras_gated.analysis.stand_ins import Changes, routed, standing_in
from keras_gated.analysis.tracker import AxisTracker
from keras_gated.compat import private
from keras_gated.layers.rnn import RNN, mask_of, step_mask
from keras_gated.layers.time_distributed import WRAPPERS, each_step

RECURRENT = (keras.layers.RNN, keras.layers.Bidirectional)


class PaddedCall:
    """One traced call of a model.

    Args:
        model: Any Keras model.
        carry: If given, the call is one chunk of longer sequences.
        changes: For the stand-ins of the model's layers.

    Attributes:
        unsafe: Why padding could still change a result. Empty if it cannot.
        looks_ahead: Why the model cannot run chunk by chunk. Empty if no reason was found.
        recurrent, initial: The time axes that reached a recurrent layer as its sequence, or as its state.
        results: Each layer that was followed, and what it returned, innermost first.
        texts: The time axis of each `TextVectorization` whose number of tokens is free.
        vocabularies: The number of tokens that each tensor of ids may hold.
        context, lowerings, is_random: For an exporter to note the results that no chunk changes, by name; how
            each recurrent layer runs; and whether the model draws random numbers.
    """

    counts_tokens = True

    def __init__(self, model: keras.Model, carry: Carry | None = None, *changes: Changes) -> None:
        self.model, self.carry, self.changes = model, carry, changes
        self.tracker = AxisTracker(carry)
        self.unsafe = self.looks_ahead = ""
        self.recurrent: list[TimeAxis] = []
        self.initial: list[TimeAxis] = []
        self.results: list[tuple[keras.Layer, Any]] = []
        self.texts: list[TimeAxis] = []
        self.vocabularies: dict[object, int] = {}
        self.context: dict[str, tf.Tensor] = {}
        self.lowerings: dict[Lowering, None] = {}
        self.is_random = False
        self._streamed: dict[tf.Operation, bool] = {}
        self._lost_masks: dict[object, tf.Tensor | None] = {}

    def __call__(self, inputs: Any, time_axes: Sequence[TimeAxis | None], training: bool) -> Any:
        """Call the model. `time_axes` has an entry for each flat input: None unless its axis 1 is time."""
        for tensor, time_axis in zip(keras.tree.flatten(inputs), time_axes, strict=True):
            if time_axis:
                self.tracker[tensor] = Annotation.of_sequence(time_axis, tensor.shape.rank)
                self._streamed[tensor.op] = not time_axis.is_whole
        with (
            standing_in(self.model, *self.changes, routed(self._handle)) as model,
            self.tracker.tracking(),
            spectra.tracked_by(self.tracker),
        ):
            inputs = self.arrange(inputs)
            outputs = model(inputs, **{"training": training} if private.takes_training(model) else {})
        found = [self.tracker[y] for y in keras.tree.flatten(outputs)]
        reasons = [*(annotation.ahead for annotation in found), self.carry.obstacle if self.carry else ""]
        self.looks_ahead = next(filter(None, reasons), "")
        added = [self.tracker[loss] for _, loss in private.added_losses(self.model)] if training else []
        reasons = [annotation.unsafe for annotation in (*found, *added, *self.tracker.assigned)]
        reasons += [
            "an output has steps on another axis than 1"
            for annotation in found
            if annotation.axes and not annotation.time_axis
        ]
        self.unsafe = next(filter(None, reasons), "")
        return outputs

    def time_axis_of(self, tensor: Any) -> TimeAxis | None:
        """The time axis whose steps are the tensor's axis 1."""
        return self.tracker[tensor].time_axis

    def is_streamed(self, tensor: tf.Tensor) -> bool:
        """Whether a tensor depends on an input that comes chunk by chunk, if only on its shape."""
        known, waiting = self._streamed, [tensor.op]
        while waiting:
            sources = [] if waiting[-1] in known else [x.op for x in waiting[-1].inputs]
            if unknown := [op for op in sources if op not in known]:
                waiting += unknown
            else:
                known.setdefault(waiting.pop(), any(known[op] for op in sources))
        return known[tensor.op]

    def mask_of(self, output: tf.Tensor) -> tf.Tensor | None:
        """An output's Keras mask, even if a last `TimeDistributed` has lost it."""
        return self._lost_masks.get(output.ref(), private.get_keras_mask(output))

    def _handle(self, layer: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        tracker = self.tracker
        if "in_order" in kwargs:  # half of a `Bidirectional`, which was handled as a whole
            return call(*args, **kwargs)
        outer, tracker.place = tracker.place, describe(layer)
        try:
            if isinstance(layer, RECURRENT):
                result = self._recurrent(layer, call, inspect.signature(call).bind(*args, **kwargs).arguments)
            else:
                result = self._other(layer, call, args, kwargs)
        finally:
            tracker.place = outer
        if type(layer) is keras.layers.TimeDistributed:
            self._lost_masks[result.ref()] = kwargs.get("mask")
        if tracker.is_on:
            self.results.append((layer, result := self.finish(layer, result)))
        return result

    def _other(self, layer: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        tracker, run = self.tracker, functools.partial(self.run_other, layer, call)
        has_steps = len(args) == 1 and tracker.is_on and tracker[args[0]].axes
        is_split = type(layer) is keras.layers.TextVectorization and not (
            has_steps and args[0].shape.rank > 2
        )
        if is_split and self.counts_tokens and tracker.is_on:
            with tracker.paused():
                ids = run(*args, **kwargs)
                if isinstance(ids, tf.Tensor) and ids.shape[1:].as_list() == [None]:
                    self.texts.append(time_axis := TimeAxis(steps.count_tokens(ids)))
                    tracker[ids] = Annotation.of_sequence(time_axis, 2)
            return ids
        rule = has_steps and not is_split and rules.rule_for(layer, kwargs)
        if not rule:
            return run(*args, **kwargs)
        try:
            with tracker.paused():
                result = rule(rules.Called(tracker, layer, run, args[0], kwargs))
        except UntrackedError:
            return run(*args, **kwargs)
        # Rules leave a layer's activation out, as it may be any function.
        activation = type(layer) in rules.RULES and getattr(layer, "activation", None)
        return activation(result) if activation else result

    def _recurrent(self, layer: Any, call: Callable[..., Any], given: dict[str, Any]) -> Any:
        tracker, x, training = self.tracker, given["sequences"], bool(given.get("training"))
        state, mask = given.get("initial_state"), given.get("mask")
        mask = mask_of(layer, x, state, mask) if hasattr(layer, "stock_masking") else step_mask(mask)
        if not tracker.is_on:
            return self.run_recurrent(layer, call, x, state, mask, None, training, None)

        time_axis, states = tracker[x].time_axis, keras.tree.flatten(state)
        if time_axis and (other := self.time_axis_of(mask)):  # a mask that is an input of its own
            time_axis.merge(other)
        if time_axis:
            self.recurrent.append(time_axis)
        self.initial += [found for s in states for _, found in tracker[s].time_axes()]
        # Whether, in a stream, the layer gets its steps chunk by chunk.
        is_carried = not time_axis.is_whole if time_axis else bool(tracker[x].unsafe) and self.is_streamed(x)
        ahead = self._obstacle_to_carrying(layer, states) if is_carried else ""
        carry = self.carry if is_carried and not ahead else None
        lengths = time_axis.lengths if time_axis else None
        backwards = getattr(layer, "forward_layer", layer).go_backwards
        sequences = 0  # how many of its results have steps
        if layer.return_sequences:
            sequences = 2 if getattr(layer, "merge_mode", "") is None else 1
        with tracker.paused():
            result = self.run_recurrent(layer, call, x, state, mask, lengths, training, carry)
            flat = keras.tree.flatten(result)
            if backwards and lengths is not None:  # the padding was processed first
                size = tf.shape(x)[1]
                source = tf.range(size) + (size - lengths)[:, None]
                flat[:sequences] = [steps.take_steps(y, source) for y in flat[:sequences]]

        # A last output that is zero at a masked step would be zero after any padding.
        is_last_zeroed = getattr(layer, "zero_output_for_mask", False) and not sequences
        is_untracked = any(tracker[s].axes for s in states) or (
            tracker[x].axes and (not time_axis or is_last_zeroed)
        )
        for index, y in enumerate(flat):
            if is_untracked:
                is_summary = is_carried and index >= sequences
                annotation = Annotation(is_summary=is_summary, ahead=ahead, unsafe=tracker.unsafe().unsafe)
            elif time_axis and index < sequences:
                annotation = Annotation.of_sequence(time_axis, y.shape.rank, ahead=ahead)
            else:
                annotation = Annotation(is_summary=bool(time_axis) and is_carried, ahead=ahead)
            tracker.derive(y, annotation, [x, mask, *states])
        return keras.tree.pack_sequence_as(result, flat)

    def _obstacle_to_carrying(self, layer: Any, states: Sequence[tf.Tensor]) -> str:
        """Why a recurrent layer cannot go on from one chunk to the next. Empty if it can."""
        tracker = self.tracker
        if isinstance(layer, keras.layers.Bidirectional) or layer.go_backwards:
            return f"{tracker.place} reads the sequence backwards"
        if any(tracker[s].is_summary or (tracker[s].unsafe and self.is_streamed(s)) for s in states):
            return f"{tracker.place} starts from a summary of the whole sequence"
        return ""

    # An exporter overrides these.

    def arrange(self, inputs: Any) -> Any:
        """What the model is called with."""
        return inputs

    def finish(self, layer: keras.Layer, result: Any) -> Any:
        """What a layer that was followed returns."""
        return result

    def run_other(self, layer: keras.Layer, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run a layer that is not recurrent."""
        if isinstance(layer, keras.layers.Embedding) and args and tf.is_symbolic_tensor(tokens := args[0]):
            while tokens.op.type in ("Cast", "Identity"):
                tokens = tokens.op.inputs[0]
            known = self.vocabularies.get(tokens.ref(), layer.input_dim)
            self.vocabularies[tokens.ref()] = min(layer.input_dim, known)
        if type(layer) in WRAPPERS:
            return each_step(layer, *args, **kwargs)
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
        mask = steps.without_padding(mask, lengths, sequences)
        if carry is None:
            return call(sequences, initial_state=initial_state, mask=mask, training=training)
        if not isinstance(layer, RNN):
            raise ValueError(
                f"{describe(layer)} is a stock layer. Carry state on `kg.convert(model)` instead."
            )
        x = layer.inward(sequences, 2)
        return layer.run(x, carry.resume(layer, layer.start(x, initial_state), mask), mask, training)


def describe(layer: keras.Layer) -> str:
    """A layer's name and type, for a message."""
    return f"layer '{layer.name}' ({type(layer).__name__})"
