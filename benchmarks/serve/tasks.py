"""Text, CTC, generation and forecasts, each from Python, on a file and over HTTP."""

import json
import subprocess
import sys
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.measure import ROOT, clocked, interleave, print_table
from benchmarks.serve import servers
from benchmarks.serve.over_http import load
from benchmarks.serve.workload import FOLDER, assert_same, ragged
from serving import DecodeCtc, Forecast, Generate, Predictor, predict_file

MODELS, COUNT, WORDS = FOLDER / "tasks", 3000, [f"word{index}" for index in range(5000)]


def export() -> None:
    import keras
    from keras import layers

    import keras_gated as kg

    def write(name: str, first: keras.KerasTensor, *rest: keras.Layer, **options: object) -> None:
        kg.export_onnx(keras.Sequential([first, *rest]), MODELS / f"{name}.onnx", **options)

    keras.utils.set_random_seed(0)
    every, text = {"return_sequences": True}, keras.Input((), dtype="string", name="x")
    words = layers.TextVectorization(vocabulary=WORDS), layers.Embedding(len(WORDS) + 2, 40)
    pooled = kg.Bidirectional(kg.GRU(48, **every)), kg.AttentionPooling(), layers.Dense(5)
    write("text", text, *words, *pooled, classes=list("abcde"))
    write("ctc", keras.Input((None, 20), name="x"), kg.LSTM(72, **every), layers.Dense(30))
    tokens = keras.Input((None,), dtype="int32", name="x"), layers.Embedding(300, 40)
    write("tokens", *tokens, kg.LSTM(160, **every), layers.Dense(300), streaming=True)
    write("series", keras.Input((None, 3), name="x"), kg.GRU(40), layers.Dense(3), streaming=True)


def tasks() -> None:
    if not (MODELS / "series.onnx").exists():
        subprocess.run(
            [sys.executable, "-m", "benchmarks.serve.tasks"], cwd=ROOT, capture_output=True, check=True
        )
    rng, lengths = np.random.default_rng(7), [len(x) for x in ragged(COUNT, 1, 7)]
    texts = [" ".join(WORDS[i] for i in rng.integers(0, len(WORDS), n)).title() + "!" for n in lengths]
    prompts = [rng.integers(0, 300, 1 + n // 8, np.int32) for n in lengths]
    rows = [
        _through_each("Text to labels", "text", texts, "predict", None, {}),
        _through_each("CTC, greedy", "ctc", ragged(COUNT, 20, 7), "decode_ctc", DecodeCtc, {}),
        _through_each("CTC, 4 beams", "ctc", ragged(COUNT, 20, 7), "decode_ctc", DecodeCtc, {"beam_size": 4}),
        _through_each("40 tokens", "tokens", prompts, "generate", Generate, {"max_tokens": 40}),
        _through_each(
            "24 steps of a forecast", "series", ragged(COUNT, 3, 7), "forecast", Forecast, {"steps": 24}
        ),
    ]
    header = ["Work", "`Predictor`", "`predict_file`", "HTTP, 32 clients"]
    print_table(f"Records a second, of {COUNT:,}", header, rows)


def _through_each(
    title: str, name: str, records: list, method: str, kind: type | None, options: dict
) -> list[str]:
    model, source, output = MODELS / f"{name}.onnx", MODELS / "in.parquet", MODELS / "out.parquet"
    pq.write_table(pa.table({"x": [np.array(x).tolist() for x in records]}), source)
    runs = {
        "memory": partial(getattr(Predictor(model), method), records, **options),
        "file": partial(predict_file, model, source, output, task=kind and kind(**options)),
    }
    times = interleave({key: clocked(run) for key, run in runs.items()}, rounds=3)
    expected, requests = runs["memory"](), []
    for x in map(np.array, records[:300]):
        datatype = {"U": "BYTES", "f": "FP32", "i": "INT32"}[x.dtype.kind]
        tensor = {"name": "x", "shape": [1, *x.shape], "datatype": datatype, "data": x.ravel().tolist()}
        body = {"inputs": [tensor], "parameters": {"task": method, **options} if kind else {}}
        requests.append(servers.post_json(f"/v2/models/{name}/infer", body))
    with servers.our_server(model) as server:
        rate, _, _, answers = load(server.port, requests, 2)
    written = pq.read_table(output).column(1)
    for index in range(20):  # a near tie may fall either way in another batch, so only the first are compared
        assert_same(written[index].as_py(), expected[index])
        assert_same(json.loads(answers[index])["outputs"][0]["data"], expected[index].ravel())
    return [title, *(f"{COUNT / t:,.0f}" for t in times.values()), f"{rate:,.0f}"]


if __name__ == "__main__":
    export()
