"""Fourier transforms on both sides of the size from which they are split, against NumPy's."""

import keras
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from keras import ops

import keras_gated as kg
import serving
from keras_gated.export.fourier import SPLIT_SIZE
from tests.registry import normal


# 401 is prime, 402 and 441 have odd factors, and 398 is twice a prime.
@pytest.mark.parametrize(
    ("size", "samples"),
    [(SPLIT_SIZE - 2, 398), (SPLIT_SIZE, 400), (401, 401), (402, 402), (441, 441), (512, 400), (2048, 2048)],
)
def test_a_transform_and_its_inverse(size, samples, tmp_path):
    x, bins = keras.Input((None, samples)), size // 2 + 1
    real, imaginary = ops.rfft(x, size)
    gains = np.linspace(0.5, 2, bins, dtype="float32")
    model = keras.Model(x, [real, imaginary, ops.irfft((imaginary * gains, real), size)])
    frames = normal(1, 3, samples)
    spectrum = np.fft.rfft(np.float64(frames[0]), size)
    expected = spectrum.real, spectrum.imag, np.fft.irfft(spectrum.imag * gains + 1j * spectrum.real, size)

    results = serving.Predictor(kg.export_onnx(model, tmp_path / "model.onnx").path).predict(frames)
    if size == 512:
        report = kg.export_litert(model, tmp_path / "model.tflite")
        run = Interpreter(str(report.path)).get_signature_runner()
        found = run(**{report.signature.inputs[0].name: frames})
        results.append([found[output.name][0] for output in report.signature.outputs])
    for result in results:
        for got, want in zip(result, expected, strict=True):
            np.testing.assert_allclose(got, want, atol=1e-5 * np.abs(want).max())
        assert not result[1][:, [0] if size % 2 else [0, -1]].any()


@pytest.mark.parametrize("end", ["frames", "sum", "GRU"])
def test_frames_that_the_analysis_cannot_follow_do_not_stream(end, tmp_path):
    audio = keras.Input((None,))
    frames = ops.extract_sequences(audio, 400, 160)
    outputs = {"frames": frames, "sum": ops.sum(frames, 1), "GRU": kg.GRU(4, return_sequences=True)(frames)}
    model, clips = keras.Model(audio, outputs[end]), normal(1, 1000)
    with pytest.raises(ValueError, match="The model cannot stream, because"):
        kg.export_onnx(model, tmp_path / "model.onnx", streaming=True)
    predictor = serving.Predictor(kg.export_onnx(model, tmp_path / "model.onnx").path)
    np.testing.assert_allclose(predictor.predict(clips), model(clips), atol=1e-4)
