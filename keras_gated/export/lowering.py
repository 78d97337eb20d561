"""How layers are traced for an exported file."""

import functools
from collections.abc import Callable, Sequence
from copy import replace
from typing import Any

import keras
import tensorflow as tf

from keras_gated.analysis.annotations import Annotation, TimeAxis
from keras_gated.analysis.carry import Carry
from keras_gated.analysis.padded import RECURRENT, PaddedCall, describe
from keras_gated.analysis.result import Lowering
from keras_gated.analysis.rules import mel_spectrogram
from keras_gated.analysis.stand_ins import original
from keras_gated.analysis.steps import without_padding
from keras_gated.cells.noise import RATES
from keras_gated.common.onnx_ops import is_for_onnx
from keras_gated.common.tensors import dimensions
from keras_gated.compat import private
from keras_gated.compat.op_creation import Interceptor, intercepting
from keras_gated.export import fourier, litert_loop, nans, substitutes, text
from keras_gated.export.inference import for_inference
from keras_gated.export.noise import RandomDraws
from keras_gated.export.onnx import operators, planar
from keras_gated.export.onnx.steps import StepStore, marked
from keras_gated.export.settings import TraceSettings
from keras_gated.layers.bidirectional import halves, is_ours, merge
from keras_gated.layers.crf import CRF
from keras_gated.layers.rnn import RNN, Start
from keras_gated.loop import plain
from keras_gated.loop.interface import Result, Run
from keras_gated.loop.tensorflow.translations import UnsupportedError

# onnxruntime's RNN operator takes its activation one value at a time, so a Loop overtakes it
# at about this many state values a step.
RNN_OPERATOR_VALUES = 512


class ExportedCall(PaddedCall):
    """A `PaddedCall` for inference, on the graph's flat inputs.

    Attributes:
        steps: Those of the loops, which an ONNX file stores.
    """

    def __init__(self, model: keras.Model, carry: Carry | None, settings: TraceSettings) -> None:
        super().__init__(model, carry, for_inference)
        self.settings, self.onnx, self.steps = settings, settings.target == "ONNX", StepStore()
        self.counts_tokens = settings.counts_tokens
        self._text = text.TextInputs(keras.tree.flatten(settings.structure), settings.ids)
        if settings.is_converted:
            self.changes += (self._text.changes,)

    def __call__(self, inputs: Any, time_axes: Sequence[TimeAxis | None], training: bool) -> Any:
        noise = RandomDraws(is_fixed=self.settings.is_noise_fixed)
        interceptors: list[Interceptor] = [noise.create]
        if self.settings.ids:
            interceptors.append(text.passing_ids)
        if self.settings.is_converted:
            interceptors += [fourier.as_products, *substitutes.for_target(self.settings.target)]
        with intercepting(*interceptors):
            outputs = super().__call__(inputs, time_axes, training)
        self.is_random = noise.is_drawn
        if self.carry is not None and not self.carry.carried:  # a model with no memory streams too
            flag = self.carry.open("started", tf.zeros(dimensions(inputs[0])[:1]), is_flag=True)
            flag.value = tf.maximum(flag.value, 1.0)
        return outputs

    def arrange(self, inputs: Any) -> Any:
        with self.tracker.paused():
            flat = self._text.model_inputs(inputs)
        for (source, ids), feed in zip(self._text.feeds, inputs, strict=True):
            if ids and not ids.is_split and (time_axis := self.time_axis_of(feed)):  # a string for each step
                self.tracker[flat[source]] = Annotation.of_sequence(time_axis, flat[source].shape.rank)
        return keras.tree.pack_sequence_as(self.settings.structure, flat)

    def run_other(self, layer: keras.Layer, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if isinstance(layer, CRF):
            layer.loop = self._loop
            self._note(layer.name, "Loop", "Viterbi decoding")
        if type(layer) is keras.layers.MelSpectrogram:
            return mel_spectrogram(layer, call, *args, *kwargs.values())
        return super().run_other(layer, call, *args, **kwargs)

    def finish(self, layer: keras.Layer, result: Any) -> Any:
        """In a stream, note each result that no chunk changes, such as an encoder's."""
        if self.carry is None or not self.onnx:
            return result
        return keras.tree.map_structure(functools.partial(self._as_context, layer), result)

    def _as_context(self, layer: keras.Layer, y: Any) -> Any:
        annotation = self.tracker[y]
        if not tf.is_symbolic_tensor(y) or not y.shape.rank or y.shape[0] or not y.dtype.is_floating:
            return y
        is_by_row = isinstance(layer, RECURRENT) or not (
            annotation.unsafe or (annotation.axes and not annotation.time_axis)
        )
        if not is_by_row or self.is_streamed(y):
            return y
        self.context[name := f"keras_gated_context_{len(self.context)}"] = y
        if not is_for_onnx():
            return y
        with self.tracker.paused():
            copy = marked(y, name)
        self.tracker[copy] = annotation
        private.set_keras_mask(copy, private.get_keras_mask(y))
        return copy

    def run_recurrent(
        self,
        layer: Any,
        call: Callable[..., Any],
        sequences: tf.Tensor,
        initial_state: Any,
        mask: tf.Tensor | None,
        lengths: tf.Tensor | None,
        training: bool,
        carry: Carry | None,
    ) -> Any:
        if id(original(layer)) in self.settings.twins:
            if initial_state is not None and original(layer).stateful:
                raise ValueError(
                    f"The stateful stock {describe(layer)} goes back to its `initial_state` at every call, "
                    "so has no state to carry. Export `kg.convert(model)`, whose layers start there only "
                    "after a reset."
                )
            layer = self.settings.twins[id(original(layer))]
        if not is_ours(layer):
            self._note(layer.name, "Loop", "it is a subclass with its own code")
            return super().run_recurrent(
                layer, call, sequences, initial_state, mask, lengths, training, carry
            )

        parts = [part for part, _ in halves(layer)]
        x, pair = parts[0].inward(sequences, 2), len(parts) > 1
        starts = [part.start(x, given) for part, given in halves(layer, initial_state)]
        if mask is not None or (parts[0].zero_output_for_mask and not layer.return_sequences):
            mask, lengths = without_padding(mask, lengths, x), None
        forward_only = not pair and not layer.go_backwards and carry is None
        if forward_only and layer.return_sequences and not layer.return_state and operators.obstacle(layer):
            lengths = None  # padding comes last, so it reaches only outputs that are trimmed
        if carry is not None:
            starts = [carry.resume(layer, starts[0], mask, lengths)]

        rates = [getattr(part, name, 0) for part in private.all_layers(layer) for name in RATES]
        if training and any(keras.tree.flatten(rates)):
            self._note(layer.name, "Loop", "it is called with training=True, so its dropout stays")
            valid, loop = without_padding(mask, lengths, x), functools.partial(self._loop, is_noisy=True)
            results = [
                p.run(x, s, valid, training=True, in_order=pair, loop=loop)
                for p, s in zip(parts, starts, strict=True)
            ]
        else:
            found = self._run(layer.name, parts, x, starts, mask, lengths)
            results = [p.finish(s, r, mask, pair) for p, s, r in zip(parts, starts, found, strict=True)]
        return merge(layer, results) if pair else results[0]

    def _note(self, layer: str, operator: str, reason: str) -> None:
        self.lowerings[Lowering(layer, operator, reason)] = None

    def _stored_loop(self, name: str, run: Run) -> tuple[Result, str]:
        """`_loop`, whose step an ONNX file stores. Also say if the compiled kernel cannot take that step."""
        if not self.onnx:
            return self._loop(run), ""
        try:
            return self.steps.run(
                name, run, self._loop, is_replayed=not planar.applies(run.recurrence.cell)
            ), ""
        except UnsupportedError as error:
            return self._loop(run), f"; no compiled kernel, as {error}"

    def _loop(self, run: Run, is_noisy: bool = False) -> Result:
        """The `Loop` for a layer that no operator runs."""
        recurrence, cell = run.recurrence, run.recurrence.cell

        def step(*args: Any, **kwargs: Any) -> Any:
            # A loop's body is a graph of its own, which the interceptors of `__call__` do not reach.
            with intercepting(*substitutes.for_target(self.settings.target)):
                return recurrence.step(*args, **kwargs)

        run = replace(run, recurrence=replace(recurrence, step=step), unroll=False)
        if self.onnx and not is_noisy and planar.applies(cell):
            return planar.loop(run)
        if self.settings.unroll and run.recurrence.inputs[0].shape[1] is not None:
            return litert_loop.unrolled(run)
        if self.settings.target == "LiteRT":
            return plain.loop(run, hoist=True, repeat=litert_loop.repeat)
        return plain.loop(run, hoist=self.onnx)

    def _run(
        self, name: str, parts: Sequence[RNN], x: tf.Tensor, starts: Sequence[Start], mask: Any, lengths: Any
    ) -> list[Result]:
        """Choose a lowering and run it. See `operators.loops`."""
        each = list(zip(parts, starts, strict=True))
        may_hold_nan = self.onnx and nans.may_hold_nan(
            x, *(state for start in starts for state in start.state)
        )

        def loop(reason: str = "") -> list[Result]:
            valid = without_padding(mask, lengths, x)
            runs = [
                (part.name, part.bind(x, start.state, valid, from_zero=start.is_zero)) for part, start in each
            ]
            results, remarks = zip(*(self._stored_loop(*pair) for pair in runs), strict=True)
            if reason:
                is_unrolled = self.settings.unroll and x.shape[1] is not None
                self._note(name, "unrolled" if is_unrolled else "Loop", reason + max(remarks))
            return list(results)

        def operator() -> list[Result]:
            runs = [part.bind(x, start.state, mask, from_zero=start.is_zero) for part, start in each]
            keeps_memory = len(parts[0].cell.states) > 1 and (parts[0].return_state or self.carry is not None)
            found = operators.loops(
                runs, lengths, is_strict=self.settings.has_lengths if mask is None else keeps_memory
            )
            if not may_hold_nan:
                return found
            valid = without_padding(mask, lengths, x)
            return [nans.kept_by_recurrence(*pair, valid) for pair in zip(found, runs, strict=True)]

        if len(parts) > 1 and not operators.can_pair(*parts):
            return [self._run(f"{name}/{p.name}", [p], x, [s], mask, lengths)[0] for p, s in each]
        obstacle = (
            operators.obstacle(parts[0]) if self.onnx else f"{self.settings.target} runs its own operations"
        )
        if not (obstacle or self.settings.rnn_operator) and operators.OPERATORS[type(parts[0].cell)] == "RNN":
            obstacle = "onnxruntime's RNN operator failed the check, as it does for very small states"
        if obstacle:
            return loop(obstacle)
        kind = operators.OPERATORS[type(parts[0].cell)]
        reason = "native" if mask is None else "native, with the valid steps moved to the front"
        rows = RNN_OPERATOR_VALUES // parts[0].cell.units
        if kind != "RNN":
            self._note(name, kind, reason)
            return operator()
        self._note(name, kind, f"{reason}; above {rows} rows a Loop, which measures faster")
        return tf.cond(tf.convert_to_tensor(dimensions(x)[0]) <= rows, operator, loop)
