"""The server under 32 clients: beside its peers, and through a long run with faults."""

import asyncio
import itertools
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import ExitStack

import numpy as np
import uvloop

from benchmarks.measure import print_table
from benchmarks.serve import servers
from benchmarks.serve.workload import MAIN, Shape, assert_same, ragged
from serving import Predictor

CLIENTS, ROUNDS, SECONDS = 32, 3, 1.5
CONTENT_LENGTH = re.compile(rb"\ncontent-length: *(\d+)", re.IGNORECASE)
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


def soak(total: int = 100_000) -> None:
    """Mix whole sequences, streams, abandoned streams, bad requests and dropped connections."""
    model, records = MAIN.export("streaming"), ragged(500, MAIN.width)
    expected = Predictor(model).predict(records)
    good = [servers.triton_request(model, x) for x in records]
    spoiled = [records[0] * np.nan, records[1][:, 1:], records[2][:0]]
    bad = [servers.triton_request(model, x) for x in spoiled] + [
        servers.post(f"/v2/models/{model.stem}/infer", b"{", {})
    ]
    rng, counts, resident, ids = np.random.default_rng(0), Counter(), {}, itertools.count(1)

    async def client(ask: Ask) -> None:
        async def expect(kind: str, request: bytes, status: int, answer: np.ndarray | None = None) -> None:
            got, body = await ask(request)
            counts[kind] += 1
            counts["wrong"] += got != status or (
                answer is not None and not np.abs(servers.triton_answer(body) - answer).max() < 1e-4
            )

        while (sent := counts.total() - counts["wrong"]) < total:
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
                await expect(
                    "stream", servers.triton_request(model, first, sequence_id=key, sequence_start=True), 200
                )
                if key % 4:  # the rest are left to expire
                    await expect("bad", servers.triton_request(model, last * np.nan, sequence_id=key), 400)
                    ending = servers.triton_request(model, last, sequence_id=key, sequence_end=True)
                    await expect("stream", ending, 200, expected[index])
            else:
                await expect("whole", good[index], 200, expected[index])

    with servers.our_server(model, "--stream-idle", 2) as server:
        with_clients(server.port, client)
        resident[5] = server.process.memory_info().rss
    kinds = ["whole", "stream", "bad", "dropped", "wrong"]
    print_table(f"{total:,} requests with faults, {MAIN}", kinds, [[f"{counts[kind]:,}" for kind in kinds]])
    marks = [f"{fifth * total // 5:,}" for fifth in resident]
    print_table(
        "The server's resident MB, by requests sent", marks, [[f"{b / 1e6:.0f}" for b in resident.values()]]
    )
    if counts["wrong"]:
        raise SystemExit("The server gave wrong answers.")
