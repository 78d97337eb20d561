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
from benchmarks.steps import Torch, race

# Batch, steps, side, channels, filters. Kernels are 3 x 3.
SHAPES = [(8, 10, 16, 8, 16), (8, 10, 32, 1, 32), (4, 8, 32, 16, 64), (2, 8, 64, 3, 16), (2, 4, 64, 16, 64)]
COLUMN = "Batch, steps, side, in, filters"


def share_of_peak(shape: tuple[int, ...], gates: int, seconds: float) -> str:
    batch, steps, side, channels, filters = shape
    work = 2 * batch * steps * side**2 * 9 * gates * filters * (2 * channels + 3 * filters)
    return f"{work / seconds / peak_flops():.0%}"


def lstm() -> None:
    rows, ratios = [], []
    for shape in SHAPES:
        batch, steps, side, channels, filters = shape
        x = tf.random.normal((batch, steps, side, side, channels), seed=0)
        ours, stock = (
            m.ConvLSTM2D(filters, 3, padding="same", return_sequences=True) for m in (kg, keras.layers)
        )
        ours.build(x.shape), stock.build(tuple(x.shape))
        stock.set_weights(ours.get_weights())
        t = race(ours, stock, x, rounds=3)
        ratios.append(t["stock"] / t["ours"])
        times = [f"{t[who] * 1e3:.0f}" for who in ("ours", "stock")]
        rows.append([shape, *times, f"{ratios[-1]:.2f}x", share_of_peak(shape, 4, t["ours"])])
    rows.append(["Geometric mean", "", "", f"**{geometric_mean(ratios):.2f}x**", ""])
    print_table("ConvLSTM2D training step, ms", [COLUMN, "Ours", "Keras", "Ratio", "Of peak"], rows)


class PlainConvGRUCell(keras.Layer):
    """The usual cell: three convolutions over the state and the input together."""

    def __init__(self, state: dict[str, np.ndarray], side: int) -> None:
        super().__init__()
        self.state_size, self.side = len(state["z.bias"]), side
        self.convolutions = [keras.layers.Conv2D(self.state_size, 3, padding="same") for _ in "zrn"]
        for name, convolution in zip("zrn", self.convolutions, strict=True):
            kernel = state[f"{name}.weight"].transpose(2, 3, 1, 0)
            convolution.build((None, side, side, kernel.shape[2]))
            convolution.set_weights([kernel, state[f"{name}.bias"]])

    def get_initial_state(self, batch_size):
        return [ops.zeros((batch_size, self.side, self.side, self.state_size))]

    def call(self, x, states):
        (h,), (to_z, to_r, to_n) = states, self.convolutions
        both = ops.concatenate([h, x], -1)
        z, r = ops.sigmoid(to_z(both)), ops.sigmoid(to_r(both))
        h = z * h + (1 - z) * ops.tanh(to_n(ops.concatenate([r * h, x], -1)))
        return h, [h]


def gru() -> None:
    rows, ratios = [], []
    with Torch() as torch:
        for shape in SHAPES:
            batch, steps, side, channels, filters = shape
            x, state = torch.prepare("ConvGRU", (batch, steps, side, side, channels), filters)
            kernel, bias = (
                np.concatenate([state[f"{gate}.{part}"] for gate in "zrn"]) for part in ("weight", "bias")
            )
            ours = kg.ConvGRU2D(filters, 3, padding="same", return_sequences=True)
            ours.build(x.shape)
            recurrent, kernel = np.split(kernel.transpose(2, 3, 1, 0), [filters], axis=2)
            kg.load_arrays(ours, kernel, recurrent, bias, gate_order="zrn")
            t = race(
                ours,
                keras.layers.RNN(PlainConvGRUCell(state, side), return_sequences=True),
                x,
                torch,
                rounds=3,
            )
            ratios.append((t["stock"] / t["ours"], t["torch"] / t["ours"]))
            times = [f"{t[who] * 1e3:.0f}" for who in ("ours", "stock", "torch")]
            rows.append(
                [shape, *times, *(f"{r:.2f}x" for r in ratios[-1]), share_of_peak(shape, 3, t["ours"])]
            )
    rows.append(
        [
            "Geometric mean",
            "",
            "",
            "",
            *(f"**{geometric_mean(c):.2f}x**" for c in zip(*ratios, strict=True)),
            "",
        ]
    )
    print_table(
        "ConvGRU2D training step, ms",
        [COLUMN, "Ours", "Keras loop", "PyTorch", "To Keras", "To PyTorch", "Of peak"],
        rows,
    )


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
