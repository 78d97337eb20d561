"""The cuDNN route, on an emulated GPU. Keras's own code runs down to cuDNN's operation, which is emulated."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.src.backend.tensorflow import rnn

import keras_gated as kg
from keras_gated.loop import cudnn
from tests.layers.test_stock import ALL, pair, with_gradients
from tests.registry import MASK, assert_close, kernel_calls, normal, randomized

X = normal(4, 7, 3)


@pytest.fixture
def gpu(monkeypatch):
    """Makes a GPU visible, and returns the lengths that each call of cuDNN was given."""
    calls = []

    def operation(input, input_h, input_c, params, rnn_mode, sequence_lengths, **_):
        tf.debugging.assert_positive(tf.size(input), "cuDNN takes no empty batch")
        calls.append(sequence_lengths)
        h, c, gates = (
            input_h[:, 0],
            input_c[:, 0] if rnn_mode == "lstm" else None,
            {"lstm": 4, "gru": 3}[rnn_mode],
        )
        channels, units = input.shape[-1], h.shape[-1]
        w, u, *biases = tf.split(params, [gates * units * n for n in (channels, units, 1, 1)])
        outputs = []
        for t in range(7):
            x_part = (
                tf.matmul(
                    tf.gather(input, tf.minimum(t, tf.shape(input)[1] - 1), axis=1),
                    tf.reshape(w, [-1, channels]),
                    transpose_b=True,
                )
                + biases[0]
            )
            h_part = tf.matmul(h, tf.reshape(u, [-1, units]), transpose_b=True) + biases[1]
            valid = (t < sequence_lengths)[:, None]
            if c is None:
                (x_z, x_r, x_n), (h_z, h_r, h_n) = (tf.split(part, 3, 1) for part in (x_part, h_part))
                if tf.sysconfig.get_build_info()["is_cuda_build"]:  # Keras then puts the reset gate first
                    x_z, x_r, h_z, h_r = x_r, x_z, h_r, h_z
                z = tf.sigmoid(x_z + h_z)
                new = z * h + (1 - z) * tf.tanh(x_n + tf.sigmoid(x_r + h_r) * h_n)
            else:
                i, f, g, o = tf.split(x_part + h_part, 4, 1)
                c = tf.where(valid, tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(g), c)
                new = tf.sigmoid(o) * tf.tanh(c)
            h = tf.where(valid, new, h)
            outputs.append(tf.where(valid, h, 0))
        return (
            tf.stack(outputs, 1)[:, : tf.shape(input)[1]],
            h[:, None],
            h if c is None else c[:, None],
            None,
            None,
        )

    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind=None: ["GPU"])
    monkeypatch.setattr(rnn, "_is_gpu_available", lambda: True)
    monkeypatch.setattr(tf.raw_ops, "CudnnRNNV3", operation)
    return calls


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
@pytest.mark.parametrize("go_backwards", [False, True])
def test_cudnn_gives_the_kernel_s_results(name, go_backwards, gpu):
    ours, again = (
        pair(name, X.shape, 5, go_backwards=go_backwards, dropout=0.2, seed=1, **ALL)[0] for _ in "12"
    )
    state = [tf.constant(normal(4, 5, seed=i)) for i in range(len(ours.cell.states))]
    cases = [{"mask": tf.constant(MASK), "initial_state": state, "training": True}, {}]
    with tf.device("CPU"), kernel_calls(4):
        expected = [with_gradients(ours, X, **given) for given in cases]
    assert not gpu
    with kernel_calls(0):
        assert_close([with_gradients(again, X, **given) for given in cases], expected)
    assert gpu[0].numpy().tolist() == [4, 5, 4, 1]


def test_a_traced_function_follows_the_device_around_it(gpu):
    layer = kg.GRU(5)
    with tf.device("CPU"), kernel_calls(1):
        tf.function(layer)(X)

    def on_cpu(x):
        with tf.device("CPU"):
            return layer(x)

    with kernel_calls(1):
        tf.function(on_cpu)(X)
    with kernel_calls(0):
        kg.GRU(5, activation="relu")(X), kg.GRU(5, use_cudnn=False)(X)
    assert not gpu


@pytest.mark.parametrize(("rows", "steps"), [(0, 7), (2, 0), (4, 7)])
def test_cudnn_is_never_given_an_empty_batch(gpu, rows, steps):
    """A replica gets no rows when a batch has fewer than there are replicas."""
    layer = kg.LSTM(5, **ALL)
    layer.build(X.shape)

    def run(x):
        return cudnn.loop(layer.bind(x, layer.starting_state(x, None), None))

    found = tf.function(run, [tf.TensorSpec([None, None, 3])])(X[:rows, :steps])
    with tf.device("CPU"):
        assert_close(found, layer(X[:rows, :steps]))
    assert gpu


def test_a_second_derivative(gpu):
    layer, x = pair("GRU", X.shape, 5)[0], tf.constant(X)

    def second():
        with tf.GradientTape() as tape:
            tape.watch(x)
            penalty = tf.reduce_sum(with_gradients(layer, x)[1][0] ** 2)
        return tape.gradient(penalty, [x, *layer.weights])

    found = second()
    with tf.device("CPU"):
        assert_close(found, second(), 1e-4)
    assert len(gpu) == 2  # the outer tape needs the first derivative too


def test_converting_and_exporting_a_masked_stock_model_never_reach_cudnn(gpu, tmp_path):
    model = randomized(
        keras.Sequential([keras.Input((None, 3)), keras.layers.Masking(), keras.layers.LSTM(5)])
    )
    converted = kg.convert(model)
    kg.export_saved_model(model, tmp_path / "saved"), kg.export_onnx(converted, tmp_path / "model.onnx")
    assert not gpu
    converted.export(tmp_path / "own", verbose=False)
    assert b"CudnnRNN" not in (tmp_path / "own/saved_model.pb").read_bytes()
    assert np.isfinite(converted(X * MASK[..., None])).all()
