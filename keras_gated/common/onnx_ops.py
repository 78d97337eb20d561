"""A way for traced code to ask for an ONNX operator by name.

tf2onnx finds native operators only by matching the exact shape of a stock loop. Instead, `onnx_op`
traces a placeholder node whose token describes the operator, and the conversion swaps it in.
"""

import json
import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_gated.compat import private_tf

PREFIX = "keras_gated:"
_converted = weakref.WeakSet[Any]()


def onnx_op(
    op_type: str,
    inputs: Sequence[tf.Tensor | None],
    outputs: Sequence[tf.TensorSpec],
    *,
    is_constant: bool = False,
    **attributes: Any,
) -> list[tf.Tensor]:
    """Trace a node that the conversion turns into `op_type`. An input of None is left out.

    `is_constant` says that the inputs will be constants once the variables are frozen.
    """
    description = {"type": op_type, "attributes": attributes, "present": [x is not None for x in inputs]}
    # TensorFlow would try to run a stateless node whose inputs are all constants.
    is_constant |= all(x is not None and tf.is_symbolic_tensor(x) and x.op.type == "Const" for x in inputs)
    results = (tf.raw_ops.PyFunc if is_constant else tf.raw_ops.PyFuncStateless)(
        input=[x for x in inputs if x is not None],
        token=PREFIX + json.dumps(description),
        Tout=[spec.dtype for spec in outputs],
    )
    # The shape must be in the graph itself to survive TensorFlow's optimizer.
    return [tf.ensure_shape(result, spec.shape) for result, spec in zip(results, outputs, strict=True)]


def is_for_onnx() -> bool:
    """Whether the function being traced is one that will be converted, and so may hold `onnx_op`s."""
    return private_tf.function_graph() in _converted


def mark_for_onnx() -> None:
    """Say that it is."""
    _converted.add(private_tf.function_graph())
