"""The patch of the backend's `stft` and `istft`, which are no layers, and so cannot be replaced as layers."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from keras_gated.compat import private
from keras_gated.compat.patch import Function, Patch, require_effect

_asked = contextvars.ContextVar[Mapping[str, Function] | None]("transforms", default=None)


def redirecting_transforms(stft: Function, istft: Function) -> contextlib.AbstractContextManager[None]:
    """In this thread, call these instead, with the usual function before the usual arguments."""
    _check_once()
    return _redirecting({"stft": stft, "istft": istft})


@contextlib.contextmanager
def _redirecting(functions: Mapping[str, Function]) -> Iterator[None]:
    token = _asked.set(functions)
    try:
        with _PATCHES[0].applied(), _PATCHES[1].applied():
            yield
    finally:
        _asked.reset(token)


def _wrap(name: str, usual: Function) -> Function:
    def transform(*args: Any, **kwargs: Any) -> Any:
        if functions := _asked.get():
            return functions[name](usual, *args, **kwargs)
        return usual(*args, **kwargs)

    return transform


_PATCHES = [Patch(private.backend_math(), name, functools.partial(_wrap, name)) for name in ("stft", "istft")]


@functools.cache
def _check_once() -> None:
    mark = object()
    with tf.init_scope(), _redirecting(dict.fromkeys(("stft", "istft"), lambda *_, **__: mark)):
        x = tf.zeros((3, 2))
        results = keras.ops.stft(x, 2, 1, 2, center=False), keras.ops.istft((x, x), 2, 1, 2)
    require_effect(
        has_fired=all(result is mark for result in results), patched="`keras.ops.stft` and `istft`"
    )
