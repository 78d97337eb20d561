"""A training step against PyTorch's, and learning from scratch on synthetic motion."""

import time

import keras
import numpy as np

import keras_gated as kg
from benchmarks.flow import files
from benchmarks.flow.peer import torchvision
from benchmarks.measure import interleave, print_table
from keras_gated.raft import RAFT, EndPointError, OutlierRate, SequenceLoss, moving_textures


def step(size: str, batch: int = 2, rounds: int = 3) -> None:
    data = files.pair((256, 256), batch)
    first, second, truth = np.load(data).values()
    model = RAFT.from_checkpoint(files.weights(size), freeze_batch_norm=False)
    optimizer = keras.optimizers.AdamW(1e-5, weight_decay=1e-4, epsilon=1e-8, global_clipnorm=1.0)
    trainer = kg.Trainer(model, optimizer=optimizer, loss=SequenceLoss())
    ours, theirs = [], []

    def our_step() -> float:
        marks = []

        def mark(batch: int, logs: object = None) -> None:
            marks.append(time.perf_counter())

        clock = keras.callbacks.LambdaCallback(on_train_batch_begin=mark, on_train_batch_end=mark)
        history = trainer.fit((first, second), truth, batch_size=batch, callbacks=[clock], verbose=0)
        ours.append(history.history["loss"][0])
        return marks[1] - marks[0]

    def their_step(channels_last: bool) -> float:
        seconds, loss = call("train", channels_last)
        theirs.append(loss)
        return seconds

    with torchvision() as call:
        call("make", size, files.weights(size))
        call("read", data)
        samplers = {
            "ours": our_step,
            "PyTorch": lambda: their_step(False),
            "PyTorch, channels last": lambda: their_step(True),
        }
        times = interleave(samplers, rounds)
    np.testing.assert_allclose(ours[0], theirs[0], rtol=1e-4, err_msg="The first losses differ.")
    row = [*(f"{t:.2f}" for t in times.values()), f"{min(list(times.values())[1:]) / times['ours']:.2f}x"]
    title = f"RAFT-{size}, a step on {batch} pairs of 256 x 256, seconds"
    print_table(title, [*times, "against the faster"], [row])


def learn(size: str, epochs: int = 4, pairs: int = 480, batch: int = 4) -> None:
    keras.utils.set_random_seed(0)
    held_out = moving_textures(64, (64, 64), speed=12, seed=1)
    steps = epochs * pairs // batch
    rate = keras.optimizers.schedules.CosineDecay(0.0, steps, warmup_target=1e-3, warmup_steps=steps // 20)
    trainer = kg.Trainer(
        RAFT(size, iterations=2),
        optimizer=keras.optimizers.AdamW(rate, weight_decay=1e-4, global_clipnorm=1.0),
        loss=SequenceLoss(),
        metrics=[EndPointError(), OutlierRate()],
    )
    start, data = time.perf_counter(), moving_textures(pairs, (64, 64), speed=12)
    history = trainer.fit(*data, epochs=epochs, batch_size=batch, validation_data=held_out, verbose=0).history
    still = np.linalg.norm(held_out[1], axis=-1)
    scores = zip(history["val_end_point_error"], history["val_outlier_rate"], strict=True)
    rows = [("guessing no motion", (still.mean(), (still > 3).mean())), *enumerate(scores, 1)]
    print_table(
        f"RAFT-{size} from scratch, on held-out pairs ({time.perf_counter() - start:.0f} s)",
        ["epoch", "end-point error, px", "outliers"],
        [(name, f"{error:.2f}", f"{outliers:.0%}") for name, (error, outliers) in rows],
    )
