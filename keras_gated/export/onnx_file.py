"""`export_onnx`."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import keras
import numpy as np
import onnx
import tensorflow as tf

from keras_gated.export import destination
from keras_gated.export.convolutions import rewrite_loops
from keras_gated.export.features import Features
from keras_gated.export.inference import on_cpu
from keras_gated.export.operators import load_session, to_onnx
from keras_gated.export.precision import spell_out_last_sigmoids
from keras_gated.export.report import Report
from keras_gated.export.traced import Traced, is_streaming
from keras_gated.export.verify import Checker, Feed
from keras_gated.probes import MismatchError
from serving.signature import Signature


def export_onnx(
    model: keras.Model,
    path: str | os.PathLike[str],
    *,
    streaming: bool | None = None,
    example: Any = None,
    features: Features = None,
) -> Report:
    """Write a model as one ONNX file with free batch and time axes, after checking it against Keras.

    Args:
        model: A built model, with our recurrent layers or stock ones.
        path: The file to write. It may hold an earlier export, and is left as it was if this one fails.
        streaming: Make the recurrent states inputs and outputs. The default is to do so for stateful models.
        example: A typical batch, or `tf.TensorSpec`s. Needed only where the inputs' types cannot be
            read from the model, or random values are not valid inputs.
        features: The names of the values on the input's last axis, in order, or a dict of such lists by
            input. Files and DataFrames are then matched by name. The default is the columns of the
            DataFrames that `Trainer` trained the model on.
    """
    if hasattr(model, "write_onnx"):  # RAFT, which is no sequence model
        if features:
            raise ValueError("RAFT takes frames, which have no features to name. Leave `features` out.")
        return model.write_onnx(path)
    streaming = is_streaming(model, streaming)
    with on_cpu(), destination.publishing(path, destination.sequence_onnx) as draft:
        traced = Traced(model, example, streaming, onnx=True, features=features)
        try:
            proto, signature, error = _convert(traced, example)
        except MismatchError:
            if not any(route.operator == "RNN" for route in traced.routes):
                raise
            traced = Traced(model, example, streaming, onnx=True, features=features, rnn_operator=False)
            proto, signature, error = _convert(traced, example)
        onnx.helper.set_model_props(proto, signature.to_metadata())
        draft.write_bytes(proto.SerializeToString())
    return Report(Path(path), signature, traced.routes, error)


def _convert(traced: Traced, example: Any) -> tuple[onnx.ModelProto, Signature, float]:
    """Return the checked graph, its signature with the batching that the check allows, and its error."""
    own, signature = traced.specs + traced.states, traced.signature
    lengths = [tf.TensorSpec([None], tf.int32, t.lengths) for t in signature.inputs if t.lengths]
    a, b = len(traced.specs), len(own)
    proto = rewrite_loops(to_onnx(lambda *x: traced.call(x[:a], x[a:b], x[b:]), own + lengths))
    spell_out_last_sigmoids(proto.graph)
    _declare(proto, signature)
    session = load_session(proto)
    names = [output.name for output in session.get_outputs()]

    def run(feed: Feed) -> Feed:
        return dict(zip(names, session.run(None, feed), strict=True))

    checker = Checker(traced, run, example)
    checker.check()
    if not checker.rows_are_independent():
        signature = dataclasses.replace(
            signature, batching="single", reason="the model mixes the rows of a batch"
        )
    elif lengths:
        try:
            checker.check_padding()
        except Exception as error:  # whatever went wrong, equal shapes are safe
            signature = dataclasses.replace(
                signature, batching="equal", reason=str(error).strip().splitlines()[0]
            )
    if signature.batching != "padded" and not signature.flush:  # a flush is a chunk of no steps
        inputs = tuple(dataclasses.replace(t, lengths=None) for t in signature.inputs)
        signature = dataclasses.replace(signature, inputs=inputs)
    return proto, signature, checker.worst


def _declare(proto: onnx.ModelProto, signature: Signature) -> None:
    """Name the free axes, and give the lengths a default that makes every row whole."""
    shapes: dict[str, list[Any]] = {}

    def axes(name: str, shape: Any, clock: int | None = None) -> list[Any]:
        free = [f"{name}_axis_{axis}" if size is None else size for axis, size in enumerate(shape, 1)]
        return (
            ["batch", *free]
            if clock is None
            else ["batch", f"steps_{clock}" if clock else "steps", *free[1:]]
        )

    for tensor in (*signature.inputs, *signature.outputs):
        shapes[tensor.name] = axes(tensor.name, tensor.shape, None if tensor.resizes else tensor.clock)
        shapes |= {name: ["batch"] for name in (tensor.counts, signature.flush) if name}
        if tensor.lengths:
            shapes[tensor.lengths] = [f"{tensor.lengths}_rows"]
            whole = np.array([np.iinfo(np.int32).max], np.int32)
            proto.graph.initializer.append(onnx.numpy_helper.from_array(whole, tensor.lengths))
    for state in signature.states:
        shapes |= {name: axes(name, state.shape) for name in (state.name, state.output)}
    for value in (*proto.graph.input, *proto.graph.output):
        kind = value.type.tensor_type.elem_type
        value.CopyFrom(onnx.helper.make_tensor_value_info(value.name, kind, shapes[value.name]))
    proto.producer_name, proto.producer_version = "keras-gated", ""
