"""Plainer forms of operations that Keras uses and the converters lack."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_gated import private_tf


def in_use() -> contextlib.AbstractContextManager[None]:
    """Use them in the function that is being traced."""
    return private_tf.intercepting(_create)


def _create(kind: str, inputs: Sequence[tf.Tensor], attributes: Any, create: Any) -> tf.Operation:
    if kind == "Log1p":  # x / (u - 1) makes up for what u has rounded away (Goldberg 1991)
        u = 1 + (x := inputs[0])
        return tf.where(tf.equal(u, 1), x, tf.math.log(u) * (x / (u - 1))).op
    if kind == "OneHot" and attributes["axis"].i in (-1, inputs[0].shape.rank):
        indices, depth, on, off = inputs
        return tf.where(
            tf.equal(tf.cast(indices, tf.int64)[..., None], tf.cast(tf.range(depth), tf.int64)), on, off
        ).op
    if kind == "Less" and _is_sign_bit(*inputs):  # as in `ops.argmax`
        x = inputs[0].op.inputs[0].op.inputs[0]
        return tf.logical_or(x < 0, 1 / x < 0).op
    return create(inputs)


def _is_sign_bit(bits: tf.Tensor, bound: tf.Tensor) -> bool:
    if not tf.is_symbolic_tensor(bits) or bits.op.type != "BitwiseAnd":
        return False
    cast, mask = bits.op.inputs
    is_of_float = cast.op.type == "Bitcast" and cast.op.inputs[0].dtype == tf.float32
    return is_of_float and all(
        np.array_equal(tf.get_static_value(x), n) for x, n in ((mask, -(2**31)), (bound, 0))
    )
