"""`Trainer` beside `model.fit`, `evaluate` and `predict`, on data that both take."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks as hooks
from keras import layers, optimizers

import keras_gated as kg
from tests.registry import assert_close, normal, randomized

X, LABELS = normal(12, 5, 3), np.arange(12) % 3
BATCHES = [(X[i : i + 4, : 3 + i // 4], LABELS[i : i + 4]) for i in (0, 4, 8)]
HELD_OUT = (normal(7, 4, 3), LABELS[:7])
LOSS = "sparse_categorical_crossentropy"


def classifier(optimizer=lambda: optimizers.SGD(0.3), dtype=None, **options):
    parts = [
        kg.GRU(4, name="gru", dtype=dtype),
        layers.Dense(3, "softmax", name="head", kernel_regularizer="l2"),
    ]
    model = randomized(keras.Sequential([keras.Input((None, 3)), *parts], name="model"))
    model.compile(optimizer(), LOSS, metrics=["accuracy"], **options)
    return model


class Served(keras.utils.PyDataset):
    """Its batches come in another order after each epoch."""

    num_batches, order = 3, BATCHES

    def __getitem__(self, index):
        return self.order[index]

    def on_epoch_end(self):
        self.order = self.order[1:] + self.order[:1]


def dataset():
    return tf.data.Dataset.from_tensor_slices((X, LABELS)).batch(3)


def arrays(**options):
    return {"x": X, "y": LABELS, "batch_size": 5} | options


def with_callback(callback, **options):
    return arrays(callbacks=[callback], validation_data=HELD_OUT, **options)


def ema():
    return optimizers.Adam(0.1, use_ema=True, ema_momentum=0.5)


def two_optimizers():
    own = optimizers.SGD(0.3), optimizers.Adam(0.1)
    return optimizers.MultiOptimizer(lambda variable: own["head" in variable.path])


# The arguments of `fit` from a folder, and those of `classifier`.
CASES = {
    "weights": (
        lambda _: arrays(sample_weight=np.arange(12.0), initial_epoch=1, x=[X]),
        {"weighted_metrics": ["accuracy"]},
    ),
    "classes": (lambda _: arrays(class_weight={0: 3, 2: 0.5}, validation_split=0.3, validation_freq=2), {}),
    "steps": (
        lambda _: arrays(
            batch_size=2,
            steps_per_epoch=3,
            validation_data=HELD_OUT,
            validation_batch_size=2,
            validation_steps=2,
        ),
        {},
    ),
    "dataset": (
        lambda _: {"x": dataset(), "class_weight": {1: 2}, "validation_data": dataset()},
        {"steps_per_execution": 2},
    ),
    "endless": (
        lambda _: {
            "x": dataset().repeat(),
            "steps_per_epoch": 3,
            "validation_data": dataset().repeat(),
            "validation_steps": 3,
        },
        {},
    ),
    "unknown size": (lambda _: {"x": dataset().filter(lambda *_: True)}, {"optimizer": two_optimizers}),
    "generator": (
        lambda _: {"x": (b for b in BATCHES * 9), "steps_per_epoch": 2},
        {"optimizer": lambda: optimizers.SGD(lambda: 0.2)},
    ),
    "PyDataset": (
        lambda _: {"x": Served()},
        {"optimizer": lambda: optimizers.AdamW(0.1, gradient_accumulation_steps=2, clipnorm=0.1)},
    ),
    "schedule": (
        lambda _: arrays(),
        {"optimizer": lambda: optimizers.RMSprop(optimizers.schedules.CosineDecay(0.05, 9))},
    ),
    "averaged, in half precision": (
        lambda _: arrays(),
        {"optimizer": lambda: optimizers.LossScaleOptimizer(ema(), 8.0), "dtype": "mixed_float16"},
    ),
    "EarlyStopping": (
        lambda _: with_callback(hooks.EarlyStopping(mode="max", restore_best_weights=True), epochs=9),
        {},
    ),
    "ReduceLROnPlateau": (lambda _: with_callback(hooks.ReduceLROnPlateau(patience=1, min_delta=9)), {}),
    "LearningRateScheduler": (
        lambda _: with_callback(hooks.LearningRateScheduler(lambda e, rate: rate / 2)),
        {},
    ),
    "SwapEMAWeights": (lambda _: with_callback(hooks.SwapEMAWeights(swap_on_epoch=True)), {"optimizer": ema}),
    "files": (
        lambda folder: arrays(
            callbacks=[
                hooks.CSVLogger(folder / "log.csv"),
                hooks.ModelCheckpoint(folder / "{epoch}-{batch}.keras", save_freq=4),
                hooks.BackupAndRestore(folder / "backup"),
                hooks.TerminateOnNaN(),
                hooks.ProgbarLogger(),
                hooks.History(),
            ]
        ),
        {},
    ),
}
NOT_TRIED = {"Callback", "CallbackList", "OrbaxCheckpoint", "RemoteMonitor", "TensorBoard"}


def recorder(events):
    names = [f"on_{kind}_{edge}" for kind in ("train", "epoch", "train_batch") for edge in ("begin", "end")]
    return hooks.LambdaCallback(
        **{name: lambda *a, name=name, **_: events.append((name, *a[:-1])) for name in names}
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CASES)
def test_the_same_weights_logs_calls_and_files(case, tmp_path):
    found = []
    for is_ours in (True, False):
        (folder := tmp_path / str(is_ours)).mkdir()
        model, given, events = classifier(**CASES[case][1]), CASES[case][0](folder), []
        given["callbacks"] = [*given.get("callbacks", ()), recorder(events)]
        history = (kg.Trainer(model) if is_ours else model).fit(
            **{"epochs": 4, "shuffle": False, "verbose": 0} | given
        )
        logs = {name: values for name, values in history.history.items() if name != "gradient_norm"}
        events *= "steps_per_execution" not in CASES[case][1]  # which only makes them rarer
        found.append(
            (
                model.get_weights(),
                logs,
                (list(logs), history.epoch, events, sorted(p.name for p in folder.iterdir())),
            )
        )
    assert found[0][2] == found[1][2]
    assert_close(found[0][:2], found[1][:2], 2e-3 if "half" in case else 5e-5)


def test_every_stock_callback_is_in_the_table(tmp_path):
    """The others need a server or a package that we do not depend on."""
    used = {type(own).__name__ for make, _ in CASES.values() for own in make(tmp_path).get("callbacks", ())}
    assert {name for name in dir(hooks) if name[0].isupper()} - used - {"LambdaCallback"} <= NOT_TRIED


def test_evaluate_and_predict():
    model = classifier()
    trainer, given = kg.Trainer(model), {"batch_size": 5, "steps": 2, "verbose": 0}
    for options in ({"return_dict": True}, {"return_dict": False, "sample_weight": np.arange(12.0)}):
        assert_close(*(own.evaluate(X, LABELS, **given, **options) for own in (trainer, model)))
    assert_close(np.array(trainer.predict(X, **given)), model.predict(X, **given))
    assert_close(np.array(trainer.predict(dataset())), model.predict(X, verbose=0))


def test_a_backup_runs_only_the_rest(tmp_path):
    def crash(epoch, logs):
        if epoch == 2:
            raise RuntimeError("crash")

    def fit(model, *others):
        return kg.Trainer(model).fit(
            **arrays(callbacks=[hooks.BackupAndRestore(tmp_path), *others]), epochs=4, verbose=0
        )

    fit(whole := classifier())
    with pytest.raises(RuntimeError, match="crash"):
        fit(classifier(), hooks.LambdaCallback(on_epoch_begin=crash))
    resumed = classifier()
    assert fit(resumed).epoch == [2, 3]
    assert_close(resumed.get_weights(), whole.get_weights(), 0)


def test_terminate_on_nan_ends_the_run_with_sound_weights():
    model, x = classifier(), np.where(np.arange(12)[:, None, None] == 7, np.nan, X)
    history = kg.Trainer(model).fit(**arrays(x=x, callbacks=[hooks.TerminateOnNaN()]), epochs=3, verbose=0)
    assert history.epoch == [0] and np.isfinite(model.get_weights()[0]).all()


def test_compiling_again_changes_the_loss():
    trainer = kg.Trainer(model := classifier())
    trainer.evaluate(X, LABELS)
    model.compile(model.optimizer, "mse", metrics=["mae"])
    assert_close(trainer.evaluate(X, X[:, 0]), model.evaluate(X, X[:, 0], verbose=0, return_dict=True))


@pytest.mark.parametrize("method", ["train_step", "test_step", "predict_step", "run_eagerly"])
def test_what_a_compiled_step_would_leave_out_is_refused_by_name(method):
    setattr(model := classifier(), method, method == "run_eagerly" or (lambda data: {}))
    with pytest.raises(ValueError, match=method):
        kg.Trainer(model).fit(X, LABELS, validation_data=HELD_OUT, verbose=0)
        kg.Trainer(model).predict(X)


def test_an_overridden_loss_and_targets_by_name():
    class Doubled(keras.Model):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return 2 * super().compute_loss(x, y, y_pred, sample_weight) + 0.5

    x = keras.Input((None, 3))
    h = kg.GRU(2)(x)
    model = Doubled(x, [layers.Dense(3, name="z")(h), layers.Dense(3, name="a")(h)])
    model.compile("sgd", {"z": "mse", "a": "mae"}, loss_weights={"z": 1.0, "a": 3.0})
    data = tf.data.Dataset.from_tensor_slices((X, {"z": X[:, 0], "a": 2 * X[:, 1]})).batch(4)
    assert_close(kg.Trainer(model).evaluate(data), model.evaluate(data, verbose=0, return_dict=True))
