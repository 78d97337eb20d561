"""Two operations that ONNX has as single operators, which tf2onnx would not find."""

import tensorflow as tf

from keras_gated.common.onnx_ops import is_for_onnx, onnx_op

EPSILON = 1e-5


def instance_norm(x: tf.Tensor) -> tf.Tensor:
    """Normalize each channel of each image, with no scale or offset. Channels are last."""
    if is_for_onnx():
        planes, ones = tf.transpose(x, [0, 3, 1, 2]), tf.ones(x.shape[-1])
        inputs, outputs = [planes, ones, 0 * ones], [tf.TensorSpec(planes.shape)]
        return tf.transpose(
            onnx_op("InstanceNormalization", inputs, outputs, epsilon=EPSILON)[0], [0, 2, 3, 1]
        )

    def mean(values: tf.Tensor) -> tf.Tensor:
        # One axis at a time: a running float32 sum over a whole large frame loses digits.
        return tf.reduce_mean(tf.reduce_mean(values, 1, keepdims=True), 2, keepdims=True)

    wide = tf.cast(x, tf.float32)
    centred = wide - mean(wide)
    return tf.cast(centred * tf.math.rsqrt(mean(centred * centred) + EPSILON), x.dtype)


def take_along_rows(table: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
    """`table[b, i, columns[b, i, j]]`."""
    if is_for_onnx():
        return onnx_op("GatherElements", [table, columns], [tf.TensorSpec(columns.shape)], axis=2)[0]
    return tf.gather(table, columns, batch_dims=2)
