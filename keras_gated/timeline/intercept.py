"""Temporary changes to a model's layers, for one call or trace."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras


@contextlib.contextmanager
def overridden(changes: Iterable[tuple[Any, str, Any]]) -> Iterator[None]:
    """Set `(object, attribute, value)` for each change, unseen by Keras's tracking, then restore."""
    missing = object()
    undo = []
    try:
        for target, name, value in changes:
            undo.append((vars(target), name, vars(target).get(name, missing)))
            vars(target)[name] = value
        yield
    finally:
        for attributes, name, old in reversed(undo):
            if old is missing:
                del attributes[name]
            else:
                attributes[name] = old


def intercepted(
    layers: Iterable[keras.Layer], handler: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Route each layer's `call` through `handler(layer, call, *args, **kwargs)`."""

    def route(layer: keras.Layer) -> Any:
        return functools.update_wrapper(functools.partial(handler, layer, layer.call), layer.call)

    return overridden([(layer, "call", route(layer)) for layer in layers])
