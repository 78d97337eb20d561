"""Checks an exported file against Keras, at several batch sizes, lengths and frame sizes."""

from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_gated import probes
from keras_gated.export.traced import Traced
from keras_gated.probes import MismatchError, check_same
from serving.signature import resized

Feed = dict[str, np.ndarray]
Runner = Callable[[Feed], Feed]

# Rows, steps, and the size of any other free axis.
PROBES = ((1, 9, 16), (3, 14, 24), (34, 6, 16))


class Checker:
    """Compares a runner of the exported function with Keras.

    Attributes:
        worst: The largest difference so far, relative to the output's scale.
    """

    def __init__(self, traced: Traced, run: Runner, example: Any) -> None:
        self.traced, self.signature, self._run = traced, traced.signature, run
        self._keras = tf.function(traced.keras_call, input_signature=traced.specs, autograph=False)
        self.tolerance = probes.tolerance(traced.model)
        self.worst = 0.0
        self._random = np.random.default_rng(0)
        given = [] if example is None else keras.tree.flatten(example)
        self._example = [] if any(hasattr(x, "name") for x in given) else [np.asarray(x) for x in given]
        self.batches = list(self._batches())
        results = [self.expected(batch) for batch in self.batches]
        self._scales = [max(map(probes.scale_of, outputs)) for outputs in zip(*results, strict=True)]

    def _batches(self) -> Iterator[list[np.ndarray]]:
        model, specs = self.traced.model, self.traced.specs
        for rows, steps, size in PROBES:
            if any(spec.shape.rank > 3 for spec in specs):  # frames are large
                rows, steps = min(rows, 4), steps // 2 + 1
            for scale in (1, 4, 16):  # strides and pooling may need more steps or pixels
                batch = []
                for index, (spec, tensor) in enumerate(zip(specs, self.signature.inputs, strict=True)):
                    shape = [rows, *(n or size * scale for n in tensor.shape)]
                    if tensor.clock is not None:
                        shape[1] = steps * scale + self.traced.min_steps[index] - 1
                    if self._example:
                        picks = (
                            np.arange(n) % have
                            for n, have in zip(shape, self._example[index].shape, strict=True)
                        )
                        batch.append(self._example[index][np.ix_(*picks)].astype(tensor.dtype))
                    else:
                        batch.append(probes.make_input(self._random, model, spec, shape, tensor.vocabulary))
                try:
                    if all(y.size for y in self.expected(batch)):
                        break
                except tf.errors.OpError as error:
                    if scale == 16:
                        cause = error.message.strip().splitlines()[-2:][0].strip()
                        raise ValueError(
                            f"Keras cannot run the check's inputs. Pass `example=`. {cause}"
                        ) from None
            yield batch

    def expected(self, batch: list[np.ndarray]) -> list[np.ndarray]:
        """Keras's outputs."""
        return [y.numpy() for y in keras.tree.flatten(self._keras(*batch))]

    def actual(self, batch: list[np.ndarray], extra: Feed | None = None) -> tuple[list[np.ndarray], Feed]:
        """The file's outputs, and the states to feed next."""
        signature = self.signature
        feed = {
            s.name: np.zeros([len(batch[0]), *(n or 1 for n in s.shape)], s.dtype) for s in signature.states
        }
        feed |= {signature.flush: np.ones(len(batch[0]), np.int32)} if signature.flush else {}
        results = self._run(
            feed | {t.name: x for t, x in zip(signature.inputs, batch, strict=True)} | (extra or {})
        )
        return [results[t.name] for t in signature.outputs], {
            s.name: results[s.output] for s in signature.states
        }

    def _same(self, actual: Any, expected: Any, what: str) -> None:
        self.worst = max(self.worst, check_same(actual, expected, self.tolerance, what, self._scales))

    def check(self) -> None:
        """Compare whole batches, and for a streaming export, the same batches in chunks."""
        for batch in self.batches:
            what = f"The export differs from Keras on inputs of shape {[x.shape for x in batch]}"
            self._same(self.actual(batch)[0], self.expected(batch), what)
        if self.signature.states:
            self._check_chunks(self.batches[1])

    def _check_chunks(self, batch: list[np.ndarray]) -> None:
        chunks = []
        states: Feed = {}
        for steps in (slice(0, 1), slice(1, 4), slice(4, None)):
            pairs = zip(batch, self.signature.inputs, strict=True)
            if self.signature.flush and steps.stop:
                states[self.signature.flush] = np.zeros(len(batch[0]), np.int32)
            chunk = [x if t.clock is None or t.is_whole else x[:, steps] for x, t in pairs]
            outputs, states = self.actual(chunk, states)
            chunks.append(outputs)
        streamed = {t.clock for t in self.signature.inputs if not t.is_whole} - {None}
        joined = [
            parts[-1] if tensor.clock not in streamed else np.concatenate(parts, 1)
            for tensor, *parts in zip(self.signature.outputs, *chunks, strict=True)
        ]
        cause = self.signature.reason.replace("padding", "chunking") or "its state is not all carried"
        self._same(joined, self.expected(batch), f"The model cannot stream, because {cause}")

    def rows_are_independent(self) -> bool:
        """Whether Keras gives each row of a batch the result that it gets alone."""
        batch = self.batches[1]
        together = self.expected(batch)
        try:
            for row in range(len(batch[0])):
                rows = slice(row, row + 1)
                own = [y[rows] if y.ndim else y for y in together]
                check_same(own, self.expected([x[rows] for x in batch]), self.tolerance, "", self._scales)
        except MismatchError:
            return False
        return True

    def check_padding(self) -> None:
        """Compare the rows of a padded batch with Keras's results on each alone."""
        inputs, outputs = self.signature.inputs, self.signature.outputs
        batch = self.batches[1]
        rows = len(batch[0])
        lengths = {
            t.clock: np.roll(np.linspace(least, x.shape[1], rows).astype(np.int32), t.clock)
            for x, t, least in zip(batch, inputs, self.traced.min_steps, strict=True)
            if t.clock is not None
        }

        def alone(arrays: Any, tensors: Any, row: int) -> list[np.ndarray]:
            pairs = zip(arrays, tensors, strict=True)
            return [
                a[[row]] if t.clock is None else a[[row], : resized(lengths[t.clock][row], t.resizes)]
                for a, t in pairs
            ]

        together, _ = self.actual(
            batch, {t.lengths: lengths[t.clock] for t in inputs if t.lengths and t.clock is not None}
        )
        for row in range(rows):
            expected = self.expected(alone(batch, inputs, row))
            self._same(
                alone(together, outputs, row), expected, "A padded row differs from the same row alone"
            )
