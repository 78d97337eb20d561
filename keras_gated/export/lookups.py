"""Lookup layers as arithmetic on int64 tensors, for runtimes that have no tables."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_gated.analysis.padded import describe
from keras_gated.compat import private
from serving.runtime.text import fingerprint


class Vocabulary(NamedTuple):
    """A lookup layer's index for each value that it knows, and the first and number of those for others."""

    indices: dict[Any, int]
    unknown: int
    buckets: int


def vocabulary_of(layer: Any) -> Vocabulary:
    """That of a `StringLookup` or an `IntegerLookup`."""
    with tf.init_scope():
        values = np.array(layer.get_vocabulary(include_special_tokens=False), object).tolist()
        first = layer.vocabulary_size() - len(values)
    indices = {value: index for index, value in enumerate(values, first)}
    if layer.mask_token is not None and not layer.invert:
        indices[layer.mask_token] = int(tf.get_static_value(private.mask_index(layer)))
    is_hashed = isinstance(layer.oov_token, str) or getattr(layer, "oov_method", "") == "farmhash"
    is_ours = isinstance(layer.oov_token, str) and getattr(layer, "salt", None) is None
    if layer.num_oov_indices > 1 and is_hashed and not is_ours:
        raise ValueError(
            f"The {describe(layer)} spreads unknown values by a hash that only TensorFlow has. Export a "
            "SavedModel, or train without `salt` and `oov_method`."
        )
    return Vocabulary(indices, first - layer.num_oov_indices, layer.num_oov_indices)


def find_integers(layer: Any, x: tf.Tensor) -> tf.Tensor:
    """`IntegerLookup`, by binary search."""
    indices, unknown, buckets = vocabulary_of(layer)
    keys = tf.constant(sorted(indices), tf.int64)
    place, span = tf.zeros_like(x), len(indices)
    while span > 1:
        middle = place + span // 2
        place, span = tf.where(tf.gather(keys, middle) <= x, middle, place), span - span // 2
    found = tf.gather(tf.constant([indices[key] for key in sorted(indices)], tf.int64), place)
    is_known = tf.equal(tf.gather(keys, place), x)
    if not buckets:
        return _required(found, is_known)
    return tf.where(is_known, found, unknown + x % buckets if buckets > 1 else tf.constant(unknown, tf.int64))


def find_words(layer: Any, words: Sequence[str | None], size: int, ids: tf.Tensor) -> tf.Tensor:
    """`StringLookup` on ids below `size`: those of `words`, and after them the buckets of unknown words."""
    indices, unknown, buckets = vocabulary_of(layer)

    def index(word: str | None, bucket: int) -> int:
        if word is not None and word not in indices and buckets > 1:  # another lookup knows it
            bucket = fingerprint(word.encode())
        return indices.get(word, unknown + bucket % buckets if buckets else -1)

    table = [
        *(index(word, 0) for word in words),
        *(index(None, bucket) for bucket in range(size - len(words))),
    ]
    found = tf.gather(tf.constant(table, tf.int64), ids)
    return _required(found, found >= 0) if -1 in table else found


def find_values(layer: Any, x: tf.Tensor) -> tf.Tensor:
    """Either layer with `invert=True`."""
    with tf.init_scope():
        values = np.array(layer.get_vocabulary(), object).tolist()
    x = tf.cast(x, tf.int64)
    places = tf.where((x >= 0) & (x < len(values)), x, tf.constant(len(values), tf.int64))
    kind = tf.string if isinstance(layer.oov_token, str) else tf.int64
    return tf.gather(tf.constant([*values, layer.oov_token], kind), places)


def _required(found: tf.Tensor, is_known: tf.Tensor) -> tf.Tensor:
    """Keras fails on an unknown value if it has no index for one. Here a read out of bounds does."""
    return found + tf.gather(tf.constant([0], tf.int64), tf.cast(~is_known, tf.int64))
