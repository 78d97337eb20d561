"""Padding stays out of added losses, statistics and losses over whole sequences, or is found by the check."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import keras_gated as kg
from tests.registry import alone, assert_close, normal, ragged, randomized
from tests.training.test_trainer import (
    CROSS_ENTROPY,
    LABELS,
    STEP_LABELS,
    X,
    chain,
    step_by_hand,
    surprise,
    tagger,
)

pytestmark = pytest.mark.filterwarnings("error:Only sequences of equal length")
SPEECH, WORDS = ragged([9, 14, 6, 11], 3), [[1, 2, 2], [3], [], [2, 1, 3, 1]]


def mean_alone(model, x, y):
    return np.mean([model.evaluate(a[None], np.array(b)[None], verbose=0) for a, b in zip(x, y, strict=True)])


def test_statistics_inside_time_distributed():
    model = chain(layers.TimeDistributed(layers.BatchNormalization(momentum=0.0)), kg.GRU(2))
    kg.Trainer(model, loss="mse").fit([x + 5 for x in X], normal(6, 2), verbose=0)
    assert_close(model.layers[0].weights[2:], [np.concatenate(X).mean(0) + 5, np.concatenate(X).var(0)])


class Penalized(keras.Layer):
    def call(self, h):
        self.add_loss(ops.mean(h**2))
        return h


def test_added_losses_are_those_of_each_sequence_alone():
    model = chain(layers.Dense(2, activity_regularizer="l1"), Penalized(), kg.GRU(2))
    trainer, y = kg.Trainer(model, loss="mse"), normal(6, 2)
    assert_close(
        [trainer.evaluate(X, y, batch_size=n)["loss"] for n in (6, 4)], [mean_alone(model, X, y)] * 2
    )
    assert np.isfinite(trainer.fit(X, y, window=2, verbose=0).history["loss"][0])


def test_the_log_of_positive_data_trains():
    model = chain(
        layers.Lambda(ops.log),
        layers.Dense(2),
        kg.Bidirectional(kg.GRU(1, return_sequences=True)),
        layers.Lambda(lambda h: h / ops.norm(h, axis=-1, keepdims=True)),
        kg.GRU(2),
    )
    losses = (
        kg.Trainer(model, loss="mse")
        .fit([np.exp(x) for x in X], normal(6, 2), epochs=2, verbose=0)
        .history["loss"]
    )
    assert losses[1] < losses[0]


def test_the_logged_loss_is_the_same_at_any_batch_size():
    x = keras.Input((None, 3))
    steps, last = kg.GRU(2, return_sequences=True, return_state=True, kernel_regularizer="l2")(x)
    trainer = kg.Trainer(
        randomized(keras.Model(x, [layers.Softmax(name="tags")(steps), layers.Dense(1, name="size")(last)])),
        loss=[CROSS_ENTROPY, "mse"],
    )
    first, *others = (
        trainer.evaluate(X, (STEP_LABELS, np.array([[len(x)] for x in X])), batch_size=n) for n in (6, 4, 1)
    )
    assert_close(others, [first] * 2)


def test_class_weights_apply_to_each_step():
    model, truth = tagger(), np.concatenate(STEP_LABELS)
    expected = np.mean(surprise(truth, np.concatenate(alone(model, X))) * np.where(truth, 3, 1))
    history = kg.Trainer(model, loss=CROSS_ENTROPY).fit(X, STEP_LABELS, class_weight={1: 3}, verbose=0)
    assert_close(history.history["loss"][0], expected)


def recognizer():
    return chain(
        layers.Conv1D(4, 3, 2, "same"), kg.Bidirectional(kg.GRU(3, return_sequences=True)), layers.Dense(4)
    )


def own_ctc(y, logits):
    return keras.losses.ctc(ops.pad(y, [(0, 0), (0, 1)]), logits)[:, None]


def steps_to_spare(y, logits):
    return ops.cast(ops.shape(logits)[1] - ops.shape(y)[1], "float32") * ops.ones(ops.shape(y)[:1])


@pytest.mark.parametrize("form", ["lists", "padded labels", "dataset", "the user's own loss"])
def test_ctc_is_the_mean_of_each_sequence_s_own_loss(form):
    ours, by_hand, given = recognizer(), recognizer(), (SPEECH, WORDS)
    if form == "padded labels":
        given = SPEECH, keras.utils.pad_sequences(WORDS, padding="post")
    elif form == "dataset":
        x = tf.RaggedTensor.from_row_lengths(np.concatenate(SPEECH), list(map(len, SPEECH)))
        given = (tf.data.Dataset.from_tensors((x, tf.ragged.constant(WORDS))),)
    loss = own_ctc if "own" in form else keras.losses.CTC()
    if "own" in form:
        given = SPEECH, [[*word, 0] for word in WORDS]
    logs = kg.Trainer(ours, keras.optimizers.SGD(0.1), loss, [steps_to_spare]).fit(*given, verbose=0).history

    def each():
        pairs = zip(SPEECH, WORDS, strict=True)
        return tf.reduce_mean(
            [keras.losses.ctc(np.array([[*word, 0]]), by_hand(x[None])) for x, word in pairs]
        )

    assert_close(logs["loss"][0], step_by_hand(by_hand, keras.optimizers.SGD(0.1), each)[0], 1e-4)
    assert_close(ours.get_weights(), by_hand.get_weights(), 1e-4)
    labels = {"padded labels": 4, "the user's own loss": 3}.get(form, 2)
    assert logs["steps_to_spare"] == [np.mean([5, 7, 3, 6]) - labels]


def test_a_loss_that_reduces_over_the_steps_gets_whole_sequences():
    model = chain(kg.GRU(3, return_sequences=True))
    trainer = kg.Trainer(model, loss=keras.losses.Dice(axis=(1, 2)))
    assert_close(trainer.evaluate(X, list(map(abs, X)))["loss"], mean_alone(model, X, map(abs, X)), 1e-4)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([[1, 0, 2], *WORDS[1:]], "Record 0 of y has a label below 1"),
        ([*WORDS[:2], [1, 1, 2], [1]], "record 2 need 4 steps"),
    ],
)
def test_labels_that_ctc_cannot_learn_are_refused(words, message):
    with pytest.raises(ValueError, match=message):
        kg.Trainer(recognizer(), loss="ctc").fit(SPEECH, words, verbose=0)


def test_lengths_are_checked_after_strides():
    trainer = kg.Trainer(chain(layers.Conv1D(3, 4, 2)), loss="mse")
    with pytest.raises(ValueError, match=r"Record 0 of x has 3 steps.*need 4"):
        trainer.fit(X, X)
    with pytest.raises(ValueError, match="9 steps in y but 3 in what the model makes of x"):
        trainer.fit(SPEECH, SPEECH)
    with pytest.raises(ValueError, match="cannot be cut into windows"):
        trainer.fit(SPEECH, SPEECH, window=4)


class Careless(keras.Layer):
    """Takes the lengths, and then lets the padding into one thing."""

    def __init__(self, leak):
        super().__init__(name="careless")
        self.leak = leak

    def build(self, shape):
        self.gain, self.mean = self.add_weight(shape=()), self.add_weight(shape=(), trainable=False)

    def call(self, x, lengths=None, training=False):
        everything = ops.mean(x * self.gain)
        if self.leak == "added loss":
            self.add_loss(everything)
        if self.leak == "batch statistics" and training:
            self.mean.assign(everything)
        others = 0 if lengths is None else ops.cast(lengths - ops.max(lengths), "float32")[:, None, None]
        leaks = {"output": everything, "gradient": everything - ops.stop_gradient(everything), "rows": others}
        return x + leaks.get(self.leak, 0)

    def compute_output_shape(self, shape):
        return shape


@pytest.mark.parametrize("leak", ["output", "added loss", "batch statistics", "gradient", "rows"])
def test_the_check_finds_a_leak_and_names_its_layer(leak):
    model = chain(
        layers.Dropout(0.5),
        kg.GRU(2, return_sequences=True, dropout=0.5),
        Careless(leak),
        kg.GRU(2, "softmax"),
    )
    before, kind = [v.numpy() for v in model.variables], leak.replace("rows", "output")
    with pytest.warns(UserWarning, match=f"equal length.*changes the {kind} of layer 'careless'"):
        loss = kg.Trainer(model, loss=CROSS_ENTROPY).evaluate(X, LABELS)["loss"]
    assert_close(model.variables, before, 0)
    assert np.isfinite(loss)


def test_a_model_that_samples_keeps_its_padded_batches():
    class Sampling(keras.Layer):
        def __init__(self):
            super().__init__()
            self.seeds = keras.random.SeedGenerator(0)

        def call(self, x):
            return x + keras.random.normal(ops.shape(x), seed=self.seeds)

    history = kg.Trainer(chain(Sampling(), kg.GRU(2)), loss="mse").fit(X, normal(6, 2), verbose=0)
    assert history.params["steps"] == 1


@pytest.mark.parametrize("source", ["records", "dataset"])
def test_a_run_with_steps_for_each_epoch_resumes_where_it_stood_in_the_data(source, tmp_path):
    def run(*ends):
        for epochs in ends:
            given = (X, STEP_LABELS, 1)
            if source == "dataset":
                given = (
                    tf.data.Dataset.from_tensor_slices((normal(6, 4, 3), np.eye(6, 4)))
                    .shuffle(6, seed=1)
                    .batch(1),
                )
            trainer = kg.Trainer(tagger(), keras.optimizers.SGD(0.5), CROSS_ENTROPY)
            trainer.fit(
                *given, epochs=epochs, steps_per_epoch=2, checkpoint=tmp_path / f"{ends}.npz", verbose=0
            )
        return trainer.model.get_weights()

    assert_close(run(4, 7), run(7), 0)
