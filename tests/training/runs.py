"""One small training run. As a script, it is a process to kill or a worker of a cluster."""

import os
import signal
import sys

import keras
import numpy as np
import tensorflow as tf

import keras_gated as kg
from tests.registry import ragged, randomized

LENGTHS = [3, 9, 4, 7, 1, 8, 5, 6, 2, 9, 4]
X = ragged(LENGTHS, 3)
Y = [np.cumsum(x[:, :2], axis=0) for x in X]


def train(noise=0.0, callbacks=(), strategy=None, **options):
    with (strategy or tf.distribute.get_strategy()).scope():
        layer = kg.GRU(4, return_sequences=True, dropout=noise, seed=1)
        parts = [keras.Input((None, 3)), layer, keras.layers.Dropout(noise, seed=2), keras.layers.Dense(2)]
        model = randomized(keras.Sequential(parts))
        trainer = kg.Trainer(model, keras.optimizers.Adam(0.05, global_clipnorm=0.5), "mse", ["mae"])
    history = trainer.fit(X, Y, batch_size=5, epochs=3, window=4, callbacks=callbacks, verbose=0, **options)
    return model.get_weights(), history.history


def scheduler():
    return keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)


class Killer(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        self.seen = getattr(self, "seen", 0) + 1
        if self.seen == 6:
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    mode, path = sys.argv[1:]
    if mode == "killed":
        train(0.3, [scheduler(), Killer()], checkpoint=path, checkpoint_every=1)
    if mode == "mirrored":
        (cpu,) = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    else:
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
    weights, history = train(strategy=strategy, checkpoint=os.path.join(os.path.dirname(path), "run.npz"))
    np.savez(path, *weights, *(history[name] for name in sorted(history)))
