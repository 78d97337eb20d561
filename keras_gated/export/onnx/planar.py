"""Runs a convolutional layer's loop in ONNX's layout, channels first, so that no step transposes.

The step is the cell's own. It sees each tensor flattened to (rows, channels x positions), and
splitting that last axis into equal parts gives the gates just as it does with channels last.
"""

import functools
from copy import replace
from typing import Any

import tensorflow as tf

from keras_gated.cells.conv import ConvGRUCell, ConvLSTMCell, SepConvGRUCell
from keras_gated.cells.linear import Linear
from keras_gated.cells.recurrence import Recurrence
from keras_gated.common.onnx_ops import onnx_op
from keras_gated.common.tensors import Tensors, dimensions
from keras_gated.loop import plain
from keras_gated.loop.interface import Result, Run


def applies(cell: Any) -> bool:
    """Whether the step treats all channels alike. Norms, peepholes and users' cells need not."""
    known = type(cell) in (ConvGRUCell, ConvLSTMCell, SepConvGRUCell)
    return known and not (cell.layer_norm or getattr(cell, "peepholes", False))


def loop(run: Run) -> Result:
    """A `Loop`, for inference."""
    recurrence, state, x = run.recurrence, run.state, run.recurrence.inputs[0]
    rank = x.shape.rank - 3
    rows, *space, _ = dimensions(state[0])
    input_maps, maps = (
        [_in_onnx_order(m) for m in group if m] for group in (recurrence.input_maps, recurrence.maps)
    )

    def flat(planes: tf.Tensor) -> tf.Tensor:
        return onnx_op("Flatten", [planes], [tf.TensorSpec([None, None], planes.dtype)])[0]

    shapes = [tf.stack([rows, m.kernel.shape[1], *space]) for m in maps]

    def recur(index: int, h: tf.Tensor) -> tf.Tensor:
        return flat(_convolve(maps[index], tf.reshape(h, shapes[index])))

    def step(xs: Tensors, old: Tensors, *_: Any) -> Any:
        projected = [flat(_convolve(input_map, xs[0])) for input_map in input_maps]
        return recurrence.step(
            projected, old, [functools.partial(recur, i) for i in range(len(maps))], recurrence.weights, ()
        )

    def restored(values: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
        lead = values.shape.rank - 1
        planes = tf.reshape(values, [*dimensions(values)[:lead], like.shape[-1], *space])
        return tf.transpose(planes, [*range(lead), *range(lead + 1, lead + 1 + rank), lead])

    frames = tf.transpose(x, [0, 1, rank + 2, *range(2, rank + 2)])
    first = [flat(tf.transpose(s, [0, rank + 1, *range(1, rank + 1)])) for s in state]
    outputs, last = plain.loop(replace(run, recurrence=Recurrence(step, [frames], [None]), state=first))
    return Result(
        None if outputs is None else restored(outputs, state[0]),
        list(map(restored, last, state, strict=True)),
    )


def _in_onnx_order(linear: Linear) -> Linear:
    rank = linear.kernel.shape.rank - 2
    return linear._replace(kernel=tf.transpose(linear.kernel, [rank + 1, rank, *range(rank)]))


def _convolve(linear: Linear, planes: tf.Tensor) -> tf.Tensor:
    shape, (filters, _, *kernel_shape) = linear.geometry, linear.kernel.shape
    options: dict[str, Any] = {
        "strides": shape.strides,
        "dilations": shape.dilation,
        "kernel_shape": kernel_shape,
    }
    if shape.padding == "same" and max(shape.strides) > 1:  # then the padding depends on the frame's size
        options["auto_pad"] = "SAME_UPPER"
    elif shape.padding == "same":
        reaches = [(size - 1) * rate for size, rate in zip(kernel_shape, shape.dilation, strict=True)]
        options["pads"] = [reach // 2 for reach in reaches] + [reach - reach // 2 for reach in reaches]
    spec = tf.TensorSpec([None, filters, *[None] * len(kernel_shape)], planes.dtype)
    return onnx_op("Conv", [planes, linear.kernel, linear.bias], [spec], **options)[0]
