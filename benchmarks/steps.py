"""What the training-step benchmarks share: a step, the check of equal answers, and the PyTorch peer."""

import json
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from benchmarks.measure import ROOT, clocked, interleave, peer_python


def training_step(layer: keras.Layer, x: tf.Tensor, xla: bool = False) -> Callable[[], list[tf.Tensor]]:
    """A forward pass and all weight gradients. Returns the loss and the kernels' gradient norm first."""

    @tf.function(jit_compile=xla)
    def step(x: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(layer(x, training=True)))
        return [loss, *tape.gradient(loss, layer.trainable_weights)]

    return lambda: step(x)


def summary(layer: keras.Layer, results: list[tf.Tensor]) -> list[float]:
    """The loss and the norm of the kernels' gradients, which do not depend on how weights are laid out."""
    kernels = [g for w, g in zip(layer.trainable_weights, results[1:], strict=True) if "kernel" in w.name]
    return [float(results[0]), float(tf.linalg.global_norm(kernels))]


def race(
    ours: keras.Layer, stock: keras.Layer, x: tf.Tensor, torch: "Torch | None" = None, rounds: int = 5
) -> dict[str, float]:
    """Check that all give the same answer, then time them. "stock" is the better with and without XLA."""
    steps = {
        "ours": training_step(ours, x),
        "graph": training_step(stock, x),
    }
    if x.shape.rank == 3:  # XLA makes a stock convolutional loop 9 to 29 times slower
        steps["xla"] = training_step(stock, x, xla=True)
    answers = [summary(ours if name == "ours" else stock, step()) for name, step in steps.items()]
    for answer in answers[1:] + ([torch.answer] if torch else []):
        np.testing.assert_allclose(answers[0], answer, rtol=2e-3)
    samplers = {name: clocked(step) for name, step in steps.items()}
    times = interleave(samplers | ({"torch": torch.sample} if torch else {}), rounds)
    return times | {"stock": min(times["graph"], times.get("xla", np.inf))}


class Torch:
    """A PyTorch process that holds one module at a time."""

    def __init__(self) -> None:
        command = [peer_python("torch"), "-m", "benchmarks.torch_peer"]
        self._process = subprocess.Popen(
            command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def __enter__(self) -> "Torch":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()

    def _ask(self, request: Mapping[str, object]) -> float:
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return float(self._process.stdout.readline())

    def prepare(
        self, kind: str, shape: tuple[int, ...], units: int
    ) -> tuple[tf.Tensor, dict[str, np.ndarray]]:
        """Return the batch and the state of a new module."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "case.npz")
            self._ask({"kind": kind, "shape": shape, "units": units, "path": str(path)})
            with np.load(path) as case:
                self.answer = [case["loss"], case["norm"]]
                return tf.constant(case["x"]), {k.removeprefix("state."): case[k] for k in case if "." in k}

    def sample(self) -> float:
        return self._ask({})
