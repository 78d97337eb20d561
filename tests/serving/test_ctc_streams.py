"""However a stream is cut or handed on, its CTC labels and texts join to those of the whole."""

import keras
import numpy as np
import pytest

import keras_gated as kg
from serving import DecodeCtc, Predictor
from serving.runtime.records import Record
from serving.runtime.tasks import CtcProgress

SCORES = np.eye(3, dtype="float32")[[0, 1, 1, 1, 0, 0, 2, 1]]


@pytest.fixture(scope="module")
def predictor(tmp_path_factory):
    model = keras.Sequential([keras.Input((None, 3)), keras.layers.Softmax()])
    path = tmp_path_factory.mktemp("ctc") / "words.onnx"
    return Predictor(kg.export_onnx(model, path, streaming=True, classes=["_", "yes", "no"]).path)


def test_a_stream_that_starts_from_another_does_not_repeat_its_label(predictor):
    first = predictor.stream()
    assert first.decode_ctc(SCORES[:2]).tolist() == [1]
    assert predictor.stream(first).decode_ctc(SCORES[2:]).tolist() == [2, 1]


@pytest.mark.parametrize("size", [1, 2, 3, 8])
def test_the_texts_of_chunks_keep_their_spaces(predictor, size):
    progress, text = CtcProgress(), ""
    for start in range(0, len(SCORES), size):
        chunk = Record(outputs=[SCORES[start : start + size]])
        progress = DecodeCtc().decode_chunk(predictor._engine, chunk, progress)
        text += chunk.outputs[1].item()
    assert text == "yes no yes"
