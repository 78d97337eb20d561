"""Small exports written by hand, each with a NumPy function that answers one record."""

from collections.abc import Callable
from copy import replace
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from serving.signature import Signature, State, Tensor

WIDTH, UNITS, VOCABULARY = 3, 5, 7
FEATURES = ("a", "b", "c")

# Turns the optional `lengths` input into a count for each row of `x`.
COUNTS = """
    rows = Shape<end=1>(x)
    steps = Shape<start=1, end=2>(x)
    steps32 = Cast<to=6>(steps)
    clipped = Min(lengths, steps32)
    counts = Expand(clipped, rows)
"""
CONSTANTS = {"lengths": np.int32([2**30]), "zero": np.int64([0]), "one": np.int64([1])}


@dataclass
class Export:
    path: Path
    reference: Callable


def save(path, text, signature, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> graph {text}')
    used = {name for node in model.graph.node for name in node.input}
    for name, value in {**CONSTANTS, **constants}.items():
        if name in used:
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    onnx.helper.set_model_props(model, signature.to_metadata())
    onnx.save(model, path)
    return path


def gru_weights(rng, directions=1):
    shapes = {"W": (3 * UNITS, WIDTH), "R": (3 * UNITS, UNITS), "B": (6 * UNITS,)}
    return {k: rng.normal(0, 0.5, (directions, *shape)).astype("float32") for k, shape in shapes.items()}


def gru_steps(weights, x, state=None, direction=0):
    w, r, b = (weights[name][direction].astype("float64") for name in "WRB")
    h, outputs = np.zeros(UNITS) if state is None else state, []
    for step in x:
        xz, xr, xh = np.split(w @ step + b[: 3 * UNITS], 3)
        hz, hr, hh = np.split(r @ h + b[3 * UNITS :], 3)
        z, reset = (1 + np.tanh((xz + hz) / 2)) / 2, (1 + np.tanh((xr + hr) / 2)) / 2
        h = z * h + (1 - z) * np.tanh(xh + reset * hh)
        outputs.append(h)
    return np.array(outputs)


def gru_nodes(source):
    """A GRU from the state `h`, giving `all` its steps and the `next` state."""
    return f"""{COUNTS}
        time_major = Transpose<perm=[1, 0, 2]>({source})
        h0 = Unsqueeze(h, zero)
        ys, hn = GRU<hidden_size={UNITS}, linear_before_reset=1>(time_major, W, R, B, counts, h0)
        squeezed = Squeeze(ys, one)
        all = Transpose<perm=[1, 0, 2]>(squeezed)
        next = Squeeze(hn, zero)"""


SEQUENCE = Tensor("x", "float32", (None, WIDTH), time_axis=0, lengths="lengths", features=FEATURES)
HIDDEN = State("h", "next", "float32", (UNITS,))


def classifier(path, seed=0, features=FEATURES):
    """A bidirectional GRU's last states: any padding that it read would change the answer."""
    weights = gru_weights(np.random.default_rng(seed), 2)
    text = f"""(float[n, t, {WIDTH}] x, int32[k] lengths) => (float[n, {2 * UNITS}] y) {{ {COUNTS}
        time_major = Transpose<perm=[1, 0, 2]>(x)
        ys, hn = GRU<hidden_size={UNITS}, linear_before_reset=1, direction="bidirectional">(
            time_major, W, R, B, counts)
        both = Transpose<perm=[1, 0, 2]>(hn)
        y = Flatten(both) }}"""
    outputs = (Tensor("y", "float32", (2 * UNITS,)),)
    signature = Signature(
        (replace(SEQUENCE, features=features),), outputs, "padded", routes=("gru: GRU, a native operator",)
    )
    return Export(
        save(path, text, signature, **weights),
        lambda x: np.concatenate([gru_steps(weights, x)[-1], gru_steps(weights, x[::-1], direction=1)[-1]]),
    )


def tagger(path, seed=1):
    """A streaming GRU with an output at every step."""
    weights = gru_weights(np.random.default_rng(seed))
    text = f"""(float[n, t, {WIDTH}] x, int32[k] lengths, float[n, {UNITS}] h)
        => (float[n, t, {UNITS}] all, float[n, {UNITS}] next) {{ {gru_nodes("x")} }}"""
    outputs = (Tensor("all", "float32", (None, UNITS), time_axis=0),)
    signature = Signature((SEQUENCE,), outputs, "padded", states=(HIDDEN,))
    return Export(save(path, text, signature, **weights), lambda x, h=None: gru_steps(weights, x, h))


def forecaster(path):
    """A streaming GRU with a learned initial state, whose last step predicts the next input."""
    rng = np.random.default_rng(2)
    weights = gru_weights(rng)
    head, learned = rng.normal(size=(UNITS, WIDTH)).astype("float32"), np.float32(rng.normal(size=UNITS))
    text = f"""(float[n, t, {WIDTH}] x, int32[k] lengths, float[n, {UNITS}] carried, float[n] begun)
        => (float[n, {WIDTH}] y, float[n, {UNITS}] next, float[n] begun_next) {{
        flag = Cast<to=9>(begun)
        column = Unsqueeze(flag, one)
        h = Where(column, carried, learned)
        {gru_nodes("x")}
        y = MatMul(next, head)
        begun_next = Max(begun, unit) }}"""
    states = (
        State("carried", "next", "float32", (UNITS,)),
        State("begun", "begun_next", "float32", (), True),
    )
    signature = Signature((SEQUENCE,), (Tensor("y", "float32", (WIDTH,)),), "padded", states=states)
    return Export(
        save(path, text, signature, head=head, learned=learned, unit=np.float32(1), **weights),
        lambda x, h=learned: gru_steps(weights, x, h)[-1] @ head,
    )


def language(path, softmax=False):
    """A streaming language model whose tokens are declared float32, as Keras does by default."""
    rng = np.random.default_rng(3)
    weights = gru_weights(rng)
    table = rng.normal(size=(VOCABULARY, WIDTH)).astype("float32")
    head = rng.normal(size=(UNITS, VOCABULARY)).astype("float32")
    text = f"""(float[n, t] x, int32[k] lengths, float[n, {UNITS}] h)
        => (float[n, t, {VOCABULARY}] y, float[n, {UNITS}] next) {{
        tokens = Cast<to=7>(x)
        embedded = Gather(table, tokens)
        {gru_nodes("embedded")}
        logits = MatMul(all, head)
        y = {"Softmax" if softmax else "Identity"}(logits) }}"""
    inputs = (Tensor("x", "float32", (None,), time_axis=0, lengths="lengths", vocabulary=VOCABULARY),)
    outputs = (Tensor("y", "float32", (None, VOCABULARY), time_axis=0),)
    signature = Signature(inputs, outputs, "padded", states=(HIDDEN,))
    return Export(
        save(path, text, signature, table=table, head=head, **weights),
        lambda x, h=None: gru_steps(weights, table[np.asarray(x, int)], h) @ head,
    )


def conditioned(path, form="dict"):
    """A GRU whose initial state is a second input, with two outputs."""
    weights = gru_weights(np.random.default_rng(4))
    text = f"""(float[n, t, {WIDTH}] x, int32[k] lengths, float[n, {UNITS}] h)
        => (float[n, t, {UNITS}] all, float[n, {UNITS}] next) {{ {gru_nodes("x")} }}"""
    outputs = (Tensor("all", "float32", (None, UNITS), time_axis=0), Tensor("next", "float32", (UNITS,)))
    signature = Signature((SEQUENCE, Tensor("h", "float32", (UNITS,))), outputs, "padded", output_form=form)

    def reference(x, h):
        steps = gru_steps(weights, x, h)
        return {"all": steps, "next": steps[-1]}

    return Export(save(path, text, signature, **weights), reference)


def time_axes(path):
    """Running sums of three inputs, of which the first two share a time axis."""
    text = """(double[n, t] a, int32[n, t] b, float16[n, u] c) => (double[n, t] ab, float16[n, u] cc) {
        wide = Cast<to=11>(b)
        both = Add(a, wide)
        ab = CumSum(both, time)
        cc = Add(c, c) }"""
    inputs = (
        Tensor("a", "float64", (None,), time_axis=0),
        Tensor("b", "int32", (None,), time_axis=0),
        Tensor("c", "float16", (None,), time_axis=1),
    )
    outputs = (Tensor("ab", "float64", (None,), time_axis=0), Tensor("cc", "float16", (None,), time_axis=1))
    signature = Signature(inputs, outputs, "padded", output_form="list")
    return Export(save(path, text, signature, time=np.int64(1)), lambda a, b, c: [np.cumsum(a + b), 2 * c])


def video(path):
    """A streaming sum of frames of any size, and a 2 x 2 filter of it that fails on smaller frames."""
    text = """(float[n, t, a, b] x, float[n, c, d] sum) => (float[n, t, a, b] y, float[n, 1, e, f] edges,
        float[n, a, b] next) {
        running = CumSum(x, time)
        before = Unsqueeze(sum, one)
        y = Add(running, before)
        chunk = ReduceSum<keepdims=0>(x, one)
        next = Add(chunk, sum)
        image = Unsqueeze(next, one)
        edges = Conv(image, kernel) }"""
    inputs = (Tensor("x", "float32", (None, None, None), time_axis=0),)
    outputs = (Tensor("y", "float32", (None,) * 3, time_axis=0), Tensor("edges", "float32", (1, None, None)))
    states = (State("sum", "next", "float32", (None, None)),)
    signature = Signature(inputs, outputs, "padded", states=states, output_form="list")
    kernel = np.float32([[[[1, 0], [0, -1]]]])

    def reference(x):
        total = x.sum(0)
        return [x.cumsum(0), (total[:-1, :-1] - total[1:, 1:])[None]]

    return Export(save(path, text, signature, time=np.int64(1), kernel=kernel), reference)


def mean(path, batching="equal"):
    """The mean over time, which padding would change; for "single", over the batch too."""
    axes = [1, 2] if batching == "equal" else [0, 1, 2]
    text = f"""(float[n, t, {WIDTH}] x) => (float[n] y) {{
        average = ReduceMean<keepdims=0>(x, axes)
        rows = Shape<end=1>(x)
        y = Expand(average, rows) }}"""
    inputs = (Tensor("x", "float32", (None, WIDTH), time_axis=0),)
    signature = Signature(inputs, (Tensor("y", "float32", ()),), batching, reason="it averages over time")
    return Export(save(path, text, signature, axes=np.int64(axes)), np.mean)


def fixed(path, shape=(24, WIDTH), features=FEATURES):
    """A weighted sum of a record of fixed shape, to which the order of steps and features matters."""
    weights = np.random.default_rng(5).normal(size=shape).astype("float32")
    text = f"""(float[n, {", ".join(map(str, shape))}] x) => (float[n, 1] y) {{
        flat = Flatten(x)
        y = MatMul(flat, weights) }}"""
    inputs = (Tensor("x", "float32", shape, features=features),)
    signature = Signature(inputs, (Tensor("y", "float32", (1,)),), "equal")
    return Export(
        save(path, text, signature, weights=weights.reshape(-1, 1)),
        lambda x: np.array([(np.reshape(x, shape) * weights).sum()]),
    )


def sequences(lengths, seed=0, shape=(WIDTH,)):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=(length, *shape)).astype("float32") for length in lengths]


def assert_close(actual, expected):
    """Compare arrays, or lists or dicts of them, shapes included."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = [actual[key] for key in expected], list(expected.values())
    if isinstance(expected, list):
        for ours, theirs in zip(actual, expected, strict=True):
            assert_close(ours, theirs)
    else:
        assert np.shape(actual) == np.shape(expected)
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-5)
