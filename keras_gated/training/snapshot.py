"""Tells whether a trace of a model may have gone stale."""

import operator
import types
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_gated.compat import private

_LIBRARIES = ("keras.", "keras_gated.", "tensorflow.", "numpy.")
_SCALARS = (type(None), bool, int, float, str, bytes)


class Snapshot:
    """The attributes of a model's layers, losses, metrics and optimizer, at one moment.

    Keras's code and ours read nothing else. A user's layer, cell, loss or function may read anything in
    Python, so a snapshot that meets one matches no other.
    """

    def __init__(self, model: keras.Model) -> None:
        self._values: list[Any] = []
        self._objects: list[Any] = []
        self._seen: set[int] = set()
        self._has_user_code = False
        self._visit(model)

    def matches(self, other: Snapshot) -> bool:
        """Whether the model computed the same function at both moments."""
        if self._has_user_code or other._has_user_code or self._values != other._values:
            return False
        return len(self._objects) == len(other._objects) and all(
            map(operator.is_, self._objects, other._objects, strict=False)
        )

    def _visit(self, value: Any) -> None:
        if isinstance(value, _SCALARS):
            self._values.append(repr(value))
        elif isinstance(value, types.ModuleType):
            self._values.append(value.__name__)
        elif isinstance(value, np.ndarray | np.generic):
            self._values.append((value.shape, hash(value.tobytes())))
        elif isinstance(value, Mapping):
            self._visit(list(value.items()))
        elif isinstance(value, list | tuple | set | frozenset):
            self._values.append(len(value))
            for item in value:
                self._visit(item)
        else:
            self._objects.append(value)
            if id(value) not in self._seen:
                self._seen.add(id(value))
                self._look_inside(value)

    def _look_inside(self, value: Any) -> None:
        is_code = isinstance(value, type | types.FunctionType | types.MethodType)
        module = f"{(value if is_code else type(value)).__module__}."
        if not module.startswith(_LIBRARIES) or isinstance(value, tf.types.experimental.Callable):
            self._has_user_code = True
        elif isinstance(value, keras.Variable):
            self._visit([value.trainable, value.regularizer, value.constraint])
        elif isinstance(value, types.MethodType):
            self._visit(value.__self__)
        elif isinstance(value, types.FunctionType):
            self._visit([cell.cell_contents for cell in value.__closure__ or ()])
        elif not is_code and module.startswith("keras") and not isinstance(value, keras.KerasTensor):
            self._visit(private.settings(value))
