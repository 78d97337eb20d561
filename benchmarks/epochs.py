"""Two epochs on sequences of many lengths, compilation included."""

import time
from functools import partial

import keras
import numpy as np

import keras_gated as kg
from benchmarks.fresh import in_new_process
from benchmarks.measure import interleave, print_table

ROWS, FEATURES, UNITS = 32, 32, 64
pad = partial(keras.utils.pad_sequences, dtype="float32", padding="post")


def build(module, name: str, *before: keras.Layer) -> keras.Model:
    keras.utils.set_random_seed(0)
    layers = [keras.Input((None, FEATURES)), *before, getattr(module, name)(UNITS), keras.layers.Dense(1)]
    return compiled(keras.Sequential(layers))


def compiled(model: keras.Model) -> keras.Model:
    random = np.random.default_rng(0)
    model.set_weights([random.normal(0, 0.1, w.shape) for w in model.weights])
    model.compile("sgd", "mse")
    return model


def varying(ours: bool, name: str) -> tuple[float, float]:
    """`model.fit` on 240 batches that all differ in length. Returns the time and the last loss."""
    random = np.random.default_rng(0)
    batches = [
        random.normal(size=(ROWS, steps, FEATURES)).astype("float32")
        for steps in random.permutation(240) + 10
    ]
    model, start = build(kg if ours else keras.layers, name), time.perf_counter()
    data = ((x, x[:, -1, :1]) for x in batches * 3)
    history = model.fit(data, steps_per_epoch=len(batches), epochs=2, shuffle=False, verbose=0).history
    return time.perf_counter() - start, history["loss"][-1]


def padded(ours: bool, name: str) -> tuple[float, float]:
    """`model.fit` on 240 masked batches of 200 steps, a quarter of them real. Returns as `varying` does."""
    random = np.random.default_rng(0)
    x = random.standard_normal((240 * ROWS, 200, FEATURES), "float32")
    lengths = np.clip(random.lognormal(np.log(42), 0.6, len(x)).astype(int), 1, 200)
    x[np.arange(200) >= lengths[:, None]] = 0
    # Keras 3.16's recurrent layers drop a mask unless they are handed it.
    keras.utils.set_random_seed(0)
    given = keras.Input((None, FEATURES))
    last = getattr(kg if ours else keras.layers, name)(UNITS)(given, mask=keras.ops.any(given != 0, -1))
    model, start = compiled(keras.Model(given, keras.layers.Dense(1)(last))), time.perf_counter()
    history = model.fit(x, x[:, 0, :1], ROWS, epochs=2, shuffle=False, verbose=0).history
    return time.perf_counter() - start, history["loss"][-1]


def ragged(ours: bool, name: str) -> tuple[float, float]:
    """240 batches' worth of log-normal lengths. Returns the time, and the loss before training."""
    random = np.random.default_rng(0)
    lengths = np.clip(random.lognormal(np.log(40), 0.6, 240 * ROWS).astype(int), 1, 200)
    x = [random.normal(size=(steps, FEATURES)).astype("float32") for steps in lengths]
    y = np.array([sequence[-1, :1] for sequence in x])
    model = build(kg, name) if ours else build(keras.layers, name, keras.layers.Masking())
    before, start = model.get_weights(), time.perf_counter()
    if ours:
        (trainer := kg.Trainer(model)).fit(x, y, batch_size=ROWS, epochs=2, verbose=0)
    else:
        buckets = random.permutation(np.argsort(lengths).reshape(-1, ROWS))
        batches = [(pad([x[index] for index in bucket]), y[bucket]) for bucket in buckets]
        model.fit((b for b in batches * 3), steps_per_epoch=len(batches), epochs=2, shuffle=False, verbose=0)
    seconds = time.perf_counter() - start
    model.set_weights(before)
    if ours:
        return seconds, trainer.evaluate(x[:64], y[:64])["loss"]
    return seconds, model.evaluate(pad(x[:64]), y[:64], verbose=0)


def compare(run, name: str, rounds: int) -> dict[str, float]:
    losses = []

    def sample(ours: bool) -> float:
        seconds, loss = in_new_process(run, ours, name)
        losses.append(loss)
        return seconds

    times = interleave(
        {"ours": partial(sample, True), "stock": partial(sample, False)}, rounds, warm_up=False
    )
    np.testing.assert_allclose(losses, losses[0], rtol=1e-3)
    return times


def main(names=("LSTM", "GRU")) -> None:
    rows = []
    for name in names:
        for title, run, rounds in (
            ("`model.fit`, every batch another length", varying, 3),
            ("`model.fit`, padded and a quarter full", padded, 1),
            ("`Trainer` on lists; `fit` on buckets", ragged, 1),
        ):
            ours, stock = compare(run, name, rounds).values()
            rows.append([title, name, f"{ours:.1f}", f"{stock:.1f}", f"{stock / ours:.2f}x"])
    print_table("Two epochs, s", ["Work", "Layer", "Ours", "Keras", "Ratio"], rows)
