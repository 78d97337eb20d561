"""Writes the Fourier transform of a real signal as matrix products, which every runtime has."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from keras_gated import private_tf
from keras_gated.onnx_ops import is_for_onnx, onnx_op

_PARTS: dict[str, Callable[[Callable[..., tf.Tensor]], tf.Tensor]] = {
    "Real": lambda times: times(tf.cos),
    "Imag": lambda times: -times(tf.sin),
    "ComplexAbs": lambda times: tf.sqrt(tf.square(times(tf.cos)) + tf.square(times(tf.sin))),
    "Angle": lambda times: tf.atan2(-times(tf.sin), times(tf.cos)),
}


def as_products() -> contextlib.AbstractContextManager[None]:
    """In the function being traced, find each real part of a transform from the signal itself."""
    return private_tf.intercepting(_create)


def _create(kind: str, inputs: Sequence[tf.Tensor], attributes: Any, create: Any) -> tf.Operation:
    if kind not in _PARTS:
        return create(inputs)
    source = inputs[0].op
    while source.type in ("Identity", "EnsureShape"):
        source = source.inputs[0].op
    length = private_tf.constant_value(source.inputs[1]) if source.type == "RFFT" else None
    if length is None or source.inputs[0].shape[-1] is None:
        raise ValueError(
            "Of complex numbers, an export can hold only the real part, the imaginary part, the magnitude or "
            "the angle of a real signal's Fourier transform of fixed length. Take one of those straight "
            "after the transform."
        )
    signal, size = source.inputs[0], int(length[0])
    signal = signal if signal.shape[-1] <= size else signal[..., :size]
    return tf.identity(_PARTS[kind](functools.partial(_times, signal, size))).op


def _times(signal: tf.Tensor, size: int, wave: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    turns = _count(signal.shape[-1])[:, None] * _count(size // 2 + 1)
    angles = tf.cast(turns - turns // size * size, signal.dtype) * (2 * math.pi / size)
    return tf.matmul(signal, wave(angles))


def _count(size: int) -> tf.Tensor:
    """In ONNX the matrix is left for the runtime to work out as it loads, as it may take megabytes."""
    if not is_for_onnx():
        return tf.range(size)
    return onnx_op("Range", list(map(tf.constant, (0, size, 1))), [tf.TensorSpec([size], tf.int32)])[0]
