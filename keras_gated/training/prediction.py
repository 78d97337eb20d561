"""A model's result for each record, from padded batches."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_gated.common import nests
from keras_gated.training.data import Batch, BatchSpec
from keras_gated.training.objective import call_model


def compile_prediction(model: keras.Model, batch_spec: BatchSpec) -> Callable[[Batch], list[Any]]:
    """A function from a batch to its rows' results, each without its padding."""
    form = batch_spec.specs._replace(y=None, weight=None, target_lengths=())

    def run(*flat: tf.Tensor) -> Any:
        call, _, outputs = call_model(
            model, nests.pack(form, flat), batch_spec, None, training=False, afresh=True
        )
        time_axes = map(call.time_axis_of, keras.tree.flatten(outputs))
        widened = nests.each(
            lambda y: tf.cast(y, tf.float32) if y.dtype.is_floating and y.dtype.size < 4 else y, outputs
        )
        return widened, [time_axis and time_axis.lengths for time_axis in time_axes]

    function = tf.function(run, autograph=False).get_concrete_function(*nests.flatten(form))

    def predict(batch: Batch) -> list[Any]:
        outputs, lengths = function(*map(tf.convert_to_tensor, nests.flatten((batch.x, batch.lengths))))
        columns = [
            [y[row, ...] for row in range(len(y))]
            if counts is None
            else [r[:n] for r, n in zip(y, counts.numpy(), strict=True)]
            for y, counts in zip(map(np.array, keras.tree.flatten(outputs)), lengths, strict=True)
        ]
        like = list(outputs) if isinstance(outputs, tuple) else outputs
        return [keras.tree.pack_sequence_as(like, row) for row in zip(*columns, strict=True)]

    return predict
