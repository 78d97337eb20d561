import json
import subprocess
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_gated as kg
from tests.layers.reference import run, sigmoid
from tests.registry import assert_close, normal

TORCH = Path(__file__).parents[2] / ".peers" / "torch" / "bin" / "python"
CASES = [
    ("RNN", {"nonlinearity": "relu", "num_layers": 2}),
    ("GRU", {"num_layers": 2, "bidirectional": True}),
    ("GRU", {"bias": False}),
    ("LSTM", {}),
    ("LSTM", {"num_layers": 2, "bidirectional": True, "proj_size": 4}),
]


def built(layer):
    layer.build((None, None, 3))
    return layer


@pytest.mark.skipif(not TORCH.exists(), reason="needs PyTorch: run `make .peers/torch/installed`")
def test_pytorch_modules_give_equal_outputs(tmp_path):
    subprocess.run(
        [TORCH, Path(__file__).with_name("torch_cases.py"), json.dumps(CASES), tmp_path], check=True
    )
    for index, (kind, options) in enumerate(CASES):
        own = {"use_bias": options.get("bias", True), "activation": options.get("nonlinearity", "tanh")}
        own |= {"projection": options["proj_size"]} if "proj_size" in options else {}
        make = {"RNN": kg.SimpleRNN, "GRU": kg.GRU, "LSTM": kg.LSTM}[kind]
        stack = [make(5, return_sequences=True, **own) for _ in range(options.get("num_layers", 1))]
        model = keras.Sequential(
            [keras.Input((None, 3)), *(map(kg.Bidirectional, stack) if "bidirectional" in options else stack)]
        )
        with np.load(tmp_path / f"{index}.npz") as case:
            kg.load_torch_weights(model, case, prefix="rnn.")
            assert_close(model(case["x"]), case["y"])


STATE = {
    "weight_ih_l0": normal(15, 3),
    "weight_hh_l0": normal(15, 5),
    "bias_ih_l0": normal(15),
    "bias_hh_l0": normal(15),
}


@pytest.mark.parametrize(
    ("layer", "state", "message"),
    [
        (kg.GRU(5, reset_after=False), STATE, "reset_after=True"),
        (kg.GRU(5, use_bias=False), STATE, "use_bias"),
        (kg.LSTM(5), STATE, r"\(3, 20\)"),
        (kg.GRU(5), STATE | {"weight_ih_l1": normal(15, 5)}, "weight_ih_l1"),
        (kg.Bidirectional(kg.GRU(5)), STATE, "weight_ih_l0_reverse"),
        (kg.GRU(5), {f"gru.{name}": value for name, value in STATE.items()}, "prefix='gru.'"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(layer, state, message):
    before = built(layer).get_weights()
    with pytest.raises(ValueError, match=message):
        kg.load_torch_weights(layer, state)
    assert_close(layer.get_weights(), before, 0)


def test_an_lstm_packed_f_g_i_o():
    kernel, recurrent, bias, x = normal(3, 20), normal(5, 20), normal(20), normal(2, 7, 3)

    def step(x, h, c):
        f, g, i, o = np.split(x @ kernel + h @ recurrent + bias, 4, -1)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        return sigmoid(o) * np.tanh(c), c

    layer = built(kg.LSTM(5, return_sequences=True))
    kg.load_arrays(layer, kernel, recurrent, bias, gate_order="f, g, i, o")
    assert_close(layer(x), run(step, x, [np.zeros((2, 5))] * 2)[0])
    with pytest.raises(ValueError, match="name each of"):
        kg.load_arrays(layer, kernel, recurrent, bias, gate_order="fgii")
    with pytest.raises(ValueError, match="Transpose"):
        kg.load_arrays(layer, kernel.T, recurrent, bias, gate_order="fgio")


def test_a_gru_whose_z_weights_the_new_state():
    kernel, recurrent, bias, x = normal(3, 15), normal(5, 15), normal(15), normal(2, 7, 3)

    def step(x, h):
        (x_r, x_z, x_q), (u_r, u_z, u_q) = np.split(x @ kernel + bias, 3, -1), np.split(recurrent, 3, -1)
        r, z = sigmoid(x_r + h @ u_r), sigmoid(x_z + h @ u_z)
        return [(1 - z) * h + z * np.tanh(x_q + (r * h) @ u_q)]

    layer = built(kg.GRU(5, reset_after=False, return_sequences=True))
    kg.load_arrays(layer, kernel, recurrent, bias, gate_order="rzq", z_weights="new")
    assert_close(layer(x), run(step, x, [np.zeros((2, 5))])[0])
