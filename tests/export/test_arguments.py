"""Arguments of the exporters that are easy to get wrong."""

import keras
import numpy as np
import pytest

import keras_gated as kg
import serving


@pytest.fixture(scope="module")
def model():
    return keras.Sequential([keras.Input((None, 2)), kg.GRU(2)])


@pytest.mark.parametrize("option", ["classes", "features"])
def test_names_in_a_set_are_refused(model, tmp_path, option):
    with pytest.raises(ValueError, match=f"`{option}` is a set, which has no order"):
        kg.export_onnx(model, tmp_path / "model.onnx", **{option: {"a", "b"}})
    with pytest.raises(serving.ServingError, match="is a set"):
        serving.ReadOptions(features={"a", "b"})


@pytest.mark.parametrize("example", [np.ones((5, 2)), [np.ones((5, 2)), np.ones((3, 2))], [[[1.0, 2.0]]]])
def test_an_example_that_is_no_batch_is_named(model, tmp_path, example):
    with pytest.raises(
        ValueError, match=r"`example` must be one batch, with an array of shape \(None, None, 2\)"
    ):
        kg.export_onnx(model, tmp_path / "model.onnx", example=example)
