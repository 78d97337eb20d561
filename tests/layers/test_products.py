"""The loop's forms of a convolution against TensorFlow's own, and its use of memory."""

import resource
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import keras_gated as kg
from keras_gated.cells.linear import Geometry, Linear
from keras_gated.scan import products, winograd
from keras_gated.scan.fast import portable
from tests.layers.test_stock import ALL, with_gradients
from tests.registry import MASK, assert_close, normal, randomized

AXIS = st.tuples(st.integers(1, 4), st.integers(1, 3), st.integers(1, 9))  # window, stride or dilation, size


@settings(max_examples=60)
@given(st.lists(AXIS, min_size=1, max_size=3), st.booleans(), st.sampled_from(["same", "valid"]))
def test_any_geometry(axes, dilated, padding):
    window, steps, sizes = zip(*axes, strict=True)
    ones = (1,) * len(axes)
    geometry = Geometry(ones if dilated else steps, steps if dilated else ones, padding)
    assume(all(geometry.output_size(axis, sizes[axis], window[axis]) > 0 for axis in range(len(axes))))
    x, kernel, bias = (tf.constant(normal(*shape)) for shape in ((2, *sizes, 3), (*window, 3, 4), (4,)))
    linear = Linear(geometry, kernel, bias)
    with tf.GradientTape() as tape:
        tape.watch([x, kernel, bias])
        y = linear(x)
    assert_close(products.apply(linear, x), y, 1e-4)
    d = tf.constant(normal(*y.shape, seed=1))
    assert_close(products.pull_back(linear, x, None, d), tape.gradient(y, [x, kernel, bias], d), 1e-4)


def test_a_fixed_length_in_uneven_chunks_from_a_zero_state():
    layer, x = kg.ConvGRU2D(3, 3, reset_after=True, return_sequences=True), normal(3, 11, 6, 5, 2)
    layer.build(x.shape)
    with portable():
        expected = with_gradients(randomized(layer), x)
    assert_close(tf.function(lambda x: with_gradients(layer, x))(x), expected, 2e-4)


@pytest.mark.parametrize("traced", [False, True])
def test_a_masked_input_that_is_wider_than_its_projection(traced):
    layer, x = kg.GRU(2, return_sequences=True, go_backwards=True), normal(4, 7, 9)
    layer.build(x.shape)
    with portable():
        expected = with_gradients(randomized(layer), x, mask=tf.constant(MASK))
    x[~MASK] = np.nan

    def run(x):
        return with_gradients(layer, x, mask=tf.constant(MASK))

    assert_close((tf.function(run) if traced else run)(x), expected)


@pytest.mark.parametrize(
    ("layer", "given_state"),
    [
        (lambda: kg.ConvGRU2D(4, (3, 2), reset_after=True, **ALL), False),
        (lambda: kg.ConvLSTM2D(4, (5, 3), projection=3, **ALL), True),
    ],
)
def test_winograd_gives_the_plain_results(layer, given_state, monkeypatch):
    monkeypatch.setattr(winograd, "MIN_SPAN", 0)
    monkeypatch.setattr(winograd, "MIN_VALUES", 0)
    layer, x = layer(), normal(4, 7, 11, 6, 2)
    layer.build(x.shape)
    shapes = randomized(layer).compute_output_shape(x.shape)[1:]
    state = [tf.constant(normal(*shape)) for shape in shapes] if given_state else None
    options = {"mask": tf.constant(MASK), "initial_state": state}
    found = with_gradients(layer, x, **options)
    (loops,) = layer.cell._scratch.binding.cache.values()
    assert len(loops.program.idle) >= 6
    with portable():
        assert_close(found, with_gradients(layer, x, **options), 2e-4)


def page_faults_a_step():
    model = keras.Sequential([keras.Input((None, 32)), kg.GRU(64)])
    x = normal(32, 128, 32)
    next(iter(tf.data.Dataset.from_generator(lambda: [0], tf.int32)))
    for _ in range(5):
        model(x)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(20):
        model(x)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before) / 20


@pytest.mark.skipif(sys.platform != "linux", reason="concerns glibc")
def test_a_generator_dataset_does_not_make_each_step_map_its_buffers():
    code = f"import {__name__} as tests; print(tests.page_faults_a_step())"
    faults = float(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)
    assert faults < 300  # the buffers alone are 1,000 pages
