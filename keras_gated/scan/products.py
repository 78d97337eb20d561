"""A linear map and its gradients, each in the form that a CPU runs fastest."""

import dataclasses

import tensorflow as tf

from keras_gated.cells.linear import Geometry, Linear
from keras_gated.scan import masks, nests
from keras_gated.tensors import dimensions, fold, swap, unfold

Pair = tuple[tf.Tensor, tf.Tensor | None]


def _planar(linear: Linear, x: tf.Tensor) -> tuple[Linear, tf.Tensor]:
    """The same convolution in two dimensions, for which alone TensorFlow and XLA have fast code.

    A third dimension joins the batch, and the slices that the kernel spans in it join the channels.
    """
    (strides, dilation, padding), kernel = dataclasses.astuple(linear.geometry), linear.kernel
    if len(strides) == 1:
        return Linear(Geometry((1, *strides), (1, *dilation), padding), kernel[None], linear.bias), x[:, None]
    if len(strides) != 3:
        return linear, x
    window, depth = kernel.shape[0], dimensions(x)[1]
    reach = (linear.geometry.output_size(0, depth, window) - 1) * strides[0] + 1
    missing = tf.maximum(reach + (window - 1) * dilation[0] - depth, 0)
    x = tf.pad(x, [(0, 0), (missing // 2, missing - missing // 2), *[(0, 0)] * 3])
    starts = range(0, window * dilation[0], dilation[0])
    slices = tf.concat([x[:, start : start + reach : strides[0]] for start in starts], -1)
    slices.set_shape([*[None] * 4, window * kernel.shape[-2]])
    flat = tf.concat(tf.unstack(kernel), -2)
    return Linear(Geometry(strides[1:], dilation[1:], padding), flat, linear.bias), fold(slices)


def apply(linear: Linear, x: tf.Tensor) -> tf.Tensor:
    """`linear(x)`."""
    if len(linear.geometry.strides) != 3:
        return linear(x)
    flat, slices = _planar(linear, x)
    y, (rows, depth, *_) = flat(slices), dimensions(x)
    return tf.reshape(
        y, [rows, linear.geometry.output_size(0, depth, linear.kernel.shape[0]), *dimensions(y)[1:]]
    )


def cleaned(x: tf.Tensor, feed: Linear, mask: tf.Tensor | None) -> tf.Tensor:
    """Rows of input in the feed's type, with zeros for those that are masked."""
    x = tf.cast(x, feed.kernel.dtype)
    return x if mask is None else masks.where(mask, x)


def pull_back(linear: Linear, x: tf.Tensor, mask: tf.Tensor | None, d: tf.Tensor) -> tuple[tf.Tensor, Pair]:
    """The gradients of a map's input and weights. The product itself is never run: nothing reads it."""
    sources = nests.flatten([x, linear.kernel, linear.bias])
    with tf.GradientTape() as tape:
        tape.watch(sources)
        flat, rows = _planar(linear, cleaned(x, linear, mask))
        y = flat(rows)
    if d.shape.rank != y.shape.rank:
        d = d[:, None] if d.shape.rank < y.shape.rank else fold(d)
    d_x, *d_weights = tape.gradient(y, sources, d)
    return d_x, nests.pack((linear.kernel, linear.bias), d_weights)


def _narrows(feed: Linear) -> bool:
    return feed.kernel.shape[-2] > feed.kernel.shape[-1]


def project(feed: Linear, x: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """Map a batch-major sequence to a time-major one. Masking and reordering fall to the narrower of them."""
    if _narrows(feed):
        y = unfold(apply(feed, cleaned(fold(x), feed, None)), x)
        return swap(cleaned(y, feed, mask))
    x = swap(cleaned(x, feed, mask))
    return unfold(apply(feed, fold(x)), x)


def project_back(feed: Linear, x: tf.Tensor, mask: tf.Tensor | None, d: tf.Tensor) -> tuple[tf.Tensor, Pair]:
    """The gradients of the input of `project`, time-major like `d`, and of its weights."""
    x, mask, d = (x, mask, swap(d)) if _narrows(feed) else (*nests.each(swap, (x, mask)), d)
    d_x, d_weights = pull_back(feed, fold(x), nests.each(fold, mask), fold(d))
    return swap(unfold(d_x, x)) if _narrows(feed) else unfold(d_x, x), d_weights


def weight_gradients(linear: Linear, x: tf.Tensor, d: tf.Tensor, zero_rows: tf.Tensor | None) -> Pair:
    """The second result of `pull_back`, given how many of the first rows of `x` are zero."""
    d_bias = None if linear.bias is None else tf.raw_ops.BiasAddGrad(out_backprop=d)
    if zero_rows is not None:
        x, d = x[zero_rows:], d[zero_rows:]
    return pull_back(linear, x, None, d)[1][0], d_bias


def flip(kernel: tf.Tensor) -> tf.Tensor:
    """The kernel that takes a gradient back through a map that keeps the frame's size."""
    space = list(range(kernel.shape.rank - 2))
    return tf.transpose(tf.reverse(kernel, space) if space else kernel, [*space, len(space) + 1, len(space)])


def apply_in_loop(linear: Linear, flipped: tf.Tensor, x: tf.Tensor, scope: str) -> tf.Tensor:
    """Apply a map, with a derivative that is another forward map, by a kernel flipped beforehand.

    Inside a loop XLA runs a transposed product slower, and a transposed convolution 30 times slower.
    Both products are made in the name scope `scope`.
    """

    def scoped(linear: Linear, x: tf.Tensor) -> tf.Tensor:
        with tf.name_scope(scope):
            return apply(linear, x)

    def back(d: tf.Tensor) -> tf.Tensor:
        window = flipped.shape[:-2]
        if all(size % 2 for size in window):
            return scoped(Linear(linear.geometry, flipped), d)
        padded = tf.pad(d, [(0, 0), *((size // 2, (size - 1) // 2) for size in window), (0, 0)])
        return scoped(Linear(dataclasses.replace(linear.geometry, padding="valid"), flipped), padded)

    return tf.custom_gradient(lambda x: (scoped(linear, x), back))(x)
