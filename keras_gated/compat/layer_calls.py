"""The patch of `keras.Layer.__call__`, by which one layer is called in place of another.

Keras has no hook around a layer's call. The replacement applies only in the thread, and the function being
traced, that asked for it. Other threads, and a `tf.function` inside the model, which keeps its trace for
later, get the layers as they are.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_gated.compat import private_tf
from keras_gated.compat.patch import Function, Patch, require_effect

Replacement = Callable[[keras.Layer], keras.Layer]

_asked = contextvars.ContextVar[tuple[tf.Graph | None, Replacement] | None]("replacement", default=None)


def replacing_layers(replacement: Replacement) -> contextlib.AbstractContextManager[None]:
    """Call `replacement(layer)` wherever a layer is called."""
    _check_once()
    return _replacing(replacement)


@contextlib.contextmanager
def _replacing(replacement: Replacement) -> Iterator[None]:
    token = _asked.set((private_tf.function_graph(), replacement))
    try:
        with _PATCH.applied():
            yield
    finally:
        _asked.reset(token)


def _wrap(usual: Function) -> Function:
    @functools.wraps(usual)
    def call(layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        if (asked := _asked.get()) and asked[0] is private_tf.function_graph():
            layer = asked[1](layer)
        return usual(layer, *args, **kwargs)

    return call


_PATCH = Patch(keras.Layer, "__call__", _wrap)


@functools.cache
def _check_once() -> None:
    called = []

    def note(layer: keras.Layer) -> keras.Layer:
        called.append(layer)
        return layer

    with tf.init_scope():
        given, inner = keras.Input((1,), name="checked_input"), keras.layers.Identity(name="checked_layer")
        model = keras.Model(given, inner(given), name="checked_model")
        with _replacing(note):
            model(tf.zeros((1, 1)))
    require_effect(has_fired=inner in called, patched="`keras.Layer.__call__`")
