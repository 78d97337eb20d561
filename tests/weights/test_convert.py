import keras
import numpy as np
import pytest
from keras import layers

import keras_gated as kg
from keras_gated.compat import private
from keras_gated.weights import stock
from tests.registry import MASK, assert_close, normal, randomized

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")


def stock_layers(model):
    return [k for k in private.all_layers(model) if stock.has_twin(k)]


def test_nested_shared_and_bidirectional_layers(tmp_path):
    a, b = keras.Input((None, 3)), keras.Input((None, 3))
    shared = layers.GRU(3, return_sequences=True, reset_after=False)
    inner = keras.Sequential(
        [layers.Bidirectional(layers.LSTM(2, return_sequences=True)), layers.SimpleRNN(4)]
    )
    code = inner(shared(layers.Masking()(a)))
    last = layers.RNN(layers.GRUCell(4))(layers.Masking()(shared(b)), initial_state=[code])
    model = randomized(keras.Model([a, b], [code, layers.Dense(2)(last)]))
    converted = kg.convert(model)
    assert not stock_layers(converted) and converted.count_params() == model.count_params()
    converted.save(tmp_path / "converted.keras")
    inputs = [normal(4, 7, 3, seed=i) * MASK[..., None] for i in range(2)]
    assert_close(keras.saving.load_model(tmp_path / "converted.keras")(inputs), model(inputs))


def test_a_lost_mask_stays_lost():
    def make(module):
        parts = [
            layers.Embedding(5, 3, mask_zero=True),
            module.LSTM(4, return_sequences=True),
            module.LSTM(2),
        ]
        return randomized(keras.Sequential([keras.Input((None,)), *parts]))

    model, tokens = make(layers), np.array([[1, 2, 0, 0, 0]])
    assert_close(kg.convert(model)(tokens), model(tokens))
    assert not np.allclose(make(kg)(tokens), model(tokens), atol=1e-3)


def test_a_stateful_convolutional_model_keeps_its_state():
    parts = [
        layers.ConvLSTM1D(2, 3, stateful=True, return_sequences=True),
        layers.TimeDistributed(layers.GRU(2)),
    ]
    model, x = (
        randomized(keras.Sequential([keras.Input(batch_shape=(2, 3, 6, 1)), *parts])),
        normal(2, 3, 6, 1),
    )
    model(x)
    converted = kg.convert(model)
    assert not stock_layers(converted)
    assert_close(converted(x), model(x))


def test_a_wrong_conversion_is_caught(monkeypatch):
    twin = stock.twin
    monkeypatch.setattr(stock, "twin", lambda layer: twin(layer, go_backwards=True))
    with pytest.raises(ValueError, match="differs from the original"):
        kg.convert(keras.Sequential([keras.Input((None, 3)), layers.GRU(4)]))
