"""A layer-norm LSTM and users' cells, beside the same cells written for `keras.layers.RNN`."""

import keras
import tensorflow as tf
from keras import ops

import keras_gated as kg
from benchmarks.dense import SHAPES
from benchmarks.manual_cells import SLSTM, MinGRU
from benchmarks.measure import print_table
from benchmarks.steps import race
from tests.registry import MinimalGatedUnit


class Plain(keras.Layer):
    """An ordinary Keras cell with a copy of the weights of one of ours."""

    def __init__(self, like: kg.Cell) -> None:
        super().__init__()
        self.state_size, self.units = like.state_widths, like.units
        self.w = [self.add_weight(shape=w.shape, name=w.name, trainable=w.trainable) for w in like.weights]
        for weight, source in zip(self.w, like.weights, strict=True):
            weight.assign(source)


class PlainUnit(Plain):
    def call(self, x, states):
        (h,), (kernel, recurrent, bias) = states, self.w
        x_f, x_n = ops.split(x @ kernel + bias, 2, -1)
        f = ops.sigmoid(x_f + h @ recurrent[:, : self.units])
        h = (1 - f) * h + f * ops.tanh(x_n + (f * h) @ recurrent[:, self.units :])
        return h, [h]


class PlainNormedLSTM(Plain):
    def call(self, x, states):
        def norm(values, gain):
            mean, variance = ops.moments(values, [-1], keepdims=True)
            return (values - mean) * ops.rsqrt(variance + 1e-5) * gain

        (h, c), (kernel, recurrent, bias, x_gain, h_gain, c_gain, c_offset) = states, self.w
        i, f, g, o = ops.split(norm(x @ kernel, x_gain) + norm(h @ recurrent, h_gain) + bias, 4, -1)
        c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
        h = ops.sigmoid(o) * ops.tanh(norm(c, c_gain) + c_offset)
        return h, [h, c]


class PlainMinGRU(Plain):
    def call(self, x, states):
        (h,), (kernel, _, bias) = states, self.w
        z, n = ops.split(x @ kernel + bias, 2, -1)
        z = ops.sigmoid(z)
        h = (1 - z) * h + z * n
        return h, [h]


class PlainSLSTM(Plain):
    def call(self, x, states):
        (h, c, n, m), (kernel, recurrent, bias) = states, self.w
        z, i, f, o = ops.split(x @ kernel + h @ recurrent + bias, 4, -1)
        f = ops.log_sigmoid(f) + m
        m = ops.maximum(f, i)
        i, f = ops.exp(i - m), ops.exp(f - m)
        c, n = f * c + i * ops.tanh(z), f * n + i
        h = ops.sigmoid(o) * c / n
        return h, [h, c, n, m]


def main() -> None:
    kinds = {
        "Layer-norm LSTM": (lambda units: kg.LSTMCell(units, layer_norm=True), PlainNormedLSTM),
        "Minimal gated unit": (MinimalGatedUnit, PlainUnit),
        "minGRU": (MinGRU, PlainMinGRU),
        "sLSTM": (SLSTM, PlainSLSTM),
    }
    rows = []
    for name, (make, plain) in kinds.items():
        for *shape, units in SHAPES[:4]:
            x, ours = tf.random.normal(shape, seed=0), kg.RNN(make(units), return_sequences=True)
            ours.build(x.shape)
            # At full size, a new layer-norm LSTM is chaotic, and no two roundings of its gradient agree.
            for weight in ours.weights:
                weight.assign(0.2 * weight if weight.name == "recurrent_gain" else weight)
            t = race(ours, keras.layers.RNN(plain(ours.cell), return_sequences=True), x, rounds=3)
            times = [f"{t[who] * 1e3:.1f}" for who in ("ours", "graph", "xla")]
            rows.append([name, (*shape, units), *times, f"{t['stock'] / t['ours']:.2f}x"])
    print_table(
        "Other cells' training step, ms",
        ["Cell", "Batch, steps, in, units", "Ours", "Keras", "Keras, XLA", "Ratio"],
        rows,
    )
