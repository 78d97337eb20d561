"""The protocol, streams and limits."""

import gzip
import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import ml_dtypes
import numpy as np
import pytest
import tritonclient.http as triton
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.utils import InferenceServerException

from serving.server import tensors
from serving.server.limits import Limits, Refusal
from tests.serving.client import begin_request, infer, message, metric, push, send, serve, wait_until
from tests.serving.models import UNITS, WIDTH, assert_close, sequences


@pytest.fixture(scope="module")
def address(classifier, tagger, language, conditioned, video):
    with serve(*(export.path for export in (classifier, tagger, language, conditioned, video))) as process:
        yield process.address


@pytest.fixture(scope="module")
def tight(tagger, language):
    limits = "--max-body 4000 --max-steps 600 --max-queue 2 --max-streams 2 --stream-idle 1"
    with serve(tagger.path, language.path, *limits.split()) as process:
        yield process.address


def test_health_and_metadata(address):
    with triton.InferenceServerClient(address) as client:
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("tagger", "1")
        assert not client.is_model_ready("other") and not client.is_model_ready("tagger", "2")
        assert client.get_server_metadata()["extensions"][:3] == [
            "binary_tensor_data",
            "classification",
            "sequence",
        ]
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


def test_an_empty_id_is_echoed_and_bfloat16_is_read(address, classifier):
    (x,) = sequences([4])
    rounded = x.astype(ml_dtypes.bfloat16)
    result = infer(address, "classifier", {"x": rounded[None]})
    assert_close(result.as_numpy("y")[0], classifier.reference(rounded.astype(np.float32)))
    assert json.loads(send(address, "/v2/models/tagger/infer", {**message(), "id": ""})[1])["id"] == ""


@pytest.mark.parametrize("binary", [False, True])
def test_a_request_of_many_rows_and_pieces(address, tagger, binary):
    xs, lengths = np.array(sequences([12] * 2500)), np.arange(2500, dtype=np.int32) % 12 + 1
    outputs = [triton.InferRequestedOutput("all", binary_data=binary)]
    got = infer(
        address,
        "tagger",
        {"x": xs, "lengths": lengths},
        binary,
        outputs=outputs,
        request_compression_algorithm="gzip",
    ).as_numpy("all")
    for row in (0, 1023, 1024, 2499):
        wanted = tagger.reference(xs[row, : lengths[row]])
        assert_close(got[row], np.pad(wanted, [(0, 12 - len(wanted)), (0, 0)]))
    xs[2100, 0] = np.inf
    with pytest.raises(InferenceServerException, match="Record 2100"):
        infer(address, "tagger", {"x": xs})


@given(
    st.recursive(st.integers(-9, 9), lambda inner: st.lists(inner, max_size=3), max_leaves=12)
    | st.lists(st.integers(1, 3), min_size=1, max_size=4).map(
        lambda shape: np.arange(np.prod(shape)).reshape(shape).tolist()
    ),
    st.sampled_from([None, 1]),
    st.sampled_from([3, 2**18]),
    st.sampled_from(["FP32", "INT32", "BYTES"]),
)
def test_json_data_is_read_as_numpy_reads_it(data, indent, piece, datatype):
    def leaves(value):
        return [x for own in value for x in leaves(own)] if isinstance(value, list) else [value]

    def spelled(value):
        return list(map(spelled, value)) if isinstance(value, list) else f'{value}"], ['

    data = spelled([data]) if datatype == "BYTES" else [data]
    text, wanted = json.dumps(data, indent=indent).encode(), np.array(data, object)
    array = tensors.JsonArray(text, 0, len(text))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensors, "PIECE", piece)
        if wanted.size and not any(isinstance(value, list) for value in wanted.flat):
            assert tensors.from_json("x", datatype, wanted.shape, array, Limits()).tolist() == data
            return
        for shape in ([max(len(leaves(data)), 1)], [text.count(b",") + 1], [n or 1 for n in wanted.shape]):
            with pytest.raises(Refusal):
                tensors.from_json("x", datatype, shape, array, Limits())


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
        ([], {}, "Expected `object`"),
        (json.dumps(message()).replace("2, 3]}", "2]3]}"), {}, "shape"),
        (json.dumps(message(data=[[1, 2, 3]])).replace("3]]", "3]4]"), {}, "not valid JSON"),
        ({}, {}, "required field `inputs`"),
        (message(name="z"), {}, "inputs are ['x']"),
        (message(datatype="BYTES"), {}, "datatype"),
        (message(shape=[1, 0, 3]), {}, "is empty"),
        (message(shape=[1, 3]), {}, "batch axis"),
        (message(shape=[1, 3, 1]), {}, "takes (steps, 3)"),
        (message(shape=[1, 10**12, 3]), {}, "its data has shape [3]"),
        (message(shape=[1, 2, 3], data=[[1, 2], [3, 4], [5, 6]]), {}, "its data has shape [3, 2]"),
        (message(data=[1, None, 3]), {}, "values that are missing"),
        (message(data=[1, np.nan, 3]), {}, "values that are missing"),
        (message(data=[1, np.inf, 3]), {}, "not valid JSON"),
        (message(data=[1, 1e39, 3]), {}, "does not fit"),
        (message(data=[1, "2", 3]), {}, "Give numbers"),
        ({**message(), "parameters": {"task": "generate"}}, {}, "max_tokens"),
        ({**message(), "parameters": {"task": "forecast", "steps": 0}}, {}, "1 or more"),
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
