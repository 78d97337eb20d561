"""Analyses a model by tracing it with dummy inputs, and freezes what the trace shows."""

import bisect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal

import keras
import tensorflow as tf

from keras_gated.analysis.annotations import TimeAxis
from keras_gated.analysis.carry import Carry
from keras_gated.analysis.delays import longest_delay
from keras_gated.analysis.padded import PaddedCall
from keras_gated.analysis.result import Analysis, CarriedState, InputUse, StepSource, Value
from keras_gated.analysis.stand_ins import on_plain_loop
from keras_gated.common import nests
from serving.signature import resized

Chunks = Literal["none", "truncated", "streamed"]
"""How sequences are cut. Unlike truncated backpropagation, a stream may have look-ahead."""

NewCall = Callable[[keras.Model, Carry | None], PaddedCall]


# What a model raises on a shape that it does not take.
CANNOT_RUN = (ValueError, TypeError, tf.errors.OpError)


def with_free_length(spec: tf.TensorSpec) -> tf.TensorSpec:
    return tf.TensorSpec([None, None, *spec.shape[2:]], spec.dtype, spec.name)


class Analyser:
    """Traces one model, once for each form of input. `specs` are always nested as the model takes them."""

    def __init__(self, model: keras.Model, new_call: NewCall = PaddedCall, *, training: bool = False) -> None:
        self.model, self._new_call, self._training = model, new_call, training
        self._known: dict[str, Analysis] = {}

    def time_axes(self, specs: Any, ragged: Sequence[bool] | None = None) -> tuple[bool, ...]:
        """For each flat input, whether its axis 1 is time.

        It is if a recurrent layer steps along it, or if its length varies. Data show that, in `ragged`.
        Without data, a free axis is taken to vary unless it belongs to an initial state, and so is the
        second of three or more axes in a model that has no recurrent layer.
        """
        flat = keras.tree.flatten(specs)
        survey = self.analyse(specs, [spec.shape.rank > 1 for spec in flat])
        stepped = [use.is_stepped for use in survey.inputs]
        if ragged is not None:
            return tuple(map(operator.or_, stepped, ragged, strict=True))
        possible = [use.steps is not None and not use.is_initial_state for use in survey.inputs]
        for index, spec in enumerate(flat):
            if survey.unsafe and possible[index] and spec.shape[1] and not stepped[index]:
                stepped[index] = self._is_stepped_if_free(specs, index)
        return tuple(
            is_stepped
            or (is_possible and (spec.shape[1] is None or (spec.shape.rank > 2 and not any(stepped))))
            for spec, is_stepped, is_possible in zip(flat, stepped, possible, strict=True)
        )

    def _is_stepped_if_free(self, specs: Any, index: int) -> bool:
        """A declared length is a constant in the graph, whose axis a reshape may hide from the tracker."""
        flat = keras.tree.flatten(specs)
        flat[index] = with_free_length(flat[index])
        timed = [position == index for position in range(len(flat))]
        try:
            return self.analyse(keras.tree.pack_sequence_as(specs, flat), timed).inputs[index].is_stepped
        except CANNOT_RUN:
            return False

    def analyse(
        self, specs: Any, timed: Sequence[bool], chunks: Chunks = "none", groups: Sequence[int] = ()
    ) -> Analysis:
        """Follow axis 1 of the flat inputs that are `timed`.

        Inputs with the same number in `groups` are known to be equally long. In a stream, those that only
        feed an encoder are taken whole.
        """
        groups = tuple(groups or range(len(timed)))
        key = repr((specs, tuple(timed), chunks, groups))
        if key not in self._known:
            found = self._trace(specs, timed, [False] * len(timed), chunks, groups)
            if chunks == "streamed" and any(whole := [use.should_be_whole for use in found.inputs]):
                found = self._trace(specs, timed, whole, chunks, groups)
            self._known[key] = found
        return self._known[key]

    def _trace(
        self, specs: Any, timed: Sequence[bool], whole: Sequence[bool], chunks: Chunks, groups: Sequence[int]
    ) -> Analysis:
        found = []

        def trace(*inputs: tf.Tensor) -> None:
            by_group = {
                group: TimeAxis(None, is_whole) for group, is_whole in zip(groups, whole, strict=True)
            }
            time_axes = [
                by_group[group] if is_time else None for group, is_time in zip(groups, timed, strict=True)
            ]
            flush = tf.constant(0) if chunks == "streamed" else None
            call = self._new_call(self.model, None if chunks == "none" else Carry(flush=flush))
            call.changes += (on_plain_loop,)  # which is quicker to trace, and compiles nothing
            outputs = call(keras.tree.pack_sequence_as(specs, inputs), time_axes, self._training)
            found.append(_frozen(call, inputs, time_axes, outputs))

        tf.function(trace, autograph=False).get_concrete_function(*keras.tree.flatten(specs))
        return found[-1]


def _frozen(
    call: PaddedCall, inputs: Sequence[tf.Tensor], time_axes: Sequence[TimeAxis | None], outputs: Any
) -> Analysis:
    roots = [time_axis and time_axis.root for time_axis in (*time_axes, *call.texts)]
    has_look_ahead = bool(call.carry and call.carry.is_delayed)
    unchunkable = call.looks_ahead or (call.unsafe if has_look_ahead else "")
    streamed = _streamed_inputs(call, set(filter(None, roots)), outputs) if unchunkable else set()

    def source(time_axis: TimeAxis) -> StepSource:
        return StepSource(roots.index(time_axis.source), time_axis.resizes)

    def use(time_axis: TimeAxis | None, vocabulary: int | None = None) -> InputUse:
        if time_axis is None:
            return InputUse(vocabulary=vocabulary)
        chains = [short.resizes for short in call.tracker.shortened if short.source is time_axis.root]
        return InputUse(
            source(time_axis),
            is_stepped=any(other.source is time_axis.root for other in call.recurrent),
            is_initial_state=any(other.source is time_axis.root for other in call.initial),
            is_whole=time_axis.is_whole,
            should_be_whole=bool(streamed) and time_axis.root not in streamed,
            min_steps=bisect.bisect(range(2**31), 0, 1, key=lambda n: all(resized(n, c) > 0 for c in chains)),
            stride=max((math.prod(resize.divisor for resize in chain) for chain in chains), default=1),
            vocabulary=vocabulary,
        )

    def value(y: tf.Tensor) -> Value:
        annotation = call.tracker[y]
        if time_axis := annotation.time_axis:
            delay = longest_delay(time_axis) if time_axis.is_delayed else None
            return Value(nests.specs(y), source(time_axis), may_have_steps=False, delay=delay)
        is_free = y.shape.rank is not None and y.shape[1:2].as_list() == [None]
        is_lost = bool(annotation.unsafe or annotation.axes) and not annotation.is_summary
        return Value(nests.specs(y), None, is_free and is_lost, None)

    carried = call.carry.carried if call.carry else []
    return Analysis(
        inputs=tuple(
            use(time_axis, call.vocabularies.get(x.ref()))
            for x, time_axis in zip(inputs, time_axes, strict=True)
        ),
        texts=tuple(map(use, call.texts)),
        outputs=tuple(map(value, nests.flatten(keras.tree.flatten(outputs)))),
        output_specs=nests.specs(outputs),
        unsafe=call.unsafe,
        unchunkable=unchunkable,
        states=tuple(CarriedState(part.name, nests.specs(part.value), part.is_flag) for part in carried),
        has_look_ahead=has_look_ahead,
        context=tuple((name, value(y)) for name, y in call.context.items()),
        lowerings=tuple(call.lowerings),
        is_random=call.is_random,
    )


def _streamed_inputs(call: PaddedCall, roots: set[TimeAxis], outputs: Any) -> set[TimeAxis]:
    """For a model that cannot stream all its inputs, the time axes of those that it should.

    They are those whose steps the outputs have. If no output has steps, they are all but those that are only
    attended to or pooled, or else that of the last recurrent layer.
    """
    annotations = [call.tracker[y] for y in keras.tree.flatten(outputs)]
    if streamed := {
        time_axis.source
        for annotation in annotations
        for axis, time_axis in annotation.time_axes()
        if axis == 1
    }:
        return streamed
    stepped = [time_axis.source for time_axis in call.recurrent]
    context = {time_axis.source for time_axis in call.tracker.combined} - set(stepped)
    return roots - context if context else set(stepped[-1:])
