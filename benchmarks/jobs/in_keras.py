"""The models in Keras: ours on lists with `Trainer`, and stock ones on masked batches with `fit`."""

import time
import warnings

import keras
import numpy as np
from keras import layers, ops

import keras_gated as kg
from benchmarks.jobs import tasks


def build(task: str, ours: bool) -> keras.Model:
    """Stock recurrent layers drop their masks, so each layer is handed its own."""
    keras.utils.set_random_seed(0)
    own = kg if ours else layers
    inputs = [keras.Input((None, tasks.SOUNDS)) if task == "speech" else keras.Input((None,), dtype="int32")]
    inputs += [keras.Input((None,), dtype="int32")] * (task == "translation")
    present = [ops.any(x != 0, -1)[:, ::2] if task == "speech" else x != 0 for x in inputs]
    masks = [{} if ours else {"mask": mask} for mask in present]
    if task == "text":
        h = layers.Embedding(tasks.WORDS, 64)(inputs[0])
        h = own.Bidirectional(own.LSTM(64, return_sequences=True))(h, **masks[0])
        scores = layers.Dense(tasks.TOPICS)(kg.AttentionPooling()(h, **masks[0]))
    elif task == "speech":
        h = layers.Conv1D(96, 5, 2, "same", activation="relu")(inputs[0])
        h = own.Bidirectional(own.GRU(96, return_sequences=True))(h, **masks[0])
        scores = layers.Dense(tasks.LETTERS)(h)
        if not ours:  # Keras's CTC takes no lengths, so the padding is made certain to be blank
            scores = ops.where(present[0][..., None], scores, np.eye(tasks.LETTERS, dtype="float32")[0] * 30)
    else:
        source, target = (layers.Embedding(tasks.TOKENS, 64)(x) for x in inputs)
        memory, last = own.GRU(128, return_sequences=True, return_state=True)(source, **masks[0])
        h = own.GRU(128, return_sequences=True)(target, initial_state=last, **masks[1])
        context = layers.Attention()([h, memory], **{} if ours else {"mask": present[::-1]})
        scores = layers.Dense(tasks.TOKENS)(layers.Concatenate()([h, context]))
    model = keras.Model(inputs if len(inputs) > 1 else inputs[0], scores)
    ignored = 0 if task == "translation" and not ours else None
    loss = "ctc" if task == "speech" else keras.losses.SparseCategoricalCrossentropy(True, ignored)
    model.compile(keras.optimizers.Adam(tasks.RATE, global_clipnorm=1), loss)
    return model


def columns(records):
    inputs = tuple(map(list, zip(*(x for x, _ in records), strict=True)))
    return inputs if len(inputs) > 1 else inputs[0]


class Buckets(keras.utils.PyDataset):
    def __init__(self, records) -> None:
        super().__init__()
        self.batches = [(tuple(x) if len(x) > 1 else x[0], y) for x, _, y in tasks.bucketed(records)]
        self.batches[1], self.batches[-1] = (
            self.batches[-1],
            self.batches[1],
        )  # Keras reads the shapes from two

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: int):
        return self.batches[index]


def train(task: str, ours: bool) -> tuple[float, float]:
    """The seconds from building the model to the last update, and the held-out accuracy."""
    warnings.filterwarnings("ignore", ".*does not support masking")
    records, held_out = tasks.draw(task)
    start = time.perf_counter()
    model, options = build(task, ours), {"epochs": tasks.EPOCHS[task], "verbose": 0}
    if ours:
        kg.Trainer(model).fit(columns(records), [y for _, y in records], tasks.BATCH, **options)
    else:
        model.fit(Buckets(records), **options)
    seconds = time.perf_counter() - start
    scores = [
        model.predict_on_batch(keras.tree.pack_sequence_as(model.input, [x[None] for x in xs]))[0]
        for xs, _ in held_out
    ]
    return seconds, tasks.accuracy(task, held_out, scores)
