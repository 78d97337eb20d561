"""Sequence models as LiteRT files of built-in operators."""

import re
from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from flatbuffers import Builder

from keras_gated.common.tensors import dimensions
from keras_gated.export import destination, function
from keras_gated.export.formats import Format, NamedArrays, Reloaded
from keras_gated.export.litert_weights import operator_of, round_weights
from keras_gated.export.plan import Plan
from serving.signature import Signature, Tensor

_OP = schema.BuiltinOperator


@dataclass(frozen=True)
class LiteRtFile:
    """A `File`.

    Attributes:
        is_unrolled: Whether it has no loop, and so is for TFLite Micro too.
        is_one_row, is_one_step: Whether its batch size, or the length of a chunk, is fixed at 1.
    """

    content: bytes
    signature: Signature
    is_unrolled: bool
    is_one_row: bool
    is_one_step: bool

    def rounded(self, weights: str) -> LiteRtFile:
        if weights == "float32":
            return self
        model = schema.ModelT.InitFromPackedBuf(self.content)
        round_weights(model, weights, has_one_scale=self.is_unrolled)
        return replace(self, content=_packed(model))

    def write(self, path: Path) -> None:
        path.write_bytes(self.content)

    def reload(self, path: Path) -> list[Reloaded]:
        """The runner takes any batch and chunk, and cuts them as a file of fixed shapes needs."""
        runner = Interpreter(model_content=path.read_bytes()).get_signature_runner()
        signature = self.signature

        def run(feed: NamedArrays) -> NamedArrays:
            found = runner(**feed)
            counted = [(tensor.name, tensor.counts) for tensor in signature.outputs if tensor.counts]
            return found | {name: found[name][:, : found[counts].max()] for name, counts in counted}

        def run_steps(feed: NamedArrays) -> NamedArrays:
            names, steps = _streamed(signature, signature.feeds), []
            for step in range(feed[names[0]].shape[1]):
                steps.append(run(feed | {name: feed[name][:, step : step + 1] for name in names}))
                feed = feed | {state.name: steps[-1][state.output] for state in signature.states}
            return steps[-1] | _joined(steps, _streamed(signature, signature.outputs), 1)

        run_chunk = run_steps if self.is_one_step else run

        def run_rows(feed: NamedArrays) -> NamedArrays:
            count = len(next(iter(feed.values())))
            rows = [run_chunk({name: x[row : row + 1] for name, x in feed.items()}) for row in range(count)]
            return _joined(rows, list(rows[0]), 0)

        return [run_rows if self.is_one_row else run_chunk]

    def seal(self, path: Path, signature: Signature, *, is_float_only: bool = False) -> Signature:
        def with_one_step(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
            names = _streamed(signature, tensors)
            return tuple(replace(t, shape=(1, *t.shape[1:])) if t.name in names else t for t in tensors)

        if self.is_one_step:
            inputs, outputs = with_one_step(signature.inputs), with_one_step(signature.outputs)
            signature = replace(signature, inputs=inputs, outputs=outputs)
        if self.is_one_row:
            signature = signature.narrowed("single", "its shapes are fixed for TFLite Micro")
        model = schema.ModelT.InitFromPackedBuf(self.content)
        for key, value in signature.to_metadata().items():
            model.metadata = [*(model.metadata or ()), schema.MetadataT(key, len(model.buffers))]
            model.buffers.append(schema.BufferT(list(value.encode())))
        path.write_bytes(_packed(model))
        return signature


def _convert(plan: Plan) -> LiteRtFile:
    """TFLite Micro sizes every tensor before it runs, so its batch is free only if no shape is computed."""
    signature, is_unrolled = plan.signature, plan.settings.unroll
    is_for_micro = is_unrolled and not signature.flush
    is_one_step = is_for_micro and bool(signature.states)
    content = _flatbuffer(plan, rows=None, is_one_step=is_one_step)
    if is_one_row := is_for_micro and _computes_shapes(content):
        content = _flatbuffer(plan, rows=1, is_one_step=is_one_step)
    return LiteRtFile(content, signature, is_unrolled, is_one_row, is_one_step)


def _flatbuffer(plan: Plan, *, rows: int | None, is_one_step: bool) -> bytes:
    signature, module = plan.signature, tf.Module()

    def serve(*x: tf.Tensor) -> dict[str, tf.Tensor]:
        results = function.trace(plan, x).results
        for tensor in signature.outputs:
            if tensor.counts:  # it may have no steps, and LiteRT cannot hand over an empty tensor
                y = results[tensor.name]
                shape = [tf.shape(y)[0], tf.maximum(1 - tf.shape(y)[1], 0), *dimensions(y)[2:]]
                results[tensor.name] = tf.concat([y, tf.zeros(shape, y.dtype)], 1)
        return results

    specs = []
    for spec in plan.feeds + plan.states:
        shape = [rows, *spec.shape[1:]]
        if is_one_step and spec.name in _streamed(signature, signature.feeds):
            shape[1] = 1
        specs.append(tf.TensorSpec(shape, spec.dtype, spec.name))
    module.serve = tf.function(serve, specs, autograph=False)
    concrete = module.serve.get_concrete_function()
    module.captured = list(concrete.variables)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([concrete], module)
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    try:
        return converter.convert()
    except Exception as error:  # the converter's own type is private
        text = str(error)
        missing = re.search(r"(?:TF Select|Custom) ops: (.*)", text) or re.search(r"error: (.*)", text)
        cause = missing[1] if missing else text
        raise ValueError(
            f"The model needs more than LiteRT's built-in operators: {cause[:300]}. Use `export_onnx`."
        ) from error


def _streamed(signature: Signature, tensors: Sequence[Tensor]) -> list[str]:
    whole = {tensor.time_axis for tensor in signature.feeds if tensor.is_whole}
    return [tensor.name for tensor in tensors if tensor.time_axis not in (None, *whole)]


def _joined(parts: Sequence[NamedArrays], names: Sequence[str], axis: int) -> NamedArrays:
    return {name: np.concatenate([part[name] for part in parts], axis) for name in names}


def _computes_shapes(content: bytes) -> bool:
    """A mask counts too, as the converter fixes the shapes of its broadcasts."""
    model = schema.ModelT.InitFromPackedBuf(content)
    kinds = (operator_of(model, operator) for graph in model.subgraphs for operator in graph.operators)
    return any(kind in (_OP.SHAPE, _OP.SELECT, _OP.SELECT_V2) for kind in kinds)


def _packed(model: schema.ModelT) -> bytes:
    builder = Builder(1024)
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


FORMAT = Format("LiteRT", destination.litert_file, _convert)
