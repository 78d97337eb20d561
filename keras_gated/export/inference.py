"""The conditions under which a model is exported and checked."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_gated.analysis.stand_ins import Changes, on_plain_loop, standing_in, stateless
from keras_gated.compat import private
from keras_gated.compat.op_creation import intercepting
from keras_gated.export.noise import RandomDraws
from keras_gated.layers.time_distributed import WRAPPERS, each_step


def for_inference(layer: Any) -> dict[str, Any]:
    """Make a stand-in stateless, portable and free of half precision, which CPU runtimes lack or emulate."""
    changes = stateless(layer) | on_plain_loop(layer)
    if isinstance(layer, keras.layers.RNN):
        changes["unroll"] = False
    if type(layer) in WRAPPERS:
        changes["call"] = functools.partial(each_step, layer)
    if layer.dtype_policy.name.startswith("mixed"):
        changes |= private.policy_change(keras.DTypePolicy("float32"))
    return changes


def row_by_row(layer: Any) -> dict[str, Any]:
    """Have a stand-in that scales by the whole batch's peak take each row alone, as an export does."""
    if type(layer) is not keras.layers.MelSpectrogram:
        return {}
    call = layer.call
    return {"call": lambda inputs: tf.map_fn(call, inputs) if inputs.shape.rank == 2 else call(inputs)}


def inferring(model: keras.Model, action: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """A function that calls the model's stand-in for inference, or gives it and its arguments to `action`."""

    def run(*args: Any, **kwargs: Any) -> Any:
        with standing_in(model, for_inference, row_by_row) as stand_in:
            return action(stand_in, *args, **kwargs) if action else stand_in(*args, **kwargs)

    return run


def call_in_keras(model: keras.Model, structure: Any, inputs: Sequence[tf.Tensor], *changes: Changes) -> Any:
    """Trace the model on its flat inputs as Keras runs it, but with a fixed pattern for random numbers."""
    with (
        intercepting(RandomDraws(is_fixed=True).create),
        standing_in(model, for_inference, row_by_row, *changes) as stand_in,
    ):
        return stand_in(keras.tree.pack_sequence_as(structure, inputs))


def on_cpu() -> contextlib.AbstractContextManager[None]:
    """A GPU's float32 products may keep only 10 bits (TF32), and would fail the check."""
    return tf.device("CPU")
