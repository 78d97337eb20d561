"""RAFT as a SavedModel."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from keras_gated.export import destination
from keras_gated.export.inference import inferring, on_cpu
from keras_gated.raft.verify import Feed, FlowReport, check
from serving.flow.signature import MIN_SIDE, FlowSignature


def write(model: Any, path: str | os.PathLike[str]) -> FlowReport:
    """Save a RAFT for TensorFlow alone, after checking the result against Keras.

    The loaded object and its `serve` take `((frame1, frame2), iterations, initial_flow)`, the last two
    optional, and return the flow. The signature "serving_default" takes `frame1`, `frame2` and
    `iterations`, "warm_start" takes `initial_flow` too, and both give `flow`.
    """
    with on_cpu(), destination.publishing(path, destination.saved_model) as draft:
        module, signatures = _module(model)
        tf.saved_model.save(module, str(draft), signatures)
        loaded = tf.saved_model.load(str(draft))

        def run(feed: Feed) -> np.ndarray:
            return loaded.serve((feed.pop("frame1"), feed.pop("frame2")), **feed).numpy()

        error = check(model, run, "The SavedModel")
    return FlowReport(Path(path), model.size, error)


def _module(model: Any) -> tuple[tf.Module, dict[str, Any]]:
    frame1, frame2 = (tf.TensorSpec([None, None, None, 3], name=f"frame{number}") for number in (1, 2))
    count = tf.TensorSpec([], tf.int64, "iterations")
    start = tf.TensorSpec([None, None, None, 2], name="initial_flow")
    zero = np.zeros((1, 1, 1, 2), np.float32)

    def serve(frames: Any, iterations: Any = model.iterations, initial_flow: Any = zero) -> tf.Tensor:
        sizes = [tf.shape(frame)[:3] for frame in frames]
        tf.debugging.assert_equal(*sizes, "The frames differ in size. Crop or resize one.")
        tf.debugging.assert_greater_equal(sizes[0][1:], MIN_SIDE, f"RAFT needs {MIN_SIDE} pixels a side.")
        return inferring(model)(frames, iterations=tf.cast(iterations, tf.int32), initial_flow=initial_flow)

    module = tf.Module()
    module.serve = module.__call__ = tf.function(serve, [(frame1, frame2), count, start], autograph=False)
    module.captured = list(module.serve.get_concrete_function().variables)
    (record,) = FlowSignature(model.size, model.iterations).to_metadata().values()
    module.record = tf.Variable(record, trainable=False)
    flat = tf.function(lambda a, b, *rest: {"flow": module.serve((a, b), *rest)}, autograph=False)
    return module, {
        "serving_default": flat.get_concrete_function(frame1, frame2, count),
        "warm_start": flat.get_concrete_function(frame1, frame2, count, start),
    }
