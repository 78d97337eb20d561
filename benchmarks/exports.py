"""`python -m benchmarks.exports`: the demo's model with small weights, and which runtimes run which files.

The column for onnxruntime-web needs `npm install --prefix build/web onnxruntime-web`.
"""

import json
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import keras
import numpy as np
import onnxruntime
import openvino
from keras import layers

import keras_gated as kg
import serving
from benchmarks.measure import ROOT, print_table
from keras_gated import demo

FOLDER, WEB = ROOT / "build" / "exports", ROOT / "build" / "web"
IN_NODE = """
const ort = require("onnxruntime-web"), fs = require("fs"), [path, feeds] = JSON.parse(fs.readFileSync(0));
for (const name in feeds) feeds[name] = new ort.Tensor("float32", ...feeds[name]);
ort.InferenceSession.create(fs.readFileSync(path)).then(async (session) => {
  console.log(JSON.stringify(Array.from((await session.run(feeds))[session.outputNames[0]].data)));
});
"""

Feeds = dict[str, np.ndarray]


def small_files() -> None:
    demo.run(FOLDER)
    model, (_, (test, labels)) = kg.load_model(FOLDER / "vowels.keras"), kg.datasets.japanese_vowels()
    rows = []
    for weights in ("float32", "float16", "int8"):
        start = time.perf_counter()
        report = kg.export_onnx(model, FOLDER / "vowels.onnx", weights=weights)
        seconds, scores = time.perf_counter() - start, np.array(serving.Predictor(report.path).predict(test))
        size, accuracy = report.path.stat().st_size, np.mean(scores.argmax(1) == labels)
        rows.append([weights, f"{size:,}", f"{report.max_error:.0e}", f"{accuracy:.1%}", f"{seconds:.1f}"])
    print_table("The demo's model", ["Weights", "Bytes", "Reported error", "Accuracy", "Export, s"], rows)


def _files() -> Iterator[tuple[str, Path, Feeds]]:
    """Each kind of file, in one or more forms, with inputs."""
    rng, mask, both = np.random.default_rng(0), layers.Masking, kg.Bidirectional
    steps, frames, every = (4, 7, 3), (2, 7, 6, 5, 2), {"return_sequences": True}
    for kind, shape, stack, options in [
        (
            "LSTM, GRU and SimpleRNN, stacked or bidirectional",
            steps,
            [both(kg.LSTM(5, **every)), kg.GRU(4)],
            {},
        ),
        ("LSTM, GRU and SimpleRNN, stacked or bidirectional", steps, [kg.SimpleRNN(4)], {}),
        ("With a mask", steps, [mask(), both(kg.LSTM(5, **every)), both(kg.GRU(4))], {}),
        ("With a mask", steps, [mask(), kg.LSTM(5)], {}),
        ("With peepholes", steps, [kg.LSTM(5, peepholes=True)], {}),
        ("A dense `Loop`, such as layer norm", steps, [mask(), kg.LSTM(5, layer_norm=True)], {}),
        ("float16 and int8 weights", steps, [kg.GRU(64)], {"weights": "int8"}),
        ("float16 and int8 weights", steps, [kg.LSTM(64)], {"weights": "float16"}),
        ("A ConvLSTM, forwards with no mask", frames, [kg.ConvLSTM2D(3, 3, padding="same", **every)], {}),
        ("A masked or bidirectional ConvLSTM", frames, [both(kg.ConvLSTM2D(3, 3, padding="same"))], {}),
        ("A masked or bidirectional ConvLSTM", frames, [mask(), kg.ConvLSTM2D(3, 3, padding="same")], {}),
        ("An audio front end", (2, 200, 1), [layers.STFTSpectrogram("log", 20, 8, 32), kg.GRU(4)], {}),
    ]:
        model = keras.Sequential([keras.Input((None, *shape[2:]), name="x"), *stack])
        for weight in model.trainable_weights:
            weight.assign_add(rng.normal(0, 0.1, weight.shape))
        x = rng.standard_normal(shape, np.float32)
        x[0, 4:7] = x[1, :2] = 0
        yield kind, kg.export_onnx(model, FOLDER / "model.onnx", **options).path, {"x": x}
    pair = {name: rng.uniform(0, 255, (1, 64, 64, 3)).astype(np.float32) for name in ("frame1", "frame2")}
    yield "RAFT", kg.export_onnx(kg.RAFT("small"), FOLDER / "raft.onnx").path, pair


def _in_openvino(path: Path, feeds: Feeds) -> np.ndarray:
    return openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(feeds)[0]


def _in_opencv(path: Path, feeds: Feeds) -> np.ndarray:
    net = cv2.dnn.readNetFromONNX(str(path))
    for name, array in feeds.items():
        net.setInput(array, name)
    return net.forward()


def _in_web(path: Path, feeds: Feeds) -> np.ndarray:
    given = json.dumps([str(path), {name: [x.ravel().tolist(), x.shape] for name, x in feeds.items()}])
    done = subprocess.run(["node", "-e", IN_NODE], cwd=WEB, input=given, capture_output=True, text=True)
    return np.array(json.loads(done.stdout))


def runtimes() -> None:
    """The reference is onnxruntime, which each export has just compared with Keras."""
    others: dict[str, Callable[[Path, Feeds], np.ndarray]] = {"OpenVINO": _in_openvino, "OpenCV": _in_opencv}
    others |= {"onnxruntime-web": _in_web} if WEB.exists() else {}
    table: dict[str, dict[str, str]] = {}
    for kind, path, feeds in _files():
        wanted, row = (
            onnxruntime.InferenceSession(path).run(None, feeds)[0].ravel(),
            table.setdefault(kind, {}),
        )
        for name, run in others.items():
            try:
                is_right = np.abs(run(path, feeds).ravel() - wanted).max() < 1e-3 * np.abs(wanted).max()
                outcome = "Right" if is_right else "**Wrong**"
            except Exception:  # each runtime has errors of its own
                outcome = "Does not run"
            row[name] = outcome if row.get(name, "Right") == "Right" else row[name]
    print_table("Other runtimes", ["File", *others], [[kind, *row.values()] for kind, row in table.items()])


if __name__ == "__main__":
    small_files()
    runtimes()
