"""`Predictor.generate` beside a Keras loop that calls the model at each step."""

from collections.abc import Callable
from functools import partial

import keras
import numpy as np
import tensorflow as tf

import keras_gated as kg
from benchmarks.measure import clocked, interleave, print_table
from benchmarks.serve.workload import FOLDER
from serving import Predictor

# Vocabulary, embedding and units: a character model and a word model.
SIZES = [(65, 32, 128), (10_000, 200, 200)]
TOKENS, PROMPT = 100, 8


def build(vocabulary: int, embedding: int, units: int) -> tuple[keras.Model, keras.Model]:
    """Return our language model, and a stock one with the same weights that takes and returns its state."""
    keras.utils.set_random_seed(0)
    tokens, state = keras.Input((None,), dtype="int32"), [keras.Input((units,)) for _ in range(2)]
    embed = keras.layers.Embedding(vocabulary, embedding, embeddings_initializer="truncated_normal")
    head, ours = keras.layers.Dense(vocabulary), kg.LSTM(units, return_sequences=True)
    model = keras.Model(tokens, head(ours(embed(tokens))))
    embed.set_weights([20 * weight for weight in embed.get_weights()])  # so that no two scores nearly tie
    stock = keras.layers.LSTM(units, return_state=True)
    last, *next_state = stock(embed(tokens), initial_state=state)
    stock.set_weights(ours.get_weights())
    return model, keras.Model([tokens, *state], [head(last), *next_state])


def keras_loop(step: Callable, prompts: np.ndarray, units: int) -> np.ndarray:
    tokens, state, chosen = prompts, [tf.zeros((len(prompts), units))] * 2, []
    for _ in range(TOKENS):
        scores, *state = step([tf.convert_to_tensor(tokens), *state])
        chosen.append(tokens := scores.numpy().argmax(1).astype(np.int32)[:, None])
    return np.concatenate(chosen, axis=1)


def generate() -> None:
    rows = []
    for vocabulary, embedding, units in SIZES:
        model, stock = build(vocabulary, embedding, units)
        kg.export_onnx(model, path := FOLDER / f"language-{vocabulary}.onnx", streaming=True)
        predictor, traced = Predictor(path), tf.function(stock)
        for count in (1, 32):
            prompts = np.random.default_rng(0).integers(vocabulary, size=(count, PROMPT), dtype=np.int32)
            runs = {
                "greedy": partial(predictor.generate, prompts, TOKENS),
                "sampled": partial(predictor.generate, prompts, TOKENS, temperature=0.8, top_k=40, seed=0),
                "eager": partial(keras_loop, stock, prompts, units),
                "traced": partial(keras_loop, traced, prompts, units),
            }
            for peer in ("eager", "traced"):
                np.testing.assert_array_equal(runs["greedy"](), runs[peer]())
            times = interleave({name: clocked(run) for name, run in runs.items()}, rounds=3)
            rates = [f"{count * TOKENS / seconds:,.0f}" for seconds in times.values()]
            ratios = [f"{times[peer] / times['greedy']:.1f}x" for peer in ("eager", "traced")]
            rows.append([f"{vocabulary:,}", units, count, *rates, *ratios])
    header = ["Vocabulary", "Units", "Prompts", "Greedy", "Top 40", "Keras", "Keras, tf.function"]
    print_table("Generation with an LSTM, tokens a second", [*header, "To Keras", "To tf.function"], rows)


def keras_beams(step: keras.Model, units: int, width: int) -> Callable:
    """Beam search as one `tf.function`, which carries each beam's state."""

    @tf.function
    def search(prompts: tf.Tensor) -> tf.Tensor:
        count = prompts.shape[0]
        first = step([prompts, *[tf.zeros((count, units))] * 2])
        scores, h, c = (tf.repeat(x, width, 0) for x in first)
        totals, tokens = (
            tf.one_hot([0] * count, width, 0.0, -np.inf),
            tf.zeros((count * width, TOKENS), tf.int32),
        )
        for place in tf.range(TOKENS):
            grown = tf.nn.log_softmax(scores) + tf.reshape(totals, (-1, 1))
            totals, best = tf.math.top_k(tf.reshape(grown, (count, -1)), width)
            rows = tf.reshape(best // scores.shape[1] + tf.range(count)[:, None] * width, [-1])
            chosen = tf.reshape(best % scores.shape[1], (-1, 1))
            tokens = tf.gather(tokens, rows) + chosen * tf.one_hot(place, TOKENS, dtype=tf.int32)
            scores, h, c = step([chosen, tf.gather(h, rows), tf.gather(c, rows)])
        return tokens[::width]

    return search


def beams(width: int = 5, count: int = 32) -> None:
    rows = []
    for vocabulary, embedding, units in SIZES:
        model, stock = build(vocabulary, embedding, units)
        head = model.layers[-1]
        head.set_weights([50 * weight for weight in head.get_weights()])  # or continuations would nearly tie
        kg.export_onnx(model, path := FOLDER / f"language-{vocabulary}.onnx", streaming=True)
        prompts = np.random.default_rng(0).integers(vocabulary, size=(count, PROMPT), dtype=np.int32)
        runs = {
            "ours": partial(Predictor(path).generate, prompts, TOKENS, beam_size=width),
            "keras": partial(keras_beams(stock, units, width), tf.constant(prompts)),
        }
        assert (np.array(runs["ours"]()) == runs["keras"]().numpy()).all(1).mean() > 0.9
        ours, theirs = interleave({name: clocked(run) for name, run in runs.items()}, rounds=3).values()
        rows.append(
            [f"{vocabulary:,}", units, f"{ours * 1e3:.0f}", f"{theirs * 1e3:.0f}", f"{theirs / ours:.1f}x"]
        )
    title = f"Beam search of width {width}, {count} prompts, {TOKENS} tokens, ms"
    print_table(title, ["Vocabulary", "Units", "`Predictor`", "`tf.function`", "Ratio"], rows)
