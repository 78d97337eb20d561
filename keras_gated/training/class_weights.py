"""The weight of each row or step, from that of its class."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from keras_gated.common import nests


def classes_of(y: Any, y_pred: Any) -> tf.Tensor:
    """The class of each row or step, from targets that are labels or one-hot vectors."""
    if len(nests.flatten(y)) != 1 or len(keras.tree.flatten(y_pred)) != 1:
        raise ValueError("`class_weight` needs a model with one output and its targets. Use `sample_weight`.")
    (y,), (output,) = nests.flatten(y), keras.tree.flatten(y_pred)
    if y.shape.rank == output.shape.rank > 1 and y.shape[-1] is not None:
        y = y[..., 0] if y.shape[-1] == 1 else tf.argmax(y, -1)
    return tf.cast(tf.round(tf.cast(y, tf.float32)), tf.int32)


def by_class(class_weight: Mapping[int, float], y: Any, y_pred: Any) -> tf.Tensor:
    """A class that is not listed has the weight 1."""
    first, last = min(class_weight) - 1, max(class_weight) + 1
    table = tf.constant([float(class_weight.get(label, 1)) for label in range(first, last + 1)])
    return tf.gather(table, tf.clip_by_value(classes_of(y, y_pred), first, last) - first)


def balanced(counts: Mapping[int, int]) -> dict[int, float]:
    """The weights with which every class counts the same, and the mean weight is 1, as in scikit-learn."""
    return {label: sum(counts.values()) / (len(counts) * count) for label, count in sorted(counts.items())}
