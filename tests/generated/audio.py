"""Models from a waveform through spectra, padded and streamed, beside Keras on each clip alone."""

import dataclasses
import tempfile
import warnings
from pathlib import Path

import keras
import numpy as np
import soundfile
import tensorflow as tf
from keras import layers, ops

import keras_gated as kg
import serving
from keras_gated.export.fourier import SPLIT_SIZE
from serving.runtime import steady
from tests.generated.exports import EXPORTERS, ExportCase
from tests.generated.harness import Case, pick


class Inverse(keras.Layer):
    """An inverse STFT that is as long as the waveform."""

    def __init__(self, **options):
        super().__init__()
        self.options = options

    def call(self, real, imaginary, waveform):
        return ops.istft((real, imaginary), length=ops.shape(waveform)[-1], **self.options)

    def compute_output_spec(self, real, imaginary, waveform):
        return keras.KerasTensor(waveform.shape)


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class AudioCase(Case):
    """
    Attributes:
        kind: A "mask" on a spectrum, that with its "phase" taken apart, or "cut" to the input's length; a
            "mel" spectrogram; or a convolution and a transposed one, in "1D" or "2D".
        shorter: By how much the window is shorter than `size`.
        channels: 0 for a waveform without that axis.
    """

    kind: str = "mask"
    size: int = 4
    stride: int = 2
    shorter: int = 0
    window: str | None = "hann"
    center: bool = False
    channels: int = 0
    options: dict = dataclasses.field(default_factory=dict)
    target: str = "onnx"

    @classmethod
    def draw(cls, random):
        kind, size = (
            pick(random, "mask", "mask", "phase", "cut", "mel", "1D", "1D", "2D"),
            int(random.integers(4, 34)),
        )
        if kind in ("mask", "phase", "cut") and random.random() < 0.3:  # around where a transform is split
            size = pick(random, 512, int(random.integers(SPLIT_SIZE - 8, SPLIT_SIZE + 40)))
        stride = int(random.integers(1, size // 2 + 1 if kind == "cut" else size + 3))
        options = pick(random, {"power_to_db": False}, {"top_db": np.inf}) if kind == "mel" else {}
        if "D" in kind:
            size, stride = int(random.integers(1, 9)), int(random.integers(1, 6))
            options = {"padding": pick(random, "valid", "same")}
            options |= pick(random, {}, {"output_padding": stride - 1}) if kind == "1D" else {}
        yield cls(
            seed=int(random.integers(1000)),
            kind=kind,
            size=size,
            stride=stride,
            shorter=0 if "D" in kind else pick(random, 0, 0, 1, 2),
            window=pick(random, "hann", "hann", "hamming", None),
            center=bool(random.random() < 0.7),
            channels=pick(random, 0, 0, 1, 2) if kind in ("mask", "cut") else 0,
            options=options,
            target=pick(random, "onnx", "onnx", "onnx", *EXPORTERS),
        )

    def build(self):
        given = keras.Input((None, self.channels) if self.channels else (None,), name="audio")
        if self.kind == "mel":
            sizes = self.size, self.stride, self.size - self.shorter
            x = layers.MelSpectrogram(*sizes, self.window, num_mel_bins=3, min_freq=500, **self.options)(
                given
            )
            return keras.Model(given, kg.GRU(3, return_sequences=True)(ops.transpose(x, (0, 2, 1)) / 10))
        if "D" in self.kind:
            x = kg.GRU(4, return_sequences=True)(layers.Conv1D(3, 4, 2)(given[..., None]))
            if self.kind == "1D":
                y = layers.Conv1DTranspose(1, self.size, self.stride, activation="tanh", **self.options)(x)
            else:
                y = layers.Conv2DTranspose(1, (self.size, 3), (self.stride, 2), **self.options)(x[..., None])
            return keras.Model(given, y[..., 0])
        options = {"sequence_length": self.size - self.shorter, "sequence_stride": self.stride}
        options |= {"fft_length": self.size, "window": self.window, "center": self.center}
        x = ops.transpose(given, (0, 2, 1)) if self.channels else given
        real, imaginary = ops.stft(x, **options)
        magnitude = ops.sqrt(real**2 + imaginary**2 + 1e-6)
        levels = magnitude / max(1, self.size / 34)  # or so many bins would saturate the gates
        states = kg.GRU(4, return_sequences=True)(ops.mean(levels, 1) if self.channels else levels)
        mask = layers.Dense(self.size // 2 + 1, "sigmoid")(states)
        mask = mask[:, None] if self.channels else mask
        if self.kind == "phase":
            angle = ops.arctan2(imaginary, real)
            real, imaginary = magnitude * ops.cos(angle), magnitude * ops.sin(angle)
        parts = real * mask, imaginary * mask
        y = Inverse(**options)(*parts, x) if self.kind == "cut" else ops.istft(parts, **options)
        return keras.Model(given, ops.transpose(y, (0, 2, 1)) if self.channels else y)

    def check(self):
        with warnings.catch_warnings(action="ignore"), tempfile.TemporaryDirectory() as folder:
            warnings.filterwarnings("error", "Only sequences of equal length")
            keras.backend.clear_session(free_memory=False)
            random, shape = np.random.default_rng(self.seed), [self.channels] * bool(self.channels)
            lengths = self.size + self.stride + 8 + random.integers(0, 5 * self.size, 3)
            clips = [np.float32(random.uniform(-1, 1, (length, *shape))) for length in lengths]
            try:
                model = self.build()
                for weight in model.trainable_weights:
                    weight.assign(random.normal(0, 0.5, weight.shape))
                expected = [model(clip[None]).numpy()[0] for clip in clips]
            except ValueError, tf.errors.InvalidArgumentError:
                return "Keras cannot run it"
            for actual in self.results(model, clips, Path(folder), random):
                for got, want in zip(keras.tree.flatten(actual), expected, strict=True):
                    assert got.shape == want.shape, f"{got.shape} is not {want.shape}"
                    np.testing.assert_allclose(got, want, atol=5e-4 * np.abs(want).max(initial=0.1))
        return None

    def results(self, model, clips, folder, random):
        yield kg.Trainer(model).predict(clips)
        runner = ExportCase(streaming=bool(self.seed % 4), target=self.target)
        report = EXPORTERS[self.target](model, folder / "model", streaming=runner.streaming)
        if self.target != "onnx":
            yield from runner.by_hand(report, clips, random)
            return
        assert report.signature.batching == "padded", report.signature.reason
        yield from runner.in_serving(report, clips, random)
        if runner.streaming:
            stream = serving.Predictor(report.path).stream()
            parts = [stream.push(clips[0][index : index + 1]) for index in range(len(clips[0]))]
            if self.kind in ("mask", "phase", "cut"):
                lags = np.arange(1, len(parts) + 1) - np.cumsum(list(map(len, parts)))
                assert lags.max() <= report.delay and (
                    len(parts) < 3 * self.size or lags.max() == report.delay
                )
            yield [
                np.concatenate([*parts, stream.flush()]),
                *serving.Predictor(report.path).predict(clips[1:]),
            ]
            self.check_steady_pushes(serving.Predictor(report.path), clips[0].shape[1:], random)
        if self.kind in ("mask", "cut"):
            (folder / "in").mkdir()
            for index, clip in enumerate(clips):
                soundfile.write(folder / "in" / f"{index}.wav", clip, 8000, "FLOAT")
            serving.predict_file(report.path, folder / "in", folder / "out")
            yield [
                soundfile.read(file, always_2d=bool(self.channels))[0]
                for file in sorted(folder.glob("out/*"))
            ]

    def check_steady_pushes(self, predictor, shape, random):
        """Chunks of one size, for long enough that the graph is specialized for them."""
        size = pick(random, 2 * self.stride, 4 * self.stride, 3 * self.stride + self.stride // 2)
        clip = np.float32(random.uniform(-1, 1, (size * (2 * steady.COMMON_PUSHES + 30), *shape)))
        stream, whole = predictor.stream(), predictor.predict([clip])[0]
        parts = [stream.push(clip[start : start + size]) for start in range(0, len(clip), size)]
        np.testing.assert_allclose(
            np.concatenate([*parts, stream.flush()]), whole, atol=1e-4 * np.abs(whole).max()
        )
