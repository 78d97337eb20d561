"""Makes `tf.scan` convert: tf2onnx stacks only what a loop writes to a list, in the order of writing."""

from collections.abc import Sequence

import tensorflow as tf

from keras_gated.common.onnx_ops import is_for_onnx
from keras_gated.compat import private_tf
from keras_gated.compat.op_creation import Attributes, Create


def in_order(kind: str, inputs: Sequence[tf.Tensor], attributes: Attributes, create: Create) -> tf.Operation:
    """An interceptor. Without an initializer, a scan writes its first item before its loop."""
    made = create(inputs)
    if not is_for_onnx():
        return made
    if kind == "TensorListSetItem" and inputs[0].op.type == "TensorListReserve":
        return inputs[0].op
    if kind != "TensorListStack" or (handle := _source(inputs[0])).op.type not in ("While", "StatelessWhile"):
        return made
    earlier = handle.op.inputs[handle.value_index].consumers()
    firsts = [op.inputs[2][None] for op in earlier if op.type == "TensorListSetItem"]
    stacked = tf.concat([*firsts, made.outputs[0]], 0) if firsts else made.outputs[0]
    return (tf.reverse(stacked, [0]) if _is_written_backwards(handle) else stacked).op


def _is_written_backwards(handle: tf.Tensor) -> bool:
    body = private_tf.loop_body(handle.op)
    writer = _source(body.outputs[handle.value_index]).op
    if writer.type != "TensorListSetItem":
        return False
    carried = zip(body.inputs, map(_source, body.outputs), strict=True)
    return any(old is _source(writer.inputs[1]) and new.op.type == "Sub" for old, new in carried)


def _source(x: tf.Tensor) -> tf.Tensor:
    return _source(x.op.inputs[0]) if x.op.type == "Identity" else x
