"""`Predictor` and streams beside bare onnxruntime sessions."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import openvino

from benchmarks.measure import clocked, interleave, peak_flops, print_table
from benchmarks.serve.workload import Shape, assert_same, ragged
from serving import Predictor

SHAPES = [Shape(family, *size) for size in ((16, 32), (64, 128), (128, 256)) for family in ("GRU", "LSTM")]
NARROW = [Shape(family, *size) for size in ((6, 16), (40, 64)) for family in ("GRU", "LSTM")]


def open_session(path: Path) -> onnxruntime.InferenceSession:
    onnxruntime.set_default_logger_severity(3)
    return onnxruntime.InferenceSession(path)


def sorted_by_hand(run: Callable[..., np.ndarray], records: list[np.ndarray], rows: int) -> np.ndarray:
    """What a careful user writes: sort by length, pad each run of `rows` records, and pass the lengths."""
    order, results = np.argsort([len(record) for record in records]), []
    for start in range(0, len(records), rows):
        batch = [records[index] for index in order[start : start + rows]]
        lengths = np.array([len(record) for record in batch], np.int32)
        block = np.zeros((len(batch), lengths[-1], batch[0].shape[1]), np.float32)
        for row, record in enumerate(batch):
            block[row, : len(record)] = record
        results.append(run(block, lengths))
    return np.concatenate(results)[np.argsort(order)]


def peers(shape: Shape) -> dict[str, Callable[..., np.ndarray]]:
    """A default onnxruntime session, and OpenVINO in float32, whose fast operators take no lengths."""
    session = open_session(shape.export("lengths"))
    names = [value.name for value in (*session.get_inputs(), *session.get_overridable_initializers())]
    compiled = openvino.Core().compile_model(
        shape.export("steps"), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    request = compiled.create_infer_request()

    def last_steps(block: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        return request.infer([block], share_inputs=True, share_outputs=True)[0][
            np.arange(len(block)), lengths - 1
        ]

    return {
        "onnxruntime": lambda *feeds: session.run(None, dict(zip(names, feeds, strict=True)))[0],
        "OpenVINO": last_steps,
    }


def batch(shapes: list[Shape] = sorted(NARROW + SHAPES, key=lambda shape: shape.units)) -> None:  # noqa: B008
    rows = []
    for shape in shapes:
        records = ragged(2000, shape.width)
        runs = {"ours": partial(Predictor(shape.export()).predict, records)}
        for name, peer in peers(shape).items():
            sizes = {size: partial(sorted_by_hand, peer, records, size) for size in (16, 64)}
            times = interleave({size: clocked(run, 0.01) for size, run in sizes.items()}, 1, warm_up=False)
            runs[name] = sizes[min(times, key=times.get)]
            assert_same(runs["ours"](), runs[name]())
        times = interleave({name: clocked(run, 0.2) for name, run in runs.items()}, 3, warm_up=False)
        (ours, *others), flops = times.values(), sum(map(len, records)) * shape.flops_per_step
        ratios = [f"{min(others) / ours:.2f}x", f"{flops / ours / peak_flops():.0%}"]
        rows.append([shape, *(f"{t * 1e3:.1f}" for t in times.values()), *ratios])
    print_table(
        f"2,000 ragged sequences, ms (peak {peak_flops() / 1e9:.0f} GFLOP/s)",
        ["Model", "Predictor", "onnxruntime, sorted", "OpenVINO, sorted", "To the faster", "Of peak"],
        rows,
    )


def single() -> None:
    rows = []
    for shape in SHAPES:
        predictor, session = Predictor(shape.export()), open_session(shape.export())
        record = np.random.default_rng(0).standard_normal((10, shape.width), np.float32)
        bare = partial(session.run, None, {session.get_inputs()[0].name: record[None]})
        assert_same(predictor.predict([record]), bare()[0])
        times = interleave(
            {"ours": clocked(partial(predictor.predict, [record]), 0.05), "bare": clocked(bare, 0.05)}
        )
        rows.append([shape, *(f"{t * 1e6:.0f}" for t in (*times.values(), times["ours"] - times["bare"]))])
    print_table(
        "One sequence of 10 steps, microseconds", ["Model", "Predictor", "Bare session", "Added"], rows
    )


class BareStream:
    """The least that a user of a plain session writes to keep a stream."""

    def __init__(self, session: onnxruntime.InferenceSession, predictor: Predictor) -> None:
        signature = predictor.signature
        self.session, self.input = session, signature.inputs[0].name
        self.names = [signature.outputs[0].name, *(state.output for state in signature.states)]
        self.feeds = {state.name: np.zeros((1, *state.shape), state.dtype) for state in signature.states}
        self.states = list(self.feeds)

    def push(self, chunk: np.ndarray) -> np.ndarray:
        self.feeds[self.input] = chunk[None]
        output, *states = self.session.run(self.names, self.feeds)
        self.feeds.update(zip(self.states, states, strict=True))
        return output[0]


def push_each(streams: list, chunks: np.ndarray) -> list[np.ndarray]:
    return [stream.push(chunk) for stream, chunk in zip(streams, chunks, strict=True)]


def streams() -> None:
    one, many = [], []
    for shape in SHAPES[:4]:
        predictor, session = Predictor(shape.export("streaming")), open_session(shape.export("streaming"))
        chunks = np.random.default_rng(0).standard_normal((1000, 1, shape.width), np.float32)
        together, apart = ([predictor.stream() for _ in chunks] for _ in range(2))
        bare = [BareStream(session, predictor) for _ in chunks]
        runs = {
            "batched": partial(predictor.push, together, chunks),
            "loop": partial(push_each, apart, chunks),
            "bare loop": partial(push_each, bare, chunks),
        }
        for _ in range(2):
            batched, *others = (run() for run in runs.values())
            assert_same([batched] * 2, others)
        times = interleave({name: clocked(run) for name, run in runs.items()})
        ratios = [f"{times[loop] / times['batched']:.1f}x" for loop in ("loop", "bare loop")]
        many.append([shape, *(f"{t * 1e3:.1f}" for t in times.values()), *ratios])
        call = partial(session.run, bare[0].names, bare[0].feeds)
        times = interleave(
            {"ours": clocked(partial(apart[0].push, chunks[0]), 0.05), "bare": clocked(call, 0.05)}
        )
        one.append(
            [shape, *(f"{t * 1e6:.1f}" for t in times.values()), f"{times['ours'] / times['bare']:.2f}x"]
        )
    print_table("One step of one stream, microseconds", ["Model", "Stream.push", "Bare call", "Ratio"], one)
    print_table(
        "1,000 streams a step each, ms",
        ["Model", "Predictor.push", "Loop of Stream.push", "Loop of bare calls", "To ours", "To bare"],
        many,
    )
