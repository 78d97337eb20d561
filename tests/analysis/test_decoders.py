"""Real exports of a recognizer and a translator, through Python, files and HTTP."""

import itertools
import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_gated as kg
import serving
from serving import cli
from tests.registry import MASK, alone, assert_close, normal, ragged, randomized
from tests.serving.client import infer, serve

RECORDS = ragged([9, 30, 4, 17], 3)


@pytest.fixture(scope="module")
def recognizer(tmp_path_factory):
    parts = [layers.Conv1D(4, 4, 2), kg.GRU(4, return_sequences=True), layers.Conv1D(3, 3, padding="same")]
    model = randomized(keras.Sequential([keras.Input((None, 3), name="x"), *parts]))
    folder = tmp_path_factory.mktemp("recognizer")
    return model, *(
        kg.export_onnx(model, folder / f"{name}.onnx", streaming=name == "live").path
        for name in ("whole", "live")
    )


def test_greedy_ctc_on_a_stream_equals_that_on_the_whole(recognizer, tmp_path):
    model, whole, live = recognizer
    for record, scores, labels in zip(
        RECORDS, alone(model, RECORDS), serving.Predictor(whole).decode_ctc(RECORDS, blank=-1), strict=True
    ):
        assert labels.tolist() == [k for k, _ in itertools.groupby(scores.argmax(1)) if k != 2]
        stream, found = serving.Predictor(live).stream(), []
        for step in record:
            found += stream.decode_ctc(step[None], blank=2).tolist()
            stream.save(tmp_path / "saved.npz"), stream.reset(), stream.restore(tmp_path / "saved.npz")
        assert found + stream.decode_ctc(blank=2, flush=True).tolist() == labels.tolist()


def test_a_record_that_fills_no_window_is_refused_in_any_batch(recognizer):
    with pytest.raises(serving.RecordError, match=r"3 steps.*need 4") as error:
        serving.Predictor(recognizer[1]).predict([RECORDS[0], RECORDS[0][:3]])
    assert error.value.index == 1


def test_files_hold_each_record_s_own_steps(recognizer, tmp_path):
    model, whole, _ = recognizer
    (tmp_path / "in.jsonl").write_text("".join(json.dumps({"x": x.tolist()}) + "\n" for x in RECORDS))
    for name in ("out.jsonl", "out.csv"):
        assert not cli.main(["predict", str(whole), str(tmp_path / "in.jsonl"), "-o", str(tmp_path / name)])
    written = [
        np.array(json.loads(line)["output"]) for line in (tmp_path / "out.jsonl").read_text().splitlines()
    ]
    assert_close(written, alone(model, RECORDS))
    assert_close(np.loadtxt(tmp_path / "out.csv", delimiter=",", skiprows=1)[:, -3:], np.concatenate(written))


def test_http_trims_rows_and_flushes_at_the_end_of_a_sequence(recognizer):
    model, *paths = recognizer
    expected, lengths = alone(model, RECORDS), np.array(list(map(len, RECORDS)), "int32")
    with serve(*paths) as server:
        batch = {"x": keras.utils.pad_sequences(RECORDS, dtype="float32", padding="post"), "lengths": lengths}
        for name, binary in (("whole", True), ("live", False)):
            answer = infer(server.address, name, batch, binary)
            rows = zip(answer.as_numpy("output"), answer.as_numpy("output_lengths"), strict=True)
            assert_close([row[:length] for row, length in rows], expected)
        parts = [
            infer(
                server.address,
                "live",
                {"x": x[None]},
                sequence_id=1,
                sequence_start=i == 0,
                sequence_end=i == 2,
            )
            for i, x in enumerate(np.split(RECORDS[1], [2, 11]))
        ]
    assert_close(np.concatenate([part.as_numpy("output").reshape(-1, 3) for part in parts]), expected[1])


def test_a_saved_model_holds_steps_back_until_its_flush(recognizer, tmp_path):
    model, x = recognizer[0], normal(2, 12, 3)
    loaded = tf.saved_model.load(kg.export_saved_model(model, tmp_path / "saved", streaming=True).path)
    first, states = loaded(x[:, :3], loaded.initial_state(2))
    second, states = loaded(x[:, 3:9], states)
    assert first.shape[1] == 0
    assert_close(np.concatenate([second, loaded.flush(x[:, 9:], states)[0]], 1), model(x))


@pytest.mark.parametrize("attention", [layers.AdditiveAttention, layers.MultiHeadAttention])
def test_a_decoder_attends_to_any_length_and_beams_find_the_best(attention, tmp_path):
    words, memory = keras.Input((None,), dtype="int32", name="words"), keras.Input((None, 4), name="memory")
    h = kg.GRU(4, return_sequences=True)(
        layers.Embedding(3, 4)(words), initial_state=keras.ops.mean(memory, 1)
    )
    context = (
        attention(2, 2)(h, memory) if attention is layers.MultiHeadAttention else attention()([h, memory])
    )
    model = randomized(keras.Model([words, memory], 3 * layers.Dense(3)(layers.Concatenate()([h, context]))))
    predictor = serving.Predictor(kg.export_onnx(model, tmp_path / "decoder.onnx", streaming=True).path)
    prompts = [([1, 2][: 1 + i % 2], source) for i, source in enumerate(ragged([5, 1, 8], 4))]
    options = np.array(list(itertools.product(range(3), repeat=4)))
    for (start, source), found, greedy in zip(
        prompts, predictor.generate(prompts, 4, beam_size=27), predictor.generate(prompts, 4), strict=True
    ):
        given = [np.hstack([np.tile(start, (81, 1)), options[:, :-1]]), np.tile(source, (81, 1, 1))]
        logs = keras.ops.log_softmax(model(given)[:, -4:]).numpy()
        assert (
            found.tolist()
            == options[np.take_along_axis(logs, options[..., None], 2).sum((1, 2)).argmax()].tolist()
        )
        assert logs[(options == greedy).all(1)][0].argmax(1).tolist() == greedy.tolist()


def test_attention_pooling(tmp_path):
    layer, x = kg.AttentionPooling(2, return_scores=True), normal(4, 7, 3)
    layer.build(x.shape)
    w, b, v = randomized(layer).get_weights()
    scores = np.exp(np.tanh(x @ w + b) @ v)[..., 0] * MASK
    scores /= np.maximum(scores.sum(1, keepdims=True), 1e-9)
    assert_close(
        layer(np.where(MASK[..., None], x, np.nan), mask=MASK), [(scores[..., None] * x).sum(1), scores]
    )
    parts = [layers.Embedding(5, 3, mask_zero=True), kg.LSTM(3, return_sequences=True), kg.AttentionPooling()]
    model = randomized(keras.Sequential([keras.Input((None,), dtype="int32"), *parts]))
    model.save(tmp_path / "model.keras")
    assert_close(
        keras.saving.load_model(tmp_path / "model.keras")(np.array([[2, 0, 3, 0]])), model(np.array([[2, 3]]))
    )
    with pytest.raises(ValueError, match="return_sequences=True"):
        kg.AttentionPooling()(x[:, 0])
