"""Writes one shape's exports: ours, and Keras's own with the same weights."""

import sys

import keras
import numpy as np

import keras_gated as kg
from benchmarks.serve.workload import Shape


def write(shape: Shape) -> None:
    def build(*layers: keras.Layer) -> keras.Model:
        return keras.Sequential([keras.Input((None, shape.width)), *layers])

    keras.utils.set_random_seed(0)
    ours = build(getattr(kg, shape.family)(shape.units))
    kg.export_onnx(ours, shape.path("plain"))
    kg.export_onnx(ours, shape.path("streaming"), streaming=True)
    for kind, masking in (("stock", []), ("masked", [keras.layers.Masking()])):
        stock = build(*masking, getattr(keras.layers, shape.family)(shape.units))
        stock.set_weights(ours.get_weights())
        stock(np.ones((2, 3, shape.width), "float32"))
        stock.export(
            str(shape.path(kind)),
            format="onnx",
            input_signature=[keras.InputSpec("float32", stock.input_shape)],
        )


if __name__ == "__main__":
    write(Shape(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
