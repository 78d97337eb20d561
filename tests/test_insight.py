import keras
import numpy as np
import pytest
from matplotlib import pyplot

import keras_gated as kg
from tests.registry import LAYERS, MASK, alone, assert_close, normal, randomized


@pytest.mark.parametrize(
    "name", ["lstm_all_options", "own_cell", "keras_cells", "conv_gru_2d", "sep_conv_gru"]
)
def test_the_traced_output_is_the_layer_s(name):
    model, x = LAYERS[name].model(return_sequences=True), normal(2, 4, *LAYERS[name].step)
    (values,) = kg.trace(model, x).values()
    assert_close(values.get("h", values.get("output")), np.stack(alone(model, x)))


def test_gates_obey_the_equations_in_both_directions():
    layer = kg.Bidirectional(kg.LSTM(5, return_sequences=True, name="lstm"))
    model, x = (
        randomized(keras.Sequential([keras.Input((None, 3)), keras.layers.Masking(), layer])),
        normal(4, 7, 3),
    )
    traced = kg.trace(model, x * MASK[..., None])
    assert list(traced) == ["forward_lstm", "backward_lstm"]
    ahead, behind = traced.values()
    assert np.array_equal(np.isnan(behind["f"][..., 0]), ~MASK)
    for v, now, before in ((ahead, 3, 2), (behind, 2, 3)):
        assert_close(
            v["c"][:3, now], v["f"][:3, now] * v["c"][:3, before] + v["i"][:3, now] * v["g"][:3, now]
        )


@pytest.mark.parametrize("gain", [0.5, 1.5])
def test_a_linear_rnn_s_gradient_changes_by_its_gain_at_each_step(gain):
    layer = kg.SimpleRNN(4, "linear", recurrent_initializer=keras.initializers.Identity(gain), name="rnn")
    assert_close(kg.gradient_flow(layer, normal(2, 9, 3))["rnn"], 2 * gain ** np.arange(9))


def test_plots_draw_what_was_traced():
    dense = kg.trace(kg.GRU(5, name="gru"), normal(2, 4, 3))
    axes = kg.plots.gates(dense["gru"], ["a", "$", "$x$", "\n"], names=["z", "h"], row=1).axes
    assert_close(axes[0].images[0].get_array().data, dense["gru"]["z"][1].T)
    assert [label.get_text() for label in axes[1].get_xticklabels()] == ["a", "$", "$x$", "↵"]
    frames = kg.trace(kg.ConvGRU2D(2, 3, name="conv"), normal(1, 3, 6, 7, 1))
    image = kg.plots.gate_maps(frames, names=["r"], channel=1).axes[2].images[0]
    assert_close(image.get_array().data, frames["conv"]["r"][0, 2, ..., 1])
    assert kg.plots.gradient_flow({"a": np.array([1, 0.1])}).axes[0].get_yscale() == "log"
    with pytest.raises(ValueError, match="gate_maps"):
        kg.plots.gates(frames)
    pyplot.close("all")
