"""Writes a real signal's Fourier transform, and its inverse, as matrix products, which all runtimes have."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from keras_gated.common.onnx_ops import is_for_onnx, onnx_op
from keras_gated.common.tensors import dimensions
from keras_gated.compat import private_tf
from keras_gated.compat.op_creation import Attributes, Create

# From this size on, two small transforms are faster than one product, even for a single frame.
SPLIT_SIZE = 400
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


class _Complex(NamedTuple):
    """A complex tensor. A real one has no `imaginary`."""

    real: tf.Tensor
    imaginary: tf.Tensor | None = None

    def each(self, change: Callable[[tf.Tensor], tf.Tensor]) -> _Complex:
        return _Complex(*(change(part) for part in self if part is not None))

    def times(self, other: _Complex, multiply: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]) -> _Complex:
        real, imaginary = (multiply(self.real, part) for part in other)
        if self.imaginary is None:
            return _Complex(real, imaginary)
        return _Complex(
            real - multiply(self.imaginary, other.imaginary), imaginary + multiply(self.imaginary, other.real)
        )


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
    real, imaginary = _transform(_Complex(signal), size, size // 2 + 1)
    # Exact zeros in the bins that are their own mirror image, as their sign would decide an angle.
    return real, tf.multiply(imaginary, [float(2 * index not in (0, size)) for index in range(size // 2 + 1)])


def _inverse(real: tf.Tensor, imaginary: tf.Tensor, size: int) -> tf.Tensor:
    """Each bin but the first, and the last of an even size, also stands for its mirror image."""
    bins = size // 2 + 1
    shares = [(1 if 2 * index in (0, size) else 2) / size for index in range(bins)]
    real, imaginary = (x if x.shape[-1] == bins else x[..., :bins] for x in (real, imaginary))
    conjugate = _Complex(real * shares, imaginary * [-share for share in shares])
    return _transform(conjugate, size, size).real


def _transform(x: _Complex, size: int, bins: int) -> _Complex:
    """The first bins of the transform of `x`, padded with zeros to `size`.

    A large one takes one step of Cooley and Tukey's method: with the samples in a grid, it transforms the
    columns, turns each result by its own angle, and transforms the rows.
    """
    samples, dtype, outer = x.real.shape[-1], x.real.dtype, dimensions(x.real)[:-1]
    width = max(n for n in range(1, math.isqrt(size) + 1) if size % n == 0)
    if size < SPLIT_SIZE or width == 1:
        return x.times(_waves(samples, bins, size, dtype), tf.matmul)
    height, rows, result_rows = size // width, math.ceil(samples / width), math.ceil(bins * width / size)

    def as_columns(part: tf.Tensor) -> tf.Tensor:
        if missing := rows * width - samples:
            part = tf.pad(part, [(0, 0)] * len(outer) + [(0, missing)])
        return tf.linalg.matrix_transpose(tf.reshape(part, [*outer, rows, width]))

    columns = x.each(as_columns).times(_waves(rows, height, height, dtype), tf.matmul)
    turned = columns.times(_waves(width, height, size, dtype), tf.multiply)
    grid = _waves(result_rows, width, width, dtype).times(turned, tf.matmul)
    flat = grid.each(lambda part: tf.reshape(part, [*outer, result_rows * height]))
    return flat if result_rows * height == bins else flat.each(lambda part: part[..., :bins])


def _length(given: tf.Tensor) -> int:
    if (length := private_tf.constant_value(given)) is None:
        raise ValueError(_REFUSAL)
    return int(length[0])


def _waves(rows: int, columns: int, size: int, dtype: tf.DType) -> _Complex:
    """The matrix of exp(-2 pi i row column / size)."""
    turns = _count(rows)[:, None] * _count(columns)
    turns -= turns // size * size
    angles = tf.cast(turns, dtype) * (2 * math.pi / size)
    return _Complex(tf.cos(angles), -tf.sin(angles))


def _count(size: int) -> tf.Tensor:
    """In ONNX the matrix is left for the runtime to work out as it loads, as it may take megabytes."""
    if not is_for_onnx():
        return tf.range(size)
    return onnx_op("Range", list(map(tf.constant, (0, size, 1))), [tf.TensorSpec([size], tf.int32)])[0]
