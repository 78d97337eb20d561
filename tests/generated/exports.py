"""Random Keras 3 models, in each format, whole and streamed, beside Keras on each record alone."""

import dataclasses
import tempfile
import warnings
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import keras_gated as kg
import serving
from tests.generated import catalogue
from tests.generated.harness import ROOT, Case, pick

LENGTHS, DECLARED = (55, 58, 90), 60
EXPORTERS = {"onnx": kg.export_onnx, "saved model": kg.export_saved_model, "litert": kg.export_litert}
MANUAL = (ROOT / "docs" / "export.md").read_text()
NO_TIME_AXIS = "The model cannot stream, because none of its inputs has a time axis"
# The start of each refusal that the manual lists, and the cases that may get it.
REFUSALS = {
    "The model cannot stream": lambda case: case.streaming and not case.should_stream,
    "LiteRT's built-in operators cannot": lambda case: case.target == "litert" and case.front == "text",
    "The model needs more than LiteRT's": lambda case: case.target == "litert" and case.needs_flex,
}


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class ExportCase(Case):
    """`front`, `pieces` and `end` name parts of `catalogue`. With `declared`, the length is fixed."""

    front: str = "floats"
    pieces: list = dataclasses.field(default_factory=list)
    end: str = "steps"
    declared: bool = False
    streaming: bool = False
    target: str = "onnx"

    @classmethod
    def draw(cls, random):
        streaming, declared = bool(random.random() < 0.4), bool(random.random() < 0.25)
        is_safe = streaming and random.random() < 0.8
        pieces = catalogue.STREAMING if is_safe else catalogue.SEQUENCES
        ends = (
            catalogue.STREAMING_ENDS
            if is_safe
            else catalogue.ENDS | (catalogue.FIXED_ENDS if declared else {})
        )
        yield cls(
            seed=int(random.integers(1000)),
            front=pick(random, "floats", "floats", "floats", "masking", "tokens", "masked tokens", "text"),
            pieces=[pick(random, *pieces) for _ in range(random.integers(1, 4))],
            end=pick(random, *ends),
            declared=declared,
            streaming=streaming,
            target=pick(random, "onnx", *EXPORTERS),
        )

    @property
    def should_stream(self):
        if self.front == "text" and self.target == "saved model":
            return False
        return set(self.pieces) <= catalogue.STREAMING.keys() and self.end in catalogue.STREAMING_ENDS

    @property
    def needs_flex(self):
        return bool(
            {"scan", "reverse scan", "arithmetic", "moments"} & {*self.pieces, self.end}
        )  # erf and a median

    def check(self):
        with warnings.catch_warnings(action="ignore"), tempfile.TemporaryDirectory() as folder:
            keras.backend.clear_session(free_memory=False)
            random = np.random.default_rng(self.seed)
            lengths = [DECLARED] * 2 if self.declared else LENGTHS
            records = [catalogue.record(self.front, random, steps) for steps in lengths]
            try:
                model = self.build(random)
                in_keras = tf.function(model, [tf.TensorSpec(model.inputs[0].shape, model.inputs[0].dtype)])
                run = model if "each step" in self.pieces or self.end == "horizon" else in_keras
                expected = [
                    [np.array(y[0]) for y in keras.tree.flatten(run(tf.constant(x[None])))] for x in records
                ]
            except ValueError, TypeError, tf.errors.InvalidArgumentError:
                return "Keras cannot run it"
            try:
                report = EXPORTERS[self.target](model, Path(folder, "model"), streaming=self.streaming)
            except ValueError as error:
                if "differs from Keras" in str(error) and _is_rounding_error(model, records[0], random):
                    return "refused: Keras's own output is rounding error"
                if (
                    self.declared
                    and str(error).startswith(NO_TIME_AXIS)
                    and not any(map(_is_recurrent, model.layers))
                ):
                    assert "without a recurrent layer a declared length" in MANUAL
                    return "refused: no layer shows which declared axis is time"
                start = next(
                    (s for s, fits in REFUSALS.items() if str(error).startswith(s) and fits(self)), None
                )
                if start is None or type(error) is not ValueError:
                    raise
                assert start in MANUAL
                return f"refused: {start}"
            for actual in (self.in_serving if self.target == "onnx" else self.by_hand)(
                report, records, random
            ):
                for got, want in zip(keras.tree.flatten(actual), keras.tree.flatten(expected), strict=True):
                    assert got.shape == want.shape, f"{got.shape} is not {want.shape}"
                    np.testing.assert_allclose(got, want, atol=5e-4 * np.nanmax(np.abs(want), initial=0.1))
        return None

    def build(self, random):
        given, x = catalogue.front(self.front, DECLARED if self.declared else None)
        for name in self.pieces:
            x = catalogue.SEQUENCES[name](x)
        y = (catalogue.ENDS | catalogue.FIXED_ENDS)[self.end](x)
        model = keras.Model(given, keras.layers.Identity()(y) if y is given else y)
        for weight in model.trainable_weights:
            weight.assign(random.normal(0, 0.5, weight.shape))
        return model

    def chunks(self, record, random):
        is_text = self.front == "text"
        steps = np.array(record.item().split()) if is_text else record
        parts = np.split(steps, np.sort(random.choice(len(steps) - 1, 4, replace=False)) + 1)
        return [np.array(" ".join(part), object) for part in parts] if is_text else parts

    def in_serving(self, report, records, random):
        """Yield the results of each way to run the file."""
        for kernel in (True, False):
            predictor = serving.Predictor(report.path, kernel=kernel)
            yield predictor.predict(records)
        if self.streaming:
            streams, cut = [predictor.stream() for _ in records], [self.chunks(x, random) for x in records]
            *chunks, last = zip(*cut, strict=True)
            pushed = [predictor.push(streams, list(each)) for each in chunks]
            pushed.append([stream.flush(chunk) for stream, chunk in zip(streams, last, strict=True)])
            yield [
                joined(report, list(map(keras.tree.flatten, parts))) for parts in zip(*pushed, strict=True)
            ]

    def by_hand(self, report, records, random):
        signature = report.signature
        if self.target == "litert":
            run = Interpreter(str(report.path)).get_signature_runner()
        else:
            run = (loaded := tf.saved_model.load(str(report.path))).signatures["serving_default"]  # noqa: F841

        def results(chunks):
            feed, parts = {s.name: np.zeros((1, *s.shape), s.dtype) for s in signature.states}, []
            for index, chunk in enumerate(chunks, 1):
                feed |= {signature.flush: np.int32([index == len(chunks)])} if signature.flush else {}
                found = {
                    k: np.array(v) for k, v in run(**feed, **{signature.inputs[0].name: chunk[None]}).items()
                }
                feed = {state.name: found[state.output] for state in signature.states}
                parts.append(
                    [found[t.name][0][: found[t.counts][0] if t.counts else None] for t in signature.outputs]
                )
            return joined(report, parts)

        yield [results([x]) for x in records]
        if self.streaming:
            yield [results(self.chunks(x, random)) for x in records]


def _is_rounding_error(model, record, random):
    """Whether a change in the inputs' last digit moves an output by a tenth of the export's tolerance."""
    if record.dtype.kind != "f":
        return False
    short = np.float32(random.normal(0, 0.7, (8, model.inputs[0].shape[1] or 9, *record.shape[1:])))
    before, after = (keras.tree.flatten(model(x)) for x in (short, np.nextafter(short, np.inf)))
    return any(np.abs(a - b).max() > 2e-5 * np.abs(a).max() for a, b in zip(before, after, strict=True))


def _is_recurrent(layer):
    return isinstance(layer, keras.layers.RNN | keras.layers.Bidirectional)


def joined(report, parts):
    """The outputs of a whole sequence, from those of its chunks."""
    columns = zip(report.signature.outputs, *parts, strict=True)
    return [column[-1] if tensor.time_axis is None else np.concatenate(column) for tensor, *column in columns]
