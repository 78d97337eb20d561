"""`Predictor` on ragged records, beside onnxruntime and OpenVINO on batches that were sorted by hand."""

from collections.abc import Callable
from functools import partial

import numpy as np
import onnxruntime
import openvino

from benchmarks.measure import clocked, interleave, peak_flops, print_table
from benchmarks.serve.in_process import open_session
from benchmarks.serve.workload import Shape, assert_same, clips, ragged
from serving import Predictor

Peer = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From a padded batch and its lengths to each row's result."""

SIZES = ((6, 16), (16, 32), (40, 64), (64, 128), (128, 256))
COLUMNS = ["Model", "Predictor", "onnxruntime, sorted", "OpenVINO, sorted", "To the faster"]


def sorted_by_hand(run: Peer, records: list[np.ndarray], rows: int) -> np.ndarray:
    """What a careful user writes: sort by length, pad each run of `rows` records, and pass the lengths."""
    order, results = np.argsort([len(record) for record in records]), []
    for start in range(0, len(records), rows):
        batch = [records[index] for index in order[start : start + rows]]
        lengths = np.array([len(record) for record in batch], np.int32)
        block = np.zeros((len(batch), lengths[-1], *batch[0].shape[1:]), np.float32)
        for row, record in enumerate(batch):
            block[row, : len(record)] = record
        results.append(run(block, lengths))
    return np.concatenate(results)[np.argsort(order)]


def with_lengths(session: onnxruntime.InferenceSession) -> Peer:
    names = [value.name for value in (*session.get_inputs(), *session.get_overridable_initializers())]
    return lambda *feeds: session.run(None, dict(zip(names, feeds, strict=True)))[0]


def in_openvino(shape: Shape) -> Peer:
    """In float32. Its fast operators take no lengths."""
    compiled = openvino.Core().compile_model(
        shape.export("steps"), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    request = compiled.create_infer_request()

    def last_steps(block: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        steps = request.infer([block], share_inputs=True, share_outputs=True)[0]
        return steps[np.arange(len(block)), lengths - 1]

    return last_steps


def with_dynamic_quantization(shape: Shape) -> Peer:
    """onnxruntime's `DynamicQuantizeLSTM`, whose answers are coarser, and depend on the batch."""
    from onnxruntime.quantization import quantize_dynamic

    source = shape._replace(weights="float32").export("lengths")
    path = source.with_name("dynamic.onnx")
    # With the whole range of 8 bits, its products saturate on processors that lack VNNI.
    quantize_dynamic(source, path, op_types_to_quantize=["LSTM"], reduce_range=True)
    assert b"DynamicQuantizeLSTM" in path.read_bytes()
    return with_lengths(open_session(path))


def measure(shape: Shape, records: list[np.ndarray], coarse: Peer | None = None) -> list[float]:
    """The seconds of ours, onnxruntime, OpenVINO and any coarse peer, each at its best size of batch."""
    runs = [partial(Predictor(shape.export()).predict, records)]
    is_short = [
        len(x) <= 40 for x in records
    ]  # an untrained layer norm lets rounding errors grow without end
    for peer in filter(
        None, [with_lengths(open_session(shape.export("lengths"))), in_openvino(shape), coarse]
    ):
        sizes = {
            n: partial(sorted_by_hand, peer, records, n)
            for n in ((1, 4, 16) if shape.side else (16, 64, 256))
        }
        times = interleave({n: clocked(run, 0.01) for n, run in sizes.items()}, 1, warm_up=False)
        runs.append(sizes[min(times, key=times.get)])
        tolerance = 0.2 if peer is coarse else 1e-4 if shape.weights == "float32" else 3e-4
        assert_same(np.array(runs[0]())[is_short], runs[-1]()[is_short], tolerance)
    return list(interleave({n: clocked(run, 0.2) for n, run in enumerate(runs)}, 3, warm_up=False).values())


def row(shape: Shape, times: list[float]) -> list[object]:
    return [shape, *(f"{t * 1e3:.1f}" for t in times[:3]), f"{min(times[1:3]) / times[0]:.2f}x"]


def batch() -> None:
    rows = []
    for shape in (Shape(family, *size) for size in SIZES for family in ("GRU", "LSTM")):
        times = measure(shape, records := ragged(2000, shape.width))
        share = sum(map(len, records)) * shape.flops_per_step / times[0] / peak_flops()
        rows.append([*row(shape, times), f"{share:.0%}"])
    print_table(
        f"2,000 ragged sequences, ms (peak {peak_flops() / 1e9:.0f} GFLOP/s)", [*COLUMNS, "Of peak"], rows
    )


def int8() -> None:
    rows = []
    for size in (*SIZES[3:], (256, 512)):
        for shape in (Shape(family, *size, weights="int8") for family in ("GRU", "LSTM")):
            coarse = with_dynamic_quantization(shape) if shape.family == "LSTM" else None
            times = measure(shape, ragged(1000, shape.width), coarse)
            rows.append([*row(shape, times), f"{times[3] * 1e3:.1f}" if coarse else ""])
    print_table("1,000 ragged sequences with int8 weights, ms", [*COLUMNS, "DynamicQuantizeLSTM"], rows)


def loops() -> None:
    shapes = [
        Shape(name, *size)
        for name in ("layer-norm LSTM", "projected LSTM", "minimal gated unit", "minGRU", "sLSTM")
        for size in SIZES[1:4]
    ]
    rows = [row(shape, measure(shape, ragged(2000, shape.width))) for shape in shapes]
    print_table("2,000 ragged sequences on cells that ONNX has no operator for, ms", COLUMNS, rows)


def frames() -> None:
    sizes = ((1, 8, 32), (8, 16, 16), (16, 32, 32), (64, 64, 16))
    shapes = [Shape(family, *size) for size in sizes for family in ("ConvGRU", "ConvLSTM")]
    print_table("32 clips of 5 to 20 frames, ms", COLUMNS, [row(s, measure(s, clips(32, s))) for s in shapes])
