"""Models that take strings and categories: trained, exported, and served in Python and on files."""

import json

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tritonclient.http as triton
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops
from tritonclient.utils import InferenceServerException

import keras_gated as kg
import serving
from serving.runtime.records import Record
from serving.runtime.text import TextEncoder
from tests.registry import assert_close, normal, randomized
from tests.serving.client import infer, serve

CORPUS = ["The cat sat, on the mat!", "Él comió <br />crème brûlée.", "猫 sat İstanbul ΟΔΟΣ", "a,b,,c dog's"]
TEXTS = [*CORPUS, "THE unknown\u00a0cat\x0bsat\x1fon [UNK] mat", "cat", "🐈 \tdog's\n\x00 ÉL " * 4]


def cleaned(x):
    x = tf.strings.regex_replace(tf.strings.lower(x, "utf-8"), "<br />", " ")
    x = tf.strings.regex_replace(tf.strings.regex_replace(x, r"([.!,])", r" \1 "), r"\pS", "", False)
    return tf.strings.join(["[start]", tf.strings.strip(x), "[end]"], " ") + " ."


VECTORIZERS = {
    "default": {},
    "fixed": {"output_sequence_length": 5, "max_tokens": 8},
    "characters": {"split": "character", "standardize": "lower"},
    "pairs": {"ngrams": 2, "standardize": None},
    "own functions": {"standardize": cleaned, "split": lambda x: tf.strings.split(x, ",")},
    "own characters": {"standardize": cleaned, "split": lambda x: tf.strings.unicode_split(x, "UTF-8")},
    "multi_hot": {"output_mode": "multi_hot", "ngrams": (1, 3)},
    "tf_idf": {"output_mode": "tf_idf", "max_tokens": 30, "pad_to_max_tokens": True},
}


def vectorizer(**options):
    layer = layers.TextVectorization(**options)
    layer.adapt(CORPUS)
    return layer


def encoder(x, **options):
    layer = vectorizer(**options)
    if "output_mode" in options:
        return layers.Dense(3)(layer(x))
    return kg.Bidirectional(kg.GRU(3))(layers.Embedding(layer.vocabulary_size(), 4)(layer(x)))


def trainable_randomized(model):
    for layer in model.layers:
        if layer.trainable_weights:
            randomized(layer)
    return model


def each_alone(model, *columns):
    return [
        model([tf.constant([x]) for x in row] if row[1:] else tf.constant(row))[0]
        for row in zip(*columns, strict=True)
    ]


@pytest.fixture(scope="module")
def every_vectorizer(tmp_path_factory):
    """One input, which all the vectorizers read."""
    x = keras.Input((), dtype="string", name="text")
    own = [vectorizer(**options) for options in VECTORIZERS.values()]
    model = keras.Model(x, [ops.cast(layer(x), "float32") for layer in own])
    return own, serving.Predictor(kg.export_onnx(model, tmp_path_factory.mktemp("text") / "all.onnx").path)


@settings(max_examples=150)
@given(
    st.lists(st.text(max_size=4) | st.sampled_from(" ".join(TEXTS).split(" ") + [" ", "\t"] * 9), max_size=9)
)
def test_any_text_gets_keras_tokens(every_vectorizer, pieces):
    own, predictor = every_vectorizer
    TextEncoder(predictor.signature.inputs)([record := Record([np.array("".join(pieces), object)])])
    found = {
        feed.text.words[2:]: ids for feed, ids in zip(predictor.signature.feeds, record.arrays, strict=True)
    }
    for layer, name in zip(own, VECTORIZERS, strict=True):
        ids = found[tuple(layer.get_vocabulary()[2:])]
        is_counted = name in ("multi_hot", "tf_idf")  # then Keras needs a token somewhere in the batch
        expected = layer(tf.constant(["".join(pieces), *["the cat sat"] * is_counted])).numpy()[0]
        assert np.array_equal(*((ids > 0, expected > 0) if is_counted else (ids, expected)))


def test_the_graph_finishes_each_kind_of_vectorizer(every_vectorizer):
    own, predictor = every_vectorizer
    for text, found in zip(TEXTS, predictor.predict(TEXTS), strict=True):
        assert_close(found, [layer(tf.constant([text]))[0] for layer in own])


@pytest.mark.parametrize(("name", "shape"), [("default", (1,)), ("fixed", ()), ("own functions", ())])
def test_both_formats_take_strings(name, shape, tmp_path):
    x = keras.Input(shape, dtype="string", name="text")
    model = trainable_randomized(keras.Model(x, encoder(x, **VECTORIZERS[name])))
    expected = each_alone(model, TEXTS)
    report = kg.export_onnx(model, tmp_path / "model.onnx")
    assert report.signature.batching == "padded"
    predictor = serving.Predictor(report.path)
    assert_close(predictor.predict(TEXTS), expected)
    assert_close(predictor.predict(np.array([text.encode() for text in TEXTS[:3]])), expected[:3])
    assert_close(predictor.predict(TEXTS[:1]), expected[:1])
    assert_close(predictor.predict(["?", "", "cat"])[:1], predictor.predict(["?"]))
    for bad, cause in ((None, "missing"), (3, "Give text"), (b"\xff", "UTF-8"), ("\ud800", "UTF-8")):
        with pytest.raises(serving.RecordError, match=f"Record 1.*{cause}"):
            predictor.predict(["cat", bad])
    batch = tf.reshape(TEXTS, [-1, *shape])
    assert_close(
        tf.saved_model.load(kg.export_saved_model(model, tmp_path / "saved").path)(batch), np.stack(expected)
    )


def test_a_text_classifier_from_training_to_files(tmp_path):
    texts = [f"{'the cat ' * (i % 5)}{'mat' if i % 2 else 'dog' + chr(39) + 's'}, sat" for i in range(40)]
    keras.utils.set_random_seed(0)
    x = keras.Input((), dtype="string", name="text")
    model = keras.Model(x, layers.Dense(1, name="score")(encoder(x)))
    trainer = kg.Trainer(model, keras.optimizers.Adam(0.1), keras.losses.BinaryCrossentropy(True))
    trainer.fit(pd.Series(texts), np.arange(40) % 2, batch_size=8, epochs=8, verbose=0)
    assert_close(trainer.predict(TEXTS), each_alone(model, TEXTS))
    path = kg.export_onnx(model, tmp_path / "model.onnx", classes=["=dog", "mat"]).path
    labels = ["=dog", "mat"] * 20
    assert serving.Predictor(path).classify(texts) == labels

    table = pd.DataFrame({"note": 1, "ID": [f"{i:03}" for i in range(40)], "Text": texts})
    table.loc[3, "Text"] += "\nthe cat, again"
    table.to_parquet(tmp_path / "in.parquet")
    table.to_csv(tmp_path / "in.csv", sep=";")
    table[["Text"]].drop(3).to_csv(tmp_path / "one.csv", index=False)
    table.to_json(tmp_path / "in.jsonl", orient="records", lines=True)
    (tmp_path / "bare.jsonl").write_text("\n".join(map(json.dumps, texts)))
    np.save(tmp_path / "in.npy", np.array(texts))
    for name in ("in.parquet", "in.csv", "in.jsonl", "bare.jsonl", "in.npy"):
        serving.predict_file(path, tmp_path / name, tmp_path / "out.parquet")
        out = pd.read_parquet(tmp_path / "out.parquet")
        assert list(out["label"].drop(3)) == labels[:3] + labels[4:] and len(out) == 40
    serving.predict_file(path, tmp_path / "in.csv", tmp_path / "out.csv")
    out = pd.read_csv(tmp_path / "out.csv", dtype=str)
    assert out[["ID", "label"]].values[:2].tolist() == [["000", "'=dog"], ["001", "mat"]]

    strings, predictor = [*texts[:4], *TEXTS, "", 'NaN "NaN", [NaN]'], serving.Predictor(path)
    scores, names = np.array(predictor.predict(strings)), predictor.classify(strings)
    with serve(path, "--max-steps", "900") as server:
        for binary, shape in ((True, -1), (False, (-1, 1))):
            block = np.array([string.encode() for string in strings], object).reshape(shape)
            result = infer(server.address, "model", {"text": block}, binary)
            assert_close(result.as_numpy("output"), scores)
            assert [name.decode() for name in result.as_numpy("label")] == names
        best = [triton.InferRequestedOutput("output", class_count=2)]
        ranked = infer(server.address, "model", {"text": block}, outputs=best).as_numpy("output")
        assert ranked.shape == (len(strings), 2)
        assert [own.decode().split(":")[2] for own in ranked[:, 0]] == names
        for string, cause in (
            (b"\xff", "UTF-8"),
            (b"cat " * 901, "901 steps"),
            (b"x" * 30_000, "characters"),
        ):
            with pytest.raises(InferenceServerException, match=cause):
                infer(server.address, "model", {"text": np.array([string], object)})


def test_a_tagger_trains_on_texts_and_names_each_token(tmp_path):
    layer = vectorizer()
    parts = [layers.Embedding(layer.vocabulary_size(), 4), kg.GRU(4, return_sequences=True), layers.Dense(2)]
    model = keras.Sequential([keras.Input((1,), dtype="string"), layer, *parts])
    texts = ["cat sat", "the cat sat on the mat", "sat", "mat cat cat"]
    tags = [[int(word == "cat") for word in text.split()] for text in texts]
    trainer = kg.Trainer(model, keras.optimizers.Adam(0.1), keras.losses.SparseCategoricalCrossentropy(True))
    logs = trainer.fit(texts, tags, epochs=30, verbose=0).history
    dataset = tf.data.Dataset.from_tensor_slices((texts, tf.ragged.constant(tags))).batch(3)
    assert trainer.evaluate(dataset)["loss"] == pytest.approx(trainer.evaluate(texts, tags)["loss"], 1e-4)
    assert logs["loss"][-1] < 0.1
    predictor = serving.Predictor(kg.export_onnx(model, tmp_path / "m.onnx", classes=["-", "animal"]).path)
    assert predictor.classify(["Cat sat.", "", "mat"]) == [["animal", "-"], [], ["-"]]
    with pytest.raises(ValueError, match="Record 0 has 1 steps in y but 2 in its text"):
        trainer.fit(texts, [[1], *tags[1:]], verbose=0)


@pytest.mark.parametrize(("split", "separator"), [("whitespace", " "), ("character", "")])
def test_a_language_model_goes_on_from_text_and_answers_in_text(tmp_path, split, separator):
    layer = vectorizer(split=split)
    size, words = layer.vocabulary_size(), layer.get_vocabulary()
    tail = keras.Sequential([layers.Embedding(size, 4), kg.GRU(5, return_sequences=True), layers.Dense(size)])
    x = keras.Input((), dtype="string")
    model = trainable_randomized(keras.Model(x, tail(layer(x))))
    kg.export_onnx(model, path := tmp_path / "writer.onnx", streaming=True)
    tokens = layer(["the cat"]).numpy()[0].tolist()
    for _ in range(4):
        tokens.append(int(np.argmax(tail(np.array([tokens]))[0, -1])))
    (tmp_path / "in.jsonl").write_text('{"id": 1, "text": "The cat"}\n')
    serving.predict_file(path, tmp_path / "in.jsonl", tmp_path / "out.jsonl", task=serving.Generate(4))
    row = json.loads((tmp_path / "out.jsonl").read_text())
    assert row["tokens"] == tokens[-4:]
    assert row["text"] == separator.join(words[token] for token in tokens[-4:])


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """Numbers with gaps, two categories a step, and one a sequence."""
    values, days = keras.Input((None, 2), name="values"), keras.Input((None, 2), dtype="string", name="days")
    store = keras.Input((), dtype="int64", name="store")
    weather = layers.StringLookup(vocabulary=["sun", "rain"], num_oov_indices=3, mask_token="")(days[:, :, 0])
    event = layers.StringLookup(vocabulary=["fair", "sun"], num_oov_indices=2, output_mode="one_hot")
    stores = layers.IntegerLookup(vocabulary=[900, -3, 12, 2**40, 7], num_oov_indices=2)(store)
    filled = ops.where(ops.isnan(values), 0.5, values)
    steps = [filled, layers.Embedding(6, 2)(weather), ops.cast(event(days[:, :, 1:]), "float32")]
    y = kg.GRU(3)(layers.Concatenate()(steps), initial_state=layers.Embedding(7, 3)(stores))
    model = trainable_randomized(keras.Model([values, days, store], y))
    names = {"values": ["price", "sold"], "days": ["weather", "event"]}
    path = tmp_path_factory.mktemp("shop") / "shop.onnx"
    assert kg.export_onnx(model, path, features=names, allow_missing=True).signature.batching == "padded"
    random, tables = np.random.default_rng(0), []
    for index, key in enumerate([12, -4, 2**40, 901, 7, -3]):
        table = pd.DataFrame(normal(index + 2, 2), columns=names["values"]).mask(
            random.random((index + 2, 2)) < 0.3
        )
        words = random.choice(np.array(["sun", "rain", "fair", "snöw", "007", None], object), (index + 2, 2))
        table[names["days"]] = words
        tables.append(table.assign(store=key, id=index, time=table.index))
    columns = [
        [t[names["values"]].to_numpy() for t in tables],
        [t[names["days"]].fillna("").values.tolist() for t in tables],
    ]
    return model, path, tables, each_alone(model, *columns, [np.int64(t["store"][0]) for t in tables])


def test_categories_and_gaps_in_dataframes(shop, tmp_path):
    model, path, tables, expected = shop
    assert_close(serving.Predictor(path).predict(tables), expected)
    x = [t[["price", "sold"]] for t in tables], [t[["weather", "event"]] for t in tables]
    assert_close(kg.Trainer(model).predict((*x, np.array([t["store"][0] for t in tables]))), expected)
    loaded = tf.saved_model.load(kg.export_saved_model(model, tmp_path / "saved").path)
    given = [x[0][0].to_numpy()[None], [x[1][0].fillna("").values.tolist()], np.int64([12])]
    assert_close(loaded(list(map(tf.constant, given)))[0], expected[0])


@pytest.mark.parametrize("name", ["long.csv", "long.parquet", "rows.parquet", "rows.jsonl", "on disk.csv"])
def test_categories_and_gaps_in_files(shop, tmp_path, name, monkeypatch):
    _, path, tables, expected = shop
    table = pd.concat(tables).sort_values("time", kind="stable")
    if name.startswith("rows"):
        table = table.groupby("id").agg(
            dict.fromkeys(["price", "sold", "weather", "event"], list) | {"store": "first"}
        )
        table = table.map(
            lambda x: [None if pd.isna(v) else v for v in x] if isinstance(x, list) else x
        ).reset_index()
    if "disk" in name:
        monkeypatch.setattr("serving.tables.sorting.IN_MEMORY_BYTES", 1)
    write = {"csv": table.to_csv, "parquet": table.to_parquet}.get(name.split(".")[1])
    write(tmp_path / name, index=False) if write else table.to_json(
        tmp_path / name, orient="records", lines=True
    )
    serving.predict_file(path, tmp_path / name, tmp_path / "out.parquet")
    assert_close(list(pd.read_parquet(tmp_path / "out.parquet")["output"]), expected)


def test_a_model_that_lets_nan_through_is_refused(tmp_path):
    x = keras.Input((None, 2))
    partly = ops.concatenate([ops.where(ops.isnan(x[..., :1]), 0.0, x[..., :1]), x[..., 1:]], -1)
    with pytest.raises(ValueError, match="needs a model that fills in missing values"):
        kg.export_onnx(keras.Model(x, kg.GRU(2)(partly)), tmp_path / "model.onnx", allow_missing=True)


def test_a_closed_vocabulary_and_words_as_outputs(tmp_path):
    words = ["x", "yy", "ž"]
    x = keras.Input((None,), dtype="string")
    ids = layers.StringLookup(vocabulary=words, num_oov_indices=0)(x)
    scores = kg.GRU(4, return_sequences=True)(layers.Embedding(3, 4)(ids))
    model = trainable_randomized(
        keras.Model(x, layers.StringLookup(vocabulary=words, invert=True)(ops.argmax(scores, -1)))
    )
    predictor, records = serving.Predictor(kg.export_onnx(model, tmp_path / "m.onnx").path), [words, ["ž"]]
    expected = [[word.decode() for word in y.numpy()] for y in each_alone(model, records)]
    assert [y.tolist() for y in predictor.predict(records)] == expected
    with pytest.raises(serving.RecordError, match="'q', which is not in the model's vocabulary"):
        predictor.predict([["x"], ["q"]])


def test_what_onnx_cannot_do_to_text_is_named(tmp_path):
    x = keras.Input((), dtype="string")
    model = keras.Model(
        x, encoder(x, standardize=lambda text: tf.strings.substr(text, 0, 9, unit="UTF8_CHAR"))
    )
    with pytest.raises(ValueError, match=r"applies Substr to text.*SavedModel"):
        kg.export_onnx(model, tmp_path / "model.onnx")
    with pytest.raises(ValueError, match="takes token ids"):
        kg.export_litert(model, tmp_path / "model.tflite")
    assert kg.export_saved_model(model, tmp_path / "saved").max_error < 1e-5


def test_a_text_category_without_steps_in_a_long_table(tmp_path):
    x, kind = keras.Input((None, 1), name="load"), keras.Input((), dtype="string", name="kind")
    start = layers.Embedding(3, 4)(layers.StringLookup(vocabulary=["shop", "home"])(kind))
    model = trainable_randomized(keras.Model([x, kind], kg.GRU(4)(x, initial_state=start)))
    (tmp_path / "in.csv").write_text("id,time,kind,load\na,1,home,2\na,2,home,3\nb,1,shop,1\nb,2,home,1\n")
    path, bad = kg.export_onnx(model, tmp_path / "model.onnx").path, tmp_path / "bad.jsonl"
    assert (
        serving.predict_file(path, tmp_path / "in.csv", tmp_path / "out.parquet", rejects=bad).rejected == 1
    )
    expected = model([tf.constant([[[2.0], [3.0]]]), tf.constant(["home"])])
    assert_close(np.stack(pd.read_parquet(tmp_path / "out.parquet")["output"]), expected)


def test_gaps_and_bad_numbers_beside_text(tmp_path):
    text, price = keras.Input((), dtype="string", name="text"), keras.Input((1,), name="price")
    y = ops.concatenate([encoder(text), ops.where(ops.isnan(price), -1.0, price)], -1)
    path = kg.export_onnx(keras.Model([text, price], y), tmp_path / "model.onnx", allow_missing=True).path
    (source := tmp_path / "in.csv").write_text("id;text;price\n1;cat;0,5\n2;mat;12 kg\n3;sat;\n")
    serving.predict_file(path, source, tmp_path / "out.parquet", rejects=tmp_path / "bad.jsonl")
    assert [row[-1] for row in pd.read_parquet(tmp_path / "out.parquet")["output"]] == [0.5, -1]
    assert "column 'price' holds '12 kg', which is not a number" in (tmp_path / "bad.jsonl").read_text()
    texts = ['NaN \\" NaN', "cat"]
    lines = [json.dumps({"id": text, "text": text, "price": np.nan}) for text in texts]
    (source := tmp_path / "in.jsonl").write_text("\n".join(lines))
    serving.predict_file(path, source, tmp_path / "out.parquet")
    out = pd.read_parquet(tmp_path / "out.parquet")
    assert list(out["id"]) == texts and [row[-1] for row in out["output"]] == [-1, -1]


def reader_of(*parts):
    split = keras.layers.TextVectorization(vocabulary=list("abcd"))
    return keras.Sequential([keras.Input((), dtype="string"), split, keras.layers.Embedding(6, 4), *parts])


@pytest.mark.parametrize("sequences", [False, True])
def test_a_saved_model_gives_each_text_its_result_alone(tmp_path, capsys, sequences):
    both_ways = keras.layers.Bidirectional(keras.layers.GRU(3, return_sequences=sequences))
    model, texts = reader_of(keras.layers.Conv1D(3, 3, padding="same"), both_ways), ["a b", "a b c d a b"]
    assert kg.export_saved_model(model, tmp_path / "saved").signature.batching == "padded"
    together = tf.saved_model.load(tmp_path / "saved")(tf.constant(texts))
    for text, found in zip(texts, together, strict=True):
        alone = model(tf.constant([text]))[0]
        np.testing.assert_allclose(found[: len(alone)], alone, atol=1e-6)
    kg.explain(model)
    assert "any lengths share one" in capsys.readouterr().out


def test_text_whose_padding_cannot_be_kept_out_is_reported(tmp_path, capsys):
    model = reader_of(keras.layers.Lambda(lambda x: keras.ops.sort(x, 1), name="sorting"), kg.GRU(3))
    assert "batches hold equal shapes: layer 'sorting'" in str(
        kg.export_saved_model(model, tmp_path / "saved")
    )
    kg.explain(model)
    assert "only sequences of equal length share one, as layer 'sorting'" in capsys.readouterr().out
