import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from keras import layers, ops

import keras_gated as kg
from keras_gated.training.records import plan_batches
from tests.registry import alone, assert_close, normal, plain_loop, ragged, randomized

LENGTHS = [3, 9, 4, 7, 1, 8]
X = ragged(LENGTHS, 3)
LABELS = np.array([0, 1, 1, 0, 1, 0])
STEP_LABELS = [(x[:, 0] > 0).astype(int) for x in X]
CROSS_ENTROPY = "sparse_categorical_crossentropy"


def chain(*parts, shape=(None, 3)):
    return randomized(keras.Sequential([keras.Input(shape), *parts]))


def tagger(**options):
    return chain(kg.GRU(4, return_sequences=True, **options), layers.Dense(2, "softmax"))


def step_by_hand(model, optimizer, loss):
    with plain_loop(), tf.GradientTape() as tape:
        value = loss()
    gradients = tape.gradient(value, model.trainable_weights)
    optimizer.apply(gradients, model.trainable_weights)
    return value, tf.linalg.global_norm(gradients)


def surprise(labels, probabilities):
    return keras.losses.sparse_categorical_crossentropy(labels, probabilities)


@pytest.mark.parametrize("optimizer", ["SGD", "Adam", "Adagrad"])
def test_a_padded_batch_trains_as_its_sequences_do_alone(optimizer):
    def make():
        parts = [layers.Conv1D(3, 3, padding="same"), kg.Bidirectional(kg.GRU(4, return_sequences=True))]
        return chain(*parts, layers.GlobalAveragePooling1D(), layers.Dense(2, "softmax"))

    ours, by_hand, weights = make(), make(), np.arange(6) / 3
    kind = getattr(keras.optimizers, optimizer)
    logs = kg.Trainer(ours, kind(0.1), CROSS_ENTROPY).fit(X, LABELS, sample_weight=weights, verbose=0).history

    def loss():
        return tf.reduce_mean(surprise(LABELS, tf.concat([by_hand(x[None]) for x in X], 0)) * weights)

    assert_close([logs["loss"][0], logs["gradient_norm"][0]], step_by_hand(by_hand, kind(0.1), loss))
    assert_close(ours.get_weights(), by_hand.get_weights(), 2e-4)


@pytest.mark.parametrize("form", ["list", "ragged dataset", "masked array", "windows"])
def test_padding_stays_out_of_losses_and_metrics(form):
    parts = [kg.GRU(4, return_sequences=True), layers.TimeDistributed(layers.Dense(1, "sigmoid"))]
    model = chain(*[layers.Masking()] * (form == "masked array"), *parts)
    x, y, options = X, STEP_LABELS, {"batch_size": 4}
    if form == "ragged dataset":
        x, y = tf.data.Dataset.from_tensor_slices(tuple(tf.ragged.stack(p) for p in (X, STEP_LABELS))), None
        x = x.batch(4).map(
            lambda x, y: (tf.RaggedTensor.from_tensor(x.to_tensor(shape=[None, None, 3]), x.row_lengths()), y)
        )
    elif form == "masked array":
        x, y = (keras.utils.pad_sequences(part, dtype="float32") for part in (X, STEP_LABELS))
    elif form == "windows":
        options["window"] = 4
    metrics = ["binary_accuracy", keras.metrics.TrueNegatives(name="negatives")]
    logs = kg.Trainer(model, loss="binary_crossentropy", metrics=metrics).evaluate(x, y, **options)
    p, truth = np.concatenate(alone(model, X))[:, 0], np.concatenate(STEP_LABELS)
    expected = [
        -np.log(np.where(truth, p, 1 - p)).mean(),
        np.mean((p > 0.5) == truth),
        np.sum((p <= 0.5) & ~truth.astype(bool)),
    ]
    assert_close([logs["loss"], logs["binary_accuracy"], logs["negatives"]], expected)


def test_windows_carry_state_and_cut_gradients():
    ours, by_hand = tagger(learn_initial_state=True), tagger(learn_initial_state=True)
    x, y = normal(2, 7, 3), np.random.default_rng(0).integers(0, 2, (2, 7))
    kg.Trainer(ours, keras.optimizers.SGD(0.5), CROSS_ENTROPY).fit(x, y, window=3, epochs=2, verbose=0)
    optimizer, (gru, head) = keras.optimizers.SGD(0.5), by_hand.layers
    for start in (0, 3, 6) * 2:
        state = state if start else [None]  # noqa: F821

        def loss(steps=slice(start, start + 3), state=state):
            outputs = gru(x[:, steps], initial_state=state[0])
            state[0] = tf.stop_gradient(outputs[:, -1])
            return tf.reduce_mean(surprise(y[:, steps], head(outputs))) + 0 * tf.reduce_sum(gru.weights[-1])

        step_by_hand(by_hand, optimizer, loss)
    assert_close(ours.get_weights(), by_hand.get_weights())


def test_a_sequence_is_scored_in_the_window_where_it_ends():
    trainer = kg.Trainer(chain(kg.LSTM(4), layers.Dense(2, "softmax")), loss=CROSS_ENTROPY)
    assert_close(
        trainer.evaluate(X, LABELS, window=2)["loss"],
        np.mean(surprise(LABELS, np.stack(alone(trainer.model, X)))),
    )


def test_several_inputs_and_outputs():
    words, extra = keras.Input((None,), dtype="int32", name="words"), keras.Input((2,), name="extra")
    steps, h = kg.GRU(2, return_sequences=True, return_state=True)(
        layers.Embedding(5, 3)(words), initial_state=extra
    )
    model = randomized(
        keras.Model([words, extra], [layers.Softmax(name="tags")(steps), layers.Dense(1, name="size")(h)])
    )
    tokens, starts, sizes = (
        [np.arange(n) % 5 for n in LENGTHS],
        normal(6, 2),
        np.array(LENGTHS, float)[:, None],
    )
    step_weights = [np.linspace(1, 2, n) for n in LENGTHS]
    tags, guesses = zip(*alone(model, list(zip(tokens, starts, strict=True))), strict=True)
    tag_loss = np.mean(
        surprise(np.concatenate(STEP_LABELS), np.concatenate(tags)) * np.concatenate(step_weights)
    )
    trainer = kg.Trainer(
        model, loss={"tags": CROSS_ENTROPY, "size": "mae"}, loss_weights={"tags": 1, "size": 0.5}
    )
    weights = {"tags": step_weights, "size": np.ones(6)}
    history = trainer.fit(
        [tokens, starts], {"size": sizes, "tags": STEP_LABELS}, sample_weight=weights, epochs=2, verbose=0
    )
    first, second = history.history["loss"]
    assert_close(first, tag_loss + 0.5 * np.abs(np.array(guesses) - sizes).mean())
    assert second < first


def test_clips_of_mixed_lengths_and_sizes():
    model = chain(kg.ConvGRU2D(2, 3, padding="same", return_sequences=True), shape=(None, None, None, 2))
    clips = ragged([2, 4], 4, 5, 2) + ragged([3, 1], 6, 3, 2)
    trainer = kg.Trainer(model, keras.optimizers.Adam(0.05), "mse")
    first, *_, last = trainer.fit(clips, [np.tanh(c) for c in clips], epochs=5, verbose=0).history["loss"]
    assert last < 0.7 * first


def test_where_padding_could_matter_only_equal_lengths_share_a_batch():
    model = chain(
        kg.GRU(2, return_sequences=True),
        layers.Lambda(lambda x: ops.softmax(ops.sort(x, 1)[:, -1]), name="last"),
    )
    with pytest.warns(UserWarning, match=r"equal length.*'last'"):
        loss = kg.Trainer(model, loss=CROSS_ENTROPY).evaluate(X, LABELS)["loss"]
    assert_close(loss, np.mean(surprise(LABELS, np.stack(alone(model, X)))))


def test_batch_statistics_ignore_padding():
    model = chain(layers.BatchNormalization(momentum=0.0), kg.GRU(2))
    kg.Trainer(model, loss="mse").fit(X, normal(6, 2), verbose=0)
    assert_close(model.layers[0].moving_mean, np.concatenate(X).mean(0))


def test_callbacks_and_validation(tmp_path):
    model = keras.Sequential([kg.GRU(4, return_sequences=True), layers.Dense(2, "softmax")])
    trainer = kg.Trainer(model, keras.optimizers.Adam(0.1), CROSS_ENTROPY, ["accuracy"])
    opposite = (X, [1 - y for y in STEP_LABELS])
    callbacks = [
        keras.callbacks.EarlyStopping(patience=2),
        keras.callbacks.ModelCheckpoint(tmp_path / "best.keras"),
    ]
    logs = trainer.fit(X, STEP_LABELS, epochs=50, validation_data=opposite, callbacks=callbacks).history
    assert len(logs["loss"]) < 10 and logs["val_loss"][-1] == pytest.approx(
        trainer.evaluate(*opposite)["loss"]
    )
    assert_close(keras.saving.load_model(tmp_path / "best.keras").get_weights(), model.get_weights())


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_learns(policy):
    keras.config.set_dtype_policy(policy)
    try:
        trainer = kg.Trainer(tagger(), keras.optimizers.Adam(0.1), CROSS_ENTROPY)
    finally:
        keras.config.set_dtype_policy("float32")
    logs = trainer.fit(X, STEP_LABELS, epochs=25, verbose=0).history
    assert logs["loss"][-1] < logs["loss"][0] / 2 and 0 < logs["gradient_norm"][-1] < 10


@pytest.mark.parametrize("culprit", ["loss", "gradient"])
def test_a_value_that_is_not_finite_harms_no_weight(culprit):
    model = chain(layers.BatchNormalization(), kg.GRU(2))
    x, before = [x.copy() for x in X], model.get_weights()
    x[1][4] = np.nan if culprit == "loss" else 0
    loss = "mse" if culprit == "loss" else lambda y, p: ops.sqrt(ops.sum(0 * p, axis=-1))
    with pytest.raises(FloatingPointError, match=f"the {culprit} is not finite"):
        kg.Trainer(model, keras.optimizers.AdamW(), loss).fit(x, normal(6, 2), verbose=0)
    assert_close(model.get_weights(), before, 0)
    assert model.optimizer.iterations == 0


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        (X, STEP_LABELS[:5], {}, "y has 5 records, but x has 6"),
        (X, STEP_LABELS[::-1], {}, "Record 0 has 8 steps in y but 3 in x"),
        (X, LABELS, {}, "one for each sequence"),
        ([*X[:5], X[5][:0]], STEP_LABELS, {}, "Record 5 of x is empty"),
        ([*X[:5], X[5][0]], STEP_LABELS, {}, "Record 5 of x has the shape"),
        ([*X[:5], X[5][:, :2]], STEP_LABELS, {}, "Record 5 of x has the shape"),
        (X, ["a"] * 6, {}, "must hold numbers"),
        ([], [], {}, "no records"),
        (X, STEP_LABELS, {"window": 0}, "`window`"),
        (tf.data.Dataset.from_tensors((X[0][None], STEP_LABELS[0][None])).repeat(), None, {}, "never ends"),
    ],
)
def test_bad_data_is_refused(x, y, options, message):
    with pytest.raises(ValueError, match=message):
        kg.Trainer(tagger(), loss=CROSS_ENTROPY).fit(x, y, verbose=0, **options)


def test_windows_are_refused_for_a_model_that_looks_ahead():
    with pytest.raises(ValueError, match=r"'both'.*backwards"):
        kg.Trainer(chain(kg.Bidirectional(kg.GRU(1), name="both")), loss="mse").fit(X, normal(6, 2), window=2)


@given(
    st.lists(st.tuples(st.integers(1, 50), st.integers(1, 3)), min_size=1),
    st.integers(1, 9),
    st.integers(0, 99),
)
def test_batches_hold_every_record_once_and_one_frame_size(records, size, seed):
    lengths, sizes = np.array(records).T
    batches = plan_batches(sizes[:, None], lengths, size, np.random.default_rng(seed))
    assert sorted(np.concatenate(batches)) == list(range(len(records)))
    assert all(len(batch) <= size and len(set(sizes[batch])) == 1 for batch in batches)
