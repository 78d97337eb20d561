"""Pieces of models, each a function of a symbolic (batch, steps, features), and the checks of a whole one."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

import keras_gated as kg
import serving
from tests.registry import alone, assert_close, plain_loop, randomized


class ByHand(keras.Layer):
    """Attention pooling as tutorials write it."""

    def build(self, shape):
        self.w, self.v = self.add_weight(shape=(shape[-1], 3)), self.add_weight(shape=(3,))

    def call(self, x):
        scores = ops.exp(tf.tensordot(ops.tanh(ops.dot(x, self.w)), self.v, 1))
        return ops.sum(x * (scores / ops.sum(scores, axis=1, keepdims=True))[..., None], axis=1)


class Positions(keras.Layer):
    def build(self, shape):
        self.table, self.embed = self.add_weight(shape=(999, shape[-1])), layers.Embedding(999, shape[-1])
        self.embed.build()

    def call(self, x):
        steps = ops.shape(x)[1]
        return x + self.table[:steps] + self.embed(ops.arange(steps))


class Middle(keras.Layer):
    """The step in the middle, from the lengths."""

    def call(self, x, lengths=None):
        return (
            x[:, ops.shape(x)[1] // 2]
            if lengths is None
            else ops.sum(x * ops.one_hot(lengths // 2, ops.shape(x)[1])[..., None], 1)
        )

    def compute_output_shape(self, shape):
        return shape[0], shape[2]


def on_frames(*parts):
    def apply(x):
        x = layers.Reshape((-1, x.shape[-1], 1))(x)
        for part in parts:
            x = part(x)
        return layers.Dense(3)(layers.Reshape((-1, x.shape[2] * x.shape[3]))(x))

    return apply


def flattened_scores(x):
    scores = layers.Activation("softmax")(layers.Reshape((-1,))(layers.Dense(1, "tanh")(x)))
    weights = layers.Permute((2, 1))(layers.RepeatVector(x.shape[-1])(scores))
    return layers.Lambda(lambda z: tf.reduce_sum(z, 1), output_shape=x.shape[2:])(
        layers.Multiply()([x, weights])
    )


# These can also stream.
STREAMING = {
    "gru": lambda x: kg.GRU(4, return_sequences=True)(x),
    "lstm": lambda x: kg.LSTM(3, return_sequences=True, learn_initial_state=True, layer_norm=True)(x),
    "swish": lambda x: layers.Dense(4, "swish")(x),
    "norms": lambda x: layers.BatchNormalization()(layers.LayerNormalization()(layers.Dense(4, "gelu")(x))),
    "causal": lambda x: layers.Conv1D(3, 3, padding="causal", dilation_rate=2)(x),
    "causal stride": lambda x: layers.Conv1D(3, 4, 2, "causal", activation="tanh")(x),
    "valid": lambda x: layers.Conv1D(3, 3)(x),
    "valid stride": lambda x: layers.SeparableConv1D(3, 2, 3)(x),
    "same": lambda x: layers.DepthwiseConv1D(4, padding="same")(x),
    "residual": lambda x: x + layers.Conv1D(x.shape[-1], 5, padding="same")(x),
    "two branches": lambda x: layers.Concatenate()(
        [layers.Conv1D(2, 3, 2, "causal")(x), layers.MaxPooling1D(2, padding="same")(x)]
    ),
    "max": lambda x: layers.MaxPooling1D(3, 2)(x),
    "max, same": lambda x: layers.MaxPooling1D(3, 1, "same")(x),
    "average, same": lambda x: layers.AveragePooling1D(2, padding="same")(x),
    "wide average": lambda x: layers.AveragePooling1D(4, 1, "same")(x),
    "upsampling": lambda x: layers.UpSampling1D(2)(x),
    "zeros": lambda x: layers.ZeroPadding1D((2, 1))(x),
    "cropping": lambda x: layers.Cropping1D((1, 2))(layers.ZeroPadding1D((0, 3))(x)),
    "frames": on_frames(
        lambda x: layers.Conv2D(2, (5, 2), (1, 2), "same")(x), lambda x: layers.MaxPooling2D((2, 1))(x)
    ),
    "each step": lambda x: layers.TimeDistributed(
        keras.Sequential([layers.Dense(3), layers.LayerNormalization()])
    )(x),
    "nested": lambda x: keras.Sequential([layers.Dense(3), layers.AveragePooling1D(2)])(x),
}
SEQUENCES = STREAMING | {
    "both ways": lambda x: kg.Bidirectional(kg.GRU(2, return_sequences=True))(x),
    "backwards": lambda x: kg.SimpleRNN(3, return_sequences=True, go_backwards=True)(x),
    "same stride": lambda x: layers.Conv1D(3, 5, 3, "same")(x),
    "max, same stride": lambda x: layers.MaxPooling1D(3, 2, "same")(x),
    "strided frames": on_frames(
        lambda x: layers.Conv2D(2, 3, 2, "same")(x), lambda x: layers.AveragePooling2D(3, 2, "same")(x)
    ),
    "transposed": lambda x: layers.Conv1DTranspose(3, 3, 2, "same", activation="tanh")(
        layers.Conv1DTranspose(3, 3)(x)
    ),
    "attention": lambda x: layers.Attention(use_scale=True)([x, x], use_causal_mask=True),
    "additive": lambda x: layers.AdditiveAttention()([x, layers.MaxPooling1D(2, padding="same")(x)]),
    "heads": lambda x: x + layers.MultiHeadAttention(2, 3)(x, x),
    "causal heads": lambda x: layers.MultiHeadAttention(2, 3)(
        x, x, use_causal_mask=True, return_attention_scores=True
    )[0],
    "softmax": lambda x: x * layers.Dense(1, lambda t: ops.softmax(t, axis=1))(x),
    "centred": lambda x: (x - ops.mean(x, 1, keepdims=True)) / ops.sqrt(ops.var(x, 1, keepdims=True) + 1),
    "slices": lambda x: ops.pad(x[:, ::-1], [(0, 0), (0, 2), (0, 0)])[:, 1:-1:2],
    "running sum": lambda x: ops.tanh(ops.cumsum(x, 1)),
    "positions": lambda x: Positions()(x),
}
SUMMARIES = {
    "last state": lambda x: kg.GRU(3)(x),
    "last step": lambda x: x[:, -1],
    "ends": lambda x: x[:, 0] + x[:, -1:][:, 0],
    "pooling": lambda x: layers.GlobalAveragePooling1D()(x) + layers.GlobalMaxPooling1D()(x) + ops.min(x, 1),
    "attention pooling": lambda x: kg.AttentionPooling(2)(x),
    "by hand": lambda x: ByHand()(x),
    "flattened scores": flattened_scores,
    "dot": lambda x: layers.Flatten()(layers.Dot(1)([layers.Softmax(1)(layers.Dense(1)(x)), x])),
    "given lengths": lambda x: Middle()(x),
}


def model_of(*names):
    x = given = keras.Input((None, 3))
    for name in names:
        x = (SEQUENCES | SUMMARIES)[name](x)
    return randomized(keras.Model(given, x))


def check_trainer(model, records):
    """One step on the padded batch is that on the mean of all the values of each record alone."""
    expected = alone(model, records)
    trainer = kg.Trainer(model, keras.optimizers.SGD(1.0), "mse")
    assert_close(trainer.predict(records), expected, 1e-4)
    if any(isinstance(layer, layers.BatchNormalization) for layer in model.layers) or not model.weights:
        return
    with plain_loop(), tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.concat([tf.reshape(model(x[None]) - 1, [-1]) for x in records], 0) ** 2)
    gradients = map(tf.convert_to_tensor, tape.gradient(loss, model.trainable_weights))
    after = [w - g for w, g in zip(model.trainable_weights, gradients, strict=True)]
    history = trainer.fit(records, [np.ones_like(y) for y in expected], verbose=0)
    assert history.params["steps"] == 1
    assert_close([history.history["loss"][0], model.trainable_weights], [loss, after], 3e-4)


def check_export(model, records, path, streaming=False):
    expected, report = alone(model, records), kg.export_onnx(model, path, streaming=streaming)
    assert (report.signature.batching, report.signature.reason) == ("padded", "")
    predictor = serving.Predictor(path)
    assert_close(predictor.predict(records), expected, 1e-4)
    if not streaming:
        return
    # Every stream is cut at other places, so that those of a batch are out of step.
    random, streams = np.random.default_rng(0), [predictor.stream() for _ in records]
    cut = [np.split(x, np.sort(random.choice(len(x) - 1, 5, replace=False)) + 1) for x in records]
    pushed = [predictor.push(streams, list(chunks)) for chunks in zip(*cut, strict=True)]
    for stream, wanted, *parts in zip(streams, expected, *pushed, strict=True):
        parts.append(stream.flush())
        if predictor.signature.outputs[0].time_axis is None:
            assert_close(parts[-2] if parts[-1] is None else parts[-1], wanted, 1e-4)
        else:
            assert_close(np.concatenate(parts), wanted, 1e-4)
