"""Penn Treebank with the small LSTM of Zaremba et al. (2014). A stopped run resumes."""

import sys

import keras
import numpy as np

import keras_gated as kg
import serving
from benchmarks.measure import clocked, interleave
from benchmarks.published import WORK, data_file

ROWS, WINDOW, UNITS, WORDS = 20, 20, 200, 10_000
EPOCHS = 8  # of the paper's 13: the validation loss is lowest after the sixth


def load() -> list[np.ndarray]:
    texts = [data_file(f"ptb/ptb.{part}.txt").read_text() for part in ("train", "valid", "test")]
    words = [text.replace("\n", " <eos> ").split() for text in texts]
    index = {word: i for i, word in enumerate(sorted(set(words[0])))}
    return [np.array([index[word] for word in part], np.int32) for part in words]


def in_rows(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    block = tokens[: len(tokens) // ROWS * ROWS].reshape(ROWS, -1)
    return block[:, :-1], block[:, 1:]


def build(layers=kg, stateful: bool = False) -> keras.Model:
    def uniform(*names: str) -> dict:
        return {f"{name}_initializer": keras.initializers.RandomUniform(-0.1, 0.1) for name in names}

    options = {"return_sequences": True, "unit_forget_bias": False, "stateful": stateful}
    model = keras.Sequential(
        [
            keras.Input((None,), batch_size=ROWS if stateful else None, dtype="int32"),
            keras.layers.Embedding(WORDS, UNITS, **uniform("embeddings")),
            *(layers.LSTM(UNITS, **options, **uniform("kernel", "recurrent", "bias")) for _ in range(2)),
            keras.layers.Dense(WORDS, **uniform("kernel", "bias")),
        ]
    )
    # The paper sums the loss over a window's steps, where Keras averages it.
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(1.0, global_clipnorm=5), loss, loss_weights=[WINDOW])
    return model


def perplexity(path, tokens: np.ndarray) -> float:
    stream, total = serving.Predictor(path).stream(), 0.0
    for start in range(0, len(tokens) - 1, 500):
        chunk = tokens[start : start + 501]
        logits = stream.push(chunk[:-1]).astype(np.float64)
        total += np.sum(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), chunk[1:]])
    return float(np.exp(total / (len(tokens) - 1)))


def train() -> None:
    training, validation, test = load()
    keras.utils.set_random_seed(0)
    model = build()
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch: 0.5 ** max(epoch - 3, 0)),
        keras.callbacks.EarlyStopping(patience=EPOCHS, restore_best_weights=True),
    ]
    history = kg.Trainer(model).fit(
        *in_rows(training),
        validation_data=in_rows(validation),
        batch_size=ROWS,
        window=WINDOW,
        epochs=EPOCHS,
        shuffle=False,
        callbacks=callbacks,
        checkpoint=WORK / "ptb.npz",
        verbose=2,
    )
    report = kg.export_onnx(model, WORK / "ptb.onnx", streaming=True)
    print(f"validation perplexity {np.exp(min(history.history['val_loss']) / WINDOW):.1f}")
    print(f"test perplexity {perplexity(report.path, test):.1f}")


def time_epoch(windows: int = 40) -> None:
    """Time some windows beside a stateful stock model, and scale the times to an epoch."""
    x, y = in_rows(load()[0])
    scale = x.shape[1] / (windows * WINDOW)
    x, y = x[:, : windows * WINDOW], y[:, : windows * WINDOW]
    stacked = [np.concatenate(np.split(part, windows, axis=1)) for part in (x, y)]
    trainer, stock = kg.Trainer(build()), build(keras.layers, stateful=True)
    stock.set_weights(trainer.model.get_weights())
    expected = stock.evaluate(*stacked, batch_size=ROWS, verbose=0)
    np.testing.assert_allclose(trainer.evaluate(x, y, window=WINDOW)["loss"], expected, rtol=1e-4)
    runs = {
        "Trainer": lambda: trainer.fit(x, y, batch_size=ROWS, window=WINDOW, verbose=0),
        "stock fit": lambda: stock.fit(*stacked, batch_size=ROWS, shuffle=False, verbose=0),
    }
    for name, seconds in interleave({name: clocked(run) for name, run in runs.items()}, rounds=3).items():
        print(f"{name}: {seconds * scale:.0f} s an epoch")


if __name__ == "__main__":
    time_epoch() if sys.argv[1:] == ["time"] else train()
