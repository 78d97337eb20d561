"""Keeps NaN through the operators that would turn it into a number.

onnxruntime's recurrent operators clamp it away, and its maxima skip it. `serving` lets no NaN in, so only a
tensor that the model may have made one in needs the extra operations.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from keras_gated.compat.op_creation import Attributes, Create
from keras_gated.export.graph_facts import ancestors, depends_on_inputs, fixed_value
from keras_gated.loop import masks
from keras_gated.loop.interface import Result, Run

# The operations that can make NaN or infinity of finite values, and the input that decides it.
_SINGULAR = {
    **dict.fromkeys(("Log", "Log1p", "Sqrt", "Rsqrt", "Reciprocal", "Pow", "Exp", "Expm1"), 0),
    **dict.fromkeys(("Asin", "Acos", "Acosh", "Atanh", "Sinh", "Cosh"), 0),
    **dict.fromkeys(("RealDiv", "FloorDiv", "FloorMod"), 1),
}
_FUNCTIONS = ("PartitionedCall", "StatefulPartitionedCall")  # a model's own, which may do anything
_NEVER_NEGATIVE = ("Abs", "Square", "SquaredDifference", "Sqrt", "Exp", "Relu", "Sigmoid", "Softplus")
_KEEP_SIGN = ("Identity", "Cast", "Reshape", "Transpose", "ExpandDims", "Squeeze", "Mean", "Sum", "Max")


def may_hold_nan(*tensors: tf.Tensor) -> bool:
    """Whether finite inputs of the graph can put NaN in any of these."""
    return any(map(_is_singular, ancestors(tensors)))


def _is_singular(op: tf.Operation) -> bool:
    if op.type not in _SINGULAR:
        return op.type in _FUNCTIONS
    x = op.inputs[_SINGULAR[op.type]]
    if not x.dtype.is_floating or not depends_on_inputs(x):
        return False
    if op.type == "Pow" and (power := fixed_value(op.inputs[1])) is not None and power > 0 and power % 1 == 0:
        return False
    if op.type in ("Sqrt", "Log1p") and _is_never_negative(x):
        return False
    is_variance = op.type == "Rsqrt" and x.op.type == "AddV2"  # plus its epsilon, in a normalization
    return "Exp" in op.type or not (is_variance or _is_positive(x))


def _is_positive(x: tf.Tensor) -> bool:
    if x.op.type in (*_KEEP_SIGN, "Sqrt"):
        return _is_positive(x.op.inputs[0])
    if x.op.type == "SelectV2":
        return all(map(_is_positive, x.op.inputs[1:]))
    if x.op.type == "Maximum":
        return any(map(_is_positive, x.op.inputs))
    if x.op.type == "AddV2":
        return any(map(_is_positive, x.op.inputs)) and all(map(_is_never_negative, x.op.inputs))
    return (fixed_value(x) or 0) > 0


def _is_never_negative(x: tf.Tensor) -> bool:
    if x.op.type in _KEEP_SIGN:
        return _is_never_negative(x.op.inputs[0])
    if x.op.type in ("AddV2", "SelectV2"):
        return all(map(_is_never_negative, x.op.inputs[-2:]))
    if x.op.type == "Pow" and (fixed_value(x.op.inputs[1]) or 1) % 2 == 0:
        return True
    return x.op.type in _NEVER_NEGATIVE or _is_positive(x)


def kept_by_recurrence(result: Result, run: Run, valid: tf.Tensor | None) -> Result:
    """Give NaN from the first valid step that has one, or whose infinities meet in a product."""
    x = run.recurrence.inputs[0]
    is_bad = tf.math.is_nan(tf.reduce_sum(x, 2)) | (
        tf.reduce_sum(tf.cast(tf.math.is_inf(x), tf.int32), 2) > 1
    )
    counts = tf.cast(is_bad if valid is None else is_bad & valid, tf.int32)
    at_start = sum(tf.cast(tf.math.is_nan(tf.reduce_sum(state, 1)), tf.int32) for state in run.state)
    nan = tf.constant(np.nan, x.dtype)
    states = [masks.where(tf.reduce_sum(counts, 1) + at_start < 1, state, nan) for state in result.state]
    if result.outputs is None:
        return Result(None, states)
    is_sound = tf.cumsum(counts, 1, reverse=run.reverse) + tf.expand_dims(at_start, 1) < 1
    is_sound = is_sound | ~valid if run.zero_masked and valid is not None else is_sound
    return Result(masks.where(is_sound, result.outputs, nan), states)


def kept_by_maxima(
    kind: str, inputs: Sequence[tf.Tensor], attributes: Attributes, create: Create
) -> tf.Operation:
    """An interceptor that adds the sum of its input's NaNs to each maximum."""
    made = create(inputs)
    if (
        kind not in ("Max", "Min", "MaxPool")
        or not inputs[0].dtype.is_floating
        or not may_hold_nan(inputs[0])
    ):
        return made
    nans = tf.where(tf.math.is_nan(inputs[0]), inputs[0], tf.zeros((), inputs[0].dtype))
    if kind == "MaxPool":
        window = {name: made.get_attr(name) for name in ("ksize", "strides", "padding", "data_format")}
        return (made.outputs[0] + tf.raw_ops.AvgPool(value=nans, **window)).op
    return (made.outputs[0] + tf.reduce_sum(nans, inputs[1], made.get_attr("keep_dims"))).op
