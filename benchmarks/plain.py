"""The plain loop beside the stock layers: where the kernel cannot run, and on the other backends."""

import os
import subprocess
import sys
from functools import partial

import keras
import numpy as np

import keras_gated as kg
from benchmarks.measure import ROOT, clocked, interleave, peer_python, print_table

CASES = [
    (name, shape) for name in ("LSTM", "GRU", "SimpleRNN") for shape in ((4, 50, 8, 24), (32, 100, 64, 128))
]
CASES.append(("ConvLSTM2D", (4, 8, 16, 16, 4, 16)))


def ratio(name: str, shape: tuple[int, ...], dtype: str = "float32", jit_compile: bool | str = "auto") -> str:
    """Stock's time over ours, for `train_on_batch` and for `predict_on_batch`."""
    x, arguments = np.random.default_rng(0).normal(size=shape[:-1]), (shape[-1], 3)[: 1 + ("Conv" in name)]
    models = {
        side: keras.Sequential(
            [keras.Input(x.shape[1:]), getattr(module, name)(*arguments, return_sequences=True, dtype=dtype)]
        )
        for side, module in (("ours", kg), ("stock", keras.layers))
    }
    models["ours"].set_weights(models["stock"].get_weights())
    for model in models.values():
        model.compile("sgd", "mse", jit_compile=jit_compile)
    x, y = x.astype("float32"), np.zeros_like(models["stock"].predict_on_batch(x.astype("float32")))
    np.testing.assert_allclose(*([m.train_on_batch(x, y) for _ in "12"] for m in models.values()), rtol=1e-3)
    times = [
        interleave({side: clocked(partial(getattr(model, method), *given)) for side, model in models.items()})
        for method, given in (("train_on_batch", (x, y)), ("predict_on_batch", (x,)))
    ]
    return " / ".join(f"{t['stock'] / t['ours']:.2f}x" for t in times)


def on_backend(backend: str) -> list[str]:
    command, environment = [peer_python(backend), "-m", __name__], os.environ | {"KERAS_BACKEND": backend}
    return subprocess.check_output(command, cwd=ROOT, env=environment, text=True).splitlines()


def main() -> None:
    columns = {
        "float64": [ratio(*case, dtype="float64") for case in CASES],
        "`jit_compile`": [ratio(*case, jit_compile=True) for case in CASES],
        "JAX": on_backend("jax"),
        "PyTorch": on_backend("torch"),
    }
    rows = [[*case, *ratios] for case, *ratios in zip(CASES, *columns.values(), strict=True)]
    print_table("Stock's time over ours, training / inference", ["Layer", "Input and width", *columns], rows)


if __name__ == "__main__":
    sys.stdout.writelines(f"{ratio(*case)}\n" for case in CASES)
