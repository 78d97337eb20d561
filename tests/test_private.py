"""Pins each private Keras or TensorFlow name, so that an upgrade that changes one fails here first."""

from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_gated import private, private_tf
from keras_gated.padding.stand_ins import standing_in


def test_tapes():
    x = tf.constant(1.0)
    with tf.GradientTape() as tape:
        assert not private_tf.is_watched([x])
        tape.watch(x)
        assert private_tf.is_watched([x])
        with private_tf.unrecorded():
            with private_tf.own_tape([x]) as inner:
                z = 3 * x
            y = 2 * x
    assert tape.gradient(y, x) is None and inner.gradient(z, x) == 3


def test_tangents():
    x = tf.constant(1.0)
    with tf.autodiff.ForwardAccumulator(x, x):
        assert private_tf.has_tangents([2 * x]) and not private_tf.has_tangents([tf.constant(2.0)])


def test_gradients_of_one_s_own():
    def doubled(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            with private_tf.unrecorded():
                (y,) = private_tf.run_operation("Identity", [x], [tf.float32])
            private_tf.record_on_tapes([y], [x], lambda d: [2 * d])
        private_tf.set_gradient(y.op, lambda op, d: 3 * d)
        return tape.gradient(y, x), tf.gradients(y, x)[0]

    assert tf.function(doubled)(tf.constant(1.0)) == (2, 3)


def test_operations_are_intercepted_in_this_thread_alone():
    def halved(kind, inputs, attributes, create):
        return create([inputs[0] / 2] if kind == "Square" else inputs)

    def square(x):
        with tf.GradientTape() as tape, private_tf.intercepting(halved), ThreadPoolExecutor(1) as pool:
            tape.watch(x)
            graph, y = tf.compat.v1.get_default_graph(), tf.square(x)
            other = pool.submit(graph.create_op, "Square", [x], [x.dtype]).result()
        assert private_tf.constant_value(tf.range(2)[::-1]).tolist() == [1, 0]
        return y, tape.gradient(y, x), other.outputs[0], tf.square(x)

    assert tf.function(square, autograph=False)(tf.constant(6.0)) == (9, 3, 36, 36)


def test_contexts():
    assert tf.function(private_tf.inside_xla, jit_compile=True)()
    assert not private_tf.inside_xla() and not tf.function(private_tf.inside_xla)()

    def is_same_in_a_branch(go):
        graph = private_tf.function_graph()
        return tf.cond(go, lambda: private_tf.function_graph() is graph, lambda: False)

    assert private_tf.function_graph() is None and tf.function(is_same_in_a_branch)(tf.constant(True))
    with tf.device("CPU"):
        assert private_tf.requested_device() == "CPU"
    assert private_tf.requested_device() is None


def test_variables_and_attributes():
    layer = keras.layers.Dense(1)
    with private.untracked():
        layer.extra = keras.Variable(1.0)
    assert not layer.variables and isinstance(private.read(layer.extra), tf.Tensor)
    layer(np.ones((1, 1)))
    assert {"units", "extra"} <= (
        own := vars(layer).keys() - private.layer_attributes()
    ) and "built" not in own


def test_fused_functions():
    assert not private.has_cudnn() or tf.config.list_logical_devices("GPU")
    with pytest.raises(NotImplementedError):
        private.fused_lstm(*[None] * 7, activation=None, recurrent_activation=None)


def test_masks_and_logits():
    assert private.get_keras_mask(keras.layers.Masking()(np.eye(2)[None, :, :1])).numpy().tolist() == [
        [True, False]
    ]
    probabilities, places = keras.activations.softmax(tf.constant([[0.0, 0.0], [0.0, 50.0]])), [[1]]
    chosen = private_tf.with_logits_of(probabilities, tf.gather_nd(probabilities, places), places)
    assert keras.losses.sparse_categorical_crossentropy(tf.constant([0]), chosen) == 50


def test_types():
    with private.AutocastScope("float16"):
        assert keras.Variable([1.0]).value.dtype == tf.float16
    layer = keras.layers.Dense(1, dtype="mixed_float16")
    layer.build((None, 1))
    with standing_in(layer, lambda _: private.policy_change(keras.DTypePolicy("float32"))) as stand_in:
        assert stand_in.compute_dtype == "float32"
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
    private_tf.build_metrics(model, y, y)
    assert private.compute_loss(model, None, y, 3 * y, None, True) == 4 and model.metrics[1].variables


def test_lookups():
    layer = keras.layers.IntegerLookup(vocabulary=[7, 8], mask_token=0)
    assert private.mask_index(layer) == 0 and layer([8]).numpy().tolist() == [3]
    with standing_in(layer, lambda _: private.lookup_change(lambda x: x + 1)) as stand_in:
        assert stand_in(tf.constant([1, 2], tf.int64)).numpy().tolist() == [2, 3]


def test_dropout_masks():
    layer = keras.layers.RNN(keras.layers.GRUCell(2, dropout=0.5))
    assert isinstance(layer.cell, private.DropoutRNNCell)
    private.draw_dropout_masks(layer, tf.ones((1, 64)), [tf.ones((1, 2))])
    assert layer.cell.get_dropout_mask(tf.ones((1, 3))).shape == (1, 64)
    private.forget_dropout_masks(layer)
    assert layer.cell.get_dropout_mask(tf.ones((1, 3))).shape == (1, 3)
