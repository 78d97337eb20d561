"""Saves models and their outputs with whichever old Keras runs it: `python make.py`.

Run it in an environment of each release in README.md. It keeps to the syntax of Python 3.6.
"""

import os
import sys

import numpy as np

if sys.argv[1:] == ["tf"]:
    from tensorflow import keras
else:
    import keras

L = keras.layers
VERSION = (
    tuple(int(part) for part in keras.__version__.split("-")[0].split(".")[:2])
    if hasattr(keras, "__version__")
    else (2, 15)
)
FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), ".".join(map(str, VERSION)))
random = np.random.RandomState(0)
TOKENS = np.array([[1, 4, 2, 0, 0], [0, 0, 3, 5, 1], [2, 2, 0, 4, 3]], "int32")


def normal(*shape):
    return random.normal(size=shape).astype("float32")


def stack():
    """Masks pass through it, and its gates and reset are the release's defaults."""
    layers = [L.Embedding(6, 3, mask_zero=True, **({"input_length": 5} if VERSION < (3,) else {}))]
    layers += [L.LSTM(4, return_sequences=True), L.Bidirectional(L.GRU(3, return_sequences=True))]
    layers += [L.TimeDistributed(L.Dense(3, activation="hard_sigmoid")), L.Dropout(0.2)]
    layers += [L.SimpleRNN(2, go_backwards=True), L.Dense(2, activation="softmax")]
    return keras.models.Sequential(layers), [TOKENS]


def translator():
    """A masked decoder starts from a masked encoder's state. A nested model and a layer are used twice."""
    source, target = L.Input((None,), dtype="int32"), L.Input((None,), dtype="int32")
    embedding = L.Embedding(6, 3, mask_zero=True)
    _, h, c = L.LSTM(4, return_state=True)(embedding(source))
    y = L.LSTM(4, return_sequences=True)(embedding(target), initial_state=[h, c])
    head = keras.models.Sequential([L.Dense(2, input_shape=(4,)), L.BatchNormalization(), L.LeakyReLU(0.1)])
    last = L.GRU(4, recurrent_activation="hard_sigmoid")(y)
    return keras.models.Model([source, target], [y, L.add([head(h), head(last)])]), [TOKENS, TOKENS[::-1]]


def convolutions():
    x = L.Input((4, 6, 5, 2))
    y = L.BatchNormalization()(L.ConvLSTM2D(2, 3, padding="same", return_sequences=True)(x))
    y = L.TimeDistributed(L.Flatten())(L.TimeDistributed(L.MaxPooling2D(2))(y))
    y = L.Conv1D(3, 2, padding="causal", dilation_rate=2, activation="relu")(y)
    y = L.concatenate([L.GlobalAveragePooling1D()(y), L.Bidirectional(L.LSTM(2), merge_mode="sum")(y)])
    return keras.models.Model(x, L.Activation("hard_sigmoid")(y)), [normal(2, 4, 6, 5, 2)]


def cells():
    x = L.Input((None, 3))
    y = L.RNN([L.LSTMCell(4), L.GRUCell(3)], return_sequences=True)(L.Masking()(x))
    return keras.models.Model(x, L.RNN(L.GRUCell(2))(y)), [normal(3, 5, 3) * (TOKENS > 0)[..., None]]


def operators():
    """TensorFlow's operators between layers."""
    x = L.Input((None, 3))
    y = L.LayerNormalization()(L.GRU(3, return_sequences=True)(x))
    y = L.MultiHeadAttention(2, 2)(y, y) * 0.5 + x
    return keras.models.Model(x, y[:, -1, :2]), [normal(2, 5, 3)]


def text():
    x = L.Input((1,), dtype="string")
    words = L.TextVectorization(output_sequence_length=4)
    words.adapt(["the cat sat", "the dog"])
    y = L.GRU(2)(L.Embedding(6, 3, mask_zero=True)(words(x)))
    return keras.models.Model(x, y), [np.array([["The cat!"], ["a dog sat on the mat"]])]


def cudnn(kinds=None):
    lstm, gru = kinds or (L.CuDNNLSTM, L.CuDNNGRU)
    layers = [
        lstm(4, return_sequences=True, input_shape=(None, 3)),
        L.Bidirectional(gru(3, return_sequences=True)),
    ]
    return keras.models.Sequential([*layers, L.Bidirectional(lstm(2))]), [normal(2, 5, 3)]


def on_cpu(path):
    """cuDNN needs a GPU, so the outputs are those of the release's own conversion for a CPU."""

    def lstm(units, **options):
        return L.LSTM(units, recurrent_activation="sigmoid", **options)

    def gru(units, **options):
        return L.GRU(units, recurrent_activation="sigmoid", reset_after=True, **options)

    model = cudnn((lstm, gru))[0]
    model.load_weights(path)
    return model


def save(make, endings):
    if make is cudnn:  # the graph has operations for a GPU, so only the parts that are run may be placed
        import tensorflow as tf

        keras.backend.clear_session()
        keras.backend.set_session(
            tf.Session(config=tf.ConfigProto(graph_options={"place_pruned_graph": True}))
        )
    model, inputs = make()
    given = [x.astype(object) if x.dtype.kind == "U" else x for x in inputs]
    if VERSION >= (3,) and not model.built:
        model(*given)
    for layer in model.layers:
        if make is not text or layer.trainable_weights:
            pairs = zip(layer.weights, layer.get_weights())  # noqa: B905
            layer.set_weights(
                [
                    0.5 + random.rand(*w.shape) if "variance" in v.name else 0.7 * normal(*w.shape)
                    for v, w in pairs
                ]
            )
    path = os.path.join(FOLDER, make.__name__)
    for ending in endings:
        model.save(path + ending)
    outputs = (on_cpu(path + ".h5") if make is cudnn else model).predict(
        given if len(given) > 1 else given[0]
    )
    outputs = outputs if isinstance(outputs, list) else [outputs]
    named = {f"{kind}{i}": x for kind, own in (("x", inputs), ("y", outputs)) for i, x in enumerate(own)}
    np.savez(path, **named)


os.makedirs(FOLDER, exist_ok=True)
ENDINGS = [".h5"] if VERSION < (2, 13) else [".keras", ".h5"]
for each in [stack, translator, convolutions] + [cells, operators] * (VERSION >= (2, 4)):
    save(each, ENDINGS[:1] if each is operators and VERSION >= (3,) else ENDINGS)
if VERSION == (2, 2):
    save(cudnn, ENDINGS)
if VERSION >= (2, 13):
    save(text, [".keras"])
