"""Runs the model on a batch and pairs outputs with targets, leaving the padding out of both."""

import functools
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_gated.analysis import steps as rows
from keras_gated.analysis.annotations import TimeAxis
from keras_gated.analysis.carry import Carry
from keras_gated.analysis.padded import PaddedCall
from keras_gated.analysis.stand_ins import stateless
from keras_gated.common import nests
from keras_gated.common.tensors import Tensors, dimensions
from keras_gated.compat import private, private_tf
from keras_gated.layers import crf
from keras_gated.layers.rnn import step_mask
from keras_gated.loop import masks
from keras_gated.training import class_weights, losses
from keras_gated.training.data import Batch, BatchSpec, Data


class Truncation(NamedTuple):
    """The steps of a batch to run, and the state that they start from."""

    start: tf.Tensor
    size: int
    carried: Tensors


class Pair(NamedTuple):
    """An output, its target and its weight.

    Attributes:
        keep: Which rows or steps count, or None if all do.
        lengths, target_lengths: For a loss over whole sequences, those of the rows.
    """

    target: Any
    output: Any
    weight: Any
    keep: Any = None
    lengths: Any = None
    target_lengths: Any = None

    def selected(self) -> Pair:
        """Where some rows or steps do not count, those that do, along one axis."""
        if self.keep is None:
            return self
        places = tf.where(self.keep)
        target, chosen, weight = nests.each(functools.partial(tf.gather_nd, indices=places), self[:3])
        if chain := crf.chain_of(self.output):  # a step's loss depends on its neighbours
            crf.with_step_losses(chosen, lambda _: tf.gather_nd(chain.step_losses(self.target), places))
            return Pair(target, chosen, weight)
        return Pair(target, private_tf.with_logits_of(self.output, chosen, places), weight)

    def row(self, index: tf.Tensor) -> Pair:
        """One row, selected, and if it is a whole sequence, trimmed."""
        row = nests.each(lambda x: x[index : index + 1], self)
        target = row.target if row.target_lengths is None else row.target[:, : row.target_lengths[0]]
        output = row.output if row.lengths is None else row.output[:, : row.lengths[0]]
        return row._replace(target=target, output=output).selected()


class Scored(NamedTuple):
    """What a model made of a batch.

    Attributes:
        pairs: One for each flat output. None if only the loss knows how outputs and targets pair up.
        counts: For each of those, how many rows or steps are scored.
        carried: The state for the next window.
    """

    batch: Batch
    y_pred: Any
    pairs: list[Pair] | None
    counts: list[tf.Tensor]
    carried: Tensors

    def arguments(self, pairs: list[Pair] | None) -> tuple[Any, Any, Any, Any]:
        """Those of Keras's `compute_loss` and `compute_metrics`, from pairs that were selected."""
        if pairs is None:
            return self.batch.x, self.batch.y, self.y_pred, self.batch.weight
        y, y_pred, weight = (
            keras.tree.pack_sequence_as(self.y_pred, [p[i] for p in pairs]) for i in range(3)
        )
        return self.batch.x, y, y_pred, None if self.batch.weight is None else weight


def call_model(
    model: keras.Model,
    batch: Batch,
    batch_spec: BatchSpec,
    window: Truncation | None,
    training: bool,
    afresh: bool = False,
) -> tuple[PaddedCall, Any, Any]:
    """Call the model on a batch, or on one window of it. Return the call, its inputs and its outputs."""
    inputs, time_axes = tf.nest.flatten(batch.x), []
    for index, (is_time, lengths) in enumerate(zip(batch_spec.timed, batch.lengths, strict=True)):
        if is_time and window is not None:
            lengths = None if lengths is None else tf.clip_by_value(lengths - window.start, 0, window.size)
            inputs[index] = inputs[index][:, window.start : window.start + window.size]
        time_axes.append(TimeAxis(lengths) if is_time else None)
    x = tf.nest.pack_sequence_as(batch.x, inputs)
    # Batches of whole sequences have nothing to do with one another, whatever a layer's `stateful` says.
    afresh = afresh or window is not None or batch_spec.is_ragged
    changes = [stateless] if afresh else []
    call = PaddedCall(model, None if window is None else Carry(window.carried), *changes)
    return call, x, call(x, time_axes, training)


def run(
    model: keras.Model,
    batch: Batch,
    batch_spec: BatchSpec,
    window: Truncation | None,
    training: bool,
    class_weight: Mapping[int, float] | None,
) -> Scored:
    call, x, y_pred = call_model(model, batch, batch_spec, window, training)
    carried, size = call.carry.values if call.carry else [], tf.shape(nests.flatten(x)[0])[0]
    if class_weight:
        batch = batch._replace(weight=class_weights.by_class(class_weight, batch.y, y_pred))
    outputs, targets, weights = (keras.tree.flatten(part) for part in (y_pred, batch.y, batch.weight))
    if batch.y is None or len(nests.flatten(targets)) != len(outputs):
        return Scored(batch._replace(x=x), y_pred, None, [], carried)
    weights = weights * len(outputs) if len(weights) == 1 else weights
    found = losses.of_outputs(model, keras.tree.pack_sequence_as(y_pred, targets), y_pred)
    with_ctc = [id(output) for loss, output in found if losses.is_ctc(loss)]
    part = slice(None) if window is None else slice(window.start, window.start + window.size)
    pairs, counts = [], []
    for index, (output, target, weight) in enumerate(zip(outputs, targets, weights, strict=True)):
        time_axis, mask = call.time_axis_of(output), step_mask(call.mask_of(output))
        if batch_spec.whole[index] or id(output) in with_ctc:
            if window is not None:
                raise ValueError(
                    "A loss over whole sequences cannot be cut into windows. Train without `window`."
                )
            pairs.append(_whole(target, output, weight, time_axis, mask, batch.target_lengths[index]))
            counts.append(size)
            continue
        if time_axis is not None:
            target = target[:, part]
            if weight is not None:
                weight = weight[:, part] if weight.shape.rank > 1 else _for_each_step(weight, output)
        stepwise = time_axis is not None or (
            mask is not None and mask.shape.rank > 1 and target.shape.rank > 1
        )
        keep = rows.without_padding(mask, time_axis and time_axis.lengths, output) if stepwise else None
        if stepwise and keep is not None and weight is not None and weight.shape.rank == 1:
            weight = _for_each_step(weight, output)
        if window is not None and not stepwise:  # a sequence is scored in the window where it ends
            inputs = zip(nests.flatten(batch.x), batch.lengths, batch_spec.timed, strict=True)
            ends = [rows.lengths_of(TimeAxis(lengths), x) for x, lengths, is_time in inputs if is_time]
            remaining = tf.reduce_max(ends, axis=0) - window.start
            keep = (remaining > 0) & (remaining <= window.size)
        pairs.append(Pair(target, output, weight, keep))
        every = tf.reduce_prod(tf.shape(output)[: 1 + (stepwise or output.shape[1:2].as_list() == [None])])
        counts.append(every if keep is None else tf.reduce_sum(tf.cast(keep, tf.int32)))
    return Scored(batch._replace(x=x), y_pred, pairs, counts, carried)


def _whole(
    target: Any, output: Any, weight: Any, time_axis: TimeAxis | None, mask: Any, target_lengths: Any
) -> Pair:
    """Masked steps are moved behind the others, as padding."""
    lengths = rows.lengths_of(time_axis or TimeAxis(None), output)
    if mask is not None:
        order, counts = masks.packing(rows.without_padding(mask, lengths, output))
        output, lengths = rows.take_steps(output, order), counts[:, -1]
    return Pair(target, output, weight, None, lengths, target_lengths)


def _for_each_step(weight: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
    """Spread each row's weight over the axes that a loss leaves."""
    shape = dimensions(output)[: max(2, output.shape.rank - 1)]
    return tf.broadcast_to(tf.reshape(weight, [-1] + [1] * (len(shape) - 1)), shape)


def count_classes(model: keras.Model, data: Data) -> Counter[int]:
    """How many of the rows or steps that are scored belong to each class."""
    specs = data.batch_spec.specs

    def classes(*flat: tf.Tensor) -> tf.Tensor:
        with private.without_updates(model):
            scored = run(
                model, nests.pack(specs, flat), data.batch_spec, None, training=False, class_weight=None
            )
        private_tf.build_loss(model, scored.batch.y, scored.y_pred)
        found = class_weights.classes_of(scored.batch.y, scored.y_pred)
        keep = scored.pairs[0].keep if scored.pairs else None
        return found if keep is None else tf.boolean_mask(found, keep)

    function = tf.function(classes, nests.flatten(specs), autograph=False)
    counts = Counter[int]()
    for batch in data.survey():
        counts.update(function(*nests.flatten(batch)).numpy().ravel().tolist())
    for _, loss, _ in private.compiled_losses(model):
        del counts[losses.ignored_class(loss)]
    return counts
