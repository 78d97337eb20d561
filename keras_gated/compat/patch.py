"""Wraps an attribute of Keras's for the whole process, for as long as any thread needs it."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

Function = Callable[..., Any]


class Patch:
    """`wrap` takes the usual function. What it returns must behave as usual for a thread that did not ask."""

    def __init__(self, owner: object, name: str, wrap: Callable[[Function], Function]) -> None:
        self._owner, self._name, self._wrap = owner, name, wrap
        self._lock, self._users = threading.Lock(), 0

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._usual = getattr(self._owner, self._name)
                setattr(self._owner, self._name, self._wrap(self._usual))
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    setattr(self._owner, self._name, self._usual)


def require_effect(has_fired: bool, patched: str) -> None:
    """Stop if a patch has no effect, since padding would then reach the results in silence."""
    if not has_fired:
        raise RuntimeError(
            f"keras-gated's patch of {patched} has no effect on Keras {keras.__version__} with TensorFlow "
            f"{tf.__version__}. Install the versions that keras-gated requires, and remove any other "
            "library's patch of it."
        )
