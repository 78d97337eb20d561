"""RAFT as one ONNX file, with free batch, height, width and iteration count.

Each stage of the model is converted alone, so that its weights stay constants that a runtime can
prepare, and a short graph written here joins the stages with a loop.
"""

import functools
from collections.abc import Callable
from typing import Any

import onnx
import onnx.inliner
import tensorflow as tf

from keras_gated.export import destination
from keras_gated.export.formats import Format
from keras_gated.export.inference import inferring
from keras_gated.export.onnx import convolutions, rounding
from keras_gated.export.onnx.compact import compact
from keras_gated.export.onnx.convert import OPSET, to_onnx
from keras_gated.export.onnx.convolutions import DOMAIN
from keras_gated.export.onnx.file import OnnxFile
from keras_gated.raft import RAFT
from keras_gated.raft.sizes import SIZES
from serving.signature import Raft

_GRAPH = """
<ir_version: 8, opset_import: ["" : {opset}, "{stage}" : 1], producer_name: "keras-gated">
raft (
    float[batch, height, width, 3] frame1,
    float[batch, height, width, 3] frame2,
    optional(int64) iterations,
    optional(float[initial_batch, initial_rows, initial_columns, 2]) initial_flow,
    optional(float[batch, rows, columns, {channels}]) features1
) => (
    float[batch, height, width, 2] flow,
    float[batch, rows, columns, 2] coarse_flow,
    float[batch, rows, columns, {channels}] features2
) {{
    first, second = {stage}.prepare(frame1, frame2)
    has_count = OptionalHasElement(iterations)
    count = If(has_count) <
        then_branch = asked () => (int64 given_count) {{ given_count = OptionalGetElement(iterations) }},
        else_branch = usual () => (int64 default) {{ default = Constant <value_int = {iterations}> () }}
    >
    is_warm = OptionalHasElement(initial_flow)
    start = If(is_warm) <
        then_branch = warm () => (float[?, ?, ?, 2] given) {{ given = OptionalGetElement(initial_flow) }},
        else_branch = cold () => (float[?, ?, ?, 2] zero) {{
            zero = Constant <value = float[1, 1, 1, 2] {{0, 0}}> ()
        }}
    >
    is_known = OptionalHasElement(features1)
    features = If(is_known) <
        then_branch = reuse () => (float[?, ?, ?, {channels}] kept) {{
            kept = OptionalGetElement(features1)
        }},
        else_branch = encode () => (float[?, ?, ?, {channels}] fresh) {{ fresh = {stage}.encode(first) }}
    >
    features2 = {stage}.encode(second)
    first_hidden, first_flow, {scene} = {stage}.begin(first, features, features2, start)
    hidden, coarse_flow = Loop(count, , first_hidden, first_flow) <
        body = iteration (
            int64 number, bool going, float[?, ?, ?, {hidden}] old_hidden, float[?, ?, ?, 2] old_flow
        ) => (bool still_going, float[?, ?, ?, {hidden}] new_hidden, float[?, ?, ?, 2] new_flow) {{
            still_going = Identity(going)
            new_hidden, new_flow = {stage}.refine(old_hidden, old_flow, {scene})
        }}
    >
    flow = {stage}.finish(hidden, coarse_flow, frame1)
}}
"""


def _convert(model: RAFT) -> OnnxFile:
    widths = SIZES[model.size]
    frame, features, flow = (tf.TensorSpec([None, None, None, n]) for n in (3, widths.features, 2))

    def stage(name: str) -> Callable[..., Any]:
        return inferring(model, lambda stand_in, *tensors: getattr(stand_in, name)(*tensors))

    carried = tf.function(stage("begin"), autograph=False).get_concrete_function(
        frame, features, features, flow
    )
    estimate, scene = tf.nest.map_structure(tf.TensorSpec.from_tensor, carried.structured_outputs)
    functions = [
        _stage("prepare", stage("prepare"), frame, frame),
        _stage("encode", stage("feature_encoder"), frame),
        _stage("begin", stage("begin"), frame, features, features, flow),
        _stage("refine", stage("refine"), estimate, scene),
        _stage("finish", stage("finish"), estimate, frame),
    ]
    names = ", ".join(f"scene_{index}" for index in range(len(tf.nest.flatten(scene))))
    text = _GRAPH.format(
        opset=OPSET,
        stage=DOMAIN,
        channels=widths.features,
        hidden=widths.hidden,
        scene=names,
        iterations=model.iterations,
    )
    proto = onnx.parser.parse_model(text)
    proto.functions.extend([*functions, *convolutions.FUNCTIONS])
    proto = onnx.inliner.inline_local_functions(proto)
    del proto.opset_import[1:]
    compact(proto.graph)
    onnx.checker.check_model(proto)
    return OnnxFile(proto, Raft(model.size, model.iterations).signature())


def _stage(name: str, function: Callable[..., Any], *specs: Any) -> onnx.FunctionProto:
    """Convert a function of nested tensors to an ONNX function of flat ones."""

    def flat(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        results = tf.nest.flatten(function(*tf.nest.pack_sequence_as(specs, tensors)))
        return {f"out{index}": result for index, result in enumerate(results)}

    inputs = [tf.TensorSpec(s.shape, s.dtype, f"in{index}") for index, s in enumerate(tf.nest.flatten(specs))]
    graph = to_onnx(flat, inputs).graph
    rounding.mark_weights(graph)
    convolutions.rewrite(graph)
    constants = [onnx.helper.make_node("Constant", [], [t.name], value=t) for t in graph.initializer]
    return onnx.helper.make_function(
        DOMAIN,
        name,
        [value.name for value in graph.input],
        [value.name for value in graph.output],
        [*constants, *graph.node],
        [onnx.helper.make_opsetid("", OPSET), onnx.helper.make_opsetid(DOMAIN, 1)],
    )


FORMAT = Format("ONNX", functools.partial(destination.onnx_file, is_raft=True), _convert)
