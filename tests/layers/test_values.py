"""Values and gradients against NumPy and finite differences."""

from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_gated as kg
from tests.layers import reference
from tests.registry import EVERY_OPTION, MASK, MinimalGatedUnit, assert_close, normal, randomized

ALL = {"return_sequences": True, "return_state": True}


def weights(cell):
    return {w.name: w.numpy() for w in cell.weights}


@pytest.mark.parametrize(
    ("layer", "step", "frame"),
    [
        (partial(kg.SimpleRNN, 5), reference.rnn, ()),
        (partial(kg.GRU, 5), reference.gru, ()),
        (partial(kg.GRU, 5, reset_after=False), reference.gru, ()),
        (partial(kg.GRU, 5, layer_norm=True, zoneout=0.3), reference.gru, ()),
        (partial(kg.LSTM, 5), reference.lstm, ()),
        (partial(kg.LSTM, 5, peepholes=True, projection=4, **EVERY_OPTION), reference.lstm, ()),
        (partial(kg.ConvGRU2D, 5, (3, 5), padding="same"), reference.gru, (6, 8)),
        (
            partial(kg.ConvLSTM2D, 5, 3, padding="same", layer_norm=True, peepholes=True),
            reference.lstm,
            (6, 8),
        ),
    ],
)
def test_matches_numpy(layer, step, frame):
    layer, x = layer(**ALL), normal(2, 7, *frame, 3)
    layer.build(x.shape)
    state = [normal(2, *frame, width, seed=i) for i, width in enumerate(randomized(layer).cell.state_widths)]
    expected = reference.run(partial(step, weights(layer.cell)), x, state, layer.zoneout)
    assert_close(layer(x, initial_state=state), expected)


def test_separable_gru_is_two_whole_steps():
    layer, x, h = kg.SepConvGRU2D(4, **ALL), normal(2, 3, 6, 7, 5), normal(2, 6, 7, 4)
    layer.build(x.shape)
    across, down = (weights(half) for half in (randomized(layer).cell.horizontal, layer.cell.vertical))
    assert across["kernel"].shape == (1, 5, 5, 12) and down["recurrent_kernel"].shape == (5, 1, 4, 12)
    expected = reference.run(lambda x, h: reference.gru(down, x, *reference.gru(across, x, h)), x, [h])
    assert_close(layer(x, initial_state=h), expected)


def test_learned_initial_state_is_used_and_trained():
    layer, x = kg.LSTM(5, learn_initial_state=True, **ALL), normal(2, 7, 3)
    layer.build(x.shape)
    w = weights(randomized(layer).cell)
    with tf.GradientTape() as tape:
        outputs = layer(x)
    assert_close(
        outputs, reference.run(partial(reference.lstm, w), x, [w["initial_h"][None], w["initial_c"][None]])
    )
    assert all(np.abs(g).min() > 0 for g in tape.gradient(outputs, layer.cell.initial_state))


@pytest.mark.parametrize(
    ("rows", "steps", "units"), [(2, 7, 5), (33, 70, 48)], ids=["small", "shards and chunks"]
)
def test_lstm_gradients_match_those_derived_by_hand(rows, steps, units):
    layer = kg.LSTM(units, return_sequences=True, dtype="float64")
    shapes = (rows, steps, 3), (rows, units), (rows, units), (rows, steps, units)
    x, h, c, d_outputs = arrays = [normal(*shape, seed=i, dtype="float64") for i, shape in enumerate(shapes)]
    layer.build(x.shape)
    randomized(layer)
    sources = [tf.constant(a) for a in arrays[:3]]
    with tf.GradientTape() as tape:
        tape.watch(sources)
        outputs = layer(sources[0], initial_state=sources[1:])
    found = tape.gradient(outputs, sources + layer.weights, tf.constant(d_outputs))
    assert_close(found, reference.lstm_gradients(*layer.get_weights(), x, h, c, d_outputs), 1e-9)


@pytest.mark.parametrize(
    ("make", "frame"),
    [
        (partial(kg.SimpleRNN, 5, "relu", go_backwards=True), ()),
        (partial(kg.GRU, 5, reset_after=False, dropout=0.3, recurrent_dropout=0.3), ()),
        (partial(kg.GRU, 5, **EVERY_OPTION), ()),
        (partial(kg.LSTM, 5, peepholes=True, projection=4, recurrent_dropout=0.2, **EVERY_OPTION), ()),
        (lambda **k: kg.RNN(MinimalGatedUnit(5, dtype="float64"), **k), ()),
        (partial(kg.ConvLSTM2D, 3, 2, strides=2, dropout=0.2, projection=2), (5, 6)),
        (partial(kg.SepConvGRU2D, 3, zoneout=0.2), (5, 6)),
    ],
)
def test_gradients_match_finite_differences_in_training(make, frame):
    layer = make(dtype="float64", **ALL)
    x = tf.Variable(normal(4, 7, *frame, 3, dtype="float64"))
    layer.build(x.shape)
    seeds = [(v, v.numpy()) for v in randomized(layer).variables if v.name == "seed_generator_state"]

    def loss():
        for variable, value in seeds:  # the same masks each time
            variable.assign(value)
        results = layer(tf.identity(x), mask=tf.constant(MASK), training=True)
        return sum(tf.reduce_sum(y * normal(*y.shape, dtype="float64")) for y in results)

    with tf.GradientTape() as tape:
        value = loss()
    sources = [x, *layer.weights]
    for source, gradient in zip(sources, tape.gradient(value, sources), strict=True):
        start, direction = source.numpy(), normal(*source.shape, seed=9, dtype="float64")
        ends = []
        for distance in (1e-6, -1e-6, 0):
            source.assign(start + distance * direction)
            ends.append(loss())
        assert_close(np.sum(gradient * direction), (ends[0] - ends[1]) / 2e-6, 1e-6)


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "traced"])
def test_second_derivatives_match_stock(wrap):
    x = tf.constant(normal(2, 6, 3))
    ours, stock = kg.GRU(5), keras.layers.GRU(5)
    ours.build(x.shape), stock.build(x.shape)
    stock.set_weights(randomized(ours).get_weights())

    def penalty_gradients(layer):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                loss = tf.reduce_sum(layer(x) ** 2)
            penalty = tf.reduce_sum(inner.gradient(loss, x) ** 2)
        return outer.gradient(penalty, layer.weights)

    assert_close(wrap(lambda: penalty_gradients(ours))(), penalty_gradients(stock), 1e-4)
