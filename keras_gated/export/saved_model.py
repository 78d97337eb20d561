"""Sequence models and RAFT as SavedModels."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_gated.compat import private
from keras_gated.export import destination, function
from keras_gated.export.formats import Format, NamedArrays, Reloaded
from keras_gated.export.inference import inferring
from keras_gated.export.plan import Plan
from keras_gated.raft import RAFT
from serving.flow.sizes import MIN_SIDE
from serving.signature import Raft, Signature


@dataclass(frozen=True)
class SavedModel:
    """A `File`. `run` calls the loaded module."""

    module: tf.Module
    functions: dict[str, Any]
    signature: Signature
    run: Callable[[Any, NamedArrays], dict[str, tf.Tensor]]

    def rounded(self, weights: str) -> SavedModel:
        """`export_saved_model` offers float32 alone."""
        return self

    def write(self, path: Path) -> None:
        shutil.rmtree(path, ignore_errors=True)
        tf.saved_model.save(self.module, str(path), self.functions)

    def reload(self, path: Path) -> list[Reloaded]:
        loaded = tf.saved_model.load(str(path))
        return [lambda feed: {name: value.numpy() for name, value in self.run(loaded, feed).items()}]

    def seal(self, path: Path, signature: Signature, *, is_float_only: bool = False) -> Signature:
        """TensorFlow's own signatures say all that it needs."""
        return signature


def _convert(plan: Plan) -> SavedModel:
    signature, specs, module = plan.signature, plan.feeds + plan.states, tf.Module()
    module.flat = tf.function(lambda *x: function.trace(plan, x).results, specs, autograph=False)
    concrete = module.flat.get_concrete_function()
    held = [value for layer in private.all_layers(plan.model) for value in vars(layer).values()]
    tables = [value for value in held if isinstance(value, tf.saved_model.experimental.TrackableResource)]
    handles = set(map(id, concrete.captured_inputs))
    module.captured = [
        *concrete.variables,
        *(table for table in tables if id(table.resource_handle) in handles),
    ]

    def serve(inputs: Any, *states: Any, is_last: bool = False) -> Any:
        flat = keras.tree.flatten([inputs, states])
        if signature.flush:
            flat.append(tf.fill(tf.shape(flat[0])[:1], int(is_last)))
        results = module.flat(*flat)
        outputs = keras.tree.pack_sequence_as(
            plan.analysis.output_specs, [results[t.name] for t in signature.outputs]
        )
        return (outputs, [results[s.output] for s in signature.states]) if states else outputs

    def initial_state(batch_size: tf.Tensor) -> list[tf.Tensor]:
        return [tf.zeros([batch_size, *(n or 1 for n in s.shape)], s.dtype) for s in signature.states]

    arguments = [keras.tree.pack_sequence_as(plan.settings.structure, plan.feeds)]
    if signature.states:
        arguments.append(plan.states[: len(signature.states)])
    module.serve = module.__call__ = tf.function(
        lambda inputs, *states: serve(inputs, *states), arguments, autograph=False
    )
    if signature.flush:
        module.flush = tf.function(lambda *given: serve(*given, is_last=True), arguments, autograph=False)
    if signature.states:
        module.initial_state = tf.function(initial_state, [tf.TensorSpec((), tf.int32)], autograph=False)

    def run(loaded: Any, feed: NamedArrays) -> dict[str, tf.Tensor]:
        return loaded.flat(*(feed[spec.name] for spec in specs))

    return SavedModel(module, {"serving_default": concrete}, signature, run)


def _convert_flow(model: RAFT) -> SavedModel:
    """The loaded object and its `serve` take `((frame1, frame2), iterations, initial_flow)`.

    The last two are optional. The signature "serving_default" takes `frame1`, `frame2` and `iterations`,
    "warm_start" takes `initial_flow` too, and both give `flow`.
    """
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
    flat = tf.function(lambda a, b, *rest: {"flow": module.serve((a, b), *rest)}, autograph=False)
    functions = {
        "serving_default": flat.get_concrete_function(frame1, frame2, count),
        "warm_start": flat.get_concrete_function(frame1, frame2, count, start),
    }

    def run(loaded: Any, feed: NamedArrays) -> dict[str, tf.Tensor]:
        return {"flow": loaded.serve((feed.pop("frame1"), feed.pop("frame2")), **feed)}

    return SavedModel(module, functions, Raft(model.size, model.iterations).signature(), run)


FORMAT = Format("SavedModel", destination.saved_model, _convert)
FLOW_FORMAT = Format("SavedModel", destination.saved_model, _convert_flow)
