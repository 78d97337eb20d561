"""An export means what the model meant: its length, its labels, its NaN and its forecasts."""

import json

import keras
import numpy as np
import pyarrow.csv
import pytest
import tensorflow as tf
from keras import layers, ops

import keras_gated as kg
import serving
from keras_gated.common import onnx_ops
from keras_gated_cli import main
from tests.registry import assert_close, normal, randomized


def stack(shape, *parts, dtype=None):
    return randomized(keras.Sequential([keras.Input(shape, dtype=dtype), *parts]))


@pytest.fixture
def served(tmp_path):
    def export(model, **options):
        return serving.Predictor(kg.export_onnx(model, tmp_path / "model.onnx", **options).path)

    return export


def in_keras(model, x):
    """Layer by layer, so that the declared length does not count."""
    x = np.asarray(x)[None]
    for layer in model.layers:
        x = layer(x)
    return np.array(x[0])


def test_a_declared_length_is_kept(served, tmp_path):
    model = stack((30,), layers.Embedding(9, 3), kg.GRU(4, return_sequences=True), dtype="int32")
    predictor, ids = served(model), np.arange(40) % 9
    with pytest.raises(serving.RecordError, match=r"takes \(30,\)\. Pad or cut.*--window 30.*any_length"):
        predictor.predict([ids[:12]])
    np.save(tmp_path / "ids.npy", ids[None])
    options = serving.ReadOptions(window=30, stride=10)
    serving.predict_file(tmp_path / "model.onnx", tmp_path / "ids.npy", tmp_path / "steps.csv", options)
    steps = pyarrow.csv.read_csv(tmp_path / "steps.csv")
    assert_close(steps["output_0"].to_numpy()[30:], in_keras(model, ids[10:])[:, 0])
    for options in ({"any_length": True}, {"streaming": True}):
        assert_close(served(model, **options).predict([ids])[0], in_keras(model, ids))


@pytest.mark.parametrize(
    ("parts", "is_free"),
    [
        ([layers.Masking(-1.0), kg.Bidirectional(kg.GRU(2, return_sequences=True)), kg.LSTM(2)], True),
        ([layers.Masking(), layers.GRU(2, return_sequences=True), layers.GRU(2)], False),  # it loses the mask
        ([layers.Masking(), layers.Conv1D(2, 2), kg.GRU(2)], False),
    ],
)
def test_a_mask_frees_the_length_only_if_it_hides_the_padding(parts, is_free, served):
    assert served(stack((10, 3), *parts)).signature.inputs[0].shape == (None if is_free else 10, 3)


def test_an_image_of_fixed_width(served):
    pools = [layers.Conv2D(2, 3, padding="same"), layers.MaxPooling2D(), layers.MaxPooling2D()]
    model = stack((40, 8, 1), *pools, layers.Reshape((10, 4)), kg.GRU(5, return_sequences=True))
    x = normal(2, 40, 8, 1)
    assert_close(np.stack((predictor := served(model)).predict(x)), model(x))
    assert len(predictor.decode_ctc(x)) == 2
    with pytest.raises(ValueError, match="ties it to one"):
        served(model, any_length=True)


def by_hand(model, history, steps, window):
    series = list(history)
    for _ in range(steps):
        series.append(
            in_keras(model, series[-window:]).reshape(-1, history[0].size)[-1].reshape(history[0].shape)
        )
    return np.array(series[len(history) :])


@pytest.mark.parametrize("options", [{}, {"streaming": True}, {"any_length": True}])
def test_a_forecast_slides_the_declared_window(options, served, tmp_path):
    model = stack((4, 1), kg.LSTM(8), layers.Dense(1))
    predictor, histories = served(model, **options), [normal(4, 1), normal(30, 1)]
    expected = [by_hand(model, history, 9, 4) for history in histories]
    assert_close(predictor.forecast(histories, 9), expected)
    np.savez(tmp_path / "in.npz", *histories)
    serving.predict_file(
        tmp_path / "model.onnx", tmp_path / "in.npz", tmp_path / "out.jsonl", task=serving.Forecast(9)
    )
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    assert_close([np.array(json.loads(line)["forecast"]) for line in lines], expected)
    if not options:
        with pytest.raises(serving.RecordError, match="has 3 steps, and the model reads a window of 4"):
            predictor.forecast([normal(3, 1)], 2)


@pytest.mark.parametrize("shape", [(None, 2), (6,)])
def test_a_model_that_cannot_stream_forecasts_by_running_again(shape, served):
    centred = layers.Lambda(lambda x: x - ops.mean(x, 1, keepdims=True), output_shape=shape)
    first = centred if shape[1:] else layers.Reshape((6, 1))
    model, histories = (
        stack(shape, first, kg.GRU(4), layers.Dense(len(shape))),
        [normal(n, *shape[1:]) for n in (7, 9, 7)],
    )
    expected = [by_hand(model, history, 4, shape[0] or 0) for history in histories]
    assert_close(served(model).forecast(histories, 4), expected)


def test_generation_slides_the_window_of_a_model_that_answers_its_last_step(served):
    model = stack((3,), layers.Embedding(7, 4), kg.GRU(8), layers.Dense(7), dtype="int32")
    predictor, tokens = served(model), [5, 1, 2, 6]
    for _ in range(8):
        tokens.append(int(in_keras(model, tokens[-3:]).argmax()))
    assert predictor.generate([tokens[:4]], 8)[0].tolist() == tokens[4:]
    assert predictor.generate([tokens[:4]], 1, beam_size=3)[0].tolist() == tokens[4:5]
    streaming = served(model, streaming=True)
    assert_close(
        predictor.generate([tokens[:4]] * 2, 6, beam_size=3),
        streaming.generate([tokens[1:4]] * 2, 6, beam_size=3),
    )


@pytest.mark.parametrize(
    "after",
    [
        lambda x: kg.LSTM(4)(x),
        lambda x: kg.Bidirectional(kg.GRU(2, return_sequences=True))(x)[:, 0],
        lambda x: kg.SimpleRNN(4)(layers.MaxPooling1D()(x)),
        lambda x: layers.GlobalMaxPooling1D()(kg.LSTM(4, layer_norm=True, return_sequences=True)(x)),
    ],
)
def test_nan_stays_nan(after, tmp_path):
    x = keras.Input((None, 3))
    y = layers.Dense(3, "softmax")(after(ops.log1p(x / ops.mean(ops.abs(x), (1, 2), keepdims=True) / 9)))
    model, sound = randomized(keras.Model(x, y)), np.abs(normal(30, 3))
    negative = np.where(np.arange(30)[:, None] == 4, -1e3, sound)
    kg.export_onnx(model, path := tmp_path / "model.onnx", classes=["a", "b", "c"])
    for predictor in (serving.Predictor(path), serving.Predictor(path, kernel=False)):
        *bad, good = predictor.predict([np.zeros((8, 3)), negative, sound[:20]])
        assert np.isnan(bad).all()
        assert_close(good, model(sound[None, :20])[0])
        with pytest.raises(serving.RecordError, match="NaN"):
            predictor.classify([sound, negative])


def attended(x, scores):
    return ops.sum(scores * layers.Softmax(1)(layers.Dense(1)(x)), 1)


@pytest.mark.parametrize(
    ("end", "threshold"),
    [
        (lambda x: layers.GlobalAveragePooling1D()(layers.Dense(1)(x)), 0),
        (lambda x: layers.GlobalMaxPooling1D()(layers.Dense(1)(x)) / 2.5, 0),
        (lambda x: ops.sum(layers.Dense(1)(x), 1) + layers.Dense(3)(x)[:, -1, :1], 0),
        (lambda x: attended(x, layers.Dense(1)(x)), 0),
        (lambda x: attended(x, layers.Dense(1, "sigmoid")(x)), 0.5),
        (lambda x: layers.Average()([layers.Dense(1, "sigmoid")(x[:, n]) for n in (0, -1)]), 0.5),
        (lambda x: 1 - layers.Dense(2, "softmax")(x)[:, -1, :1], 0.5),
        (lambda x: ops.sum(layers.Dense(1, "sigmoid")(x), 1), None),
        (lambda x: layers.Dense(1, "relu")(x[:, -1]), None),
    ],
)
def test_a_threshold_comes_from_what_the_output_is(end, threshold, served):
    x = keras.Input((None, 3))
    model, options = randomized(keras.Model(x, end(x))), {"classes": ["no", "yes"]}
    if threshold is None:
        with pytest.raises(ValueError, match="Pass `threshold=`"):
            served(model, **options)
        options["threshold"] = threshold = 0.7
    predictor, batch = served(model, **options), normal(20, 5, 3)
    assert predictor.signature.outputs[0].threshold == threshold
    assert predictor.classify(batch) == np.where(model(batch)[:, 0] > threshold, "yes", "no").tolist()


def test_a_score_that_was_trained_as_a_number_is_no_logit(served):
    model = stack((None, 3), kg.GRU(2), layers.Dense(1))
    model.compile(loss="mse")
    with pytest.raises(ValueError, match="Pass `threshold=`"):
        served(model, classes=["no", "yes"])


@pytest.mark.parametrize("activation", ["sigmoid", None])
def test_several_labels_at_once(activation, served, tmp_path):
    model, names = stack((None, 3), kg.GRU(4), layers.Dense(3, activation)), np.array(["a", "b c", "d"])
    model.compile(loss=keras.losses.BinaryCrossentropy(from_logits=not activation))
    model.layers[-1].bias.assign(np.zeros(3))
    np.save(tmp_path / "x.npy", batch := 3 * normal(40, 5, 3))
    expected = [names[row > (0.5 if activation else 0)].tolist() for row in np.array(model(batch))]
    assert {0, 2} <= set(map(len, expected))
    assert served(model, classes=names).classify(batch) == expected
    for name in ("y.jsonl", "y.csv"):
        serving.predict_file(tmp_path / "model.onnx", tmp_path / "x.npy", tmp_path / name)
    assert [json.loads(line)["label"] for line in (tmp_path / "y.jsonl").open()] == expected
    assert pyarrow.csv.read_csv(tmp_path / "y.csv")["label"].to_pylist() == list(map("|".join, expected))
    best = served(model, classes=names, threshold="argmax").classify(batch)
    assert best == names[np.argmax(model(batch), 1)].tolist()


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_a_saved_model_s_loss_still_tells_what_its_scores_are(name, served, tmp_path):
    model = stack((None, 3), layers.GRU(4), layers.Dense(3))
    model.compile(loss=keras.losses.BinaryCrossentropy(from_logits=True))
    model.save(tmp_path / name)
    (output,) = served(kg.load_model(tmp_path / name, outputs=None), classes=list("abc")).signature.outputs
    assert (output.is_multilabel, output.threshold) == (True, 0)


def test_a_binary_loss_shows_that_any_activation_scores_each_class_by_itself(served):
    model = stack((None, 3), kg.GRU(4), layers.Dense(3, "hard_sigmoid"))
    model.compile(loss="binary_crossentropy")
    (output,) = served(model, classes=list("abc")).signature.outputs
    assert (output.is_multilabel, output.threshold) == (True, 0.5)


def longest_row(ids):
    return tf.sequence_mask(tf.reduce_sum(tf.cast(ids != 0, tf.int32), 1), dtype=tf.float32)[..., None]


def test_a_mask_as_wide_as_the_longest_row(served):
    ids = keras.Input((None,), dtype="int32")
    h = kg.GRU(3, return_sequences=True)(layers.Embedding(9, 3)(ids))
    model = randomized(
        keras.Model(ids, ops.sum(h * layers.Lambda(longest_row, output_shape=(None, 1))(ids), 1))
    )
    records = [np.arange(1, n, dtype="int32") for n in (4, 9, 4)]
    assert_close(served(model).predict(records), [model(x[None])[0] for x in records])


@pytest.mark.parametrize("first", [None, 0.0])
def test_a_scan_in_reverse(first, served):
    def scan(x):
        steps = tf.transpose(x, [1, 0, 2])
        start = first if first is None else tf.zeros_like(steps[0])
        return tf.transpose(tf.scan(lambda a, b: a / 2 + b, steps, start, reverse=True), [1, 0, 2])

    model, x = stack((None, 3), layers.Lambda(scan, output_shape=(None, 3)), kg.GRU(2)), normal(2, 9, 3)
    assert_close(np.stack(served(model).predict(x)), model(x))


def test_what_changes_in_chunks_does_not_stream(served):
    model = stack((None, 3), layers.Lambda(lambda x: x[:, :400], output_shape=(None, 3)), kg.GRU(2))
    with pytest.raises(ValueError, match="cannot stream, because layer 'lambda"):
        served(model, streaming=True)
    words = layers.TextVectorization(ngrams=2, vocabulary=["a", "b", "a b"])
    with pytest.raises(ValueError, match=r"cannot stream.*n-grams"):
        served(stack((), words, layers.Embedding(5, 2), kg.GRU(2), dtype="string"), streaming=True)


def test_a_whole_record_must_fill_a_window_of_a_streaming_export(served):
    model = stack((None, 3), layers.Conv1D(2, 5), kg.GRU(2), layers.Dense(2, "softmax"))
    predictor = served(model, streaming=True, classes=["a", "b"])
    for records in ([normal(4, 3)], [normal(9, 3), normal(4, 3)], normal(2, 4, 3)):
        for call in (predictor.classify, predictor.predict):
            with pytest.raises(serving.RecordError, match=r"has 4 steps.*need 5"):
                call(records)


@pytest.mark.parametrize("pattern", [r"\B", r"(a)(b)?", r"(?i)\bB", r"^.", "x*"])
def test_empty_words_and_first_matches(pattern, served):
    def clean(text):
        return tf.strings.regex_replace(text, pattern, r",\0", replace_global=False)

    words = layers.TextVectorization(
        standardize=clean,
        split=lambda text: tf.strings.split(text, ","),
        output_mode="count",
        vocabulary=["a", "b", "ab"],
    )
    model, texts = stack((), words, dtype="string"), ["a,b,", "ab,ab b", ",,", "é\nab"]
    assert np.array_equal(served(model).predict(texts), model(tf.constant(texts)))


def test_a_mismatch_names_the_first_layer_that_differs(tmp_path):
    class Fickle(keras.Layer):
        def call(self, x):
            return x + float(onnx_ops.is_for_onnx())

    model = stack((None, 3), layers.Dense(2), Fickle(name="fickle"), kg.GRU(2))
    with pytest.raises(ValueError, match="The first to differ is layer 'fickle'"):
        kg.export_onnx(model, tmp_path / "model.onnx")


def test_the_command_takes_an_example_and_keeps_the_file_s_mode(tmp_path, capsys):
    x = keras.Input((None, 3))
    keras.Model(x, kg.GRU(2)(ops.log(x))).save(tmp_path / "model.keras")
    np.save(tmp_path / "example.npy", np.abs(normal(2, 9, 3)))
    (path := tmp_path / "model.onnx").touch(0o600)
    command = ["export", str(tmp_path / "model.keras"), "-o", str(path)]
    assert main(command) == 1 and "--example" in capsys.readouterr().err
    assert main([*command, "--example", str(tmp_path / "example.npy")]) == 0
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_pytorch_layer_s_file_is_not_called_a_broken_raft(tmp_path, capsys):
    np.savez(tmp_path / "lstm.npz", weight_ih_l0=normal(8, 3))
    assert main(["export", str(tmp_path / "lstm.npz"), "-o", str(tmp_path / "model.onnx")]) == 1
    assert "load_torch_weights" in capsys.readouterr().err


def test_a_saturated_tanh_stays_in_its_range(tmp_path):
    """onnxruntime's own reaches 1.0000002."""
    given = keras.Input((None, 1))
    model = keras.Model(given, keras.ops.log(2 + keras.ops.tanh(given)) ** 2.5)
    x = np.linspace(-12, -6, 5000, dtype="float32")[None, :, None]
    found = serving.Predictor(kg.export_onnx(model, tmp_path / "model.onnx").path).predict(x)
    np.testing.assert_allclose(found, model(x), atol=1e-6, equal_nan=False)
