"""Exports know their features' names, from `features=` or from the DataFrames of training."""

import keras
import numpy as np
import pandas as pd
import pytest

import keras_gated as kg
import keras_gated_cli as cli
import serving
from tests.registry import alone, assert_close, ragged, randomized

NAMES, RECORDS = ["speed", "load", "heat"], ragged([4, 2, 5, 3], 3)
FRAMES = [pd.DataFrame(x, columns=NAMES) for x in RECORDS]


def build(layer):
    return randomized(keras.Sequential([keras.Input((None, 3)), layer, keras.layers.Dense(1)]))


def features_of(path):
    return [tensor.features for tensor in serving.Predictor(path).signature.inputs]


def test_names_from_training_reach_the_export_through_a_keras_file(tmp_path):
    y, models = np.arange(4.0), [build(kg.Bidirectional(kg.GRU(4))) for _ in range(2)]
    mixed = [FRAMES[0], FRAMES[1][NAMES[::-1]], FRAMES[2].rename(columns=str.upper), FRAMES[3]]
    trainers = [kg.Trainer(model, "sgd", "mse") for model in models]
    for trainer, x in zip(trainers, (mixed, RECORDS), strict=True):
        trainer.fit(x, y, verbose=0)
    assert_close(models[0].get_weights(), models[1].get_weights())
    backwards = [frame[NAMES[::-1]] for frame in FRAMES]
    assert trainers[0].evaluate(backwards, y) == pytest.approx(trainers[1].evaluate(RECORDS, y))
    with pytest.raises(ValueError, match=r"Record 0 of x: .*no 'heat'"):
        trainers[0].evaluate([frame.rename(columns={"heat": "cold"}) for frame in FRAMES], y)

    models[0].save(tmp_path / "model.keras")
    assert cli.main(["export", str(tmp_path / "model.keras"), "-o", str(tmp_path / "model.onnx")]) == 0
    assert features_of(tmp_path / "model.onnx") == [tuple(NAMES)]
    assert_close(serving.Predictor(tmp_path / "model.onnx").predict(backwards), alone(models[0], RECORDS))


def test_a_model_of_stock_layers_learns_its_names_too(tmp_path):
    model = build(keras.layers.GRU(4))
    kg.Trainer(model, "sgd", "mse").fit(FRAMES, np.arange(4.0), verbose=0)
    assert kg.export_onnx(kg.convert(model), tmp_path / "model.onnx").signature.inputs[0].features == tuple(
        NAMES
    )


def test_features_by_input_and_their_mistakes(tmp_path):
    x, h = keras.Input((None, 3), name="x"), keras.Input((2,), name="h")
    model, path = keras.Model([x, h], kg.GRU(2)(x, initial_state=h)), tmp_path / "model.onnx"
    for features, cause in [
        (NAMES, "dict by input"),
        ({"y": NAMES}, "names the input 'y'"),
        ({"x": NAMES[:2]}, r"2 names, but input 'x' takes \(steps, 3\)"),
        ({"x": "abc"}, "list of names"),
        ({"x": ["a", "b", "a"]}, "twice"),
    ]:
        with pytest.raises(ValueError, match=cause):
            kg.export_onnx(model, path, features=features)
    model.save(tmp_path / "model.keras")
    options = ["--features", "h=age,height", "--features", "x=" + ",".join(NAMES)]
    assert cli.main(["export", str(tmp_path / "model.keras"), "-o", str(path), *options]) == 0
    assert features_of(path) == [tuple(NAMES), ("age", "height")]
