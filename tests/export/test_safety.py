"""An export deletes nothing of the user's, and its check cannot be passed by a wrong file."""

import keras
import numpy as np
import onnx
import pytest
from keras import layers
from tensorflow.python.eager import context

import keras_gated as kg
import serving
from keras_gated.export.onnx import operators
from keras_gated.export.reference import Reference
from tests.registry import normal, randomized


def model(*after):
    return randomized(keras.Sequential([keras.Input((None, 3)), kg.GRU(4), *after]))


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("name", ["thesis.txt", "assets/logo.png", "variables/notes.txt", "saved_model.pb"])
def test_a_folder_of_other_files_is_not_replaced(tmp_path, name):
    (file := tmp_path / name).parent.mkdir(exist_ok=True)
    file.write_text("years of work")
    with pytest.raises(ValueError, match="holds other files"):
        kg.export_saved_model(model(), tmp_path)
    assert contents(tmp_path) == {file: b"years of work"}


def test_a_file_added_to_an_earlier_saved_model_stays(tmp_path):
    kg.export_saved_model(model(), tmp_path)
    (tmp_path / "assets" / "logo.png").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=r"such as assets/logo\.png"):
        kg.export_saved_model(model(), tmp_path)
    assert contents(tmp_path) == before


def test_an_onnx_export_replaces_only_one_of_ours(tmp_path):
    (own := model()).save(tmp_path / "model.keras")
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "theirs", [], [])), tmp_path / "theirs.onnx")
    (tmp_path / "link.onnx").symlink_to("model.keras")
    before = contents(tmp_path)
    for name in ("model.keras", "theirs.onnx", "link.onnx"):
        with pytest.raises(ValueError, match="not an earlier ONNX export"):
            kg.export_onnx(own, tmp_path / name)
        with pytest.raises(ValueError, match="holds other files"):
            kg.export_saved_model(own, tmp_path / name)
    assert contents(tmp_path) == before
    (tmp_path / "model.onnx").touch()  # as a temporary file starts
    for features in (None, ["a", "b", "c"]):
        kg.export_onnx(own, tmp_path / "model.onnx", features=features)
    assert serving.Predictor(tmp_path / "model.onnx").signature.inputs[0].features == ("a", "b", "c")


@pytest.mark.parametrize("scale", [1e-6, 1e-3, 1, 1e3, 1e6])
def test_the_check_is_relative_to_each_output(tmp_path, monkeypatch, scale):
    x = keras.Input((None, 3))
    outputs = [layers.Rescaling(1e6)(kg.LSTM(4)(x)), layers.Rescaling(scale)(kg.GRU(4)(x))]
    both = randomized(keras.Model(x, outputs))
    assert kg.export_onnx(both, tmp_path / "right.onnx").max_error < 1e-5
    weights = operators._weights
    monkeypatch.setattr(
        operators, "_weights", lambda cell: [w * (1.01 if len(cell.gates) == 3 else 1) for w in weights(cell)]
    )
    with pytest.raises(ValueError, match=r"differs from Keras.*output 1"):
        kg.export_onnx(both, tmp_path / "wrong.onnx")


@pytest.mark.parametrize("activation", ["sigmoid", "softplus"])
def test_small_probabilities_keep_their_digits(tmp_path, activation):
    rare = model(layers.Dense(1, activation))
    rare.layers[-1].bias.assign([-14.0])
    kg.export_onnx(rare, tmp_path / "model.onnx")
    x = normal(5, 7, 3)
    np.testing.assert_allclose(serving.Predictor(tmp_path / "model.onnx").predict(x), rare(x), rtol=1e-4)


@pytest.mark.parametrize("kind", [kg.GRU, kg.LSTM, kg.SimpleRNN])
def test_a_layer_with_tiny_states_exports_with_their_digits(tmp_path, kind):
    tiny = keras.Sequential([keras.Input((None, 3)), layers.Rescaling(1e-6), kind(4)])
    kg.export_onnx(tiny, tmp_path / "model.onnx")
    x = normal(5, 7, 3)
    np.testing.assert_allclose(serving.Predictor(tmp_path / "model.onnx").predict(x), tiny(x), atol=1e-10)


@pytest.mark.parametrize("export", [kg.export_onnx, kg.export_saved_model])
def test_the_check_runs_on_the_cpu(tmp_path, monkeypatch, export):
    """A GPU's float32 products may keep only 10 bits."""
    devices = set()

    def expected(*given, original=Reference.expected):
        devices.add(context.context().device_spec.device_type)
        return original(*given)

    monkeypatch.setattr(Reference, "expected", expected)
    export(model(), tmp_path / "model")
    assert devices == {"CPU"}
