"""Writes one shape's exports."""

import json
import sys
from functools import partial

import keras

import keras_gated as kg
from benchmarks.manual_cells import SLSTM, MinGRU
from benchmarks.serve.workload import Shape
from tests.registry import MinimalGatedUnit

LAYERS = {
    "GRU": kg.GRU,
    "LSTM": kg.LSTM,
    "layer-norm LSTM": partial(kg.LSTM, layer_norm=True),
    "layer-norm GRU": partial(kg.GRU, layer_norm=True),
    "projected LSTM": lambda units, **options: kg.LSTM(units, projection=units // 2, **options),
    "minGRU": lambda units, **options: kg.RNN(MinGRU(units), **options),
    "sLSTM": lambda units, **options: kg.RNN(SLSTM(units), **options),
    "minimal gated unit": lambda units, **options: kg.RNN(MinimalGatedUnit(units), **options),
    "ConvGRU": partial(kg.ConvGRU2D, kernel_size=3, padding="same"),
    "ConvLSTM": partial(kg.ConvLSTM2D, kernel_size=3, padding="same"),
}


def write(shape: Shape) -> None:
    keras.utils.set_random_seed(0)
    model, steps = (
        keras.Sequential(
            [keras.Input((None, *shape.step_shape)), LAYERS[shape.family](shape.units, return_sequences=flag)]
        )
        for flag in (False, True)
    )
    steps.set_weights(model.get_weights())
    export = partial(kg.export_onnx, weights=shape.weights)
    export(model, shape.path("plain"))
    export(model, shape.path("streaming"), streaming=True)
    export(model, shape.path("lengths"), lengths=True)
    export(steps, shape.path("steps"))


if __name__ == "__main__":
    write(Shape(*json.loads(sys.argv[1])))
