"""Pins each private Keras or TensorFlow name, so that an upgrade that changes one fails here first."""

import keras
import numpy as np
import tensorflow as tf

from keras_gated import private
from keras_gated.timeline.intercept import overridden


def test_tapes():
    x = tf.constant(1.0)
    with tf.GradientTape() as tape:
        assert not private.is_watched([x])
        tape.watch(x)
        assert private.is_watched([x])
        with private.unrecorded():
            y = 2 * x
    assert tape.gradient(y, x) is None


def test_xla():
    def patch(x):
        x = tf.reshape(private.optimization_barrier(x)[0], [3])
        return private.inside_xla(), private.dynamic_update_slice(x, private.dynamic_slice(x, [2], [1]), [0])

    inside, patched = tf.function(patch, jit_compile=True)(tf.range(3))
    assert inside and patched.numpy().tolist() == [2, 1, 2]
    assert not private.inside_xla() and not tf.function(private.inside_xla)()


def test_exporters(tmp_path):
    seen = []
    model = keras.Sequential(
        [keras.Input((2,)), keras.layers.Lambda(lambda x: seen.append(private.inside_exporter()) or x)]
    )
    tf.function(model)(tf.ones((1, 2)))
    assert not any(seen)
    model.export(tmp_path, verbose=False)
    assert seen[-1]


def test_masks_and_logits():
    assert private.get_keras_mask(keras.layers.Masking()(np.eye(2)[None, :, :1])).numpy().tolist() == [
        [True, False]
    ]
    probabilities, places = keras.activations.softmax(tf.constant([[0.0, 0.0], [0.0, 50.0]])), [[1]]
    chosen = private.with_logits_of(probabilities, tf.gather_nd(probabilities, places), places)
    assert keras.losses.sparse_categorical_crossentropy(tf.constant([0]), chosen) == 50


def test_types():
    with private.AutocastScope("float16"):
        assert keras.Variable([1.0]).value.dtype == tf.float16
    layer = keras.layers.Dense(1, dtype="mixed_float16")
    with overridden([private.policy_change(layer, keras.DTypePolicy("float32"))]):
        assert layer.compute_dtype == "float32"
    assert layer.compute_dtype == "float16"


def test_model_structure_losses_and_metrics():
    dense = keras.layers.Dense(1)
    model = keras.Sequential([keras.Input((2,), name="x"), keras.Sequential([dense])])
    assert dense in private.all_layers(model) and private.declared_inputs(model)[0].name == "x"
    assert private.input_name(private.declared_inputs(model)[0]) == "x"
    assert private.declared_inputs(keras.Model()) == []
    assert private.takes_training(model) and not private.takes_training(keras.layers.ReLU())
    model.compile(loss="mse", metrics=["mae"])
    y = tf.ones((1, 1))
    private.build_metrics(model, y, y)
    assert private.compute_loss(model, None, y, 3 * y, None, True) == 4 and model.metrics[1].variables


def test_dropout_masks():
    layer = keras.layers.RNN(keras.layers.GRUCell(2, dropout=0.5))
    assert isinstance(layer.cell, private.DropoutRNNCell)
    private.draw_dropout_masks(layer, tf.ones((1, 64)), [tf.ones((1, 2))])
    assert layer.cell.get_dropout_mask(tf.ones((1, 3))).shape == (1, 64)
    private.forget_dropout_masks(layer)
    assert layer.cell.get_dropout_mask(tf.ones((1, 3))).shape == (1, 3)
