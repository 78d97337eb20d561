"""Sequence models as ONNX files."""

import functools
from copy import replace
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tensorflow as tf

from keras_gated.export import destination, function
from keras_gated.export.formats import Format, Reloaded
from keras_gated.export.onnx import rounding
from keras_gated.export.onnx.compact import compact
from keras_gated.export.onnx.convert import to_onnx
from keras_gated.export.onnx.precision import clip_before_domains, spell_out_last_sigmoids
from keras_gated.export.onnx.steps import StepStore
from keras_gated.export.plan import Plan
from serving.runtime import encoder, session
from serving.runtime.kernel import stored_steps
from serving.runtime.kernel.graph import FLOAT_ONLY_KEY, KernelGraph
from serving.runtime.onnx_graph import names_read
from serving.signature import Signature


@dataclass(frozen=True)
class OnnxFile:
    """A `File`. `proto` is in float32, with its weights marked for rounding."""

    proto: onnx.ModelProto
    signature: Signature
    steps: StepStore = field(default_factory=StepStore)
    weights: str = "float32"

    def rounded(self, weights: str) -> OnnxFile:
        return replace(self, weights=weights)

    def write(self, path: Path) -> None:
        self.seal(path, self.signature)

    def reload(self, path: Path) -> list[Reloaded]:
        """On onnxruntime's operators, and then on the compiled kernel if `serving` would use it here."""
        content, promoted = path.read_bytes(), self.signature.promoted
        plain, compiled = (
            KernelGraph(session.parse(content), kernel=on, promoted=promoted) for on in (False, True)
        )
        return [_opened(plain), _opened(compiled)] if compiled.uses_kernel else [_opened(plain)]

    def seal(self, path: Path, signature: Signature, *, is_float_only: bool = False) -> Signature:
        proto = rounding.rounded(self.proto, self.weights)
        if proto.ByteSize() >= 2**31:
            raise ValueError(
                'An ONNX file holds at most 2 GB. Try weights="float16", or export a SavedModel.'
            )
        metadata = signature.to_metadata() | stored_steps.to_metadata(
            proto.graph, self.steps.found_in(proto.graph)
        )
        if is_float_only:
            metadata[FLOAT_ONLY_KEY] = "1"
        onnx.helper.set_model_props(proto, metadata)
        path.write_bytes(proto.SerializeToString())
        return signature


def _opened(graph: KernelGraph) -> Reloaded:
    opened = graph.open(threads=1)
    names = [output.name for output in opened.get_outputs()]
    return lambda feed: dict(zip(names, opened.run(None, feed), strict=True))


def _convert(plan: Plan) -> OnnxFile:
    signature, required, stores = plan.signature, plan.feeds + plan.states, []
    lengths = [tensor.lengths for tensor in signature.feeds if tensor.lengths]

    def results(*given: tf.Tensor) -> dict[str, tf.Tensor]:
        traced = function.trace(plan, given)
        stores.append(traced.steps)
        return traced.results

    proto = to_onnx(results, required + [tf.TensorSpec([None], tf.int32, name) for name in lengths])
    graph, steps = proto.graph, stores[-1]
    rounding.mark_weights(graph, steps.parameters())
    spell_out_last_sigmoids(graph)
    clip_before_domains(graph)
    _declare(proto, signature)
    signature = replace(signature, context=encoder.needed_context(graph, signature))
    compact(graph, steps.labels() | {tensor.name for tensor in signature.context})
    if not plan.options.lengths:
        del graph.input[len(required) :]
        lengths = [name for name in lengths if name in names_read(graph)]
        signature = signature.with_feeds(lambda t: t if t.lengths in lengths else replace(t, lengths=None))
        signature = replace(signature, promoted=tuple(lengths))
    whole = np.array([np.iinfo(np.int32).max], np.int32)  # so every row has all the steps
    graph.initializer.extend(onnx.numpy_helper.from_array(whole, name) for name in lengths)
    return OnnxFile(proto, signature, steps)


def _declare(proto: onnx.ModelProto, signature: Signature) -> None:
    """Name the free axes."""
    shapes: dict[str, list[Any]] = {}

    def axes(name: str, shape: Any, time_axis: int | None = None) -> list[Any]:
        free = [f"{name}_axis_{axis}" if size is None else size for axis, size in enumerate(shape, 1)]
        return (
            ["batch", *free]
            if time_axis is None
            else ["batch", f"steps_{time_axis}" if time_axis else "steps", *free[1:]]
        )

    for tensor in (*signature.feeds, *signature.outputs):
        shapes[tensor.name] = axes(tensor.name, tensor.shape, None if tensor.resizes else tensor.time_axis)
        shapes |= {name: ["batch"] for name in (tensor.counts, signature.flush) if name}
        if tensor.lengths:
            shapes[tensor.lengths] = [f"{tensor.lengths}_rows"]
    for state in signature.states:
        shapes |= {name: axes(name, state.shape) for name in (state.name, state.output)}
    for value in (*proto.graph.input, *proto.graph.output):
        kind = value.type.tensor_type.elem_type
        value.CopyFrom(onnx.helper.make_tensor_value_info(value.name, kind, shapes.get(value.name)))
    proto.producer_name, proto.producer_version = "keras-gated", ""


FORMAT = Format("ONNX", functools.partial(destination.onnx_file, is_raft=False), _convert)
