"""What must hold for every layer."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_gated as kg
from keras_gated.compat import private
from tests.registry import LAYERS, MASK, assert_close, kernel_calls, normal, plain_loop, randomized

every_layer = pytest.mark.parametrize("entry", LAYERS.values(), ids=LAYERS)


def test_every_public_layer_and_cell_is_in_the_registry():
    public = {kind for name in kg.__all__ if isinstance(kind := getattr(kg, name), type)}
    covered = {
        base for e in LAYERS.values() for k in private.all_layers(e.make()) for base in type(k).__mro__
    }
    not_recurrent = {kg.Trainer, kg.TableDataset, kg.RAFT, kg.AttentionPooling, kg.CRF, kg.TimeDistributed}
    assert public - covered == not_recurrent


@every_layer
def test_masked_steps_reach_no_output_and_no_gradient(entry):
    layer, clean = entry.make(return_sequences=True, return_state=True), normal(4, 7, *entry.step)
    layer.build(clean.shape)
    randomized(layer)
    dirty = clean.copy()
    dirty[~MASK] = np.nan

    def run(x):
        x = tf.constant(x)
        with tf.GradientTape() as tape:
            tape.watch(x)
            results = keras.tree.flatten(layer(x, mask=tf.constant(MASK)))
            loss = sum(tf.reduce_sum(tf.sin(y)) for y in results)
        return results, tape.gradient(loss, [x, *layer.trainable_weights])

    with kernel_calls(2 * sum(getattr(k, "has_our_cell", False) for k in private.all_layers(layer))):
        (outputs, *states), gradients = found = run(dirty)
    assert not np.any(gradients[0].numpy()[~MASK]) and not np.any(outputs[3])
    with plain_loop():  # the plain loop, differentiated by TensorFlow
        assert_close(found, run(clean), 2e-4)
        for row, mask in enumerate(MASK[:3]):
            own, *own_states = keras.tree.flatten(layer(clean[row, mask][None]))
            shown = mask[::-1] if getattr(layer, "go_backwards", False) else mask
            assert_close(
                [outputs[row].numpy()[shown], [s[row] for s in states]], [own[0], [s[0] for s in own_states]]
            )


@every_layer
def test_saves_and_loads(entry, tmp_path):
    model, x = entry.model(return_sequences=True), normal(4, 7, *entry.step)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert json.dumps(loaded.layers[0].get_config()) == json.dumps(model.layers[0].get_config())
    with plain_loop():
        assert_close(loaded(x), model(x), 0)
        assert tf.TensorShape(loaded.output_shape).is_compatible_with(loaded(x).shape)


@pytest.fixture(scope="module")
def stack():
    layers = [
        kg.GRU(4, return_sequences=True),
        kg.Bidirectional(kg.LSTM(5, return_sequences=True)),
        kg.SimpleRNN(2),
    ]
    return randomized(keras.Sequential([keras.Input((None, 3)), keras.layers.Masking(), *layers]))


@settings(max_examples=20)
@given(st.lists(st.booleans(), min_size=1, max_size=300).filter(any))
def test_any_mask_passes_through_a_stack(stack, mask):
    x = normal(1, len(mask), 3) * np.array(mask)[:, None]
    assert_close(stack(x), stack(x[:, mask]))


def test_the_mask_survives_an_initial_state():
    x, h = keras.Input((None, 3)), keras.Input((5,))
    model = randomized(
        keras.Model([x, h], kg.GRU(5, return_state=True)(keras.layers.Masking()(x), initial_state=h))
    )
    values, state = normal(4, 7, 3) * MASK[..., None], normal(4, 5)
    _, last = model([values, state])
    assert_close(last[3], state[3])  # an all-padding row keeps its initial state
    assert_close(last[:1], model([values[:1, :4], state[:1]])[1])


def test_masking_a_frame():
    model = LAYERS["sep_conv_gru"].model(keras.layers.Masking())
    clip = normal(1, 4, 5, 6, 2)
    clip[:, 0, 0], clip[:, -1] = 0, 0  # some black pixels, and a whole black frame
    assert_close(model(clip), model.layers[1](clip[:, :-1]))
