"""Generation, forecasts and CTC decoding give the same from Python, on files and over HTTP."""

import csv
import http.client
import json
import pickle
from contextlib import closing
from copy import replace

import numpy as np
import onnx
import pyarrow.parquet as pq
import pytest
from tritonclient.utils import InferenceServerException

from serving import DecodeCtc, Forecast, Generate, Predictor, predict_file
from serving.cli import main
from serving.files import writers
from tests.serving import models
from tests.serving.client import infer, logged, message, metric, send, serve, wait_until
from tests.serving.models import assert_close, sequences

PROMPTS = [[1], [2, 3, 4], [5, 0], [6], [1]]
LETTERS = "-abc de"


@pytest.fixture(scope="module")
def speller(tmp_path_factory):
    """The language model, with names for its classes."""
    path = models.language(tmp_path_factory.mktemp("models") / "speller.onnx").path
    model, signature = onnx.load(path), Predictor(path).signature
    named = replace(signature, outputs=(replace(signature.outputs[0], classes=tuple(LETTERS)),))
    onnx.helper.set_model_props(model, named.to_metadata())
    onnx.save(model, path)
    return path


@pytest.fixture(scope="module")
def server(speller, forecaster):
    with serve(speller, forecaster.path, "--max-steps", "10000000") as process:
        yield process


def jsonl(path, records):
    path.write_text(
        "".join(json.dumps({"id": i, "x": np.array(x).tolist()}) + "\n" for i, x in enumerate(records))
    )
    return path


def padded(records):
    lengths = np.int32(list(map(len, records)))
    block = np.zeros((len(records), lengths.max(), *np.shape(records[0])[1:]), np.float32)
    for row, record in enumerate(records):
        block[row, : len(record)] = record
    return {"x": block, "lengths": lengths}


def spelled(tokens):
    return "".join(LETTERS[token] for token in tokens)


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("generate", {"max_tokens": 12}),
        ("generate", {"max_tokens": 12, "seed": 3, "top_k": 4, "stop_token": 2}),
        ("generate", {"max_tokens": 6, "beam_size": 3, "stop_token": 0, "length_penalty": 1.0}),
        ("decode_ctc", {}),
        ("decode_ctc", {"beam_size": 4, "blank": -1}),
    ],
)
def test_tokens_and_labels_everywhere(server, speller, tmp_path, task, options):
    wanted = [own.tolist() for own in getattr(Predictor(speller), task)(PROMPTS, **options)]
    name, kind = ("tokens", Generate) if task == "generate" else ("labels", DecodeCtc)
    result = infer(server.address, "speller", padded(PROMPTS), parameters={"task": task, **options})
    rows = zip(result.as_numpy(name), result.as_numpy(f"{name}_lengths"), strict=True)
    assert [row[:length].tolist() for row, length in rows] == wanted
    assert [text.decode() for text in result.as_numpy("text")] == list(map(spelled, wanted))
    source = jsonl(tmp_path / "in.jsonl", PROMPTS)
    predict_file(speller, source, tmp_path / "out.parquet", task=kind(**options), shard_size=2)
    assert pq.read_table(tmp_path / "out.parquet")[name].to_pylist() == wanted
    flags = [
        f"--{key.replace('_', '-')}={value}".replace("max-tokens", "generate")
        for key, value in options.items()
    ]
    flags += ["--decode-ctc"] * (task == "decode_ctc")
    assert main(["predict", str(speller), str(source), "-o", str(tmp_path / "out.csv"), *flags]) == 0
    with open(tmp_path / "out.csv") as file:
        assert [list(map(int, row[name].split())) for row in csv.DictReader(file)] == wanted


def test_forecasts_everywhere(server, forecaster, tmp_path):
    histories = sequences([4, 1, 9])
    wanted = Predictor(forecaster.path).forecast(histories, 5)
    result = infer(
        server.address, "forecaster", padded(histories), parameters={"task": "forecast", "steps": 5}
    )
    assert_close(list(result.as_numpy("forecast")), wanted)
    predict_file(
        forecaster.path, jsonl(tmp_path / "in.jsonl", histories), tmp_path / "out.csv", task=Forecast(5)
    )
    table = np.loadtxt(tmp_path / "out.csv", delimiter=",", skiprows=1, quotechar='"')
    assert table[:, :2].tolist() == [[record, step] for record in range(3) for step in range(5)]
    assert_close(table[:, 2:], np.concatenate(wanted))


def test_a_stream_is_decoded_and_forecast_as_it_goes(server, speller, forecaster):
    def pushes(model, chunks, **parameters):
        for index, chunk in enumerate(chunks):
            options = {"sequence_id": 5, "sequence_start": not index, "parameters": parameters}
            yield infer(server.address, model, {"x": chunk[None]}, **options)

    tokens, (series,) = np.float32([1, 1, 1, 1, 2, 2, 2, 5, 5, 3]), sequences([6])
    parts = [
        result.as_numpy("text")[0] for result in pushes("speller", np.split(tokens, 10), task="decode_ctc")
    ]
    assert b"".join(parts).decode() == spelled(Predictor(speller).decode_ctc([tokens])[0]) != ""
    *_, last = pushes("forecaster", np.split(series, 3), task="forecast", steps=4)
    assert_close(last.as_numpy("forecast")[0], Predictor(forecaster.path).forecast([series], 4)[0])


def test_tokens_arrive_as_events(server, speller):
    body = {**message(shape=[2, 1], data=[1, 5]), "id": "r", "parameters": {"max_tokens": 300, "seed": 1}}
    status, text = send(server.address, "/v2/models/speller/generate_stream", body)
    *events, last = (json.loads(event.removeprefix(b"data: ")) for event in text.split(b"\n\n")[:-1])
    assert (status, last) == (200, {"model_name": "speller", "model_version": "1", "id": "r", "done": True})
    for row, wanted in enumerate(Predictor(speller).generate([[1], [5]], 300, seed=1)):
        assert [event["token"] for event in events if event["row"] == row] == wanted.tolist()
        assert "".join(event["text"] for event in events if event["row"] == row) == spelled(wanted)
    body["parameters"] = {"max_tokens": 3, "beam_size": 2}
    assert send(server.address, "/v2/models/speller/generate_stream", body)[0] == 400


def test_events_come_before_the_end_and_stop_when_the_client_leaves(server):
    body = json.dumps({**message(shape=[1, 1], data=[1]), "parameters": {"max_tokens": 9_000_000}})
    with closing(http.client.HTTPConnection(server.address, timeout=20)) as connection:
        connection.request("POST", "/v2/models/speller/generate_stream", body)
        with connection.getresponse() as response:
            assert response.headers["content-type"] == "text/event-stream"
            assert b'"token"' in response.readline()
    wait_until(lambda: any(line["status"] == 499 for line in logged(server, "request_failed")))
    assert metric(server.address, "gated_queue_depth") == 0


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"task": "generate", "max_tokens": 10**7}, "10000001 steps, over the limit"),
        ({"task": "generate", "max_tokens": 10**6, "beam_size": 20}, "steps, over the limit"),
        ({"task": "decode_ctc", "beam_size": 999}, "beam_size is over the limit"),
        ({"task": "generate", "max_tokens": 1, "seed": -1}, "seed must be"),
        ({"task": "forecast", "steps": 2}, "must be its next input"),
        ({"task": "translate"}, "task"),
    ],
)
def test_a_task_past_a_limit_or_unsuited_is_refused(server, parameters, cause):
    with pytest.raises(InferenceServerException, match=cause):
        infer(server.address, "speller", padded([[1]]), parameters=parameters)


def test_what_a_ctc_search_keeps_counts_towards_the_limit(server):
    inputs = padded([np.ones(200_000)])
    with pytest.raises(InferenceServerException, match="values in its inputs"):
        infer(server.address, "speller", inputs, parameters={"task": "decode_ctc", "beam_size": 64})


def test_a_prompt_whose_scores_fail_midway_is_rejected_alone(language, tmp_path):
    wanted = Predictor(language.path).generate(PROMPTS, 3, seed=0)
    spoiled, model = int(wanted[1][0]), onnx.load(language.path)
    poison = np.where(np.arange(models.VOCABULARY) == spoiled, np.nan, 0).astype(np.float32)[:, None]
    model.graph.initializer.append(onnx.numpy_helper.from_array(poison, "poison"))
    model.graph.node.pop()
    model.graph.node.append(onnx.helper.make_node("Gather", ["poison", "tokens"], ["poisons"]))
    model.graph.node.append(onnx.helper.make_node("Add", ["logits", "poisons"], ["y"]))
    onnx.save(model, path := tmp_path / "spoiled.onnx")
    source, output = jsonl(tmp_path / "in.jsonl", PROMPTS), tmp_path / "out.parquet"
    report = predict_file(path, source, output, task=Generate(3, seed=0), rejects=tmp_path / "bad.jsonl")
    sound = {i: own.tolist() for i, own in enumerate(wanted) if spoiled not in [PROMPTS[i][-1], *own[:-1]]}
    assert {int(row["id"]): row["tokens"] for row in pq.read_table(output).to_pylist()} == sound
    assert 0 < report.rejected == len(PROMPTS) - len(sound) < len(PROMPTS)


def test_saved_shards_serve_only_their_own_task(language, tmp_path, monkeypatch):
    source, output = jsonl(tmp_path / "in.jsonl", [[1]] * 4), tmp_path / "out.jsonl"

    def run(task):
        return predict_file(language.path, source, output, task=task, shard_size=1)

    for task, resumed in ((Generate(9, seed=1), 1), (Generate(9, seed=2), 0)):
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(writers, "_label", lambda _: 1 / 0)
            run(Generate(9, seed=1))
        assert run(task).resumed == resumed
        wanted = Predictor(language.path).generate([[1]] * 4, 9, seed=task.seed)
        assert [json.loads(line)["tokens"] for line in output.open()] == [own.tolist() for own in wanted]


def test_an_option_without_its_task_is_an_error(language, tmp_path, capsys):
    assert main(["predict", str(language.path), "in.jsonl", "-o", "out.csv", "--top-k", "3"]) == 1
    assert "--top-k has no effect" in capsys.readouterr().err


def test_a_predictor_pickles_without_its_file(tmp_path):
    export, (x,) = models.tagger(tmp_path / "tagger.onnx"), sequences([4])
    content = pickle.dumps(Predictor(export.path))
    export.path.unlink()
    assert_close(pickle.loads(content).stream().push(x), export.reference(x))
