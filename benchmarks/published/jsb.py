"""JSB Chorales at the sizes of Chung et al. (2014): nats a step, summed over the 88 keys."""

import json
import sys

import keras
import numpy as np

import keras_gated as kg
import serving
from benchmarks.measure import clocked, interleave
from benchmarks.published import WORK, data_file

KEYS, BATCH = 88, 8
SIZES = {"GRU": 46, "LSTM": 36, "SimpleRNN": 100}


def load() -> list[tuple[list[np.ndarray], list[np.ndarray]]]:
    """Inputs and targets of each part. Every step is scored: the first is predicted from silence."""

    def roll(piece: list[list[int]]) -> np.ndarray:
        keys = np.zeros((len(piece) + 1, KEYS), np.float32)
        for step, notes in enumerate(piece, 1):
            keys[step, np.array(notes, int) - 21] = 1
        return keys

    pieces = json.loads(data_file("jsb/jsb-chorales-quarter.json").read_text())
    rolls = [[roll(piece) for piece in pieces[part]] for part in ("train", "valid", "test")]
    return [([r[:-1] for r in part], [r[1:] for r in part]) for part in rolls]


def build(layer: keras.Layer, dropout: float = 0.0) -> keras.Model:
    model = keras.Sequential(
        [
            keras.Input((None, KEYS)),
            keras.layers.Dropout(dropout),
            layer,
            keras.layers.Dropout(dropout),
            keras.layers.Dense(KEYS, bias_initializer=keras.initializers.Constant(-3.0)),
        ]
    )
    optimizer = keras.optimizers.AdamW(5e-3, weight_decay=0.05, global_clipnorm=1)
    model.compile(optimizer, keras.losses.BinaryCrossentropy(from_logits=True), loss_weights=[KEYS])
    return model


def train() -> None:
    training, validation, (inputs, targets) = load()
    for name, units in SIZES.items():
        tried = []
        for dropout in (0.05, 0.15):
            keras.utils.set_random_seed(0)
            model = build(getattr(kg, name)(units, return_sequences=True, drop_connect=0.3), dropout)
            callbacks = [
                keras.callbacks.ReduceLROnPlateau(factor=0.4, patience=10),
                keras.callbacks.EarlyStopping(patience=25, restore_best_weights=True),
            ]
            losses = (
                kg.Trainer(model)
                .fit(
                    *training,
                    validation_data=validation,
                    batch_size=BATCH,
                    epochs=300,
                    callbacks=callbacks,
                    verbose=0,
                )
                .history["val_loss"]
            )
            print(
                f"{name}({units}), dropout {dropout}: validation {min(losses):.3f} after {len(losses)} epochs"
            )
            tried.append((min(losses), model))
        report = kg.export_onnx(min(tried, key=lambda pair: pair[0])[1], WORK / f"jsb-{name}.onnx")
        logits = np.concatenate(serving.Predictor(report.path).predict(inputs))
        nats = np.logaddexp(0, logits) - logits * np.concatenate(targets)
        print(f"{name}({units}): test {nats.sum(1).mean():.3f}")


def time_epoch() -> None:
    """Stock Keras gets the pieces padded to the longest, and weights of zero on the padding."""
    x, y = load()[0]
    padded = [keras.utils.pad_sequences(part, dtype="float32", padding="post", value=-1.0) for part in (x, y)]
    weights = (padded[0][..., 0] >= 0).astype(np.float32)
    for name, units in SIZES.items():
        trainer = kg.Trainer(build(getattr(kg, name)(units, return_sequences=True)))
        stock = build(getattr(keras.layers, name)(units, return_sequences=True))
        stock.set_weights(trainer.model.get_weights())
        np.testing.assert_allclose(trainer.model(x[0][None]), stock(x[0][None]), atol=1e-4)
        runs = {
            "Trainer": lambda t=trainer: t.fit(x, y, batch_size=BATCH, verbose=0),
            "stock fit": lambda m=stock: m.fit(*padded, sample_weight=weights, batch_size=BATCH, verbose=0),
        }
        times = interleave({label: clocked(run) for label, run in runs.items()}, rounds=3)
        print(name, ", ".join(f"{label}: {seconds:.2f} s an epoch" for label, seconds in times.items()))


if __name__ == "__main__":
    time_epoch() if sys.argv[1:] == ["time"] else train()
