"""Starts each server on loopback, and writes requests in its wire format."""

import base64
import functools
import http.client
import json
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from benchmarks.measure import peer_python
from serving import Predictor
from serving.signature import Tensor

PEERS = Path(__file__).parent / "peers"


@dataclass
class Server:
    port: int
    process: psutil.Popen


def post(path: str, body: bytes, headers: Mapping[str, object]) -> bytes:
    lines = [
        f"{k}: {v}\r\n" for k, v in {"Host": "127.0.0.1", "Content-Length": len(body), **headers}.items()
    ]
    return f"POST {path} HTTP/1.1\r\n{''.join(lines)}\r\n".encode() + body


def post_json(path: str, message: object) -> bytes:
    return post(path, json.dumps(message).encode(), {"Content-Type": "application/json"})


def connect(port: int) -> socket.socket:
    return socket.create_connection(("127.0.0.1", port), timeout=30)


def exchange(connection: socket.socket, request: bytes) -> tuple[int, bytes]:
    connection.sendall(request)
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, response.read()


def ask(port: int, request: bytes) -> tuple[int, bytes]:
    with connect(port) as connection:
        return exchange(connection, request)


@functools.cache
def input_of(model: Path) -> Tensor:
    return Predictor(model).signature.inputs[0]


def triton_request(model: Path, record: np.ndarray, **parameters: object) -> bytes:
    """What tritonclient sends by default: raw tensors both ways."""
    tensor = {"name": input_of(model).name, "shape": [1, *record.shape], "datatype": "FP32"}
    inputs = [{**tensor, "parameters": {"binary_data_size": record.nbytes}}]
    head = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True, **parameters}}).encode()
    return post(
        f"/v2/models/{model.stem}/infer",
        head + record.tobytes(),
        {"Inference-Header-Content-Length": len(head)},
    )


def triton_answer(body: bytes) -> np.ndarray:
    head, end = json.JSONDecoder().raw_decode(body.decode("latin-1"))
    return np.frombuffer(body[end:], np.float32).reshape(head["outputs"][0]["shape"][1:])


def json_request(model: Path, record: np.ndarray) -> bytes:
    data = [float(str(value)) for value in record.ravel()]  # no more digits than float32 needs
    tensor = {"name": input_of(model).name, "shape": [1, *record.shape], "datatype": "FP32", "data": data}
    return post_json(f"/v2/models/{model.stem}/infer", {"inputs": [tensor]})


def json_answer(body: bytes) -> np.ndarray:
    return np.array(json.loads(body)["outputs"][0]["data"])


def mlserver_request(model: Path, record: np.ndarray) -> bytes:
    """One string for each sequence is the only way that MLServer's batching keeps ragged requests apart."""
    tensor = {"name": "x", "shape": [1], "datatype": "BYTES", "data": [base64.b64encode(record).decode()]}
    return post_json("/v2/models/peer/infer", {"inputs": [tensor]})


def litserve_request(model: Path, record: np.ndarray) -> bytes:
    return post_json("/predict", {"x": base64.b64encode(record).decode()})


def litserve_answer(body: bytes) -> np.ndarray:
    return np.frombuffer(base64.b64decode(json.loads(body)["y"]), np.float32)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def running(command: Sequence[object], port: int, ready: str, **variables: object) -> Iterator[Server]:
    """Run a server, in a process group of its own, once `ready` answers 200."""
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w+") as log:
        process = psutil.Popen(
            list(map(str, command)),
            cwd=folder,
            env=environment,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            deadline, status = time.monotonic() + 60, 0
            while status != 200:
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"{command} did not start:\n{Path(log.name).read_text()}")
                time.sleep(0.005)
                with suppress(OSError):
                    status = ask(port, f"GET {ready} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n".encode())[0]
            yield Server(port, process)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def our_server(*arguments: object) -> AbstractContextManager[Server]:
    port = free_port()
    return running(
        [sys.executable, "-m", "serving", "serve", *arguments, "--port", port], port, "/v2/health/ready"
    )


def _hook(model: Path) -> dict[str, object]:
    tensor = input_of(model)
    return {
        "PYTHONPATH": PEERS,
        "PEER_MODEL": json.dumps([str(model), tensor.name, tensor.lengths, tensor.shape[1]]),
    }


def litserve(model: Path, workers: int, batch: int, wait: float) -> AbstractContextManager[Server]:
    port = free_port()
    command = [peer_python("litserve"), PEERS / "with_litserve.py", port, workers, batch, wait]
    return running(command, port, "/health", **_hook(model))


def mlserver(model: Path, workers: int, batch: int, wait: float) -> AbstractContextManager[Server]:
    port = free_port()
    return running(
        [peer_python("mlserver").with_name("mlserver"), "start", "."],
        port,
        "/v2/models/peer/ready",
        MLSERVER_HOST="127.0.0.1",
        MLSERVER_HTTP_PORT=port,
        MLSERVER_GRPC_PORT=free_port(),
        MLSERVER_METRICS_ENDPOINT="",
        MLSERVER_DEBUG="false",
        MLSERVER_GZIP_ENABLED="false",
        MLSERVER_PARALLEL_WORKERS=workers,
        MLSERVER_MODEL_NAME="peer",
        MLSERVER_MODEL_IMPLEMENTATION="with_mlserver.Runtime",
        MLSERVER_MODEL_MAX_BATCH_SIZE=batch,
        MLSERVER_MODEL_MAX_BATCH_TIME=wait,
        **_hook(model),
    )
