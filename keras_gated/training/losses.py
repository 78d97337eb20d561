"""Losses over whole sequences, which get each sequence without its padding."""

from collections.abc import Iterator
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf

from keras_gated.analysis import steps
from keras_gated.common import nests
from keras_gated.compat import private, private_tf
from keras_gated.loop import masks
from keras_gated.training.records import Column

Kind = Literal["steps", "ctc", "whole", "either"]
"""What a loss takes. "either" is a user's own, which takes steps if its targets have the output's."""


def is_ctc(loss: Any) -> bool:
    return getattr(loss, "fn", None) is keras.losses.ctc


def ignored_class(loss: Any) -> Any:
    """The class that a loss leaves out, or None."""
    return loss.get_config().get("ignore_class") if _is_stock(loss) else None


def of_outputs(model: keras.Model, y: Any, y_pred: Any) -> Iterator[tuple[Any, Any]]:
    """Each compiled loss, with its output."""
    private_tf.build_loss(model, y, y_pred)
    for path, loss, _ in private.compiled_losses(model):
        output = y_pred
        for key in path:
            output = output[key]
        yield loss, output


def kinds(model: keras.Model, targets: Any, outputs: Any) -> list[Kind]:
    """The kind of each flat target's loss. One that gives a value a row takes whole sequences."""
    found: list[Kind] = ["steps"] * len(nests.flatten(targets))

    def probe(flat_targets: list[tf.Tensor], y_pred: Any) -> None:
        flat = keras.tree.flatten(y_pred)
        for loss, output in of_outputs(model, keras.tree.pack_sequence_as(y_pred, flat_targets), y_pred):
            for index in (index for index, y in enumerate(flat) if y is output):
                found[index] = _kind(loss, flat_targets[index], output)

    if found and len(nests.flatten(outputs)) == len(found):
        tf.function(probe, autograph=False).get_concrete_function(nests.flatten(targets), outputs)
    return found


def are_stock(model: keras.Model) -> bool:
    """Whether all of a model's losses are Keras's own."""
    return all(_is_stock(loss) for _, loss, _ in private.compiled_losses(model))


def _is_stock(loss: Any) -> bool:
    return getattr(loss, "fn", type(loss)).__module__.startswith("keras.")


def _kind(loss: Any, y: tf.Tensor, output: tf.Tensor) -> Kind:
    if is_ctc(loss):
        return "ctc"
    is_stock = _is_stock(loss)
    if output.shape.rank < 3 or output.shape[1] is not None:
        return (
            "whole"
            if not is_stock and y.shape[1:2].as_list() == [None] and output.shape.rank > 2
            else "steps"
        )
    if output.shape[-1] == 1 and y.shape.rank < output.shape.rank:  # or Keras would take steps for features
        y = y[..., None]
    try:
        rank = tf.convert_to_tensor(loss.call(tf.cast(y, loss.dtype), tf.cast(output, loss.dtype))).shape.rank
    except ValueError, TypeError, IndexError:  # it was written for (steps, ...), or the targets do not fit
        return "steps"
    return "whole" if rank == 1 else "steps" if is_stock else "either"


def check_labels(labels: Column, lengths: np.ndarray | None) -> None:
    """Raise ValueError unless each record's labels have a path through its steps."""
    if labels.spec.shape.rank != 2:
        raise ValueError(f"For CTC, each record of {labels.name} must be a list of labels.")
    for start in range(0, len(labels), 1024):
        block = labels.take(np.arange(start, min(start + 1024, len(labels))))
        if (
            wrong := np.flatnonzero((block < 0).any(1) | ((block[:, :-1] == 0) & (block[:, 1:] != 0)).any(1))
        ).size:
            raise ValueError(
                f"Record {start + wrong[0]} of {labels.name} has a label below 1. Keras's CTC keeps 0 for "
                "the blank, so number the labels from 1."
            )
        needed = (block > 0).sum(1) + ((block[:, 1:] == block[:, :-1]) & (block[:, 1:] > 0)).sum(1)
        if lengths is not None and (wrong := np.flatnonzero(needed > lengths[start : start + 1024])).size:
            raise ValueError(
                f"The labels of record {start + wrong[0]} need {needed[wrong[0]]} steps, and the model gives "
                f"it {lengths[start + wrong[0]]}. Remove the record, or use a smaller stride."
            )


def over_sequences(
    loss: keras.losses.Loss, lengths: tf.Tensor, target_lengths: tf.Tensor | None
) -> keras.losses.Loss:
    """The same loss for a padded batch: a value for each row, weighted and reduced as usual."""

    def ctc(y: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """On sparse labels, TensorFlow has one operation for what Keras's takes a loop."""
        labels, scores = tf.cast(y, tf.int32), tf.cast(logits, tf.float32)
        # It refuses a row with no label, whose one path is all blanks. Such a row gets a label, for nothing.
        is_silent = tf.reduce_all(labels == 0, 1)
        labels = tf.sparse.from_dense(tf.concat([tf.cast(is_silent, tf.int32)[:, None], labels], 1))
        values = tf.nn.ctc_loss(labels, scores, None, lengths, logits_time_major=False, blank_index=0)
        silent = tf.where(is_silent)
        blanks = tf.nn.log_softmax(tf.gather_nd(scores, silent))[..., 0]
        blanks = masks.where(steps.valid_steps(tf.gather_nd(lengths, silent), blanks), blanks)
        return tf.cast(tf.tensor_scatter_nd_update(values, silent, -tf.reduce_sum(blanks, 1)), logits.dtype)

    def alone(row: Any) -> tf.Tensor:
        y, output, length, *target_length = row
        values = loss.call((y[: target_length[0]] if target_length else y)[None], output[None, :length])
        return (tf.reduce_sum if loss.reduction == "sum" else tf.reduce_mean)(tf.cast(values, output.dtype))

    def each(y: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
        rows = tuple(nests.flatten((y, output, lengths, target_lengths)))
        return tf.map_fn(alone, rows, fn_output_signature=tf.TensorSpec((), output.dtype))

    copy = private.shallow_copy(loss)
    copy.call = ctc if is_ctc(loss) else each
    return copy
