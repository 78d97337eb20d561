"""Models with more than plain layers, at a small and a large size, through each way to serve them."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import pyarrow.parquet as pq
from keras import layers

import keras_gated as kg
from benchmarks.manual_cells import SLSTM
from benchmarks.measure import clocked, interleave, print_table
from benchmarks.serve import servers
from benchmarks.tasks import denoiser
from serving import Predictor, predict_file

CHUNKS = 10


class Case(NamedTuple):
    """`shape` is that of all the records, and `options` are the export's."""

    title: str
    build: Callable[[], keras.Model]
    shape: tuple[int, ...]
    options: dict[str, Any]


def own_cell(width: int, units: int) -> keras.Model:
    return keras.Sequential([keras.Input((None, width)), kg.RNN(SLSTM(units))])


def stack(width: int, units: int) -> keras.Model:
    return keras.Sequential([keras.Input((None, width)), kg.GRU(units, return_sequences=True), kg.GRU(units)])


def tagger(width: int, units: int, tags: int) -> keras.Model:
    context = kg.Bidirectional(kg.LSTM(units, return_sequences=True))
    return keras.Sequential([keras.Input((None, width)), context, kg.CRF(tags)])


def attention(width: int, units: int) -> keras.Model:
    x = keras.Input((None, width))
    h = kg.GRU(units, return_sequences=True)(x)
    return keras.Model(x, kg.AttentionPooling()(layers.MultiHeadAttention(4, units // 4)(h, h)))


STREAMING, INT8 = {"streaming": True}, {"streaming": True, "weights": "int8"}
CASES = [
    Case("sLSTM(12)", partial(own_cell, 5, 12), (3, 30, 5), STREAMING),
    Case("sLSTM(200)", partial(own_cell, 90, 200), (48, 400, 90), STREAMING),
    Case("Two GRU(20), int8", partial(stack, 7, 20), (3, 30, 7), INT8),
    Case("Two GRU(380), int8", partial(stack, 150, 380), (48, 200, 150), INT8),
    Case("BiLSTM(20), CRF of 5 tags", partial(tagger, 10, 20, 5), (3, 12, 10), {}),
    Case("BiLSTM(100), CRF of 150 tags", partial(tagger, 60, 100, 150), (200, 60, 60), {}),
    Case("GRU(16), attention", partial(attention, 6, 16), (3, 30, 6), {}),
    Case("GRU(120), attention", partial(attention, 40, 120), (24, 700, 40), {}),
    Case("Denoiser, window 128", partial(denoiser.build, 128, 32), (1, 1600), STREAMING),
    Case("Denoiser, window 2,048", partial(denoiser.build, 2048, 512), (16, 98_304), STREAMING),
]


def in_chunks(predictor: Predictor, record: np.ndarray) -> list[np.ndarray]:
    stream = predictor.stream()
    return [stream.push(chunk) for chunk in np.array_split(record, CHUNKS)]


def measure(case: Case, folder: Path) -> list[str]:
    keras.utils.set_random_seed(0)
    model, x = case.build(), np.random.default_rng(0).standard_normal(case.shape, np.float32)
    path = kg.export_onnx(model, folder / "model.onnx", **case.options).path
    predictor, request = Predictor(path), servers.triton_request(path, x[0])
    source, output = folder / "x.npy", folder / "y.parquet"
    np.save(source, x)
    expected, tolerance = model.predict_on_batch(x), 0.05 if "weights" in case.options else 2e-3
    with servers.our_server(path) as server, servers.connect(server.port) as client:
        runs = {
            "Keras": lambda: model.predict_on_batch(x),
            "Predictor": lambda: predictor.predict(x),
            "file": lambda: predict_file(path, source, output),
            "Keras, one": lambda: model.predict_on_batch(x[:1]),
            "HTTP": lambda: servers.triton_answer(servers.exchange(client, request)[1]),
        }
        if case.options.get("streaming"):
            runs["stream"] = partial(in_chunks, predictor, x[0])
        runs["file"]()
        answers = runs["Predictor"](), [pq.read_table(output).column(1)[0].as_py()], [runs["HTTP"]()]
        for answer in answers:  # a near tie in a CRF's path may fall either way
            assert np.isclose(answer, expected[: len(answer)], atol=tolerance).mean() > 0.999, case.title
        times = interleave({name: clocked(run) for name, run in runs.items()}, rounds=3)
    order = ("Keras", "Predictor", "file", "Keras, one", "HTTP", "stream")
    return [case.title, str(case.shape), *(f"{times[k] * 1e3:.2f}" if k in times else "" for k in order)]


def main() -> None:
    rows = []
    for case in CASES:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(measure(case, Path(folder)))
    header = ["Model", "Records", "All: Keras", "`Predictor`", "`predict_file`"]
    print_table("Small and large sizes, ms", [*header, "One: Keras", "HTTP", f"{CHUNKS} pushes"], rows)
