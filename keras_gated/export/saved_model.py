"""`export_saved_model`."""

import os
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from keras_gated.export import destination
from keras_gated.export.inference import on_cpu
from keras_gated.export.report import Report
from keras_gated.export.traced import Traced, is_streaming
from keras_gated.export.verify import Checker, Feed


def export_saved_model(
    model: keras.Model, path: str | os.PathLike[str], *, streaming: bool | None = None, example: Any = None
) -> Report:
    """Write a SavedModel that loads with TensorFlow alone, after checking it against Keras.

    The loaded object and its `serve` take and return what the model does. A streaming export's take
    `(inputs, states)` and return `(outputs, states)`, and `initial_state(batch_size)` gives the first
    states. If the model holds steps back, give its last chunk to `flush`. The signature "serving_default"
    takes and returns flat tensors by name.

    Args:
        model, streaming, example: See `export_onnx`.
        path: The folder to write. It may hold an earlier SavedModel, but nothing else.
    """
    if hasattr(model, "write_saved_model"):  # RAFT, which is no sequence model
        return model.write_saved_model(path)
    streaming = is_streaming(model, streaming)
    with on_cpu(), destination.publishing(path, destination.saved_model) as draft:
        traced = Traced(model, example, streaming, onnx=False)
        tf.saved_model.save(*_module(traced, draft))
        loaded = tf.saved_model.load(str(draft))
        specs = traced.specs + traced.states

        def run(feed: Feed) -> Feed:
            results = loaded.flat(*(feed[spec.name] for spec in specs))
            return {name: value.numpy() for name, value in results.items()}

        checker = Checker(traced, run, example)
        checker.check()
    return Report(Path(path), traced.signature, traced.routes, checker.worst)


def _module(traced: Traced, folder: Path) -> tuple[tf.Module, str, Any]:
    """The arguments of `tf.saved_model.save`."""
    signature, count = traced.signature, len(traced.specs)
    module = tf.Module()
    module.flat = tf.function(
        lambda *x: traced.call(x[:count], x[count:]), traced.specs + traced.states, autograph=False
    )
    concrete = module.flat.get_concrete_function()
    module.captured = list(concrete.variables)

    def serve(inputs: Any, *states: Any, is_last: bool = False) -> Any:
        flat = keras.tree.flatten([inputs, states])
        results = module.flat(*flat, *[tf.fill(tf.shape(flat[0])[:1], int(is_last))] * bool(signature.flush))
        outputs = keras.tree.pack_sequence_as(
            traced.output_structure, [results[t.name] for t in signature.outputs]
        )
        return (outputs, [results[s.output] for s in signature.states]) if states else outputs

    def initial_state(batch_size: tf.Tensor) -> list[tf.Tensor]:
        return [tf.zeros([batch_size, *(n or 1 for n in s.shape)], s.dtype) for s in signature.states]

    arguments = [keras.tree.pack_sequence_as(traced.input_structure, traced.specs)]
    arguments += [traced.states[: len(signature.states)]] * bool(traced.states)
    module.serve = module.__call__ = tf.function(
        lambda inputs, *states: serve(inputs, *states), arguments, autograph=False
    )
    if signature.flush:
        module.flush = tf.function(lambda *given: serve(*given, is_last=True), arguments, autograph=False)
    if traced.states:
        module.initial_state = tf.function(initial_state, [tf.TensorSpec((), tf.int32)], autograph=False)
    return module, str(folder), {"serving_default": concrete}
