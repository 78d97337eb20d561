"""A training step of the dense layers beside stock Keras and PyTorch."""

from statistics import geometric_mean

import keras

import keras_gated as kg
from benchmarks.measure import peak_flops, print_table
from benchmarks.steps import Torch, race

SHAPES = [(1, 200, 16, 32), (32, 100, 32, 64), (32, 100, 64, 128), (64, 100, 128, 256), (20, 35, 650, 650)]
OTHER_SHAPES = [(4, 50, 8, 24), (16, 300, 40, 96), (50, 23, 100, 200), (128, 40, 20, 48), (8, 80, 300, 400)]


def main(names=("LSTM", "GRU", "SimpleRNN"), shapes=SHAPES) -> None:
    with Torch() as torch:
        for name in names:
            rows, ratios = [], []
            for *shape, units in shapes:
                x, state = torch.prepare(name.removeprefix("Simple"), shape, units)
                ours, stock = (
                    getattr(module, name)(units, return_sequences=True) for module in (kg, keras.layers)
                )
                ours.build(x.shape), stock.build(x.shape)
                kg.load_torch_weights(ours, state)
                stock.set_weights(ours.get_weights())
                t = race(ours, stock, x, torch)
                batch, steps, features = shape
                work = 2 * batch * steps * len(ours.cell.gates) * units * (2 * features + 3 * units)
                ratios.append((t["stock"] / t["ours"], t["torch"] / t["ours"]))
                times = [f"{t[who] * 1e3:.1f}" for who in ("ours", "graph", "xla", "torch")]
                share = f"{work / t['ours'] / peak_flops():.0%}"
                rows.append([(*shape, units), *times, *(f"{r:.2f}x" for r in ratios[-1]), share])
            means = [f"**{geometric_mean(column):.2f}x**" for column in zip(*ratios, strict=True)]
            header = [
                "Batch, steps, in, units",
                "Ours",
                "Keras",
                "Keras, XLA",
                "PyTorch",
                "To Keras",
                "To PyTorch",
                "Of peak",
            ]
            print_table(
                f"{name} training step, ms", header, [*rows, ["Geometric mean", "", "", "", "", *means, ""]]
            )


def other_shapes(names=("LSTM", "GRU", "SimpleRNN")) -> None:
    """Shapes that the loop was not tuned on."""
    main(names, OTHER_SHAPES)
