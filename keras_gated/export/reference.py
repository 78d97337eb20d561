"""What Keras gives on the batches that an export is checked on."""

import contextlib
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_gated.analysis import probes
from keras_gated.analysis.probes import MismatchError, check_same
from keras_gated.export import graph_facts, nans, samples
from keras_gated.export.inference import call_in_keras
from keras_gated.export.plan import Plan
from keras_gated.export.runner import Batch, FeedEncoder
from keras_gated.layers import crf
from serving.errors import RecordError

TIE = 1e-4  # of the largest emission: paths that score so nearly the same are equally right


class Trial(NamedTuple):
    batch: Batch
    expected: Batch


class Reference:
    """The model as Keras runs it, with a fixed pattern for its random numbers.

    Attributes:
        traced: The flat outputs, as tensors of its graph.
        usual: Trials at several batch sizes, lengths and frame sizes.
        varied: The one of those whose few rows differ.
        long, extreme: Those of some unusual batches that Keras can run.
        scales: The largest magnitude of each output in the usual trials.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan, self.tolerance = plan, probes.tolerance(plan.model)
        self._function = tf.function(self._in_keras, autograph=False).get_concrete_function(*plan.inputs)
        _refuse_hidden_assignments(self._function.graph)
        self.traced, _ = self._function.graph.structured_outputs
        self._may_hold_nan = nans.may_hold_nan(*self.traced)
        self.is_from_example = bool(probes.example_arrays(plan.options.example, plan.inputs))
        self.usual = [Trial(batch, self.expected(batch)) for batch in samples.batches(plan, self.expected)]
        self.varied = self.usual[1]
        columns = zip(*(trial.expected for trial in self.usual), strict=True)
        self.scales = [max(map(probes.scale_of, outputs)) for outputs in columns]
        reach = graph_facts.longest_reach(self._function.graph)
        self.long = self._runnable(samples.longer(plan, self.varied.batch, reach))
        self.extreme = (
            [] if self.is_from_example else self._runnable(samples.extremes(plan, self.varied.batch))
        )

    def expected(self, batch: Batch) -> Batch:
        """Keras's outputs. They are infinite, and so not compared, where no value is right."""
        if not self.plan.analysis.texts:
            return self._on_batch(batch)
        # Keras would pad the shorter texts, and the file treats each as if it were alone.
        rows = [self._on_batch([x[row : row + 1] for x in batch]) for row in range(len(batch[0]))]
        return list(map(_joined, zip(*rows, strict=True)))

    def _on_batch(self, batch: Batch) -> Batch:
        """Where rounding decides a CRF's path, no value is right."""
        outputs, ties = self._function(*map(tf.constant, batch))
        results = [y.numpy() for y in outputs]
        for index, is_tied in ties.items():
            results[index] = np.array(results[index])
            results[index][is_tied.numpy()] = np.inf
        return results

    def compare(self, actual: Batch, expected: Batch, what: str) -> float:
        """Return the largest difference, or raise MismatchError with a message that starts with `what`."""
        return check_same(actual, expected, self.tolerance, what, self.scales)

    def compare_unusual(self, actual: Batch, trial: Trial, what: str) -> None:
        """Large values and long sequences magnify rounding, in Keras too, and may give NaN."""
        for index, (got, want) in enumerate(zip(actual, trial.expected, strict=True)):
            if want.dtype.kind == "f" and got.shape == want.shape:
                is_lost = np.isnan(want) & np.isfinite(got)
                if is_lost.any() and self.plan.settings.target != "LiteRT":
                    raise MismatchError(f"{what}: output {index} has a number where Keras gives NaN.")
                is_open = ~np.isfinite(want) | (np.isnan(got) & self._may_hold_nan)
                got, want = (np.where(is_open, 0, y) for y in (got, want))
            error = check_same(got, want, math.inf, what, [self.scales[index]])
            if error > self.tolerance and error > 4 * self._sensitivity(trial, index):
                raise MismatchError(f"{what}: output {index} differs by {error:.2g} of its scale.")

    def rows_are_independent(self) -> bool:
        """Whether Keras gives each row of a batch the result that it gets alone."""
        batch = list(self.varied.batch)
        for index, (tensor, x) in enumerate(zip(self.plan.signature.inputs, batch, strict=True)):
            if any(feed.time_axis is not None for feed in tensor.ids) and not tensor.is_category:
                batch[index] = x[[0] * len(x)]  # Keras would pad the shorter texts
            elif "float" in tensor.dtype and not tensor.vocabulary and (x == x[:1]).all():
                factors = np.linspace(1, 0.5, len(x), dtype=tensor.dtype)  # for an example of one row
                batch[index] = x * factors.reshape(-1, *[1] * len(tensor.shape))
        try:
            together = self.expected(batch)
            for row in range(len(batch[0])):
                rows = slice(row, row + 1)
                among_others = [y[rows] if y.ndim else y for y in together]
                self.compare(among_others, self.expected([x[rows] for x in batch]), "")
        except MismatchError, tf.errors.OpError:
            return False
        return True

    def runs_on_shortest(self) -> bool:
        """Whether Keras gives a result for as few steps as the analysis expects it to."""
        batch = samples.shortest(self.plan, self.varied.batch)
        try:
            return batch is None or all(y.size for y in self.expected(batch))
        except tf.errors.OpError:
            return False

    def _in_keras(self, *inputs: tf.Tensor) -> tuple[list[tf.Tensor], dict[int, tf.Tensor]]:
        outputs = keras.tree.flatten(call_in_keras(self.plan.model, self.plan.settings.structure, inputs))
        chains = {index: chain for index, y in enumerate(outputs) if (chain := crf.chain_of(y))}
        return outputs, {index: chain.is_tied(TIE) for index, chain in chains.items()}

    def _runnable(self, batches: Iterable[Batch]) -> list[Trial]:
        trials, encoder = [], FeedEncoder(self.plan.signature)
        for batch in batches:
            with contextlib.suppress(tf.errors.OpError, RecordError):
                encoder.batch(batch)
                trials.append(Trial(batch, self.expected(batch)))
        return trials

    def _sensitivity(self, trial: Trial, index: int) -> float:
        """How far one of Keras's outputs moves when its inputs change in their last digits."""
        random, want = np.random.default_rng(0), trial.expected[index]
        if want.dtype.kind == "O":
            return 0.0

        def nudged(x: np.ndarray) -> np.ndarray:
            if x.dtype.kind != "f":
                return x
            change = np.maximum(np.abs(x), 1) * random.normal(0, 1e-6, x.shape)
            return x + np.where(x == 0, 0, change).astype(x.dtype)

        scale = max(probes.scale_of(want), self.scales[index], float(np.finfo(np.float32).tiny))
        moved = (self.expected(list(map(nudged, trial.batch)))[index] for _ in range(4))
        return max(probes.scale_of(y - want.astype(np.float64)) for y in moved) / scale


def _joined(rows: Sequence[np.ndarray]) -> np.ndarray:
    """Batches of one row as one batch, with infinity after the shorter rows."""
    if len({row.shape for row in rows}) == 1:
        return np.concatenate(rows)
    joined = np.full((len(rows), *np.max([row.shape[1:] for row in rows], 0)), np.inf)
    for index, (row,) in enumerate(rows):
        joined[index][tuple(map(slice, row.shape))] = row
    return joined


def _refuse_hidden_assignments(graph: tf.Graph) -> None:
    """`RandomDraws` does not reach into a model's own functions, and the check must not change the model."""
    nodes = (node for function in graph.as_graph_def().library.function for node in function.node_def)
    if any(node.op.startswith("Assign") for node in nodes):
        raise ValueError(
            "The model draws random numbers or changes a variable inside a `tf.function`, a loop or a "
            "condition of its own. For an export, draw them before that, and pass them in."
        )
