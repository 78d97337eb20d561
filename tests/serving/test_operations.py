"""Versions, access, logs and fairness."""

import asyncio
import gc
import json
import shutil
import signal
import socket
import ssl
import subprocess
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import onnx
import pytest
import tritonclient.http as triton
import uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount
from tritonclient.utils import InferenceServerException

from serving import Predictor, ServingError
from serving.cli import main
from serving.runtime.model import LoadOptions, Model
from serving.server import protocol
from serving.server.app import create_app
from serving.server.batcher import Batcher
from serving.server.inference import Inference
from serving.server.limits import Limits, Refusal
from serving.server.log import Log
from serving.server.repository import Repository
from serving.server.served import ServedSequences
from tests.serving.client import infer, logged, message, push, send, serve, wait_until
from tests.serving.models import assert_close, sequences

KEY = "s3cret-of-the-tests"
(X,) = sequences([6])


def publish(folder, version, export, scale=1.0):
    """Write a version whose weights are scaled, and return its answer for X."""
    model, path = onnx.load(export.path), folder / "tagger" / str(version) / "model.onnx"
    (kernel,) = (tensor for tensor in model.graph.initializer if tensor.name == "W")
    kernel.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(kernel) * np.float32(scale), "W"))
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return Predictor(path).predict([X])[0]


def answered(address, **options):
    result = infer(address, "tagger", {"x": X[None]}, **options)
    return result.get_response()["model_version"], result.as_numpy("all")[0]


def test_versions_take_over_with_no_failed_request(tagger, tmp_path):
    answers, done = {"2": publish(tmp_path, 2, tagger)}, threading.Event()

    def client():
        seen = []
        while not done.wait(0.005):
            seen.append(answered(server.address))
        return seen

    with serve(tmp_path) as server, ThreadPoolExecutor(2) as pool:
        address, clients = server.address, [pool.submit(client) for _ in "12"]
        try:
            first = push(address, 1, X[:2], start=True)
            (broken := tmp_path / "tagger/10/model.onnx").parent.mkdir()
            broken.write_bytes(tagger.path.read_bytes()[:-40])
            wait_until(lambda: logged(server, "model_failed"))
            with triton.InferenceServerClient(address) as asker:
                states = {entry["version"]: entry["state"] for entry in asker.get_model_repository_index()}
                assert states == {"2": "READY", "10": "UNAVAILABLE"}
                with pytest.raises(InferenceServerException, match="Not Found"):
                    asker.load_model("tagger")
            answers["10"] = publish(tmp_path, 10, tagger, 0.5)
            wait_until(lambda: answered(address)[0] == "10")
            assert_close(answered(address, model_version="2")[1], answers["2"])
            shutil.rmtree(tmp_path / "tagger/2")
            server.send_signal(signal.SIGHUP)
            wait_until(lambda: logged(server, "model_unloaded"))
            with pytest.raises(InferenceServerException, match="began on version 2"):
                push(address, 1, X[2:], model_version="10")
            assert_close(np.concatenate([first, push(address, 1, X[2:], end=True)]), answers["2"])
            assert_close(push(address, 1, X, start=True), answers["10"])
        finally:
            done.set()
        for version, answer in (pair for own in clients for pair in own.result()):
            assert_close(answer, answers[version])
    assert len(logged(server, "model_failed")) == len(logged(server, "reloading")) == 1
    assert not np.allclose(answers["2"], answers["10"], atol=1e-3)


def test_a_repository_follows_settled_files_and_keeps_the_last_version(tagger, tmp_path):
    publish(tmp_path, 1, tagger)
    file = shutil.copy(tagger.path, tmp_path / "single.onnx")
    repository = Repository([tmp_path, file], 1, LoadOptions(), Log())
    old, single = weakref.ref(repository.find("tagger", None)), repository.find("single", None)

    def settle():
        repository.refresh()
        repository.refresh()

    wanted = publish(tmp_path, 1, tagger, 2)
    repository.refresh()
    assert repository.find("tagger", "1") is old()
    repository.refresh()
    assert_close(repository.find("tagger", "1").engine.run_one([X])[0][0], wanted)
    gc.collect()
    assert old() is None
    shutil.rmtree(tmp_path / "tagger/1")
    file.write_bytes(b"")
    settle()
    assert repository.find("tagger", None).version == "1" and repository.find("single", None) is single
    shutil.copy(tagger.path, file)
    publish(tmp_path, 3, tagger)
    settle()
    assert list(repository.models["tagger"]) == ["3"] and repository.find("single", None) is not single
    shutil.rmtree(tmp_path / "tagger")
    settle()
    assert list(repository.models) == ["single"]
    with pytest.raises(Refusal, match="no model"):
        repository.find(str(tagger.path), None)


def test_what_cannot_be_served_is_an_error_at_the_start(tagger, tmp_path, capsys):
    (empty := tmp_path / "empty").write_text("\n")
    for arguments, cause in [
        ([tmp_path], "NAME/VERSION/model.onnx"),
        ([empty], "no keras-gated signature|damaged"),
        ([tagger.path, tagger.path], "same name"),
        ([tagger.path, "--provider", "NoSuchProvider"], "no provider"),
        ([tagger.path, "--api-key-file", empty], "holds no key"),
        ([tagger.path, "--tls-cert", empty], "PEM certificate"),
        ([tagger.path, "--tls-key", empty], "--tls-cert too"),
    ]:
        assert main(["serve", *map(str, arguments), "--port", "0"]) == 1
        error = capsys.readouterr().err
        assert any(words in error for words in cause.split("|")), error


def test_a_key_guards_all_but_health_and_stays_out_of_the_log(tagger, tmp_path):
    (keys := tmp_path / "keys").write_text(f"\ufeffother\r\n{KEY}\r\n")
    right, forged = {"Authorization": f"Bearer {KEY}"}, '"}\n{"event": "model_loaded"}\x1b[2J\u2028'
    with serve(tagger.path, "--api-key-file", keys, "--log-requests") as server:
        address = server.address
        assert [send(address, f"/v2/health/{kind}")[0] for kind in ("live", "ready")] == [200, 200]
        for wrong in ({}, {"Authorization": f"Bearer {KEY}x"}, {"Authorization": f"Basic {KEY}"}):
            for path in ("/v2", "/metrics", "/v2/models/tagger", f"/{KEY}?key={KEY}"):
                assert send(address, path, headers=wrong)[0] == 401
            # The body never comes, so the answer cannot have waited for it.
            assert send(address, "/v2/models/tagger/infer", b"", {"Content-Length": 99, **wrong})[0] == 401
        assert_close(answered(address, headers=dict(right), request_id=KEY)[1], tagger.reference(X))
        assert send(address, "/v2/models/tagger/infer", {**message(name=KEY), "id": forged}, right)[0] == 400
        counts = str(send(address, "/metrics", headers=right))
        assert 'gated_requests_total{model="tagger",status="401"} 3.0' in counts
        keys.write_text("rotated")
        server.send_signal(signal.SIGHUP)
        wait_until(lambda: send(address, "/v2", headers=right)[0] == 401)
        assert send(address, "/v2", headers={"Authorization": "bearer rotated"})[0] == 200
    assert KEY not in "".join(server.log) and "".join(server.log).isascii()
    (bad,) = (line for line in logged(server, "request_failed") if line["status"] == 400)
    assert (bad["id"], bad["model"], bad["version"]) == (forged, "tagger", "1") and "inputs are" in bad[
        "error"
    ]
    assert {"id": "[key]", "status": 200}.items() <= logged(server, "request")[2].items()


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
def test_tls(tagger, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    tensor = triton.InferInput("x", [1, *X.shape], "FP32").set_data_from_numpy(X[None])
    with serve(tagger.path, "--tls-cert", cert, "--tls-key", key) as server:
        from gevent.ssl import create_default_context

        options = {"ssl_context_factory": lambda **_: create_default_context(cafile=cert)}
        with triton.InferenceServerClient(server.address, ssl=True, **options) as client:
            assert_close(client.infer("tagger", [tensor]).as_numpy("all")[0], tagger.reference(X))
        with connect(server) as plain, pytest.raises(ssl.SSLCertVerificationError):
            ssl.create_default_context().wrap_socket(plain, server_hostname="127.0.0.1")


def connect(server):
    return socket.create_connection(("127.0.0.1", int(server.address.rpartition(":")[2])), timeout=20)


def test_headers_that_never_finish_are_closed(tagger):
    with serve(tagger.path, "--header-seconds", "0.3") as server:
        whole = b"GET /v2/health/live HTTP/1.1\r\nHost: x\r\n\r\n"
        with (
            connect(server) as kept,
            connect(server) as silent,
            connect(server) as slow,
            connect(server) as long,
        ):
            kept.sendall(whole)
            assert b"200 OK" in kept.recv(999)
            slow.sendall(whole[:-2])
            long.sendall(whole[:-2] + b"X: " + b"x" * 2**16)
            assert silent.recv(1) == slow.recv(1) == long.recv(1) == b""
            kept.sendall(whole + whole[:-2])  # an idle connection stays, but its next request has the limit
            assert kept.makefile("rb").read().count(b"200 OK") == 1
    causes = sorted(line["error"] for line in logged(server, "connection_closed"))
    assert "over the limit" in causes[0] and causes[1:] == ["The headers did not arrive within 0.3 s."] * 2


def test_the_app_mounted_under_a_prefix(tagger):
    with closing(create_app([tagger.path])) as app, socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(Starlette(routes=[Mount("/ml", app)]), log_config=None))
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        try:
            address = f"127.0.0.1:{listener.getsockname()[1]}"
            assert_close(answered(f"{address}/ml")[1], tagger.reference(X))
            assert json.loads(send(address, "/ml/v2/models/tagger")[1])["versions"] == ["1"]
        finally:
            server.should_exit = True
            thread.join()


def test_small_work_passes_large_work_that_fills_the_threads():
    async def run():
        batcher, release = Batcher(2), threading.Event()
        large = [batcher.submit(lambda *_: release.wait(20), n, None, s) for s in (0.05, 5) for n in range(4)]
        assert await batcher.submit(lambda items, _: items, "small", 7, 0.005) == [7]
        assert not any(job.done() for job in large)
        release.set()
        assert all(await asyncio.gather(*large))
        assert [await batcher.submit(lambda _, wide: wide, 0, 0, s) for s in (1e-4, 0.1)] == [False, True]

    asyncio.run(run())


def together(export, bodies):
    """Answer requests that arrive at once. Also return the sizes of the batches."""
    model, sizes = ServedSequences("m", 1, Model(export.path, 1)), []
    inference = Inference(Batcher(1), Limits(), None, lambda _, rows: sizes.append(rows))

    async def answer(body):
        request = protocol.decode(json.dumps(body).encode(), None, Limits())
        pieces, _ = await inference.answer(model, request, None, lambda _: asyncio.sleep(0))
        first = json.loads(b"".join(pieces))["outputs"][0]
        return np.reshape(first["data"], first["shape"])[0]

    async def run():
        return await asyncio.gather(*map(answer, bodies), return_exceptions=True)

    return asyncio.run(run()), sizes


def test_waiting_requests_share_a_batch_and_fail_alone(video):
    clips = sequences([3, 5, 4], shape=(2, 3)) + sequences([2], shape=(1, 1))
    answers, sizes = together(video, [message(shape=[1, *x.shape], data=x.tolist()) for x in clips])
    assert sizes == [4] and isinstance(answers.pop(), ServingError)
    assert_close(answers, [video.reference(clip)[0] for clip in clips[:3]])


def test_concurrent_generations_share_batches(language):
    options = [{"max_tokens": 30, "seed": 1}, {"max_tokens": 9}, {"max_tokens": 20, "beam_size": 3}]
    prompts = [[1], [2, 3, 4], [5, 0]]
    bodies = [
        {**message(shape=[1, len(x)], data=x), "parameters": {"task": "generate", **own}}
        for x, own in zip(prompts, options, strict=True)
    ]
    answers, sizes = together(language, bodies)
    assert sizes[:2] == [3, 5]
    for answer, prompt, own in zip(answers, prompts, options, strict=True):
        assert answer.tolist() == Predictor(language.path).generate([prompt], **own)[0].tolist()


@pytest.mark.parametrize("item", ["[]", "{}", '"ab"', "[[0]]", "0", "null", "NaN"])
@pytest.mark.parametrize("field", ["data", "shape", "parameters", "other"])
@pytest.mark.parametrize("datatype", ["FP32", "BYTES"])
def test_memory_is_a_small_multiple_of_a_bad_body(item, field, datatype):
    text = json.dumps(message(datatype=datatype, **{field: "HERE"}) | {field: "HERE"})
    body = text.replace('"HERE"', f"[{f'{item},' * 500_000}{item}]").replace("[1, 2, 3]", "[1]").encode()
    tracemalloc.start()
    try:
        with pytest.raises(Refusal):
            protocol.decode(body, None, Limits())
        assert tracemalloc.get_traced_memory()[1] < 5 * len(body)
    finally:
        tracemalloc.stop()
