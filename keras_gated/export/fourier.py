"""Writes a real signal's Fourier transform, and its inverse, as matrix products, which all runtimes have."""

import math
from collections.abc import Callable, Sequence

import tensorflow as tf

from keras_gated.common.onnx_ops import is_for_onnx, onnx_op
from keras_gated.compat import private_tf
from keras_gated.compat.op_creation import Attributes, Create

_REFUSAL = (
    "Of complex numbers, an export can hold only the Fourier transform of a real signal of fixed length, and "
    "its inverse. Compute on the real and imaginary parts, as `keras.ops.stft` and `istft` do."
)
_PARTS: dict[str, Callable[[tf.Tensor, tf.Tensor], tf.Tensor]] = {
    "Real": lambda real, imaginary: real,
    "Imag": lambda real, imaginary: imaginary,
    "ComplexAbs": lambda real, imaginary: tf.sqrt(tf.square(real) + tf.square(imaginary)),
    "Angle": lambda real, imaginary: tf.atan2(imaginary, real),
}


def as_products(
    kind: str, inputs: Sequence[tf.Tensor], attributes: Attributes, create: Create
) -> tf.Operation:
    """An `Interceptor` that computes with the real and imaginary parts of each transform."""
    if kind == "Atan2":
        return _angle(inputs[1], inputs[0], create(inputs).outputs[0]).op
    if kind == "IRFFT":
        real, imaginary = _parts(inputs[0])
        return _inverse(real, imaginary, _length(inputs[1])).op
    return tf.identity(_PARTS[kind](*_parts(inputs[0]))).op if kind in _PARTS else create(inputs)


def _angle(real: tf.Tensor, imaginary: tf.Tensor, usual: tf.Tensor) -> tf.Tensor:
    """On the axes, the converters' `atan2` loses the sign or divides by zero."""
    half_turns = tf.where(tf.equal(imaginary, 0), tf.cast(real < 0, real.dtype), tf.sign(imaginary) / 2)
    return tf.where(tf.equal(imaginary, 0) | tf.equal(real, 0), half_turns * math.pi, usual)


def _parts(x: tf.Tensor) -> Sequence[tf.Tensor]:
    """The real and the imaginary part of a complex tensor."""
    source = x.op
    while source.type in ("Identity", "EnsureShape"):
        source = source.inputs[0].op
    if source.type == "Complex":
        return source.inputs
    if source.type != "RFFT" or source.inputs[0].shape[-1] is None:
        raise ValueError(_REFUSAL)
    signal, size = source.inputs[0], _length(source.inputs[1])
    signal = signal if signal.shape[-1] <= size else signal[..., :size]
    return [tf.matmul(signal, waves) for waves in _waves(signal.shape[-1], size, signal.dtype)]


def _inverse(real: tf.Tensor, imaginary: tf.Tensor, size: int) -> tf.Tensor:
    """Each bin but the first, and the last of an even size, also stands for its mirror image."""
    bins = size // 2 + 1
    shares = [[(1 if 2 * index in (0, size) else 2) / size] for index in range(bins)]
    parts = [x if x.shape[-1] == bins else x[..., :bins] for x in (real, imaginary)]
    matrices = [tf.transpose(waves) * shares for waves in _waves(size, size, real.dtype)]
    return tf.matmul(parts[0], matrices[0]) + tf.matmul(parts[1], matrices[1])


def _length(given: tf.Tensor) -> int:
    if (length := private_tf.constant_value(given)) is None:
        raise ValueError(_REFUSAL)
    return int(length[0])


def _waves(samples: int, size: int, dtype: tf.DType) -> tuple[tf.Tensor, tf.Tensor]:
    """The matrices of the real and the imaginary part. The second has exact zeros, which decide an angle."""
    turns = _count(samples)[:, None] * _count(size // 2 + 1)
    turns -= turns // size * size
    angles = tf.cast(turns, dtype) * (2 * math.pi / size)
    return tf.cos(angles), -tf.sin(angles) * tf.cast(tf.not_equal(2 * turns, size), dtype)


def _count(size: int) -> tf.Tensor:
    """In ONNX the matrix is left for the runtime to work out as it loads, as it may take megabytes."""
    if not is_for_onnx():
        return tf.range(size)
    return onnx_op("Range", list(map(tf.constant, (0, size, 1))), [tf.TensorSpec([size], tf.int32)])[0]
