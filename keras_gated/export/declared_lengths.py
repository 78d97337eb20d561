"""Whether an export frees the lengths that a model declares, or keeps them."""

import contextlib
from collections.abc import Callable, Sequence
from copy import replace
from dataclasses import dataclass
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf

from keras_gated.analysis import probes
from keras_gated.analysis.analyser import CANNOT_RUN, Analyser, with_free_length
from keras_gated.analysis.result import Analysis, StepSource
from keras_gated.compat import private
from keras_gated.export.inference import call_in_keras
from serving.signature import Signature, Tensor

Freeing = Literal["never", "if masked", "if possible"]

_MASK_TRIAL_ROWS = 16  # padding may show in few rows, as under a maximum over time


@dataclass(frozen=True)
class DeclaredLengths:
    """What is decided about axis 1 of each flat input.

    Attributes:
        free: Whether it is time, and the export takes any length.
        declared: The length that the model declares for a time axis, or 0.
        kept: For a time axis whose length is kept, the first input that is read along with it.
        outputs: For each output whose steps come from such an axis, their source.
    """

    free: tuple[bool, ...]
    declared: tuple[int, ...]
    kept: tuple[int | None, ...]
    outputs: tuple[StepSource | None, ...] = ()

    def described(self, signature: Signature, *, is_stateful: bool) -> Signature:
        """A signature that also tells of the declared lengths. A stateful model's is no sliding window."""
        first = 1 + max((t.time_axis for t in signature.feeds if t.time_axis is not None), default=-1)
        has_chunks = bool(signature.states) and any(t.time_axis is not None for t in signature.feeds)

        def with_time_axis(tensor: Tensor, number: int | None) -> Tensor:
            if number is None or tensor.time_axis is not None:
                return tensor
            ids = tuple(replace(feed, time_axis=first + number, is_whole=has_chunks) for feed in tensor.ids)
            return replace(tensor, time_axis=first + number, ids=ids, is_whole=has_chunks)

        inputs = list(map(with_time_axis, signature.inputs, self.kept, strict=True))
        if not is_stateful:
            inputs = [replace(t, window=steps) for t, steps in zip(inputs, self.declared, strict=True)]
        outputs = list(signature.outputs)
        for index, source in enumerate(self.outputs):
            if source and outputs[index].time_axis is None:
                outputs[index] = replace(
                    outputs[index], time_axis=first + source.input, resizes=source.resizes
                )
        return replace(signature, inputs=tuple(inputs), outputs=tuple(outputs))


def find(
    analyser: Analyser, structure: Any, specs: list[tf.TensorSpec], freeing: Sequence[Freeing]
) -> DeclaredLengths:
    """`specs` are the flat inputs, and `structure` shows how the model takes them."""
    timed = analyser.time_axes(specs)
    free = [is_time and spec.shape[1] is None for spec, is_time in zip(specs, timed, strict=True)]
    declared = tuple(
        (spec.shape[1] or 0) if is_time else 0 for spec, is_time in zip(specs, timed, strict=True)
    )
    groups = [index if steps else None for index, steps in enumerate(declared)]
    outputs: list[StepSource | None] = []
    if not any(declared):
        return DeclaredLengths(tuple(free), declared, tuple(groups))

    freed = [with_free_length(spec) if steps else spec for spec, steps in zip(specs, declared, strict=True)]
    with contextlib.suppress(*CANNOT_RUN):  # as `Flatten` cannot on a free length
        analysis = analyser.analyse(freed, timed)
        # A source is renamed after the first input that declares its length.
        sources = [
            use.steps.input if use.steps and n else None
            for use, n in zip(analysis.inputs, declared, strict=True)
        ]
        groups = [None if source is None else sources.index(source) for source in sources]
        outputs = [
            steps._replace(input=sources.index(steps.input)) if steps and steps.input in sources else None
            for steps in (output.steps for output in analysis.outputs)
        ]
        trial = _Trial(analyser.model, structure, specs, freed, analysis)
        for group in {group for group in groups if group is not None}:
            members = [number == group for number in groups]
            if freeing[group] == "if possible":
                is_freed = trial.takes_other_lengths(members)
            else:
                with_steps = [source is not None and source.input == group for source in outputs]
                is_freed = freeing[group] == "if masked" and trial.is_masked(members, with_steps)
            if is_freed:
                free = [was_free or is_member for was_free, is_member in zip(free, members, strict=True)]
    kept = tuple(None if is_free else group for is_free, group in zip(free, groups, strict=True))
    kept_outputs = tuple(source if source and source.input in kept else None for source in outputs)
    return DeclaredLengths(tuple(free), declared, kept, kept_outputs)


class _Trial:
    """Runs a model in Keras on other lengths than it declares. `members` are inputs that are equally long."""

    def __init__(
        self,
        model: keras.Model,
        structure: Any,
        specs: Sequence[tf.TensorSpec],
        freed: Sequence[tf.TensorSpec],
        analysis: Analysis,
    ) -> None:
        self._model, self._specs, self._uses = model, specs, analysis.inputs
        self._function = tf.function(lambda *x: call_in_keras(model, structure, x), freed, autograph=False)

    def takes_other_lengths(self, members: Sequence[bool]) -> bool:
        """Pooling may hide a small change of length from a later reshape, so the change is large."""
        try:
            outputs = self._run(self._batch(members, lambda steps: 2 * steps + 3))
        except CANNOT_RUN:
            return False
        return all(y.shape[:1] in ((), (2,)) for y in outputs)

    def is_masked(self, members: Sequence[bool], with_steps: Sequence[bool]) -> bool:
        """Whether shorter records get what they get when they are padded, in front or behind.

        `with_steps` has the outputs that have the members' steps.
        """
        layers = private.all_layers(self._model)
        fills = {layer.mask_value for layer in layers if isinstance(layer, keras.layers.Masking)}
        if any(getattr(layer, "mask_zero", False) for layer in layers):
            fills.add(0)
        steps = self._specs[members.index(True)].shape[1]

        def is_equal(fill: float, length: int) -> bool:
            short = self._batch(members, lambda _: length, _MASK_TRIAL_ROWS)
            try:
                expected = self._run(short)
            except CANNOT_RUN:
                return length == 1  # as a convolution cannot
            for before in (0, steps - length):
                pairs = zip(short, members, strict=True)
                padded = self._run(
                    [_padded(x, fill, before, steps) if is_member else x for x, is_member in pairs]
                )
                kept = slice(before, before + length)
                actual = [
                    y[:, kept] if has_steps else y for y, has_steps in zip(padded, with_steps, strict=True)
                ]
                try:
                    probes.check_same(actual, expected, probes.tolerance(self._model), "")
                except CANNOT_RUN:
                    return False
            return True

        return any(is_equal(fill, (steps + 1) // 2) and is_equal(fill, 1) for fill in fills)

    def _batch(
        self, members: Sequence[bool], length: Callable[[int], int], rows: int = 2
    ) -> list[np.ndarray]:
        random, batch = np.random.default_rng(0), []
        for spec, is_member, use in zip(self._specs, members, self._uses, strict=True):
            shape = [rows, *(size or 16 for size in spec.shape[1:])]
            if is_member:
                shape[1] = length(shape[1])
            batch.append(probes.make_input(random, self._model, spec, shape, use.vocabulary, masked=0))
        return batch

    def _run(self, batch: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [y.numpy() for y in keras.tree.flatten(self._function(*batch))]


def _padded(x: np.ndarray, fill: float, before: int, steps: int) -> np.ndarray:
    padded = np.full((len(x), steps, *x.shape[2:]), probes.padding_value(x, fill), x.dtype)
    padded[:, before : before + x.shape[1]] = x
    return padded
