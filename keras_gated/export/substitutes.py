"""Plainer forms of operations that Keras uses and the converters lack."""

import functools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from keras_gated.compat import private_tf
from keras_gated.compat.op_creation import Attributes, Create, Interceptor
from keras_gated.export import nans
from keras_gated.export.onnx import scans


def for_target(target: str) -> tuple[Interceptor, ...]:
    if target == "SavedModel":
        return ()
    if target == "LiteRT":
        return _create, _create_for_litert
    return _create, _create_for_onnx, nans.kept_by_maxima, scans.in_order


def _create(kind: str, inputs: Sequence[tf.Tensor], attributes: Attributes, create: Create) -> tf.Operation:
    if kind == "Log1p":  # the second term makes up for what u has rounded away
        u = 1 + (x := inputs[0])
        return (tf.math.log(u) - ((u - 1) - x) / tf.maximum(u, 1e-30)).op
    if kind == "Expm1":  # as in `celu`; near 0, exp(x) - 1 would lose the digits
        x = inputs[0]
        return tf.where(tf.abs(x) < 0.02, x + x * x * (1 / 2 + x / 6), tf.exp(x) - 1).op
    if kind == "OneHot" and attributes["axis"].i in (-1, inputs[0].shape.rank):
        indices, depth, on, off = inputs
        return tf.where(
            tf.equal(tf.cast(indices, tf.int64)[..., None], tf.cast(tf.range(depth), tf.int64)), on, off
        ).op
    if kind == "Roll" and (axes := private_tf.constant_value(inputs[2])) is not None:
        x = inputs[0]
        for shift, axis in zip(
            tf.unstack(tf.reshape(inputs[1], [np.size(axes)])), np.ravel(axes), strict=True
        ):
            size = tf.shape(x)[axis]
            x = tf.gather(x, (tf.range(size) - tf.cast(shift, tf.int32)) % size, axis=int(axis))
        return tf.ensure_shape(x, inputs[0].shape).op
    if kind == "Less" and _is_sign_bit(*inputs):  # as in `ops.argmax`
        x = inputs[0].op.inputs[0].op.inputs[0]
        return tf.logical_or(x < 0, 1 / x < 0).op
    return create(inputs)


def _create_for_onnx(
    kind: str, inputs: Sequence[tf.Tensor], attributes: Attributes, create: Create
) -> tf.Operation:
    is_bias = (
        kind == "BiasAdd" and attributes["data_format"].s == b"NHWC" and tf.is_symbolic_tensor(inputs[0])
    )
    if is_bias and inputs[0].op.type == "Conv2DBackpropInput":
        # tf2onnx would move the bias into the transposed convolution, and then pad its result with zeros.
        return (inputs[0] + inputs[1]).op
    return create(inputs)


def _create_for_litert(
    kind: str, inputs: Sequence[tf.Tensor], attributes: Attributes, create: Create
) -> tf.Operation:
    if kind == "EnsureShape":  # the converter drops only one that says nothing new
        x = inputs[0]
        if (shape := x.shape.merge_with(tf.TensorShape(attributes["shape"].shape))) != x.shape:
            return tf.reshape(x, [tf.shape(x)[axis] if n is None else n for axis, n in enumerate(shape)]).op
    if kind in ("Any", "All") and inputs[0].shape.is_fully_defined():  # TFLite Micro has neither
        reduce = tf.reduce_max if kind == "Any" else tf.reduce_min
        return (reduce(tf.cast(inputs[0], tf.float32), inputs[1], attributes["keep_dims"].b) > 0).op
    if kind == "Unpack" and inputs[0].dtype == tf.bool:  # nor this
        parts = tf.unstack(tf.cast(inputs[0], tf.float32), axis=attributes["axis"].i)
        return tf.identity_n([part > 0 for part in parts])[0].op
    if kind == "StridedSlice" and (axes := new_axes(inputs[0], inputs[3], attributes)):
        return functools.reduce(tf.expand_dims, axes, inputs[0]).op  # it cannot reshape two free axes
    return create(inputs)


def new_axes(x: tf.Tensor, strides: tf.Tensor, attributes: Attributes) -> list[int]:
    """The axes that a slice such as `x[None, ..., None]` adds, or none if it does more than that."""
    begin, end, dots, new = (
        attributes[f"{name}_mask"].i for name in ("begin", "end", "ellipsis", "new_axis")
    )
    steps = private_tf.constant_value(strides) if new and x.shape.rank is not None else None
    if steps is None or (steps != 1).any() or (begin & end | dots | new) != 2 ** len(steps) - 1:
        return []
    skipped = x.shape.rank + new.bit_count() - len(steps)  # the axes under the dots, less one
    return [
        place + skipped if 0 < dots < 1 << place else place for place in range(len(steps)) if new >> place & 1
    ]


def _is_sign_bit(bits: tf.Tensor, bound: tf.Tensor) -> bool:
    if not tf.is_symbolic_tensor(bits) or bits.op.type != "BitwiseAnd":
        return False
    cast, mask = bits.op.inputs
    is_of_float = cast.op.type == "Bitcast" and cast.op.inputs[0].dtype == tf.float32
    return is_of_float and all(
        np.array_equal(tf.get_static_value(x), n) for x, n in ((mask, -(2**31)), (bound, 0))
    )
