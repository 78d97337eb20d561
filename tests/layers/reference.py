"""The cells in NumPy, written from the papers and sharing nothing with the package."""

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def norm(x, gain):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain


def product(x, kernel):
    """A dense product, or a 2-D convolution that keeps the size."""
    if kernel.ndim == 2:
        return x @ kernel
    (height, width), (rows, columns) = kernel.shape[:2], x.shape[1:3]
    padded = np.pad(x, [(0, 0), (height // 2,) * 2, (width // 2,) * 2, (0, 0)])
    return sum(padded[:, i : i + rows, j : j + columns] @ kernel[i, j] for i, j in np.ndindex(height, width))


def rnn(w, x, h):
    return [np.tanh(x @ w["kernel"] + h @ w["recurrent_kernel"] + w["bias"])]


def gru(w, x, h):
    units, recurrent = h.shape[-1], w["recurrent_kernel"]
    reset_after = w["bias"].ndim == 2
    bias, recurrent_bias = w["bias"] if reset_after else (w["bias"], 0 * w["bias"])

    def part(values, kernel, gain, bias, columns):
        result = product(values, kernel[..., columns])
        return (norm(result, w[gain][columns]) if gain in w else result) + bias[columns]

    gates, candidate = slice(2 * units), slice(2 * units, None)
    both = part(x, w["kernel"], "input_gain", bias, gates) + part(
        h, recurrent, "recurrent_gain", recurrent_bias, gates
    )
    z, r = np.split(sigmoid(both), 2, -1)
    past = part(h if reset_after else r * h, recurrent, "recurrent_gain", recurrent_bias, candidate)
    n = np.tanh(part(x, w["kernel"], "input_gain", bias, candidate) + (r * past if reset_after else past))
    return [z * h + (1 - z) * n]


def lstm(w, x, h, c):
    from_x, from_h = product(x, w["kernel"]), product(h, w["recurrent_kernel"])
    if "input_gain" in w:
        from_x, from_h = norm(from_x, w["input_gain"]), norm(from_h, w["recurrent_gain"])
    i, f, g, o = np.split(from_x + from_h + w["bias"], 4, -1)
    peep_i, peep_f, peep_o = w.get("peephole", (0, 0, 0))
    c = sigmoid(f + peep_f * c) * c + sigmoid(i + peep_i * c) * np.tanh(g)
    shown = norm(c, w["cell_gain"]) + w["cell_offset"] if "cell_gain" in w else c
    h = sigmoid(o + peep_o * c) * np.tanh(shown)
    return [h @ w["projection_kernel"] if "projection_kernel" in w else h, c]


def run(step, x, state, zoneout=0.0):
    """Every output, then the last states."""
    outputs = []
    for t in range(x.shape[1]):
        new = step(x[:, t], *state)
        state = [zoneout * old + (1 - zoneout) * value for old, value in zip(state, new, strict=True)]
        outputs.append(state[0])
    return [np.stack(outputs, 1), *state]


def lstm_gradients(kernel, recurrent, bias, x, h, c, d_outputs):
    """Backpropagation through time, by hand: the gradients of x, h, c and the three weights."""
    history = []
    for t in range(x.shape[1]):
        i, f, g, o = np.split(x[:, t] @ kernel + h @ recurrent + bias, 4, -1)
        i, f, g, o = sigmoid(i), sigmoid(f), np.tanh(g), sigmoid(o)
        history.append((h, c, i, f, g, o))
        c = f * c + i * g
        h = o * np.tanh(c)
    d_x, d_h, d_c, d_kernel, d_recurrent, d_bias = map(np.zeros_like, (x, h, c, kernel, recurrent, bias))
    for t, (h, c, i, f, g, o) in reversed(list(enumerate(history))):
        shown = np.tanh(f * c + i * g)
        d_h = d_h + d_outputs[:, t]
        d_c = d_c + d_h * o * (1 - shown**2)
        parts = [
            d_c * g * i * (1 - i),
            d_c * c * f * (1 - f),
            d_c * i * (1 - g**2),
            d_h * shown * o * (1 - o),
        ]
        d_gates = np.concatenate(parts, -1)
        d_kernel += x[:, t].T @ d_gates
        d_recurrent += h.T @ d_gates
        d_bias += d_gates.sum(0)
        d_x[:, t], d_h, d_c = d_gates @ kernel.T, d_gates @ recurrent.T, d_c * f
    return [d_x, d_h, d_c, d_kernel, d_recurrent, d_bias]
