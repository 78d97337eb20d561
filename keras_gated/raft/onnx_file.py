"""RAFT as one ONNX file, with free batch, height, width and iteration count.

Each stage of the model is converted alone, so that its weights stay constants that a runtime can
prepare, and a short graph written here joins the stages with a loop.
"""

import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import tensorflow as tf

from keras_gated.export import convolutions, destination
from keras_gated.export.convolutions import DOMAIN
from keras_gated.export.inference import inferring, on_cpu
from keras_gated.export.operators import OPSET, load_session, to_onnx
from keras_gated.raft.sizes import SIZES
from keras_gated.raft.verify import FlowReport, check
from serving.flow.signature import FlowSignature

_GRAPH = """
<ir_version: 8, opset_import: ["" : {opset}, "{stage}" : 1], producer_name: "keras-gated">
raft (
    float[batch, height, width, 3] frame1,
    float[batch, height, width, 3] frame2,
    int64 iterations,
    float[initial_batch, initial_rows, initial_columns, 2] initial_flow,
    float[known_batch, known_rows, known_columns, {channels}] features1
) => (
    float[batch, height, width, 2] flow,
    float[batch, rows, columns, 2] coarse_flow,
    float[batch, rows, columns, {channels}] features2
) {{
    first, second = {stage}.prepare(frame1, frame2)
    known = Size(features1)
    is_known = Cast <to = 9> (known)
    features = If(is_known) <
        then_branch = reuse () => (float[?, ?, ?, {channels}] kept) {{ kept = Identity(features1) }},
        else_branch = encode () => (float[?, ?, ?, {channels}] fresh) {{ fresh = {stage}.encode(first) }}
    >
    features2 = {stage}.encode(second)
    first_hidden, first_flow, {scene} = {stage}.begin(first, features, features2, initial_flow)
    hidden, coarse_flow = Loop(iterations, , first_hidden, first_flow) <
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


def write(model: Any, path: str | os.PathLike[str]) -> FlowReport:
    """Convert a RAFT, check the result against Keras, and write it."""
    with on_cpu(), destination.publishing(path, destination.flow_onnx) as draft:
        proto = _convert(model)
        session = load_session(proto)
        error = check(model, lambda feed: session.run(["flow"], feed)[0], "The ONNX file")
        draft.write_bytes(proto.SerializeToString())
    return FlowReport(Path(path), model.size, error)


def _convert(model: Any) -> onnx.ModelProto:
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
        opset=OPSET, stage=DOMAIN, channels=widths.features, hidden=widths.hidden, scene=names
    )
    proto = onnx.parser.parse_model(text)
    proto.functions.extend([*functions, *convolutions.FUNCTIONS])
    proto = onnx.inliner.inline_local_functions(proto)
    del proto.opset_import[1:]
    _compact(proto.graph)
    defaults: dict[str, np.ndarray] = {
        "iterations": np.array(model.iterations, np.int64),
        "initial_flow": np.zeros((1, 1, 1, 2), np.float32),
        "features1": np.zeros((0, 1, 1, widths.features), np.float32),
    }
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(v, name) for name, v in defaults.items())
    onnx.helper.set_model_props(proto, FlowSignature(model.size, model.iterations).to_metadata())
    onnx.checker.check_model(proto)
    return proto


def _stage(name: str, function: Callable[..., Any], *specs: Any) -> onnx.FunctionProto:
    """Convert a function of nested tensors to an ONNX function of flat ones."""

    def flat(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        results = tf.nest.flatten(function(*tf.nest.pack_sequence_as(specs, tensors)))
        return {f"out{index}": result for index, result in enumerate(results)}

    inputs = [tf.TensorSpec(s.shape, s.dtype, f"in{index}") for index, s in enumerate(tf.nest.flatten(specs))]
    graph = to_onnx(flat, inputs).graph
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


def _compact(top: onnx.GraphProto) -> None:
    """Store each constant once, as both frames go through one encoder, and give values short names."""
    constants: dict[bytes, onnx.TensorProto] = {}
    public = {value.name for value in (*top.input, *top.output)} | {""}
    numbers = itertools.count()

    def store(tensor: onnx.TensorProto) -> str:
        tensor.name = ""
        stored = constants.setdefault(tensor.SerializeToString(), tensor)
        stored.name = stored.name or f"c{next(numbers)}"
        return stored.name

    def visit(graph: onnx.GraphProto, outer: dict[str, str]) -> None:
        names = outer | {old: store(tensor) for old, tensor in [(t.name, t) for t in graph.initializer]}
        nodes = []
        for node in graph.node:
            if node.op_type == "Constant" and node.attribute[0].HasField("t"):
                names[node.output[0]] = store(node.attribute[0].t)
                continue
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    visit(attribute.g, names)
            names |= {name: f"v{next(numbers)}" for name in node.output if name not in public}
            node.input[:], node.output[:] = (
                [names.get(n, n) for n in side] for side in (node.input, node.output)
            )
            node.ClearField("name")
            nodes.append(node)
        for value in graph.output:
            value.name = names.get(value.name, value.name)
        graph.CopyFrom(onnx.helper.make_graph(nodes, graph.name, graph.input, graph.output))

    visit(top, {})
    top.initializer.extend(constants.values())
