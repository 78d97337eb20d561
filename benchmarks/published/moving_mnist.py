"""Moving MNIST (Srivastava et al. 2015; Shi et al. 2015) at half size: two digits in 32 x 32 frames.

Models learn to predict the next frame. The score is the squared error a frame over five frames that
each model rolls out on its own outputs, after seeing five.
"""

import sys

import keras
import numpy as np

import keras_gated as kg
import serving
from benchmarks.measure import clocked, interleave
from benchmarks.published import WORK, data_file

SIZE, PATCH, SEEN, AHEAD, BATCH, EPOCHS = 32, 4, 5, 5, 16, 8
SIDE = SIZE // PATCH


def load() -> list[np.ndarray]:
    """Training, validation and test clips from separate digits, cut into patches as in Shi et al."""
    with np.load(data_file("mnist/mnist_5k.npz")) as file:
        images = next(file[name] for name in file if file[name].ndim > 1)
    digits = np.random.default_rng(0).permutation(images.reshape(-1, 14, 2, 14, 2).mean((2, 4)) / 255)
    parts = []
    for seed, (own, count) in enumerate(zip(np.split(digits, [4000, 4500]), (3200, 256, 512), strict=True)):
        clips = kg.datasets.bouncing(own, count, SEEN + AHEAD, SIZE, each=2, seed=seed)
        patches = clips.reshape(count, -1, SIDE, PATCH, SIDE, PATCH).swapaxes(3, 4)
        parts.append(patches.reshape(count, -1, SIDE, SIDE, PATCH**2))
    return parts


def build(name: str, layers=kg) -> keras.Model:
    if name == "LSTM":  # takes flat frames
        shape, recurrent, outputs = (SIZE**2,), layers.LSTM(512, return_sequences=True), SIZE**2
    else:
        shape, outputs = (SIDE, SIDE, PATCH**2), PATCH**2
        recurrent = getattr(layers, name)(48, 3, padding="same", return_sequences=True)
    last = keras.layers.Dense(outputs, "sigmoid", bias_initializer=keras.initializers.Constant(-3.0))
    model = keras.Sequential([keras.Input((None, *shape)), recurrent, last])
    model.compile(keras.optimizers.Adam(5e-3, global_clipnorm=1), "binary_crossentropy")
    return model


def pairs(model: keras.Model, clips: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    clips = clips.reshape(*clips.shape[:2], *model.input_shape[2:])
    return clips[:, :-1], clips[:, 1:]


def train() -> None:
    training, validation, test = load()

    def score(frames: np.ndarray) -> float:
        future = test[:, SEEN:].reshape(len(test), AHEAD, -1)
        return float(np.square(frames.reshape(len(test), -1, SIZE**2) - future).sum(2).mean())

    print(f"repeat the last frame: {score(test[:, SEEN - 1]):.1f}; black frames: {score(0 * test[:, 0]):.1f}")
    for name in ("LSTM", "ConvGRU2D", "ConvLSTM2D"):
        keras.utils.set_random_seed(0)
        model = build(name)
        best = keras.callbacks.EarlyStopping(patience=EPOCHS, restore_best_weights=True)
        kg.Trainer(model).fit(
            *pairs(model, training),
            validation_data=pairs(model, validation),
            batch_size=BATCH,
            epochs=EPOCHS,
            callbacks=[best],
            verbose=0,
        )
        predictor = serving.Predictor(
            kg.export_onnx(model, WORK / f"moving-{name}.onnx", streaming=True).path
        )
        rolled = predictor.forecast(pairs(model, test)[0][:, :SEEN], AHEAD)
        print(f"{name}, {model.count_params():,} weights: {score(np.array(rolled)):.1f}")


def time_epoch(share: int = 10) -> None:
    """Time a tenth of an epoch, and scale it. Keras has no ConvGRU."""
    clips = load()[0][::share]
    for name in ("LSTM", "ConvLSTM2D"):
        trainer, stock = kg.Trainer(build(name)), build(name, keras.layers)
        stock.set_weights(trainer.model.get_weights())
        x, y = pairs(stock, clips)
        np.testing.assert_allclose(trainer.model(x[:BATCH]), stock(x[:BATCH]), atol=1e-4)
        runs = {
            "Trainer": lambda t=trainer, x=x, y=y: t.fit(x, y, batch_size=BATCH, verbose=0),
            "stock fit": lambda m=stock, x=x, y=y: m.fit(x, y, batch_size=BATCH, verbose=0),
        }
        times = interleave({label: clocked(run) for label, run in runs.items()}, rounds=2)
        print(
            name, ", ".join(f"{label}: {seconds * share:.1f} s an epoch" for label, seconds in times.items())
        )


if __name__ == "__main__":
    time_epoch() if sys.argv[1:] == ["time"] else train()
