"""What can be read from a traced graph without running it."""

from collections.abc import Iterable, Iterator

import numpy as np
import tensorflow as tf

from keras_gated.compat import private_tf


def ancestors(tensors: Iterable[tf.Tensor]) -> Iterator[tf.Operation]:
    """The operations whose values reach any of these tensors. A shape depends on no value."""
    waiting, seen = [x.op for x in tensors if tf.is_symbolic_tensor(x)], set()
    while waiting:
        if (op := waiting.pop()) not in seen and op.type != "Shape":
            seen.add(op)
            waiting += [x.op for x in op.inputs]
            yield op


def depends_on_inputs(x: tf.Tensor) -> bool:
    """Weights and other captured values are not inputs."""
    captured = {inner.op for inner in x.graph.internal_captures}
    return any(op.type == "Placeholder" and op not in captured for op in ancestors([x]))


def fixed_value(x: tf.Tensor) -> float | None:
    """The one number that a constant holds, if it holds no other."""
    value = None if depends_on_inputs(x) or x.shape.num_elements() != 1 else private_tf.constant_value(x)
    return None if value is None else float(np.ravel(value)[0])


def longest_reach(graph: tf.Graph) -> int:
    """The most steps that a slice or a band of a graph counts along an axis of free length."""
    reach = 0
    for op in graph.get_operations():
        is_cut = op.type in ("StridedSlice", "Slice", "MatrixBandPart") and (op.inputs[0].shape.rank or 0) > 1
        if is_cut and None in op.inputs[0].shape[1:]:
            widths = [size for size in op.inputs[0].shape if size]
            bounds = (tf.get_static_value(x) for x in op.inputs[1:3])
            numbers = np.abs(np.hstack([0, *(values for values in bounds if values is not None)]))
            reach = max(reach, *(int(n) for n in numbers if n not in widths))
    return reach
