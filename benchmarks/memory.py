"""Peak memory, as the growth of a new Linux process once it has run a short sequence."""

import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import keras_gated as kg
from benchmarks.fresh import in_new_process, megabytes
from benchmarks.measure import print_table


def growth(ours: bool, name: str, shape: tuple[int, ...], training: bool) -> float:
    arguments = (32, 3, 1, "same") if "Conv" in name else (128,)
    layer = getattr(kg if ours else keras.layers, name)(*arguments, return_sequences=training)
    layer.build((None, None, *shape[2:]))

    @tf.function(input_signature=[tf.TensorSpec([None, None, *shape[2:]])])
    def run(x: tf.Tensor) -> object:
        if not training:
            return layer(x)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(layer(x, training=True)))
        return tape.gradient(loss, layer.trainable_weights)

    x = tf.random.normal(shape)
    run(x[:, :4])
    Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
    before = megabytes("VmRSS")
    run(x)
    return megabytes("VmHWM") - before


def many_models(ours: bool) -> list[str]:
    """Train 40 models of different widths, and then one on 60 batch sizes."""
    x, sizes, start = np.ones((60, 20, 8), "float32"), [], time.perf_counter()
    for units in range(8, 48):
        keras.backend.clear_session()
        model = keras.Sequential([keras.Input((None, 8)), (kg if ours else keras.layers).LSTM(units)])
        model.compile("sgd", "mse")
        model.train_on_batch(x, np.ones((60, units), "float32"))
        sizes.append(megabytes("VmRSS"))
    middle = time.perf_counter()
    for rows in range(1, 61):
        model.train_on_batch(x[:rows], np.ones((rows, units), "float32"))
    return [
        f"{sizes[4]:.0f} to {sizes[-1]:.0f} MB, {middle - start:.0f} s",
        f"{megabytes('VmRSS') - sizes[-1]:.0f} MB more, {time.perf_counter() - middle:.1f} s",
    ]


def main() -> None:
    cases = [(name, (32, 2000, 64), True) for name in ("LSTM", "GRU")]
    cases += [("LSTM", (32, steps, 64), False) for steps in (2000, 20000)]
    cases += [("ConvLSTM2D", (4, steps, 32, 32, 4), False) for steps in (30, 300)]
    rows = [
        [name, "training" if training else "inference", shape]
        + [f"{in_new_process(growth, ours, name, shape, training):.0f}" for ours in (True, False)]
        for name, shape, training in cases
    ]
    print_table("Peak memory beyond the input, MB", ["Layer", "Work", "Input", "Ours", "Keras"], rows)
    columns = [in_new_process(many_models, ours) for ours in (True, False)]
    rows = list(zip(["From the 5th model to the 40th", "60 batch sizes"], *columns, strict=True))
    print_table("In one process", ["Work", "Ours", "Keras"], rows)
