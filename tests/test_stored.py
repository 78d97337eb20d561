"""Files written by the first release, which every later one must open. Never write them again."""

import shutil
from pathlib import Path

import keras
import numpy as np

import keras_gated as kg
import serving
from tests.registry import alone, assert_close, ragged
from tests.training import runs

STORED = Path(__file__).with_name("stored")
RECORDS = ragged([4, 2], 5, 2)


def test_a_keras_file():
    model = keras.saving.load_model(STORED / "model.keras")
    assert isinstance(model.layers[0], kg.ConvGRU1D)
    assert_close(np.stack(alone(model, RECORDS)), np.load(STORED / "outputs.npy"))


def test_an_onnx_export():
    assert_close(
        np.stack(serving.Predictor(STORED / "model.onnx").predict(RECORDS)), np.load(STORED / "outputs.npy")
    )


def test_a_checkpoint(tmp_path):
    """It holds the first of three epochs."""
    resumed = runs.train(checkpoint=shutil.copy(STORED / "checkpoint.npz", tmp_path))
    assert_close(resumed, runs.train(), 1e-4)
