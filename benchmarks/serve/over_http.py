"""The server under 32 clients: beside its peers, and through a long run with faults."""

import asyncio
import itertools
import re
import shutil
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnx
import uvloop

from benchmarks.measure import print_table
from benchmarks.serve import servers
from benchmarks.serve.workload import FOLDER, MAIN, Shape, assert_same, ragged
from serving import Predictor

CLIENTS, ROUNDS, SECONDS = 32, 3, 1.5
CONTENT_LENGTH = re.compile(rb"\ncontent-length: *(\d+)", re.IGNORECASE)
VERSION = re.compile(rb'"model_version":"(\d+)"')
# Workers, largest batch and longest wait: the fastest of the settings in docs/speed-serving.md.
LITSERVE, MLSERVER = (1, 32, 0.01), (2, 16, 0.02)

Ask = Callable[[bytes], Awaitable[tuple[int, bytes]]]


def with_clients(port: int, client: Callable[[Ask], Awaitable[None]]) -> None:
    """Run the clients, each on a connection of its own. They send prepared bytes, so cost little CPU."""

    async def connect() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)

        async def ask(request: bytes) -> tuple[int, bytes]:
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            return int(head[9:12]), await reader.readexactly(int(CONTENT_LENGTH.findall(head)[0]))

        await client(ask)
        writer.close()

    async def run() -> None:
        await asyncio.gather(*(connect() for _ in range(CLIENTS)))

    uvloop.run(run())


def load(port: int, requests: list[bytes], seconds: float) -> tuple[float, float, float, dict[int, bytes]]:
    """Return requests a second, the median and 99th percentile in ms, and each request's last answer."""
    turns, latencies, answers, start = itertools.cycle(enumerate(requests)), [], {}, time.perf_counter()

    async def client(ask: Ask) -> None:
        while (sent := time.perf_counter()) < start + seconds:
            index, request = next(turns)
            status, answers[index] = await ask(request)
            latencies.append(time.perf_counter() - sent)
            assert status == 200, answers[index]

    with_clients(port, client)
    return len(latencies) / (time.perf_counter() - start), *np.percentile(latencies, [50, 99]) * 1e3, answers


def http(shapes: tuple[Shape, ...] = (Shape("GRU", 16, 32), MAIN)) -> None:
    rows = []
    for shape in shapes:
        model, records = shape.export(), ragged(500, shape.width)
        expected = Predictor(model).predict(records)
        with ExitStack() as stack:
            ours = stack.enter_context(servers.our_server(model))
            litserve = stack.enter_context(servers.litserve(shape.export("lengths"), *LITSERVE))
            mlserver = stack.enter_context(servers.mlserver(shape.export("lengths"), *MLSERVER))
            entrants = {
                "gated-serving, binary": (ours, servers.triton_request, servers.triton_answer),
                "gated-serving, JSON numbers": (ours, servers.json_request, servers.json_answer),
                "LitServe, base64": (litserve, servers.litserve_request, servers.litserve_answer),
                "MLServer, base64": (mlserver, servers.mlserver_request, servers.json_answer),
            }
            requests = {name: [write(model, x) for x in records] for name, (_, write, _) in entrants.items()}
            samples = {name: [] for name in entrants}
            for seconds in (0.5, *[SECONDS] * ROUNDS):
                for name, (server, _, read) in entrants.items():
                    *figures, answers = load(server.port, requests[name], seconds)
                    assert_same([read(body) for body in answers.values()], [expected[i] for i in answers])
                    samples[name].append(figures)
        medians = {name: np.median(figures[1:], axis=0) for name, figures in samples.items()}
        best_peer = max(figures[0] for name, figures in medians.items() if not name.startswith("gated"))
        for name, (rate, p50, p99) in medians.items():
            rows.append([shape, name, f"{rate:,.0f}", f"{p50:.1f}", f"{p99:.1f}", f"{rate / best_peer:.2f}x"])
    header = ["Model", "Server and wire format", "Requests/s", "p50, ms", "p99, ms", "To the better peer"]
    print_table(f"HTTP, {CLIENTS} clients, ragged requests", header, rows)


def fairness(shapes: tuple[Shape, ...] = (Shape("GRU", 16, 32), MAIN), seconds: float = 6) -> None:
    """One client of small requests, alone and beside four that each send 100,000 steps again and again."""
    rows = []
    for shape in shapes:
        model, rng = shape.export("streaming"), np.random.default_rng(0)
        small, large = (rng.standard_normal((steps, shape.width), np.float32) for steps in (200, 100_000))
        small_requests = {
            "200 steps": servers.triton_request(model, small),
            "stream step": servers.triton_request(model, small[:1], sequence_id=1, sequence_start=True),
        }
        loads = {"nothing": None, "binary": servers.triton_request(model, large)}
        if shape.width <= 16:  # wider, they would pass the limit on a body
            loads["JSON"] = servers.json_request(model, large)
            loads["30 MB of `[],`"] = servers.post(
                f"/v2/models/{model.stem}/infer",
                b'{"inputs":[{"name":"x","datatype":"FP32","shape":[1,1,16],"data":[%b[]]}]}'
                % (b"[]," * 10**7),
                {},
            )
        for name, heavy in loads.items():
            with servers.our_server(model) as server, ThreadPoolExecutor(4) as pool:
                end = time.perf_counter() + (seconds if heavy else 1)
                others = [pool.submit(_repeat, server.port, [heavy], end) for _ in range(4 if heavy else 0)]
                times = _repeat(server.port, list(small_requests.values()), end, pause=0.002)
                peak = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())
                longer = [f"{np.median([t for own in others for t in own.result()]):.2f}" if heavy else ""]
            p99 = [f"{np.percentile(times[index::2], 99) * 1e3:.1f}" for index in range(2)]
            rows.append([shape, name, *p99, *longer, f"{int(peak[0]) / 1e3:.0f}"])
    header = ["Model", "Beside", "200 steps, p99 ms", "Stream step, p99 ms", "Large, s", "Peak MB"]
    print_table("Small requests beside four large ones", header, rows)


def _repeat(port: int, requests: list[bytes], end: float, pause: float = 0) -> list[float]:
    times, turns = [], itertools.cycle(requests)
    with servers.connect(port) as connection:
        while (sent := time.perf_counter()) < end:
            status, answer = servers.exchange(connection, request := next(turns))
            assert status == (400 if request.endswith(b"[]]}]}") else 200), answer
            times.append(time.perf_counter() - sent)
            time.sleep(pause)
    return times


def soak(total: int = 100_000) -> None:
    """Mix whole sequences, streams, abandoned streams, bad requests and dropped connections.

    Meanwhile versions with other weights come and go, and every third one is broken.
    """
    model, records = MAIN.export("streaming"), ragged(500, MAIN.width)
    folder, contents = FOLDER / "repository" / model.stem, [model.read_bytes(), _halved(model)]
    shutil.rmtree(folder.parent, ignore_errors=True)

    def publish(version: int) -> Path:
        (path := folder / str(version) / "model.onnx").parent.mkdir(parents=True)
        path.write_bytes(contents[version % 2][: -99 if version % 3 == 0 else None])
        shutil.rmtree(folder / str(version - 3), ignore_errors=True)
        return path

    expected = {version % 2: Predictor(publish(version)).predict(records) for version in (1, 2)}
    versions, newest, due = set(), 2, time.monotonic() + 2
    good = [servers.triton_request(model, x) for x in records]
    spoiled = [records[0] * np.nan, records[1][:, 1:], records[2][:0]]
    bad = [servers.triton_request(model, x) for x in spoiled] + [
        servers.post(f"/v2/models/{model.stem}/infer", b"{", {})
    ]
    rng, counts, resident, ids = np.random.default_rng(0), Counter(), {}, itertools.count(1)

    async def client(ask: Ask) -> None:
        nonlocal newest, due

        async def expect(kind: str, request: bytes, status: int, index: int | None = None) -> int:
            got, body = await ask(request)
            counts[kind] += 1
            counts["wrong"] += got != status
            if got != 200:
                return 0
            versions.add(version := int(VERSION.findall(body)[0]))
            if index is not None:
                difference = np.abs(servers.triton_answer(body) - expected[version % 2][index]).max()
                counts["wrong"] += not difference < 1e-4
            return version

        while (sent := counts.total() - counts["wrong"]) < total:
            if time.monotonic() > due:
                publish(newest := newest + 1)
                due += 2
            if sent * 5 // total not in resident:
                resident[sent * 5 // total] = server.process.memory_info().rss
            index, dice = rng.integers(len(records)), rng.random()
            if dice < 0.05:
                counts["dropped"] += 1
                _, writer = await asyncio.open_connection("127.0.0.1", server.port)
                writer.write(good[index][: None if index % 2 else -20])
                writer.close()
            elif dice < 0.15:
                await expect("bad", bad[index % len(bad)], 400)
            elif dice < 0.25 and len(records[index]) > 1:
                key, (first, last) = next(ids), np.array_split(records[index], 2)
                began = await expect(
                    "stream", servers.triton_request(model, first, sequence_id=key, sequence_start=True), 200
                )
                if key % 4:  # the rest are left to expire
                    await expect("bad", servers.triton_request(model, last * np.nan, sequence_id=key), 400)
                    ending = servers.triton_request(model, last, sequence_id=key, sequence_end=True)
                    ended = await expect("stream", ending, 200, index)
                    counts["wrong"] += began != ended
            else:
                await expect("whole", good[index], 200, index)

    with servers.our_server(folder.parent, "--stream-idle", 2) as server:
        with_clients(server.port, client)
        resident[5] = server.process.memory_info().rss
    kinds = ["whole", "stream", "bad", "dropped", "wrong"]
    print_table(
        f"{total:,} requests with faults, {MAIN}",
        [*kinds, "versions"],
        [[*(f"{counts[kind]:,}" for kind in kinds), len(versions)]],
    )
    marks = [f"{fifth * total // 5:,}" for fifth in resident]
    print_table(
        "The server's resident MB, by requests sent", marks, [[f"{b / 1e6:.0f}" for b in resident.values()]]
    )
    if counts["wrong"]:
        raise SystemExit("The server gave wrong answers.")


def _halved(model: Path) -> bytes:
    proto = onnx.load(model)
    for tensor in proto.graph.initializer:
        if len(tensor.dims) == 3:
            tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) / 2, tensor.name))
    return proto.SerializeToString()
