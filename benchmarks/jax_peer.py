"""Stock Keras on JAX, as a peer of the training benchmarks. It has its own environment. See `steps.Peer`."""

import os

os.environ["KERAS_BACKEND"] = "jax"

import jax
import keras
import numpy as np

from benchmarks.measure import clocked, serve_requests


def prepare(kind: str, path: str, to_input: bool):
    """Return the loss and the norm of the kernels' gradient, and a sampler of the compiled step."""
    with np.load(path) as case:
        x, *weights = map(jax.numpy.asarray, case.values())
    layer = getattr(keras.layers, kind)(len(weights[1]), return_sequences=True)
    layer.build(x.shape)
    others = [variable.value for variable in layer.non_trainable_variables]

    def loss(weights, x):
        return (layer.stateless_call(weights, others, x, training=True)[0] ** 2).mean()

    step = jax.jit(jax.value_and_grad(loss, (0, 1) if to_input else (0,)))
    value, (gradients, *_) = step(weights, x)
    norm = np.linalg.norm([np.linalg.norm(gradient) for gradient in gradients[:2]])
    return [float(value), float(norm)], [clocked(lambda: jax.block_until_ready(step(weights, x)))]


if __name__ == "__main__":
    serve_requests(prepare)
