"""The ways to run a layer, its options in training, and its errors."""

import subprocess
import sys
import threading

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from keras import ops

import keras_gated as kg
import serving
from tests.registry import MASK, MinimalGatedUnit, assert_close, normal, plain_loop, randomized

FREE = [tf.TensorSpec([None, None, 3])]
WRAPPERS = {
    "static": tf.function,
    "free": lambda f: tf.function(f, input_signature=FREE),
    "free batch": lambda f: tf.function(f, input_signature=[tf.TensorSpec([None, 70, 3])]),
    "xla": lambda f: tf.function(f, jit_compile=True),
    "free xla": lambda f: tf.function(f, input_signature=FREE, jit_compile=True),
}


@pytest.fixture(scope="module")
def case():
    """A model and a batch of several shards and chunks, with the plain loop's results."""
    layers = [keras.layers.Masking(), kg.Bidirectional(kg.GRU(48, return_sequences=True))]
    model = randomized(keras.Sequential([keras.Input((None, 3)), *layers]))
    x = tf.constant(normal(32, 70, 3) * (normal(32, 70, 1) > -0.7))
    with plain_loop():
        return model, x, differentiate(model, model, x)


def differentiate(model, forward, x, persistent=False):
    with tf.GradientTape(persistent) as tape:
        tape.watch(x)
        y = forward(x)
        loss = tf.reduce_mean(tf.sin(y)) * 100
    return y, tape.gradient(loss, [x, *model.trainable_weights])


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_tape_inside_a_function(case, wrap):
    model, x, expected = case
    assert_close(wrap(lambda x: differentiate(model, model, x))(x), expected)


@pytest.mark.parametrize(("name", "persistent"), [("static", False), ("free", True), ("xla", False)])
def test_a_function_under_an_outer_tape(case, name, persistent):
    model, x, expected = case
    assert_close(differentiate(model, WRAPPERS[name](lambda x: model(x)), x, persistent), expected)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_fit_matches_stock(jit_compile):
    batches = [(normal(4, steps, 3), normal(4, 5, seed=steps)) for steps in (5, 9, 7)]
    models = [randomized(keras.Sequential([keras.Input((None, 3)), m.LSTM(5)])) for m in (kg, keras.layers)]
    for model, jit in zip(models, (jit_compile, False), strict=True):
        model.compile("sgd", "mse", jit_compile=jit)
        model.fit((batch for batch in batches), shuffle=False, steps_per_epoch=3, verbose=0)
    assert_close(*(model.get_weights() for model in models))


def test_keras_own_exports_hold_ordinary_operations(tmp_path):
    layers = [keras.Input((None, 3)), keras.layers.Masking(), kg.Bidirectional(kg.LSTM(5))]
    model, x = randomized(keras.Sequential(layers)), normal(4, 7, 3) * MASK[..., None]
    expected = model(x)
    model.export(tmp_path / "saved", verbose=False)
    assert b"KerasGatedLoop" not in (tmp_path / "saved/saved_model.pb").read_bytes()
    loaded = tf.saved_model.load(tmp_path / "saved")
    assert_close(loaded.serve(x), expected)
    model.export(tmp_path / "model.onnx", format="onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert_close(session.run(None, {session.get_inputs()[0].name: x}), expected)


def test_no_steps_and_no_rows():
    layer, h = kg.GRU(5, return_sequences=True, return_state=True), normal(2, 5)
    assert_close(layer(normal(2, 0, 3), initial_state=h), [np.zeros((2, 0, 5)), h])
    assert layer(normal(0, 4, 3))[0].shape == (0, 4, 5)


def test_recurrent_dropout_keeps_a_gru_bounded():
    outputs = kg.GRU(16, recurrent_dropout=0.5, return_sequences=True)(5 * normal(4, 100, 3), training=True)
    assert 0.5 < np.abs(outputs).max() <= 1


@pytest.mark.parametrize("option", ["dropout", "recurrent_dropout", "drop_connect", "zoneout"])
def test_noise_acts_in_training_only(option):
    layer, x = kg.ConvGRU1D(4, 3, **{option: 0.5}), normal(2, 5, 8, 3)
    with plain_loop():
        first, second = (layer(x, training=True) for _ in "12")
        assert not np.allclose(first, layer(x), atol=1e-3) and not np.allclose(first, second, atol=1e-3)
        assert_close(layer(x), layer(x), 0)


def test_zoneout_freezes_its_share_of_units():
    outputs = kg.SimpleRNN(20, zoneout=0.3, return_sequences=True, seed=0)(normal(8, 50, 3), training=True)
    assert np.mean(np.diff(outputs, axis=1) == 0) == pytest.approx(0.3, abs=0.02)


def test_one_call_resets_every_state():
    layers = [
        kg.GRU(4, stateful=True, return_sequences=True, learn_initial_state=True),
        keras.layers.LSTM(5, stateful=True),
    ]
    model = randomized(keras.Sequential([keras.Input(batch_shape=(2, None, 3)), keras.Sequential(layers)]))
    x = normal(2, 6, 3)
    whole = model(x)
    kg.reset_states(model)
    model(x[:, :2])
    assert_close(model(x[:, 2:]), whole)


@pytest.mark.parametrize("kind", [kg.ConvGRUCell, kg.ConvLSTMCell, kg.SepConvGRUCell])
def test_a_cell_steps_and_projects_a_constant_once(kind):
    cell, context, x = kind(4, 3, padding="same"), normal(2, 5, 6, 2), normal(2, 3, 5, 6, 3)
    joined = np.concatenate([np.repeat(context[:, None], 3, 1), x], -1)
    cell.build((None, None, None, 5))
    constant, states = randomized(cell).project_constant(context), None
    for t in range(3):
        output, states = cell(x[:, t], states, constant=constant)
    with plain_loop():
        assert_close(output, kg.RNN(cell)(joined))


def test_a_cell_with_sublayers_and_settings_of_its_own():
    class Leaky(kg.Cell):
        gates = ("n",)

        def __init__(self, units, rate=0.5, **kwargs):
            super().__init__(units, **kwargs)
            self.rate, self.mix = rate, keras.layers.Dense(units)
            self.mix.build((None, units))

        def step(self, x, state, recur):
            return {
                "h": (1 - self.rate) * state[0] + self.rate * ops.tanh(self.mix(x[0] + recur(state[0])[0]))
            }

    layer = kg.RNN(Leaky(4, rate=0.1))
    with tf.GradientTape() as tape:
        y = layer(normal(2, 6, 3))
    assert all(np.any(g) for g in tape.gradient(y, layer.weights)) and len(layer.weights) == 5
    assert Leaky.from_config(layer.cell.get_config()).rate == 0.1


def test_a_registered_cell_loads_in_a_new_process(tmp_path):
    model = randomized(
        keras.Sequential([keras.Input((None, 3)), kg.RNN(MinimalGatedUnit(5, layer_norm=True))])
    )
    model.save(tmp_path / "own.keras")
    code = (
        "import sys, keras, numpy, tests.registry as r;"
        "numpy.save(sys.argv[2], keras.saving.load_model(sys.argv[1])(r.normal(2, 6, 3)))"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "own.keras", tmp_path / "y.npy"], check=True)
    assert_close(np.load(tmp_path / "y.npy"), model(normal(2, 6, 3)))


def test_settings_that_change_after_a_call_are_applied_or_refused(tmp_path):
    x = normal(2, 6, 3)
    for make in (lambda **k: kg.GRU(4, **k), lambda **k: kg.RNN(kg.LSTMCell(4, **k))):
        changed, made_so = (
            keras.Sequential([keras.Input((None, 3)), make(**k)])
            for k in ({}, {"zoneout": 0.3, "activation": "relu"})
        )
        randomized(changed)(x), tf.function(changed)(x)
        changed.layers[0].cell.zoneout, changed.layers[0].cell.activation = 0.3, "relu"
        assert_close([changed(x), tf.function(changed)(x)], [randomized(made_so)(x)] * 2)
    assert kg.export_onnx(changed, tmp_path / "model.onnx").routes[0].operator == "Loop"
    for layer, x in ((kg.GRU(4), normal(2, 6, 3)), (kg.SepConvGRU2D(4), normal(2, 3, 5, 5, 3))):
        usual = layer(x, training=True)
        layer.dropout = layer.recurrent_dropout = 0.5
        assert layer.get_config()["dropout"] == 0.5 and not np.allclose(layer(x, training=True), usual)
        for name, value, message in (("dropout", 2, "below 1"), ("layer_norm", True, "Make a new layer")):
            with pytest.raises(ValueError, match=message):
                setattr(layer, name, value)


def test_a_stateful_layer_its_reset_and_its_export_agree_on_an_initial_state(tmp_path):
    def build(module):
        x, h = keras.Input(batch_shape=(1, None, 3)), keras.Input(batch_shape=(1, 4))
        return randomized(keras.Model([x, h], module.GRU(4, stateful=True)(x, initial_state=h)))

    model, x, h = build(kg), normal(1, 6, 3), normal(1, 4)
    whole = model([x, h])
    kg.reset_states(model)
    model([x[:, :2], h])
    assert_close(model([x[:, 2:], h]), whole)
    stream = serving.Predictor(kg.export_onnx(model, tmp_path / "model.onnx").path).stream()
    stream.push((x[0, :2], h[0]))
    assert_close(stream.push((x[0, 2:], h[0])), whole[0])
    model.export(tmp_path / "own", verbose=False)
    with pytest.raises(ValueError, match=r"goes back to its `initial_state`.*kg.convert"):
        kg.export_onnx(build(keras.layers), tmp_path / "stock.onnx")


@pytest.mark.parametrize("as_method", [False, True])
def test_an_export_leaves_a_model_with_an_inner_function_working(tmp_path, as_method):
    class Inner(keras.Model):
        def __init__(self):
            super().__init__()
            self.gru, self.wrapped = kg.GRU(4), tf.function(lambda x: self.gru(x))

        @tf.function
        def method(self, x):
            return self.gru(x)

        def call(self, x):
            return self.method(x) if as_method else self.wrapped(x)

    model, x = Inner(), normal(2, 6, 3)
    expected = model(x)
    kg.export_onnx(model, tmp_path / "model.onnx", example=tf.TensorSpec([None, None, 3]))
    assert_close(tf.function(model, FREE)(x), expected)
    assert_close(np.array(serving.Predictor(tmp_path / "model.onnx").predict(x)), expected)


def test_another_thread_sees_the_model_as_it_is_during_an_export(tmp_path):
    seen, main, x = [], threading.current_thread(), normal(2, 6, 3)

    def look():
        kg.reset_states(model)
        seen.append([model(x), model(x), tf.function(model)(x)])

    def meanwhile(y):
        if seen and threading.current_thread() is main:
            (thread := threading.Thread(target=look)).start()
            thread.join()
        return y

    layers = [
        kg.GRU(4, stateful=True, return_sequences=True),
        keras.layers.LSTM(3, stateful=True, dtype="mixed_float16"),
    ]
    model = keras.Sequential(
        [keras.Input(batch_shape=(2, None, 3)), *layers, keras.layers.Lambda(meanwhile, dtype="float16")]
    )
    (thread := threading.Thread(target=look)).start()
    thread.join()
    call = keras.Layer.__call__
    kg.export_onnx(model, tmp_path / "model.onnx")
    assert len(seen) > 2 and keras.Layer.__call__ is call
    assert_close(seen[1:], seen[:1] * (len(seen) - 1), 0)


class NoDict(kg.Cell):
    gates = ("n",)

    def step(self, x, state, recur):
        return x[0]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: kg.LSTM(0), "`units`"),
        (lambda: kg.LSTM(4, dropout=1.5), "`dropout` must be at least 0 and below 1"),
        (lambda: kg.GRU(4, recurrent_dropout=-0.1), "`recurrent_dropout`"),
        (lambda: kg.LSTM(4, zoneout=(0.1, 0.2, 0.3)), "one for each"),
        (lambda: kg.LSTM(4, drop_connect=float("nan")), "`drop_connect`"),
        (lambda: kg.LSTM(4, projection=0), "`projection`"),
        (lambda: kg.GRU(4, layer_norm="yes"), "`layer_norm`"),
        (lambda: kg.GRU(4, peepholes=True), "peepholes"),
        (lambda: kg.GRU(4, use_cudnn=True, activation="relu"), "needs a GPU"),
        (lambda: kg.ConvGRU2D(4, 3, strides=2, dilation_rate=2), "not both"),
        (lambda: kg.ConvGRU2D(4, (3, 3, 3)), "`kernel_size`"),
        (lambda: kg.ConvGRU2D(4, 5)(normal(1, 2, 3, 3, 1)), "smaller than the kernel"),
        (lambda: kg.SepConvGRU2D(4, strides=2), "`strides`"),
        (lambda: kg.GRU(4)(normal(2, 6)), "add an axis"),
        (lambda: kg.LSTM(4)(normal(2, 6, 3), initial_state=normal(2, 4)), "must have the shapes"),
        (lambda: kg.GRU.from_config(kg.GRU(4).get_config() | {"later": 1}), "later.*upgrade keras-gated"),
        (lambda: kg.GRUCell.from_config({"units": 4, "later": 1}), "upgrade keras-gated"),
        (lambda: kg.RNN(NoDict(4))(normal(2, 6, 3)), "must return a dict"),
    ],
)
def test_bad_values_are_refused(action, message):
    with pytest.raises((ValueError, TypeError), match=message):
        action()
