"""The first stage of an export: all that is decided about the graph, from the model and the options."""

import functools
from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from keras_gated.analysis import probes
from keras_gated.analysis.analyser import Analyser, with_free_length
from keras_gated.analysis.padded import RECURRENT, describe
from keras_gated.analysis.result import Analysis
from keras_gated.compat import private
from keras_gated.export import declared_lengths, text
from keras_gated.export.declared_lengths import DeclaredLengths
from keras_gated.export.description import UniqueNames, describe_graph
from keras_gated.export.lowering import ExportedCall
from keras_gated.export.options import Options, with_names
from keras_gated.export.settings import Target, TraceSettings
from keras_gated.export.twins import make_twins
from keras_gated.layers import feature_names
from serving.signature import Signature


@dataclass(frozen=True)
class Plan:
    """A sequence model, analysed for export.

    Attributes:
        inputs: The model's inputs, flat and named, with the batch axis and the lengths in `lengths.free`
            free.
        feeds: Those of the graph, which has ids in place of text unless it is a SavedModel.
        analysis: Of the model on `feeds`.
        signature: What `serving` would be told, were the converter and the check to take nothing back.
    """

    model: keras.Model
    options: Options
    settings: TraceSettings
    lengths: DeclaredLengths
    inputs: list[tf.TensorSpec]
    feeds: list[tf.TensorSpec]
    analysis: Analysis
    signature: Signature

    @property
    def states(self) -> list[tf.TensorSpec]:
        """The further inputs of a streaming export: its states, and last its `flush` if it has one."""
        specs = [tf.TensorSpec([None, *s.shape], s.dtype, s.name) for s in self.signature.states]
        if self.signature.flush:
            specs.append(tf.TensorSpec([None], tf.int32, self.signature.flush))
        return specs


def make_plan(model: keras.Model, options: Options, target: Target, *, rnn_operator: bool = True) -> Plan:
    is_streaming = _is_streaming(model, options.streaming)
    structure = probes.input_specs(model, options.example)
    twins = make_twins(model, structure)
    settings = TraceSettings(target, structure, twins, rnn_operator=rnn_operator, has_lengths=options.lengths)
    if target == "SavedModel" and not is_streaming:
        settings = replace(settings, counts_tokens=True)
    planner = _Planner(model, options, settings, is_streaming=is_streaming)
    none_whole = [False] * len(keras.tree.flatten(structure))
    plan = planner.plan(none_whole)
    if cause := _obstacle_to_counting(plan.analysis):
        plan = _Planner(model, options, replace(settings, counts_tokens=False), is_streaming=False).plan(
            none_whole
        )
        plan = replace(plan, signature=plan.signature.narrowed("equal", cause))
    whole = [tensor.is_whole for tensor in plan.signature.inputs]
    is_declared = [is_whole and steps for is_whole, steps in zip(whole, plan.lengths.declared, strict=True)]
    if any(is_declared) and not options.any_length:
        plan = planner.plan(whole)  # streaming frees only the lengths of the inputs that come in chunks
    return replace(plan, signature=with_names(plan.signature, options, feature_names.recall(model)))


class _Planner:
    def __init__(
        self, model: keras.Model, options: Options, settings: TraceSettings, *, is_streaming: bool
    ) -> None:
        self._model, self._options, self._settings = model, options, settings
        self._is_streaming, self._analyser = is_streaming, _analyser(model, settings)

    def plan(self, whole: Sequence[bool]) -> Plan:
        """`whole` has the inputs that are already known not to be streamed."""
        names, structure = UniqueNames(), self._settings.structure
        declared = _named_inputs(structure, names)
        lengths, unroll = self._lengths(declared, whole)
        pairs = zip(declared, lengths.free, strict=True)
        inputs = [with_free_length(spec) if is_free else spec for spec, is_free in pairs]
        ids = self._find_ids(structure := keras.tree.pack_sequence_as(structure, inputs))
        settings = replace(self._settings, structure=structure, ids=ids, unroll=unroll)
        texts = text.TextInputs(inputs, ids)
        feeds, timed, groups = texts.graph_inputs(lengths.free, names.one)
        analyser = _analyser(self._model, settings) if ids or unroll else self._analyser
        analysis = analyser.analyse(feeds, timed, "streamed" if self._is_streaming else "none", groups)
        if self._is_streaming:
            _require_streaming(analysis, feeds)
        signature = describe_graph(self._model, analysis, feeds, names)
        signature = replace(signature, inputs=texts.signature_inputs(signature.inputs))
        return Plan(self._model, self._options, settings, lengths, inputs, feeds, analysis, signature)

    def _lengths(self, specs: list[tf.TensorSpec], whole: Sequence[bool]) -> tuple[DeclaredLengths, bool]:
        """Also say whether a LiteRT file is unrolled, as TFLite Micro needs."""
        options, layers = self._options, private.all_layers(self._model)
        may_unroll = self._settings.target == "LiteRT" and not options.any_length
        asks_to_unroll = any(isinstance(layer, keras.layers.RNN) and layer.unroll for layer in layers)
        is_unrolled = may_unroll and asks_to_unroll and not self._is_streaming
        # A subclassed model knows only the length of its first call.
        has_example = options.example is not None and options.layout is None
        is_declared = bool(private.declared_inputs(self._model)) or has_example
        freeing: declared_lengths.Freeing = "never" if is_unrolled else "if masked"
        if self._is_streaming or options.any_length or not (is_declared or is_unrolled):
            freeing = "if possible"
        lengths = declared_lengths.find(
            self._analyser,
            self._settings.structure,
            specs,
            ["if masked" if is_whole else freeing for is_whole in whole],
        )
        if options.any_length and not any(lengths.free):
            raise ValueError(
                "With any_length=True the model must run on other lengths than it declares, and it does "
                "not. A layer such as `Flatten` or `Reshape` ties it to one. Leave the option out."
            )
        is_stepwise = may_unroll and self._is_streaming and set(lengths.declared) - {0} == {1}
        return lengths, is_unrolled or is_stepwise

    def _find_ids(self, specs: Any) -> tuple[text.Ids, ...]:
        target = self._settings.target
        if target == "LiteRT" and any(spec.dtype == tf.string for spec in keras.tree.flatten(specs)):
            raise ValueError(
                "LiteRT's built-in operators cannot clean, split or look up text. Export the part of the "
                "model that takes token ids, or use `export_onnx`."
            )
        return tuple(text.find_ids(self._model, specs)) if target == "ONNX" else ()


def _obstacle_to_counting(analysis: Analysis) -> str:
    """Why a SavedModel cannot keep out the padding that `TextVectorization` gives the shorter texts."""
    if not analysis.texts:
        return ""
    if any(output.steps and output.spec.dtype == tf.string for output in analysis.outputs):
        return "an output has a string for each token, and the shorter texts are padded"
    return analysis.unsafe


def _analyser(model: keras.Model, settings: TraceSettings) -> Analyser:
    """One that takes the graph's inputs, in a flat list."""
    return Analyser(model, functools.partial(ExportedCall, settings=settings))


def _named_inputs(structure: Any, names: UniqueNames) -> list[tf.TensorSpec]:
    paths, specs = zip(*keras.tree.flatten_with_path(structure), strict=True)
    if isinstance(structure, dict):
        wanted = [str(path[-1]) for path in paths]
    else:
        wanted = [spec.name or "" for spec in specs]
    named = zip(specs, names.each(wanted, "input"), strict=True)
    return [tf.TensorSpec(spec.shape, spec.dtype, name) for spec, name in named]


def _require_streaming(analysis: Analysis, feeds: Sequence[tf.TensorSpec]) -> None:
    if cause := analysis.unchunkable:
        raise ValueError(f"The model cannot stream, because {cause}. Export it with streaming=False.")
    if not any(analysis.timed):
        message = "The model cannot stream, because none of its inputs has a time axis."
        if any(spec.dtype == tf.string for spec in feeds):
            message += " A SavedModel takes each text whole; `export_onnx` streams its words."
        raise ValueError(message)


def stateful_layers(model: keras.Model) -> list[keras.Layer]:
    return [layer for layer in private.all_layers(model) if isinstance(layer, RECURRENT) and layer.stateful]


def _is_streaming(model: keras.Model, streaming: bool | None) -> bool:
    """Resolve the `streaming` argument. A stateful model must not lose its state in silence."""
    stateful = stateful_layers(model)
    if stateful and streaming is False:
        raise ValueError(
            f"With streaming=False, the stateful {describe(stateful[0])} would forget its state after each "
            "call. Leave `streaming` out: `Predictor.predict` still starts each sequence afresh."
        )
    return bool(stateful or streaming)
