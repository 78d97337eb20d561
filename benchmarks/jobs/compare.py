"""The tables of the three jobs."""

import json
import subprocess
import tempfile
from copy import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import keras_gated as kg
from benchmarks.fresh import in_new_process
from benchmarks.jobs import in_keras, tasks
from benchmarks.measure import ROOT, clocked, interleave, peer_python, print_table
from serving import Predictor


def training(names=tuple(tasks.EPOCHS)) -> None:
    rows = []
    for task in names:
        found = [in_new_process(in_keras.train, task, ours) for ours in (True, False)]
        found.append(
            json.loads(
                subprocess.check_output(
                    [peer_python("torch"), "-m", "benchmarks.jobs.in_torch", task], cwd=ROOT
                )
            )
        )
        ratios = [f"{seconds / found[0][0]:.2f}x" for seconds, _ in found[1:]]
        rows.append([task, *(f"{seconds:.1f} s, {share:.0%}" for seconds, share in found), *ratios])
    print_table(
        "A whole run, and its accuracy",
        ["Job", "`Trainer`", "Stock `fit`", "PyTorch", "To stock", "To PyTorch"],
        rows,
    )


def serving() -> None:
    """The peer is the same file in batches of equal shapes, which is all that a plain session can do."""
    rows = []
    for task in tasks.EPOCHS:
        records = [x if len(x) > 1 else x[0] for x, _ in tasks.draw(task, 2000)[0]]
        with tempfile.TemporaryDirectory() as folder:
            report = kg.export_onnx(in_keras.build(task, True), Path(folder, "padded.onnx"))
            equal = replace(report.signature, batching="equal")
            onnx.helper.set_model_props(proto := onnx.load(report.path), equal.to_metadata())
            onnx.save(proto, Path(folder, "equal.onnx"))
            runs = {
                name: partial(Predictor(Path(folder, f"{name}.onnx")).predict, records)
                for name in ("padded", "equal")
            }
            np.testing.assert_allclose(*(np.concatenate(run()) for run in runs.values()), atol=1e-4)
            padded, equal = interleave({name: clocked(run) for name, run in runs.items()}, 3).values()
        rows.append([task, f"{padded * 1e3:.0f}", f"{equal * 1e3:.0f}", f"{equal / padded:.2f}x"])
    print_table("2,000 records, ms", ["Job", "Padded batches", "Equal shapes", "Ratio"], rows)
