"""Writes a model's analysis as the `Signature` that tells `serving` how to call its export."""

import re
from collections.abc import Sequence
from copy import replace
from typing import Literal

import keras
import tensorflow as tf

from keras_gated.analysis.result import Analysis, InputUse, Value
from keras_gated.compat import private
from serving.signature import TEXT, Signature, State, Tensor


class UniqueNames:
    """Hands out names that no other input or output of a graph has."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def one(self, name: str) -> str:
        return self.each([name], "")[0]

    def each(self, names: Sequence[str], default: str) -> list[str]:
        """Missing names, and Keras's automatic ones, become `default`."""
        unique = []
        for index, name in enumerate(names):
            if not name or re.fullmatch(r"keras_tensor(_\d+)?", name):
                name = default if len(names) == 1 else f"{default}_{index}"
            while name in self._taken:
                name = f"{name}_{index}"
            self._taken.add(name)
            unique.append(name)
        return unique


def describe_graph(
    model: keras.Model, analysis: Analysis, feeds: Sequence[tf.TensorSpec], names: UniqueNames
) -> Signature:
    """A signature whose inputs are the graph's, `feeds`."""
    is_streaming = bool(analysis.states)
    # The time axes are numbered in the order of the inputs that have them.
    axes = list(dict.fromkeys(use.steps.input for use in analysis.inputs if use.steps))

    def given(spec: tf.TensorSpec, use: InputUse) -> Tensor:
        tensor = replace(_tensor(spec.name, spec), vocabulary=use.vocabulary)
        if use.steps is None:
            return tensor
        lengths = None if analysis.unsafe else names.one(f"{spec.name}_lengths")
        tensor = replace(
            tensor, time_axis=axes.index(use.steps.input), lengths=lengths, is_whole=use.is_whole
        )
        least = use.min_steps if use.min_steps > 1 else 0
        if is_streaming and not use.is_whole:
            return replace(tensor, min_total=least)
        return replace(tensor, min_steps=least)

    def computed(name: str, value: Value) -> Tensor:
        tensor = _tensor(name, value.spec)
        if value.steps and value.steps.input not in axes:  # they are the tokens of a SavedModel's text
            return tensor
        if value.steps is None:
            # The check of the export tries this guess.
            return replace(tensor, time_axis=0) if is_streaming and value.may_have_steps else tensor
        tensor = replace(tensor, time_axis=axes.index(value.steps.input), resizes=value.steps.resizes)
        if value.delay is None:
            return tensor
        return replace(tensor, counts=names.one(f"{name}_counts"), delay=value.delay)

    form, output_names = _output_names(model, analysis)
    output_names = names.each(output_names, "output")
    inputs = tuple(map(given, feeds, analysis.inputs, strict=True))
    flush = names.one("flush") if analysis.has_look_ahead else None
    states = []
    for name, spec, is_flag in analysis.states:
        name, output = names.each([name, f"next_{name}"], "")
        states.append(State(name, output, spec.dtype.name, tuple(spec.shape[1:]), started=is_flag))
    return Signature(
        inputs=inputs,
        outputs=tuple(map(computed, output_names, analysis.outputs, strict=True)),
        batching="equal" if analysis.unsafe else "padded",
        reason=analysis.unsafe,
        states=tuple(states),
        output_form=form,
        routes=tuple(map(str, analysis.lowerings)),
        flush=flush,
        is_random=analysis.is_random,
        heads=_attention_heads(model),
        is_reversed=_reverses_steps(model),
        context=tuple(computed(name, value) for name, value in analysis.context),
    )


def _tensor(name: str, spec: tf.TensorSpec) -> Tensor:
    if spec.shape.rank is None:
        raise ValueError(f"The rank of output '{name}' is not known. Give it a shape with `tf.ensure_shape`.")
    return Tensor(name, TEXT if spec.dtype == tf.string else spec.dtype.name, tuple(spec.shape[1:]))


def _output_names(
    model: keras.Model, analysis: Analysis
) -> tuple[Literal["array", "list", "dict"], list[str]]:
    """How the outputs are nested, and the name of each that has one."""
    specs, count = analysis.output_specs, len(analysis.outputs)
    if isinstance(specs, dict):
        return "dict", ["_".join(map(str, path)) for path, _ in keras.tree.flatten_with_path(specs)]
    if not keras.tree.is_nested(specs):
        return "array", [""]
    names = list(getattr(model, "output_names", None) or [])
    return "list", names if len(names) == count else [""] * count


def _attention_heads(model: keras.Model) -> int:
    """Additive attention holds a vector for each pair of steps, so its width counts as its heads."""
    heads = [0]
    for layer in private.all_layers(model):
        if isinstance(layer, keras.layers.MultiHeadAttention):
            heads.append(layer.num_heads)
        elif isinstance(layer, keras.layers.GroupQueryAttention):
            heads.append(layer.num_query_heads)
        elif isinstance(layer, keras.layers.Attention):
            scale = getattr(layer, "scale", None)
            heads.append(scale.shape[0] if scale is not None and len(scale.shape) else 1)
    return max(heads)


def _reverses_steps(model: keras.Model) -> bool:
    """`Bidirectional` turns its backward layer's steps round again."""
    layers = list(private.all_layers(model))
    turned = {id(layer.backward_layer) for layer in layers if isinstance(layer, keras.layers.Bidirectional)}
    recurrent = (layer for layer in layers if isinstance(layer, keras.layers.RNN) and id(layer) not in turned)
    return any(layer.go_backwards and layer.return_sequences for layer in recurrent)
