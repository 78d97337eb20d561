"""What people put around a recurrent layer. Each piece is a function of a symbolic tensor."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

import keras_gated as kg
from tests.analysis import parts

WORDS = ["one", "two", "three", "four", "five", "six", "seven"]


def function(body, shape=lambda shape: shape):
    """A piece that runs TensorFlow or `keras.ops` inside a layer."""
    return lambda x: layers.Lambda(body, output_shape=shape(x.shape[1:]))(x)


def weighted_sum(x):
    return ops.sum(x * layers.Softmax(axis=1)(layers.Dense(1)(x)), axis=1)


def weighted_sum_by_activation(x):
    weights = layers.Dense(1, lambda scores: ops.softmax(scores, axis=1))(layers.Dense(3, "tanh")(x))
    return layers.GlobalAveragePooling1D()(layers.Multiply()([x, weights]))


def by_lengths(x):
    """A mask as wide as the longest row."""
    lengths = tf.reduce_sum(tf.ones_like(x[..., 0], tf.int32), 1)
    return x * tf.sequence_mask(lengths, dtype=x.dtype)[..., None]


def scanned(x, reverse):
    steps = tf.transpose(x, [1, 0, 2])
    return tf.transpose(
        tf.scan(lambda a, b: 0.5 * a + b, steps, tf.zeros_like(steps[0]), reverse=reverse), [1, 0, 2]
    )


def spectrum(x):
    transform = tf.signal.rfft(x, [4])
    return tf.concat(
        [tf.cos(tf.math.angle(transform)), tf.abs(transform), tf.math.angle(transform)[..., ::2]], -1
    )


def decoded(x):
    sequences, *states = layers.LSTM(3, return_sequences=True, return_state=True)(x)
    decoder = layers.LSTM(3, return_sequences=True)(x, initial_state=states)
    return layers.Concatenate()(
        [
            decoder,
            layers.Dot((2, 1))(
                [layers.Activation("softmax")(layers.Dot(2)([decoder, sequences])), sequences]
            ),
        ]
    )


def activations(x):
    for name in (
        "elu",
        "selu",
        "mish",
        "softplus",
        "hard_silu",
        "leaky_relu",
        "log_sigmoid",
        "celu",
        "softsign",
    ):
        x = layers.Activation(name)(x)
    return layers.PReLU(shared_axes=[1])(layers.ReLU(1.0, 0.1)(x))


def gated(x):
    a, b = ops.split(layers.Dense(6)(x), 2, -1)
    return ops.where(a > 0, ops.sqrt(ops.abs(a) + 1), ops.clip(a, -0.5, 0.5)) * ops.sigmoid(b)


def arithmetic(x):
    first, rest = x[..., :1], ops.flip(x, -1)
    return ops.stack(
        [ops.erf(first[..., 0]), ops.norm(rest, axis=-1), ops.logsumexp(rest, -1), ops.std(rest, -1)], -1
    )


STREAMING = parts.STREAMING | {
    "stock lstm": lambda x: layers.LSTM(3, return_sequences=True)(x),
    "stock gru": lambda x: layers.GRU(4, return_sequences=True, reset_after=False)(x),
    "stock simple": lambda x: layers.SimpleRNN(3, return_sequences=True)(x),
    "stock cells": lambda x: layers.RNN([layers.GRUCell(3), layers.LSTMCell(2)], return_sequences=True)(x),
    "activations": activations,
    "gated": gated,
    "arithmetic": arithmetic,
    "dropouts": lambda x: layers.SpatialDropout1D(0.2)(layers.GaussianNoise(0.1)(layers.Dropout(0.5)(x))),
    "scalings": lambda x: layers.Normalization(mean=0.5, variance=2.0)(layers.Rescaling(0.5, 0.1)(x)),
    "more norms": lambda x: layers.UnitNormalization()(layers.RMSNormalization()(layers.Dense(4)(x))),
    "einsum": lambda x: layers.EinsumDense("abc,cd->abd", (None, 3), bias_axes="d")(x),
    "merges": lambda x: layers.Average()([layers.Maximum()([x, -x]), layers.Subtract()([x, ops.tanh(x)])]),
    "spectrum": function(spectrum, lambda shape: (shape[0], 8)),
    "logarithm": lambda x: ops.log1p(ops.square(x)),
}
SEQUENCES = (
    parts.SEQUENCES
    | STREAMING
    | {
        "stock both ways": lambda x: layers.Bidirectional(layers.LSTM(2, return_sequences=True), "sum")(x),
        "decoder": decoded,
        "repeated": lambda x: x + ops.expand_dims(layers.GRU(x.shape[-1])(x), 1),
        "scaled by mean": lambda x: x / ops.mean(ops.abs(x), (1, 2), keepdims=True),
        "lengths mask": function(by_lengths),
        "scan": function(lambda x: scanned(x, False)),
        "reverse scan": function(lambda x: scanned(x, True)),
        "first 40": lambda x: x[:, :40],
        "last 30": lambda x: x[:, -30:],
        "differences": lambda x: x[:, 1:] - x[:, :-1],
        "sorted": lambda x: ops.sort(x, axis=1),
        "rolled": lambda x: x + ops.roll(x, 1, 1),
        "group norm": lambda x: layers.GroupNormalization(2)(layers.Dense(4)(x)),
        "grouped queries": lambda x: layers.GroupQueryAttention(2, 2, 1)(x, x),
        "squeeze and excite": lambda x: (
            x * layers.Dense(x.shape[-1], "sigmoid")(layers.GlobalAveragePooling1D(keepdims=True)(x))
        ),
    }
)
STREAMING_ENDS = {
    "steps": lambda x: x,
    "last state": parts.SUMMARIES["last state"],
    "stock last": lambda x: layers.Dense(2, "softmax")(layers.LSTM(3)(x)),
    "two outputs": lambda x: [layers.Dense(1, "sigmoid")(x), layers.GRU(2)(x)],
}
ENDS = (
    parts.SUMMARIES
    | STREAMING_ENDS
    | {
        "weighted sum": weighted_sum,
        "weighted mean": weighted_sum_by_activation,
        "dot softmax": lambda x: layers.Dot(1)(
            [layers.Activation("softmax")(layers.Flatten()(layers.Dense(1)(x))), x]
        ),
        "moments": lambda x: ops.concatenate([ops.std(x, 1), ops.sum(x, 1), ops.median(x, 1)], -1),
        "top": function(lambda x: tf.math.top_k(x[..., 0], 1).values, lambda _: (1,)),
        "horizon": lambda x: layers.TimeDistributed(layers.Dense(2))(
            layers.GRU(3, return_sequences=True)(layers.RepeatVector(4)(kg.GRU(3)(x)))
        ),
    }
)
FIXED_ENDS = {"flat": lambda x: layers.Dense(2)(layers.Flatten()(x))}


def front(kind, steps):
    """An input and the (batch, steps, features) that it gives."""
    if kind == "text":
        x = keras.Input((), dtype="string")
        return x, layers.Embedding(len(WORDS) + 2, 3)(layers.TextVectorization(vocabulary=WORDS[1:])(x))
    if kind in ("tokens", "masked tokens"):
        x = keras.Input((steps,), dtype="int32")
        return x, layers.Embedding(len(WORDS), 3, mask_zero=kind != "tokens")(x)
    x = keras.Input((steps, 3))
    return x, layers.Masking()(x) if kind == "masking" else x


def record(kind, random, steps):
    if kind == "text":
        return np.array(" ".join(random.choice(WORDS, steps)), object)
    valid = np.arange(steps) % 11 != random.integers(11)
    if kind in ("tokens", "masked tokens"):
        return (random.integers(1, len(WORDS), steps) * valid).astype("int32")
    values = random.normal(size=(steps, 3)).astype("float32")
    return values * valid[:, None] if kind == "masking" else values
