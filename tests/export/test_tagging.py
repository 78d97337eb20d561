"""One list of words that feeds a word lookup and a character model, with a CRF."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_gated as kg
import serving
from tests.registry import assert_close, randomized
from tests.serving.client import infer, serve

SENTENCES = [["The", "cat", "sat"], ["Ünknown"], ["a", "dog", "Sat", "on", "extraordinarily", "=1+1"]]
TAGS = ["DET", "NOUN", "VERB"]


@keras.saving.register_keras_serializable("tests")
def lower(words):
    return tf.strings.lower(words)


def tagger(width, last):
    words = keras.Input((None,), dtype="string", name="words")
    cleaned = layers.Lambda(lower, output_shape=(None,), dtype="string")(words) if width else words
    ids = layers.StringLookup(vocabulary=["the", "cat", "sat"], num_oov_indices=2)(cleaned)
    split = layers.TextVectorization(
        None, None, "character", output_sequence_length=width, vocabulary=[*"aeotS"]
    )
    letters = keras.Sequential([split, layers.Embedding(7, 3, mask_zero=True), kg.Bidirectional(kg.LSTM(2))])
    x = layers.Concatenate()([layers.Embedding(5, 3)(ids), kg.TimeDistributed(letters)(words[..., None])])
    return randomized(keras.Model(words, last(kg.Bidirectional(kg.GRU(3, return_sequences=True))(x))))


def in_keras(model):
    return [model(tf.constant([words])).numpy()[0] for words in SENTENCES]


@pytest.mark.filterwarnings("error:Only sequences of equal length")
def test_words_alone_are_enough_from_training_to_every_interface(tmp_path):
    model, tags = tagger(8, kg.CRF(3)), [[0, 1, 2], [1], [0, 1, 2, 0, 1, 1]]
    trainer = kg.Trainer(model, keras.optimizers.Adam(0.1), kg.CRF.loss, metrics=["accuracy"])
    assert trainer.fit(SENTENCES, tags, epochs=30, verbose=0).history["accuracy"][-1] == 1
    model.save(tmp_path / "tagger.keras")
    loaded, names = (
        keras.saving.load_model(tmp_path / "tagger.keras"),
        [[TAGS[t] for t in row] for row in tags],
    )
    assert loaded.loss is kg.CRF.loss
    report = kg.export_onnx(loaded, path := tmp_path / "tagger.onnx", classes=TAGS)
    assert report.signature.batching == "padded"
    pairs = [list(zip(*pair, strict=True)) for pair in zip(SENTENCES, names, strict=True)]
    assert serving.Predictor(path).classify(SENTENCES, with_tokens=True) == pairs

    (tmp_path / "in.jsonl").write_text("\n".join(json.dumps({"words": words}) for words in SENTENCES))
    serving.predict_file(path, tmp_path / "in.jsonl", tmp_path / "out.jsonl")
    rows = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    assert [row["token"] for row in rows] == SENTENCES and [row["label"] for row in rows] == names
    serving.predict_file(path, tmp_path / "in.jsonl", tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().splitlines()[-1].endswith('"NOUN","\'=1+1"')
    with serve(path) as server:
        answer = infer(server.address, "tagger", {"words": np.array(SENTENCES[2:], object)}, binary=False)
    assert answer.as_numpy("token").astype(str).tolist() == SENTENCES[2:]


def test_words_of_any_width(tmp_path):
    model = tagger(None, layers.Dense(2))
    predictor = serving.Predictor(kg.export_onnx(model, tmp_path / "model.onnx").path)
    assert_close(predictor.predict(SENTENCES), in_keras(model))
    with pytest.raises(serving.RecordError, match="over the limit"):
        predictor.predict([["a" * 2000]])


def test_the_tokens_of_a_split_text(tmp_path):
    parts = [layers.TextVectorization(vocabulary=["cat"]), layers.Embedding(3, 3), kg.CRF()]
    model = keras.Sequential([keras.Input((), dtype="string"), *parts])
    predictor = serving.Predictor(kg.export_onnx(model, tmp_path / "model.onnx", classes=TAGS).path)
    found = predictor.classify(["The CAT, sat!", "?"], with_tokens=True)
    assert [[token for token, _ in pairs] for pairs in found] == [["the", "cat", "sat"], []]


def test_another_loss_is_refused_and_nan_stays():
    model = keras.Sequential([keras.Input((None, 2)), kg.CRF(3)])
    model.compile("sgd", "sparse_categorical_crossentropy")
    x, y = [np.ones((2, 2)), np.ones((3, 2))], [[0, 1], [0, 1, 2]]
    for runner, count in ((model, 1), (kg.Trainer(model), 2)):
        with pytest.raises(ValueError, match=r"loss=kg\.CRF\.loss"):
            runner.fit(*(np.array(a[:1]) if count == 1 else a for a in (x, y)), verbose=0)
    assert np.isnan(model(np.array([[[1, np.nan], [1, 1]]]))).all()


def test_the_tokens_of_a_padded_text_and_none_for_reversed_steps(tmp_path):
    def served(length, **options):
        words = layers.TextVectorization(vocabulary=["the", "dog"], output_sequence_length=length)
        parts = [words, layers.Embedding(4, 3, mask_zero=True), kg.GRU(3, return_sequences=True, **options)]
        model = keras.Sequential([keras.Input((), dtype="string", name="text"), *parts])
        return serving.Predictor(kg.export_onnx(model, tmp_path / "model.onnx", classes=TAGS).path)

    tagged = served(3).classify(["The dog", "a dog saw the cat"], with_tokens=True)
    assert [[token for token, _ in text] for text in tagged] == [["the", "dog", ""], ["a", "dog", "saw"]]
    with serve(tmp_path / "model.onnx") as server:
        answer = infer(server.address, "model", {"text": np.array(["The dog"], object)})
    assert answer.as_numpy("token").tolist() == [[b"the", b"dog", b""]]
    with pytest.raises(serving.ServingError, match="may be reversed"):
        served(None, go_backwards=True).classify(["the dog"], with_tokens=True)


@pytest.mark.parametrize("tag", [3, -1])
def test_a_tag_out_of_range_is_named(tag):
    model = keras.Sequential([keras.Input((None, 2)), kg.CRF(3)])
    model.compile("sgd", kg.CRF.loss)
    for runner in (model, kg.Trainer(model)):
        with pytest.raises(
            Exception, match=rf"label value of {tag} which is outside the valid range of \[0, 3\)"
        ):
            runner.fit(np.ones((1, 3, 2)), np.array([[0, tag, 1]]), verbose=0)


@pytest.mark.parametrize("shape", [(2, 1), (2, 4, 5)])
def test_tags_of_another_shape_are_refused_behind_a_mask(shape):
    model = keras.Sequential([keras.Input((None, 3)), layers.Masking(), kg.CRF(3)])
    model.compile("sgd", kg.CRF.loss)
    with pytest.raises(ValueError, match="A CRF"):
        model.fit(np.ones((2, 4, 3)), np.ones(shape), verbose=0)
