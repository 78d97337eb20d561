"""Writes one shape's exports."""

import sys

import keras

import keras_gated as kg
from benchmarks.serve.workload import Shape


def write(shape: Shape) -> None:
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((None, shape.width)), getattr(kg, shape.family)(shape.units)])
    kg.export_onnx(model, shape.path("plain"))
    kg.export_onnx(model, shape.path("streaming"), streaming=True)
    kg.export_onnx(model, shape.path("lengths"), lengths=True)
    steps = keras.Sequential(
        [keras.Input((None, shape.width)), getattr(kg, shape.family)(shape.units, return_sequences=True)]
    )
    steps.set_weights(model.get_weights())
    kg.export_onnx(steps, shape.path("steps"))


if __name__ == "__main__":
    write(Shape(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
