"""Tries whether padding changes anything that training uses, on a few of the user's own records."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_gated.analysis import probes, steps
from keras_gated.analysis.annotations import TimeAxis
from keras_gated.analysis.padded import PaddedCall, describe
from keras_gated.analysis.stand_ins import original, routed, stateless
from keras_gated.cells.noise import RATES
from keras_gated.compat import private
from keras_gated.layers import crf

# The padding beyond the longest row. It is prime, so that it moves any stride's edges.
EXTRA_STEPS = 7
_NOISES = ("rate", "stddev", *RATES)

Example = Sequence[np.ndarray]


class _Found(NamedTuple):
    """One of a layer's values: its "output", "added loss", "batch statistics" or "gradient"."""

    kind: str
    layer: keras.Layer
    value: Any


def padding_fault(model: keras.Model, specs: Any, ragged: Sequence[bool], records: Sequence[Example]) -> str:
    """Which layer padding changes, and how. Empty if none. The model is left as it was."""
    if not records:
        return ""
    run = _Trial(model, specs, ragged)
    try:
        alone = [run([record]) for record in records]
        # What is random with no dropout, as a sampling layer is, cannot be compared.
        run.skipped = {index for index, _ in run.differences(alone[0], run(records[:1], is_afresh=False))}
        found = [
            fault
            for record, expected in zip(records, alone, strict=True)
            for fault in run.differences(expected, run([record], EXTRA_STEPS))
        ]
        # Batch normalization, for one, makes a row depend on the others whether or not they are padded.
        pairs = zip(records[0], records[-1], ragged, strict=True)
        as_long = [
            other[::-1][np.arange(len(x)) % len(other)] if is_ragged else _as_many_tokens(x, other)
            for x, other, is_ragged in pairs
        ]
        if not found and not any(run.differences(alone[0], run([records[0], as_long]), row=0)):
            together = run(records, EXTRA_STEPS)
            found = [
                fault
                for row, expected in enumerate(alone)
                for fault in run.differences(expected, together, row)
            ]
    except tf.errors.InvalidArgumentError as error:
        return f"the model failed on some lengths ({error.message.strip().splitlines()[-2:][0].strip()})"
    finally:
        run.restore()
    first = min(found, key=lambda fault: fault[0], default=None)
    return "" if first is None else f"padding changes the {first[1].kind} of {describe(first[1].layer)}"


def _as_many_tokens(x: np.ndarray, other: np.ndarray) -> np.ndarray:
    """A text's words backwards, which is another text as long. Else the other record's value."""
    if x.dtype != object or x.size != 1:
        return other
    return np.full(x.shape, b" ".join(tf.compat.as_bytes(x.item()).split()[::-1]), object)


class _Trial:
    """A training pass without dropout, which returns its values with the likeliest culprit first."""

    def __init__(self, model: keras.Model, specs: Any, ragged: Sequence[bool]) -> None:
        self._model, self._specs, self._ragged = model, specs, ragged
        self._before = [(v, v.numpy()) for v in model.non_trainable_variables]
        self._found: list[_Found] = []
        self.skipped: set[int] = set()
        lengths = [tf.TensorSpec([None], tf.int32)] * sum(ragged)
        strategy = model.distribute_strategy

        def on_a_replica(*given: Any) -> Any:
            return [strategy.experimental_local_results(y)[0] for y in strategy.run(self._trace, given)]

        self._function = tf.function(on_a_replica, autograph=False).get_concrete_function(
            keras.tree.flatten(specs), lengths, tf.TensorSpec((), tf.int32)
        )

    def __call__(
        self, records: Sequence[Example], extra: int = 0, is_afresh: bool = True
    ) -> list[np.ndarray]:
        """The padding holds a row's own steps over again, as zeros could hide a leak."""
        inputs, lengths = [], []
        for arrays, is_ragged in zip(zip(*records, strict=True), self._ragged, strict=True):
            if is_ragged:
                lengths.append(tf.constant(list(map(len, arrays))))
                arrays = tuple(x[np.arange(max(map(len, arrays)) + extra) % len(x)] for x in arrays)
            inputs.append(tf.constant(np.stack(arrays)))
        self.restore(with_seeds=is_afresh)
        return [y.numpy() for y in self._function(inputs, lengths, tf.constant(extra))]

    def restore(self, with_seeds: bool = True) -> None:
        for variable, value in self._before:
            if (with_seeds or variable.name != "seed_generator_state") and not np.array_equal(
                variable.numpy(), value
            ):
                variable.assign(value)

    def differences(self, alone: Any, padded: Any, row: int | None = None) -> Iterator[tuple[int, _Found]]:
        """The values that differ. With `row`, only layers' outputs are compared, in that row."""
        gradients = [
            probes.scale_of(a)
            for a, found in zip(alone, self._found, strict=True)
            if found.kind == "gradient"
        ]
        for index, (want, got, found) in enumerate(zip(alone, padded, self._found, strict=True)):
            if index in self.skipped or (
                row is not None and (found.kind != "output" or want.shape[:1] != (1,) or len(got) <= row)
            ):
                continue
            got = (got if row is None else got[row:])[tuple(map(slice, want.shape))]
            # A gradient that should be 0, as before a normalization, is rounding error of the others' size.
            floor = 0.1 * max(gradients) if found.kind == "gradient" else 0
            scale = max(probes.scale_of(want), floor, 1e-3)
            tolerance = 5 * probes.tolerance(self._model) * scale
            if got.shape != want.shape or not (np.abs(got - want) <= tolerance)[np.isfinite(want)].all():
                yield index, found

    def _trace(
        self, inputs: Sequence[tf.Tensor], lengths: Sequence[tf.Tensor], extra: tf.Tensor
    ) -> list[tf.Tensor]:
        model, counts = self._model, iter(lengths)
        time_axes = [TimeAxis(next(counts)) if is_ragged else None for is_ragged in self._ragged]
        call = PaddedCall(
            model, None, stateless, routed(_without_noise), routed(functools.partial(_padded_text, extra))
        )
        with tf.GradientTape() as tape:
            outputs = call(keras.tree.pack_sequence_as(self._specs, inputs), time_axes, training=True)
            added = private.added_losses(model)
            ends = [
                steps.fill_padding(tf.sin(tf.cast(_differentiable(y), tf.float32) + 1), call.tracker[y])
                for y in keras.tree.flatten(outputs)
                if y.dtype.is_floating
            ]
            total = sum(tf.reduce_sum(tf.cast(y, tf.float32)) for y in [*ends, *(loss for _, loss in added)])
        found = [
            _Found("output", layer, y)
            for layer, result in call.results
            for y in keras.tree.flatten(result)
            if tf.is_tensor(y) and y.dtype.is_floating and not call.tracker[y].unsafe
        ]
        found += [_Found("added loss", layer, tf.reduce_sum(loss)) for layer, loss in added]
        owners = {
            id(w): owner
            for layer, _ in reversed(call.results)
            for owner in [original(layer)]
            for w in owner.weights
        }
        kept = [
            w
            for w in model.non_trainable_weights
            if "float" in w.dtype and id(w) in owners and owners[id(w)].trainable
        ]
        found += [_Found("batch statistics", owners[id(w)], private.read(w)) for w in kept]
        # A wrong gradient spoils those of all the layers before it.
        weights = (
            [w for w in reversed(model.trainable_weights) if id(w) in owners] if tf.is_tensor(total) else []
        )
        pairs = zip(weights, tape.gradient(total, weights) if weights else [], strict=True)
        found += [_Found("gradient", owners[id(w)], g) for w, g in pairs if g is not None]
        self._found = [entry._replace(value=None) for entry in found]
        return [tf.cast(tf.convert_to_tensor(entry.value), tf.float32) for entry in found]


def _differentiable(output: tf.Tensor) -> tf.Tensor:
    """A CRF's path has no gradient, so the scores that it comes from stand for it."""
    return chain.emissions if (chain := crf.chain_of(output)) else output


def _padded_text(extra: tf.Tensor, layer: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    y = call(*args, **kwargs)
    is_free = type(layer) is keras.layers.TextVectorization and y.shape[1:].as_list() == [None]
    return tf.pad(y, [[0, 0], [0, extra]]) if is_free and isinstance(y, tf.Tensor) else y


def _without_noise(layer: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    parts = private.all_layers(layer) if isinstance(layer, keras.layers.RNN) else [layer]
    rates = [getattr(part, name, None) for part in parts for name in _NOISES]
    is_noisy = any(isinstance(rate, float) and rate for rate in keras.tree.flatten(rates))
    is_library = type(layer).__module__.startswith(("keras.", "keras_gated."))
    return call(
        *args, **kwargs | ({"training": False} if is_noisy and is_library and kwargs.get("training") else {})
    )
