"""Every layer through both exporters, `Predictor` and streams."""

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf

import keras_gated as kg
import serving
from tests.registry import LAYERS, MASK, alone, assert_close, normal, ragged, randomized

every_layer = pytest.mark.parametrize("entry", LAYERS.values(), ids=LAYERS)


def operators(graph):
    found = set()
    for node in graph.node:
        found |= {node.op_type}.union(*(operators(a.g) for a in node.attribute))
    return found


def records_for(entry):
    """Sequences of mixed lengths and, for a convolutional layer, of two frame sizes."""
    larger = tuple(n + (n > 2) for n in entry.step) if len(entry.step) > 1 else entry.step
    return ragged([5, 1, 8], *entry.step) + ragged([3, 4], *larger)


@every_layer
def test_onnx_gives_each_sequence_its_own_result(entry, tmp_path):
    model = entry.model(return_sequences=True)
    report = kg.export_onnx(model, tmp_path / "model.onnx", streaming=entry.streams)
    file = onnx.load(report.path)
    onnx.checker.check_model(file, full_check=True)
    assert [route.operator for route in report.routes] == [entry.operator] and report.routes[0].reason
    assert operators(file.graph) & {"Loop", "RNN", "GRU", "LSTM"} == {entry.operator} | (
        {"Loop"} if entry.operator == "RNN" else set()
    )
    assert report.signature.batching == "padded"

    predictor, records = serving.Predictor(report.path), records_for(entry)
    expected = alone(model, records)
    assert_close(predictor.predict(records), expected)
    if entry.streams:
        streams = [predictor.stream() for _ in "12"]
        early = predictor.push(streams, [records[0][:1], records[2][:5]])
        late = predictor.push(streams, [records[0][1:], records[2][5:]])
        assert_close(
            [np.concatenate(parts) for parts in zip(early, late, strict=True)], [expected[0], expected[2]]
        )


@every_layer
def test_saved_model(entry, tmp_path):
    model, x = entry.model(), normal(4, 7, *entry.step)
    loaded = tf.saved_model.load(kg.export_saved_model(model, tmp_path / "saved").path)
    assert_close(loaded(x), np.stack(alone(model, x)))
    content = (tmp_path / "saved" / "saved_model.pb").read_bytes()
    assert b"Cudnn" not in content and b"XlaDynamic" not in content


@pytest.mark.parametrize(
    "name",
    ["rnn", "gru", "lstm_native_options", "backwards", "bidirectional", "gru_all_options", "sep_conv_gru"],
)
def test_any_mask_in_a_plain_session(name, tmp_path):
    """The mask is an input of its own here, so that masked steps can hold NaN."""
    entry = LAYERS[name]
    x, mask = keras.Input((None, *entry.step), name="x"), keras.Input((None,), dtype="bool", name="mask")
    model = randomized(
        keras.Model([x, mask], entry.make(return_sequences=True, return_state=True)(x, mask=mask))
    )
    report = kg.export_onnx(model, tmp_path / "model.onnx")
    assert report.routes[0].operator == entry.operator
    session = onnxruntime.InferenceSession(report.path)
    assert [i.name for i in session.get_inputs()] == ["x", "mask"]
    values = normal(4, 7, *entry.step)
    values[~MASK] = np.nan
    expected = [
        np.stack(part) for part in zip(*alone(model, list(zip(values, MASK, strict=True))), strict=True)
    ]
    assert_close(session.run(None, {"x": values, "mask": MASK}), expected)


@pytest.mark.parametrize(
    ("layer", "operator"),
    [
        (lambda: kg.LSTM(5, "softsign", "hard_sigmoid"), "LSTM"),
        (lambda: kg.Bidirectional(kg.GRU(5, "linear", "hard_sigmoid"), "ave"), "GRU"),
        (lambda: kg.SimpleRNN(5, "relu", go_backwards=True), "RNN"),
        (lambda: kg.GRU(5, "gelu"), "Loop"),
        (lambda: kg.GRU(5, "celu"), "Loop"),
        (lambda: kg.GRU(5, dtype="float64"), "Loop"),
        (lambda: kg.LSTM(5, dtype="mixed_bfloat16"), "LSTM"),
    ],
)
def test_routes(layer, operator, tmp_path):
    model, records = randomized(keras.Sequential([keras.Input((None, 3)), layer()])), ragged([4, 2], 3)
    report = kg.export_onnx(model, tmp_path / "model.onnx")
    assert report.routes[0].operator == operator and operator in str(report)
    tolerance = 3e-2 if "mixed" in model.layers[0].dtype_policy.name else 2e-5
    assert_close(serving.Predictor(report.path).predict(records), alone(model, records), tolerance)
