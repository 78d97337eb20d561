import asyncio
import gzip
import http.client
import json
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np
import pytest
import tritonclient.http as triton
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from serving import RecordError
from serving.runtime.records import Record
from serving.server.batcher import Batcher
from serving.server.served import Served
from tests.serving.models import UNITS, WIDTH, assert_close, sequences

pytestmark = pytest.mark.xdist_group("server")


@contextmanager
def serve(*arguments):
    command = [sys.executable, "-m", "serving", "serve", *arguments, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            process.address = process.stderr.readline().strip().rpartition("http://")[2]
            assert process.address.startswith("127.0.0.1:")
            yield process
        finally:
            process.terminate()
        assert (process.wait(20), process.stderr.read()) == (0, "")


@pytest.fixture(scope="module")
def address(classifier, tagger, language, conditioned, video):
    with serve(*(export.path for export in (classifier, tagger, language, conditioned, video))) as process:
        yield process.address


@pytest.fixture(scope="module")
def tight(tagger, language):
    limits = "--max-body 4000 --max-steps 600 --max-queue 2 --max-streams 2 --stream-idle 1"
    with serve(tagger.path, language.path, *limits.split()) as process:
        yield process.address


def infer(address, model, tensors, binary=True, **options):
    inputs = [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array, binary
        )
        for name, array in tensors.items()
    ]
    with triton.InferenceServerClient(address) as client:
        return client.infer(model, inputs, **options)


def push(address, key, chunk, start=False, end=False):
    options = {"sequence_id": key, "sequence_start": start, "sequence_end": end}
    return infer(address, "tagger", {"x": chunk[None]}, **options).as_numpy("all")[0]


def send(address, path, body=None, headers=()):
    with closing(http.client.HTTPConnection(address, timeout=20)) as connection:
        body = json.dumps(body) if isinstance(body, dict | list) else body
        connection.request("GET" if body is None else "POST", path, body, dict(headers))
        response = connection.getresponse()
        return response.status, response.read()


def metric(address, name, **labels):
    families = text_string_to_metric_families(send(address, "/metrics")[1].decode())
    return sum(
        s.value for f in families for s in f.samples if s.name == name and labels.items() <= s.labels.items()
    )


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def message(**changes):
    return {
        "inputs": [{"name": "x", "shape": [1, 1, WIDTH], "datatype": "FP32", "data": [1, 2, 3], **changes}]
    }


def begin_request(address):
    """Send all but the last byte of a request, which then holds a place in the queue."""
    connection, body = http.client.HTTPConnection(address, timeout=20), json.dumps(message()).encode()
    connection.request("POST", "/v2/models/tagger/infer", body[:-1], {"Content-Length": len(body)})
    return connection


def test_health_and_metadata(address):
    with triton.InferenceServerClient(address) as client:
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("tagger", "1")
        assert not client.is_model_ready("other") and not client.is_model_ready("tagger", "2")
        assert client.get_server_metadata()["extensions"] == ["binary_tensor_data", "sequence"]
        metadata = client.get_model_metadata("tagger")
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, -1, WIDTH]}]
    assert metadata["outputs"] == [{"name": "all", "datatype": "FP32", "shape": [-1, -1, UNITS]}]
    for path, body, status in [
        ("/nowhere", None, 404),
        ("/v2/models/tagger/infer", None, 405),
        ("/v2", "", 405),
    ]:
        answer = send(address, path, body)
        assert (answer[0], list(json.loads(answer[1]))) == (status, ["error"])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"binary": False, "outputs": [triton.InferRequestedOutput("y", binary_data=False)]},
        {"request_compression_algorithm": "gzip", "response_compression_algorithm": "gzip"},
        {"request_compression_algorithm": "deflate", "model_version": "1"},
    ],
)
def test_the_triton_client(address, classifier, options):
    (x,) = sequences([7])
    result = infer(address, "classifier", {"x": x[None]}, request_id="r1", **options)
    assert result.get_response()["id"] == "r1"
    assert_close(result.as_numpy("y")[0], classifier.reference(x))


def test_plain_json_with_nested_data(address, language):
    body = message(shape=[1, 3], datatype="INT64", data=[[1, 6, 0]])
    status, answer = send(address, "/v2/models/language/infer", body)
    (output,) = json.loads(answer)["outputs"]
    assert status == 200
    assert_close(np.reshape(output["data"], output["shape"])[0], language.reference([1, 6, 0]))


def test_a_padded_block_with_lengths_and_chosen_outputs(address, conditioned):
    xs, hs = np.array(sequences([6, 6])), np.array(sequences([UNITS] * 2, shape=()))
    xs[0, 2:] = np.nan
    outputs = [triton.InferRequestedOutput("next", binary_data=False), triton.InferRequestedOutput("all")]
    result = infer(address, "conditioned", {"h": hs, "x": xs, "lengths": np.int32([2, 5])}, outputs=outputs)
    for row, length in enumerate([2, 5]):
        wanted = conditioned.reference(xs[row, :length], hs[row])
        assert_close(result.as_numpy("next")[row], wanted["next"])
        assert_close(result.as_numpy("all")[row], np.pad(wanted["all"], [(0, 6 - length), (0, 0)]))
    with pytest.raises(InferenceServerException, match="from 1 to 6"):
        infer(address, "conditioned", {"h": hs, "x": xs, "lengths": np.int32([2, 7])})


def test_concurrent_clients_with_streams_and_bad_requests(address, classifier, tagger):
    def client(seed):
        chunks = sequences(np.random.default_rng(seed).integers(1, 30, 5), seed)
        pushed = []
        for index, x in enumerate(chunks):
            assert_close(
                infer(address, "classifier", {"x": x[None]}).as_numpy("y")[0], classifier.reference(x)
            )
            with pytest.raises(InferenceServerException, match="NaN"):
                push(address, f"s{seed}", x * np.nan, start=True)
            pushed.append(push(address, f"s{seed}", x, start=index == 0, end=index == 4))
        assert_close(np.concatenate(pushed), tagger.reference(np.concatenate(chunks)))

    before = metric(address, "gated_requests_total", model="tagger", status="400")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(client, range(8)))
    assert metric(address, "gated_requests_total", model="tagger", status="400") == before + 40
    assert metric(address, "gated_live_streams") == 0


def test_waiting_requests_share_batches_and_fail_alone(video):
    model, sizes = Served(video.path, 1), []
    batcher = Batcher(1, lambda _, rows: sizes.append(rows))
    clips = sequences([3, 5, 4], shape=(2, 3)) + sequences([2], shape=(1, 1))

    records = [Record([clip], state=state) for state in (None, model.engine.initial) for clip in clips]

    async def together():
        calls = [batcher.run(model, [record], record.arrays[0].size) for record in records]
        return await asyncio.gather(*calls, return_exceptions=True)

    for clip, record, error in zip(clips * 2, records, asyncio.run(together()), strict=True):
        if clip.shape[1] == 1:
            assert isinstance(error, RecordError)
        else:
            assert_close(record.outputs, video.reference(clip))
    assert sizes == [4, 4]


def test_a_slow_model_gets_every_core_of_an_idle_server(tagger, monkeypatch):
    model, batcher, (x,) = Served(tagger.path, 2), Batcher(2, lambda *_: None), sequences([3])
    run, threads, records = model.engine.run, [], [Record([x]), Record([x])]

    def slow(records, how, **options):
        threads.append(how)
        time.sleep(0.01)
        return run(records, how, **options)

    async def in_turn():
        for record in records:
            await batcher.run(model, [record], x.size)

    monkeypatch.setattr(model.engine, "run", slow)
    asyncio.run(in_turn())
    assert_close(records[1].outputs[0], tagger.reference(x))
    assert threads == ["caller", "any"]


def test_requests_of_one_stream_take_turns(address, tagger):
    (x,) = sequences([1])
    push(address, 41, x, start=True)
    with ThreadPoolExecutor(6) as pool:
        answers = np.concatenate(list(pool.map(lambda _: push(address, 41, x), range(6))))
    wanted = tagger.reference(x.repeat(8, 0))
    assert_close(np.sort(answers, 0), np.sort(wanted[1:7], 0))
    assert_close(push(address, 41, x, end=True), wanted[7:])
    with pytest.raises(InferenceServerException, match="not open"):
        push(address, 41, x)
    with pytest.raises(InferenceServerException, match="not a streaming export"):
        infer(address, "classifier", {"x": x[None]}, sequence_id=1, sequence_start=True)


@pytest.mark.parametrize(
    ("body", "headers", "cause"),
    [
        ("{", {}, "not valid JSON"),
        ([], {}, "Expected a JSON object"),
        ({}, {}, "'inputs' must be an array"),
        (message(name="z"), {}, "inputs are ['x']"),
        (message(datatype="BYTES"), {}, "datatype"),
        (message(shape=[1, 0, 3]), {}, "is empty"),
        (message(shape=[1, 3]), {}, "batch axis"),
        (message(shape=[1, 3, 1]), {}, "takes (steps, 3)"),
        (message(shape=[1, 10**12, 3]), {}, "its data has shape [3]"),
        (message(shape=[1, 2, 3], data=[[1, 2], [3, 4], [5, 6]]), {}, "its data has shape [3, 2]"),
        (message(data=[1, None, 3]), {}, "missing values"),
        (message(data=[1, False, 3]), {}, "true or false"),
        (message(parameters={"binary_data_size": 12}), {}, "has 0 left"),
        ({**message(), "outputs": [{"name": "z"}]}, {}, "no output"),
        ({**message(), "parameters": {"sequence_start": True}}, {}, "need a sequence_id"),
        (message(), {"Inference-Header-Content-Length": "9999"}, "JSON's size"),
        (message(), {"Content-Encoding": "gzip"}, "not valid gzip"),
    ],
)
def test_a_bad_request_is_told_why(address, body, headers, cause):
    status, answer = send(address, "/v2/models/tagger/infer", body, headers)
    assert status == 400
    assert cause in json.loads(answer)["error"]


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(
    key=st.sampled_from(["name", "shape", "datatype", "data", "parameters", "id", "outputs", "sequence_id"]),
    value=st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("name"), inner),
    ),
)
def test_no_value_in_any_field_breaks_the_server(address, key, value):
    for body in (
        message(**{key: value}),
        {**message(), key: value},
        {**message(), "parameters": {key: value}},
    ):
        assert send(address, "/v2/models/tagger/infer", body)[0] in (200, 400)


@pytest.mark.parametrize(
    ("model", "body", "headers", "cause"),
    [
        ("tagger", b"", {"Content-Length": 10**10}, "4000 bytes"),
        ("tagger", (b" " * 3000,) * 2, {}, "4000 bytes"),
        ("tagger", gzip.compress(b" " * 10**6), {"Content-Encoding": "gzip"}, "4000 bytes"),
        ("language", message(shape=[7, 100], data=[1] * 700), {}, "700 steps"),
        ("language", message(shape=[1, 600], data=[1] * 600), {}, "4800 values"),
    ],
    ids=["declared", "chunked", "compressed", "steps", "answer"],
)
def test_size_limits(tight, model, body, headers, cause):
    status, answer = send(tight, f"/v2/models/{model}/infer", body, headers)
    assert status == 413
    assert cause in json.loads(answer)["error"]


def test_a_full_queue_refuses_until_dropped_requests_leave(tight):
    with closing(begin_request(tight)), closing(begin_request(tight)):
        wait_until(lambda: metric(tight, "gated_queue_depth") == 2)
        assert send(tight, "/v2/models/tagger/infer", message())[0] == 429
        assert send(tight, "/v2/health/live")[0] == 200
    wait_until(lambda: metric(tight, "gated_queue_depth") == 0)
    assert send(tight, "/v2/models/tagger/infer", message())[0] == 200


def test_streams_are_limited_and_idle_ones_expire(tight, tagger):
    (x,) = sequences([2])
    push(tight, 1, x, start=True)
    push(tight, "1", x, start=True)
    with pytest.raises(InferenceServerException, match="limit of 2 live streams"):
        push(tight, 3, x, start=True)
    wait_until(lambda: metric(tight, "gated_expired_streams_total") == 2)
    for key, cause in ((1, "expired after 1 s idle"), (3, "never started")):
        with pytest.raises(InferenceServerException, match=cause):
            push(tight, key, x)
    assert_close(push(tight, 1, x, start=True, end=True), tagger.reference(x))


def test_shutdown_finishes_accepted_requests(tagger):
    def refuses_connections():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", int(process.address.rpartition(":")[2]))) != 0

    with serve(tagger.path) as process, closing(begin_request(process.address)) as connection:
        wait_until(lambda: metric(process.address, "gated_queue_depth") == 1)
        process.send_signal(signal.SIGTERM)
        wait_until(refuses_connections)
        connection.send(b"}")
        (output,) = json.loads(connection.getresponse().read())["outputs"]
        assert_close(output["data"], tagger.reference([[1, 2, 3]])[0])
        process.wait(20)
