"""Notices a step that changes something in Python, as a counter or a random generator does.

Such a step must be called for every time step, so it cannot be compiled.
"""

import functools
import itertools
import random
import types
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np

from keras_gated.compat import private

_MAX_DEPTH = 6
_PACKAGES = ("keras.", "keras_gated.", "tensorflow.", "torch.", "jax.", "numpy.")


def python_state(cell: keras.Layer) -> list[Any]:
    """What the cell's own code can reach: its attributes, and the closures and globals of its functions."""
    seen: set[int] = set()

    def visit(value: Any, depth: int) -> Iterator[Any]:
        if isinstance(value, bool | int | float | str | itertools.count):
            yield repr(value)
        elif isinstance(value, np.ndarray):
            yield hash(value.tobytes())
        elif isinstance(value, np.random.Generator):
            yield repr(value.bit_generator.state)
        elif isinstance(value, np.random.RandomState):
            yield from visit(value.get_state(), depth)
        elif isinstance(value, random.Random):
            yield hash(value.getstate())
        elif depth < _MAX_DEPTH and id(value) not in seen:
            if not isinstance(value, tuple):
                seen.add(id(value))
                yield _Identity(value)
            for part in _parts(value):
                yield from visit(part, depth + 1)

    return [hash(random.getstate()), *visit(np.random.get_state(), 0), *visit(cell, 0)]


class _Identity:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, list | tuple | set):
        return list(value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, types.FunctionType):
        if _is_library(value):
            return []
        names = [name for name in value.__code__.co_names if name in value.__globals__]
        return [*(cell.cell_contents for cell in value.__closure__ or ()), *map(value.__globals__.get, names)]
    classes = [kind for kind in type(value).__mro__[:-1] if not _is_library(kind)]
    methods = [v for kind in classes for k, v in vars(kind).items() if k == "__call__" or k[:2] != "__"]
    if isinstance(value, keras.Layer) and (classes or hasattr(value, "gates")):
        skipped = {*private.layer_attributes(), "_scratch"}
        return [*(v for k, v in vars(value).items() if k not in skipped), *methods]
    if _is_library(type(value)) or isinstance(value, types.ModuleType | type):
        return []
    return [*getattr(value, "__dict__", {}).values(), *methods]


def _is_library(code: Any) -> bool:
    return f"{code.__module__}.".startswith((*_PACKAGES, "builtins.", "abc.", "_abc."))
