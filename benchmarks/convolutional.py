"""The convolutional layers: a training step, and inference through `Predictor`."""

import tempfile
from pathlib import Path
from statistics import geometric_mean

import keras
import numpy as np
import tensorflow as tf
from keras import ops

import keras_gated as kg
import serving
from benchmarks.measure import clocked, interleave, peak_flops, print_table
from benchmarks.steps import Peer, race

# Batch, steps, side, channels, filters. Kernels are 3 x 3.
SHAPES = [
    (4, 12, 24, 2, 8),
    (8, 10, 16, 8, 16),
    (8, 10, 32, 1, 32),
    (4, 8, 32, 16, 64),
    (2, 8, 64, 3, 16),
    (2, 4, 64, 16, 64),
]
COLUMN = "Batch, steps, side, in, filters"


def share_of_peak(shape: tuple[int, ...], gates: int, seconds: float) -> str:
    batch, steps, side, channels, filters = shape
    work = 2 * batch * steps * side**2 * 9 * gates * filters * (2 * channels + 3 * filters)
    return f"{work / seconds / peak_flops():.0%}"


def lstm(shapes=SHAPES) -> None:
    def stock(ours: keras.Layer, shape: tuple[int, ...]) -> keras.Layer:
        layer = keras.layers.ConvLSTM2D(ours.filters, 3, padding="same", return_sequences=True)
        layer.build(shape)
        layer.set_weights(ours.get_weights())
        return layer

    compare(kg.ConvLSTM2D, stock, shapes)


def gru(shapes=SHAPES) -> None:
    def stock(ours: keras.Layer, shape: tuple[int, ...]) -> keras.Layer:
        return keras.layers.RNN(PlainConvGRUCell(*ours.get_weights(), shape[2]), return_sequences=True)

    compare(kg.ConvGRU2D, stock, shapes)


def compare(kind: type, make_stock, shapes) -> None:
    rows, ratios = [], []
    with Peer("torch") as torch:
        for shape in shapes:
            batch, steps, side, channels, filters = shape
            x = tf.random.normal((batch, steps, side, side, channels), seed=0)
            ours = kind(filters, 3, padding="same", return_sequences=True)
            ours.build(x.shape)
            t, full = (
                race(ours, make_stock(ours, tuple(x.shape)), x, [torch], to_input, 3)
                for to_input in (False, True)
            )
            ratios.append([own[peer] / own["ours"] for own in (t, full) for peer in ("stock", "torch")])
            times = [f"{t[who] * 1e3:.1f}" for who in ("ours", "stock", "torch")]
            rows.append(
                [
                    shape,
                    *times,
                    share_of_peak(shape, len(ours.cell.gates), t["ours"]),
                    *(f"{r:.2f}x" for r in ratios[-1]),
                ]
            )
    rows.append(
        ["Geometric mean", *[""] * 4, *(f"**{geometric_mean(c):.2f}x**" for c in zip(*ratios, strict=True))]
    )
    header = [
        COLUMN,
        "Ours",
        "Keras",
        "PyTorch",
        "Of peak",
        "To Keras",
        "To PyTorch",
        "With the input's gradient: to Keras",
        "To PyTorch",
    ]
    print_table(f"{kind.__name__} training step, ms", header, rows)


class PlainConvGRUCell(keras.Layer):
    """The usual cell: one convolution of the input and the state for both gates, one for the candidate."""

    def __init__(self, kernel: np.ndarray, recurrent: np.ndarray, bias: np.ndarray, side: int) -> None:
        super().__init__()
        self.state_size, self.side = recurrent.shape[-2], side
        parts = (
            np.split(w, [2 * self.state_size], -1) for w in (np.concatenate([kernel, recurrent], 2), bias)
        )
        self.convolutions = [keras.layers.Conv2D(n * self.state_size, 3, padding="same") for n in (2, 1)]
        for convolution, weight, own in zip(self.convolutions, *parts, strict=True):
            convolution.build((None, side, side, weight.shape[2]))
            convolution.set_weights([weight, own])

    def get_initial_state(self, batch_size):
        return [ops.zeros((batch_size, self.side, self.side, self.state_size))]

    def call(self, x, states):
        (h,), (to_gates, to_candidate) = states, self.convolutions
        z, r = ops.split(ops.sigmoid(to_gates(ops.concatenate([x, h], -1))), 2, -1)
        h = z * h + (1 - z) * ops.tanh(to_candidate(ops.concatenate([x, r * h], -1)))
        return h, [h]


def served() -> None:
    import onnxruntime

    rows = []
    for shape in SHAPES:
        batch, steps, side, channels, filters = shape
        layer = keras.layers.ConvLSTM2D(filters, 3, padding="same", return_sequences=True)
        model = keras.Sequential([keras.Input((None, side, side, channels)), layer])
        clips = np.random.default_rng(0).normal(size=(batch, steps, side, side, channels)).astype(np.float32)
        expected = model(clips)
        with tempfile.TemporaryDirectory() as folder:
            model.export(Path(folder, "keras.onnx"), format="onnx", verbose=False)
            session = onnxruntime.InferenceSession(Path(folder, "keras.onnx"))
            predictor = serving.Predictor(kg.export_onnx(model, Path(folder, "ours.onnx")).path)
        feed = {session.get_inputs()[0].name: clips}
        runs = {
            "ours": lambda p=predictor, x=clips: p.predict(x),
            "keras": lambda s=session, f=feed: s.run(None, f)[0],
        }
        for run in runs.values():
            np.testing.assert_allclose(run(), expected, atol=1e-4)
        t = interleave({name: clocked(run) for name, run in runs.items()}, rounds=3)
        rows.append(
            [shape, f"{t['ours'] * 1e3:.1f}", f"{t['keras'] * 1e3:.1f}", f"{t['keras'] / t['ours']:.2f}x"]
        )
    print_table("ConvLSTM2D served, ms", [COLUMN, "Predictor", "Keras's ONNX export", "Ratio"], rows)
