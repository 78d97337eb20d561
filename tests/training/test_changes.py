"""`Trainer` after the model has changed, and on data in the forms that people have."""

import pickle
from unittest import mock

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers

import keras_gated as kg
from keras_gated.training import trainer as trainer_module
from tests.registry import alone, assert_close, normal, ragged
from tests.training.test_trainer import CROSS_ENTROPY, LABELS, LENGTHS, STEP_LABELS, X, chain, tagger

pytestmark = pytest.mark.slow

FACTOR = [1.0]


def classifier():
    return chain(kg.GRU(4), layers.Dense(2, "softmax"))


def lora(model):
    model.layers[-1].enable_lora(2)
    model.layers[-1].lora_kernel_b.assign(normal(2, 3))


CHANGES = {
    "lora": lora,
    "quantize": lambda model: model.layers[-1].quantize("int8"),
    "activation": lambda model: setattr(model.layers[-1], "activation", keras.activations.tanh),
    "our activation": lambda model: setattr(model.layers[1], "activation", "relu"),
    "a function that is in use": lambda model: setattr(model.layers[1], "activation", "sigmoid"),
    "adapt": lambda model: model.layers[0].adapt(5 * normal(9, 4, 3)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_is_traced_again(change):
    model = chain(layers.Normalization(), kg.GRU(4), layers.Dense(3))
    trainer, y = kg.Trainer(model, "sgd", "mse"), normal(6, 3)
    before = trainer.predict(X), trainer.evaluate(X, y)
    CHANGES[change](model)
    expected = alone(model, X)
    assert not np.allclose(before[0], expected, atol=1e-5)
    assert_close(trainer.predict(X), expected)
    assert_close(trainer.evaluate(X, y)["loss"], np.mean((np.array(expected) - y) ** 2))


def test_predict_follows_training_with_lora():
    trainer = kg.Trainer(model := chain(kg.GRU(4), layers.Dense(3)), "sgd", "mse")
    trainer.predict(X)
    model.layers[-1].enable_lora(2)
    trainer.fit(X, normal(6, 3), epochs=3, verbose=0)
    assert_close(trainer.predict(X), alone(model, X))


def test_a_user_s_code_is_traced_at_every_call_and_built_in_layers_once():
    model = chain(layers.Lambda(lambda x: x * FACTOR[0]), kg.GRU(4))
    trainer = kg.Trainer(model, loss="mse")
    for FACTOR[0] in (1.0, 2.0):
        assert_close(trainer.predict(X), alone(model, X))
    model = chain(layers.Dropout(0.1), kg.Bidirectional(kg.GRU(4)), layers.Dense(2, "softmax"))
    trainer = kg.Trainer(model, "adam", CROSS_ENTROPY, ["accuracy"])

    def everything():
        trainer.fit(X, LABELS, validation_data=(X, LABELS), verbose=0)
        trainer.evaluate(X, LABELS), trainer.predict(X)

    everything()
    with mock.patch.multiple(trainer_module, TrainStep=None, compile_prediction=None, DataAnalyser=None):
        everything()


def test_a_changed_optimizer_and_rate_apply_in_the_next_fit():
    trainer = kg.Trainer(model := classifier(), keras.optimizers.SGD(1.0), CROSS_ENTROPY)
    trainer.fit(X, LABELS, verbose=0)
    model.optimizer.clipvalue, before = 1e-9, model.get_weights()
    trainer.fit(X, LABELS, verbose=0)
    assert_close(model.get_weights(), before, 1e-7)


def test_target_columns_are_matched_by_name(tmp_path):
    model = chain(kg.GRU(4, return_sequences=True), layers.Dense(2))
    targets = [pd.DataFrame({"small": x[:, 0], "large": 10 + x[:, 1]}) for x in X]
    swapped = [y[["large", "small"]] for y in targets]
    trainer = kg.Trainer(model, "adam", "mse")
    logs = trainer.fit(X, targets, validation_data=(X, swapped), verbose=0).history
    expected = trainer.evaluate(X, [y.to_numpy() for y in targets])["loss"]
    model.save(tmp_path / "model.keras")
    loaded = kg.Trainer(keras.saving.load_model(tmp_path / "model.keras"))
    assert_close([logs["val_loss"][0], loaded.evaluate(X, swapped)["loss"]], [expected] * 2)
    with pytest.raises(ValueError, match="small"):
        trainer.evaluate(X, [y.rename(columns={"small": "tiny"}) for y in targets])


def test_one_string_is_not_taken_for_its_letters():
    text = layers.TextVectorization(split="character", vocabulary=list("akmnru"))
    model = keras.Sequential([keras.Input((), dtype="string"), text, layers.Embedding(9, 3), kg.GRU(2)])
    with pytest.raises(ValueError, match=r"one string.*\['Nakamura'\]"):
        kg.Trainer(model).predict("Nakamura")
    assert len(kg.Trainer(model).predict(["Nakamura"])) == 1


class Lists(keras.utils.PyDataset):
    def __init__(self, batches, **options):
        super().__init__(**options)
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


@pytest.mark.parametrize(
    "source", [Lists, lambda batches: (batch for batch in batches)], ids=["class", "generator"]
)
@pytest.mark.parametrize("task", ["labels", "one-hot", "steps"])
def test_batches_of_lists(source, task):
    x = ragged([4, 4, 3, 9, 1, 8], 3)  # those of the first batch are equally long
    y = {"labels": LABELS.tolist(), "one-hot": list(np.eye(2)[LABELS]), "steps": [s[:, 0] > 0 for s in x]}[
        task
    ]
    batches = [(x[start : start + 2], y[start : start + 2]) for start in (0, 2, 4)]
    loss = "categorical_crossentropy" if task == "one-hot" else CROSS_ENTROPY
    ours, by_batch = (
        kg.Trainer(tagger() if task == "steps" else classifier(), "sgd", loss) for _ in range(2)
    )
    ours.fit(source(batches), shuffle=False, verbose=0)
    for batch in batches:
        by_batch.fit(*batch, verbose=0)
    assert_close(ours.model.get_weights(), by_batch.model.get_weights())
    assert_close(ours.predict(source([(batch[0],) for batch in batches])), alone(ours.model, x))


@pytest.mark.parametrize("workers", [0, 2])
def test_no_batch_is_lost_and_no_fraction_is_cut_off(workers):
    x, y = ragged(range(1, 25), 3), [[1, 2]] * 2 + (10 * normal(22, 2)).tolist()
    pairs = list(zip(x, y, strict=True))
    batches = [tuple(zip(*pairs[start : start + 2], strict=True)) for start in range(0, 24, 2)]
    model = chain(kg.GRU(2))
    expected = np.array(alone(model, x))

    def source(batches):
        return Lists(batches, workers=workers) if workers else (batch for batch in batches)

    assert_close(
        kg.Trainer(model, "sgd", "mse").evaluate(source(batches))["loss"], np.mean((expected - y) ** 2)
    )
    assert_close(np.array(kg.Trainer(model).predict(source([list(own) for own, _ in batches]))), expected)


def test_numbered_target_columns_and_series_are_matched_too():
    for names in (["a", "b"], [1, 7]):
        trainer, y = kg.Trainer(chain(kg.GRU(2)), "sgd", "mse"), pd.DataFrame(normal(6, 2), columns=names)
        trainer.fit(X, y, verbose=0)
        swapped, expected = y[names[::-1]], trainer.evaluate(X, y.to_numpy())
        assert (
            trainer.evaluate(X, swapped)
            == trainer.evaluate(X, [r for _, r in swapped.iterrows()])
            == expected
        )


def test_balanced_class_weights_leave_out_an_ignored_class():
    labels, loss = np.array([0, 1, 1, 1, -1, -1]), keras.losses.SparseCategoricalCrossentropy(ignore_class=-1)
    trained = [kg.Trainer(classifier(), "sgd", loss) for _ in range(2)]
    for trainer, weights in zip(trained, ("balanced", {0: 2, 1: 2 / 3}), strict=True):
        trainer.fit(X, labels, class_weight=weights, verbose=0)
    assert_close(*(trainer.model.get_weights() for trainer in trained), 1e-6)


def test_a_fitted_trainer_pickles_and_goes_on():
    trainer = kg.Trainer(classifier(), "adam", CROSS_ENTROPY, ["accuracy"])
    trainer.fit(X, LABELS, verbose=0)
    copy = pickle.loads(pickle.dumps(trainer))
    logs = [each.fit(X, LABELS, verbose=0).history for each in (copy, trainer)]
    assert_close((logs[0], copy.model.get_weights()), (logs[1], trainer.model.get_weights()))


@pytest.mark.parametrize("form", ["labels", "steps", "masked steps", "dataset"])
def test_balanced_class_weights(form):
    labels = np.array([0, 1, 1, 1, 1, 0])
    padded = [keras.utils.pad_sequences(rows, dtype="float32", padding="post") for rows in (X, STEP_LABELS)]
    make, data = {
        "labels": (classifier, (X, labels)),
        "steps": (tagger, (X, STEP_LABELS)),
        "masked steps": (lambda: chain(layers.Masking(), *tagger().layers), padded),
        "dataset": (classifier, (tf.data.Dataset.from_tensor_slices((padded[0], labels)).batch(4),)),
    }[form]
    counts = np.bincount(np.concatenate(STEP_LABELS) if "steps" in form else labels)
    assert counts.sum() == (sum(LENGTHS) if "steps" in form else 6)
    trained = [kg.Trainer(make(), "sgd", CROSS_ENTROPY) for _ in range(2)]
    for trainer, weights in zip(trained, ("balanced", dict(enumerate(counts.mean() / counts))), strict=True):
        trainer.fit(*data, class_weight=weights, verbose=0)
    assert_close(*(trainer.model.get_weights() for trainer in trained), 1e-6)


def test_class_weights_that_cannot_be_had():
    trainer = kg.Trainer(classifier(), "sgd", CROSS_ENTROPY)
    with pytest.raises(ValueError, match="Pass a dict"):
        trainer.fit(((X, LABELS) for _ in range(3)), class_weight="balanced")
    with pytest.raises(ValueError, match="must be a dict"):
        trainer.fit(X, LABELS, class_weight="auto")
