"""What an editor shows of each public layer and cell, and what a usual slip is told."""

import ast
import doctest
import inspect
import re
import textwrap

import keras
import numpy as np
import pytest

import keras_gated as kg
import serving

PUBLIC = {
    n: kind for n in kg.__all__ if inspect.isclass(kind := getattr(kg, n)) and issubclass(kind, keras.Layer)
}


def arguments(kind):
    return [
        p for p in list(inspect.signature(kind.__init__).parameters.values())[1:] if p.kind != p.VAR_KEYWORD
    ]


@pytest.mark.parametrize("name", PUBLIC)
def test_the_source_spells_out_and_describes_every_argument(name):
    kind, names = PUBLIC[name], [p.name for p in arguments(PUBLIC[name])]
    (written,) = ast.parse(textwrap.dedent(inspect.getsource(kind.__init__))).body
    assert [own.arg for own in written.args.args[1:] + written.args.kwonlyargs] == names
    described = " ".join(re.findall(r"^    ([\w, ]+):", inspect.cleandoc(kind.__doc__), re.MULTILINE))
    assert set(names) <= set(re.findall(r"\w+", described))
    assert " = " in kind.__doc__ and "Shapes:" in kind.__doc__
    example = doctest.DocTestParser().get_doctest(kind.__doc__, {"kg": kg, "keras": keras}, name, None, 0)
    failed, tried = doctest.DocTestRunner().run(example)
    assert tried and not failed


@pytest.mark.parametrize("name", [name for name in PUBLIC if hasattr(keras.layers, name)])
def test_arguments_have_the_order_and_defaults_of_stock_keras(name):
    stock = [(p.name, p.default) for p in arguments(getattr(keras.layers, name))]
    assert [(p.name, p.default) for p in arguments(PUBLIC[name]) if p.kind != p.KEYWORD_ONLY] == stock


@pytest.mark.parametrize(
    ("step", "first", "second"),
    [
        ((3,), lambda: kg.GRU(4), lambda: kg.LSTM(4)),
        ((3,), lambda: kg.GRU(4), lambda: kg.Bidirectional(kg.LSTM(4))),
        ((3,), lambda: kg.GRU(4), kg.AttentionPooling),
        ((6, 6, 2), lambda: kg.ConvGRU2D(4, 3), lambda: kg.ConvLSTM2D(4, 3)),
    ],
)
def test_a_forgotten_return_sequences(step, first, second):
    with pytest.raises(ValueError, match="return_sequences=True"):
        second()(first()(keras.Input((None, *step))))


def test_targets_for_each_step_and_a_model_that_returns_the_last():
    model = keras.Sequential([keras.Input((None, 3)), kg.GRU(4), keras.layers.Dense(2)])
    xs = [np.ones((steps, 3)) for steps in (5, 3, 4)]
    with pytest.raises(ValueError, match="return_sequences=True"):
        kg.Trainer(model, loss="mse").fit(xs, [x[:, :2] for x in xs], verbose=0)


def test_a_layer_given_as_a_cell():
    with pytest.raises(ValueError, match="takes a cell"):
        kg.RNN(kg.GRU(4))


def test_a_predictor_given_something_else(tmp_path):
    model = keras.Sequential([keras.Input((None, 3)), keras.layers.Dense(2)])
    model.save(tmp_path / "model.keras")
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved/saved_model.pb").touch()
    (tmp_path / "model.tflite").write_bytes(b"\0\0\0\0TFL3")
    for name in ("model.keras", "saved", "model.tflite"):
        with pytest.raises(serving.ModelError, match=r"keras-gated export .* -o model.onnx"):
            serving.Predictor(tmp_path / name)
    with pytest.raises(serving.ModelError, match="export_onnx"):
        serving.Predictor(model)
