"""JSON for values that hold arrays."""

import json
from itertools import chain
from typing import Any

import numpy as np
import orjson

from serving.errors import RecordError


def dumps(value: Any) -> bytes:
    """Encode quickly. Arrays inside `value` go through `array` first."""
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def array(values: np.ndarray) -> Any:
    """Prepare an array for `dumps`. NaN and Infinity are spelled out, where orjson would write null."""
    if values.dtype.kind == "O":
        return values.tolist()
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        return orjson.Fragment(json.dumps(values.tolist(), separators=(",", ":")))
    return np.ascontiguousarray(values) if values.ndim else values[()]


def refuse_booleans(name: str, level: list[Any]) -> None:
    """Raise RecordError for true or false at any depth, which NumPy would read as 1 or 0 among numbers."""
    while level:
        if bool in set(map(type, level)):
            raise RecordError(f"input {name!r} holds true or false. Give numbers.")
        level = list(chain.from_iterable(value for value in level if type(value) is list))
