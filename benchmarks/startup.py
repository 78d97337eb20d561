"""What a new process pays once, and the commands beside the Keras scripts that they replace."""

import importlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.fresh import in_new_process, megabytes
from benchmarks.measure import clocked, interleave, print_table

CASES = (2, 8, 13)  # an LSTM, a GRU and a ConvLSTM2D
SCRIPT = (
    "import sys, keras, numpy;"
    "model = keras.saving.load_model(sys.argv[1], compile=False);"
    "numpy.save(sys.argv[3], model.predict(numpy.load(sys.argv[2]), verbose=0))"
)


def firsts(seed: int, index: int, ours: bool, folder: Path) -> dict[str, float]:
    """Do each thing once, in this order, and leave the model and a batch in `folder`."""
    costs = {}

    def once(name: str, work) -> None:
        start = time.perf_counter()
        work()
        costs[f"{name}, s"] = time.perf_counter() - start

    once("Import", lambda: importlib.import_module("keras_gated" if ours else "keras"))
    import keras_gated as kg
    from benchmarks.sweep import cases, interfaces

    case = cases.draw(seed, index)
    model = case.model(ours)
    runs = interfaces.in_keras(case, model)
    once("First `fit`", runs["fit"])
    once("First `predict`", runs["predict"])
    once("First eager call", runs["eager call"])
    costs["Peak memory so far, MB"] = megabytes("VmHWM")
    if ours:
        once("SavedModel export", lambda: kg.export_saved_model(model, folder / "ours"))
        once("ONNX export", lambda: kg.export_onnx(model, folder / "ours.onnx"))
    else:
        once("SavedModel export", lambda: model.export(folder / "stock", verbose=False))
        once("ONNX export", lambda: model.export(folder / "stock.onnx", format="onnx", verbose=False))
        model.save(folder / "stock.keras")
        np.save(folder / "x.npy", np.concatenate([case.batch()] * case.batches))
    return costs


def commands(folder: Path) -> dict[str, float]:
    import pyarrow.parquet as pq

    lines = {
        "ours": ["-m", "serving", "predict", "ours.onnx", "x.npy", "-o", "y.parquet", "--quiet"],
        "stock": ["-c", SCRIPT, "stock.keras", "x.npy", "y.npy"],
    }
    samplers = {
        side: clocked(lambda line=line: subprocess.run([sys.executable, *line], cwd=folder, check=True))
        for side, line in lines.items()
    }
    times = interleave(samplers, rounds=1, warm_up=False)
    written = pq.read_table(folder / "y.parquet").column(1).to_pylist()
    np.testing.assert_allclose(written, np.load(folder / "y.npy"), atol=1e-4)
    return times


def main(seed: int = 0) -> None:
    from benchmarks.sweep import cases

    columns = {}
    for index in CASES:
        with tempfile.TemporaryDirectory() as folder:
            ours, stock = (in_new_process(firsts, seed, index, side, Path(folder)) for side in (True, False))
            for costs, seconds in zip((ours, stock), commands(Path(folder)).values(), strict=True):
                costs["`gated-serving predict`; a Keras script, s"] = seconds
        digits = {name: 0 if "MB" in name else 1 for name in ours}
        columns[str(cases.draw(seed, index))] = [
            f"{ours[k]:.{n}f} / {stock[k]:.{n}f}" for k, n in digits.items()
        ]
    print_table("Ours / stock Keras", ["", *columns], list(zip(ours, *columns.values(), strict=True)))
