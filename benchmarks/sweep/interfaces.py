"""For each interface, our way and stock Keras's to do the same work."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import keras_gated as kg
import serving
from benchmarks.serve import servers
from benchmarks.sweep.cases import Case

Run = Callable[[], Any]
TRAINING = ("eager tape", "tf.function", "fit", "Trainer")


def gradient_norm(model: keras.Model, x: tf.Tensor) -> tf.Tensor:
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(x, training=True)))
    return tf.linalg.global_norm(tape.gradient(loss, model.trainable_weights))


def in_keras(case: Case, model: keras.Model) -> dict[str, Run]:
    """The interfaces that are the same on both sides."""
    x, many = tf.constant(case.batch()), np.concatenate([case.batch()] * case.batches)
    targets = np.zeros((len(many), *model.compute_output_shape(case.shape)[1:]), np.float32)
    options = {"batch_size": len(x), "verbose": 0}
    step, trainer = tf.function(gradient_norm), kg.Trainer(model)
    return {
        "eager call": lambda: model(x),
        "eager tape": lambda: gradient_norm(model, x),
        "tf.function": lambda: step(model, x),
        "fit": lambda: model.fit(many, targets, **options).history["loss"][-1],
        "Trainer": lambda: trainer.fit(many, targets, **options).history["loss"][-1],
        "predict": lambda: model.predict(many, **options),
    }


def pairs(case: Case, folder: Path, cleanup: ExitStack) -> Iterator[tuple[str, Run, Run]]:
    """Each interface's name, our run and stock Keras's.

    What is served is set beside `predict_on_batch` in this process, which no Keras server could beat.
    """
    ours, stock, x = case.model(ours=True), case.model(ours=False), case.batch()
    own, peer = in_keras(case, ours), in_keras(case, stock)
    for name in own:
        yield name, own[name], peer["fit" if name == "Trainer" else name]

    kg.export_saved_model(ours, folder / "ours")
    stock.export(folder / "stock", verbose=False)
    loaded = [tf.saved_model.load(folder / side) for side in ("ours", "stock")]
    yield "SavedModel", *(functools.partial(module.serve, tf.constant(x)) for module in loaded)

    path = kg.export_onnx(ours, folder / "ours.onnx", streaming=case.streams).path
    predictor = serving.Predictor(path)
    yield "Predictor", lambda: predictor.predict(x), lambda: stock.predict_on_batch(x)

    def one_row() -> np.ndarray:
        return stock.predict_on_batch(x[:1])[0]

    if case.streams:
        yield "stream", lambda: predictor.stream().push(x[0]), one_row
    client = cleanup.enter_context(servers.connect(cleanup.enter_context(servers.our_server(path)).port))
    request = servers.triton_request(path, x[0])
    yield "HTTP", lambda: servers.triton_answer(servers.exchange(client, request)[1]), one_row
