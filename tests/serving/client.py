"""Starts a server, and calls it as users do."""

import http.client
import json
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager

import tritonclient.http as triton
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import np_to_triton_dtype

from tests.serving.models import WIDTH


@contextmanager
def serve(*arguments):
    """The process gets its `address`, and a `log` that grows."""
    command = [sys.executable, "-m", "serving", "serve", *arguments, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        first, process.log = process.stderr.readline().strip(), []
        reader = threading.Thread(target=lambda: [process.log.append(line) for line in process.stderr])
        reader.start()
        try:
            process.address = first.rpartition("://")[2]
            assert process.address.startswith("127.0.0.1:"), first
            yield process
        finally:
            process.terminate()
            reader.join()
        assert process.wait(20) == 0
        assert not [line for line in logged(process) if "trace" in line]


def logged(process, event=None):
    return [line for line in map(json.loads, process.log.copy()) if event in (None, line["event"])]


def infer(address, model, tensors, binary=True, **options):
    inputs = [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array, binary
        )
        for name, array in tensors.items()
    ]
    with triton.InferenceServerClient(address) as client:
        return client.infer(model, inputs, **options)


def push(address, key, chunk, start=False, end=False, **more):
    options = {"sequence_id": key, "sequence_start": start, "sequence_end": end}
    return infer(address, "tagger", {"x": chunk[None]}, **options, **more).as_numpy("all")[0]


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
