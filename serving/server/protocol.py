"""The wire format: JSON, optionally followed by raw tensors."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import orjson

from serving import jsonio
from serving.runtime.records import as_array
from serving.server.limits import Refusal
from serving.signature import Tensor

T = TypeVar("T")

HEADER_LENGTH = b"inference-header-content-length"
DTYPES = {
    "BOOL": np.dtype(bool),
    **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
Headers = dict[bytes, bytes]
JSON: Headers = {b"content-type": b"application/json"}
MAX_ID, MAX_RANK = 256, 16
_KINDS = {dict: "an object", list: "an array", str: "a string", bool: "true or false", int: "an integer"}


@dataclass
class Request:
    """A decoded inference request.

    Attributes:
        outputs: The outputs asked for, none meaning all, and for each whether it goes as raw bytes.
        binary: Whether outputs go as raw bytes when none is named.
    """

    id: str | None
    tensors: dict[str, np.ndarray]
    outputs: dict[str, bool]
    binary: bool
    sequence_id: int | str | None
    sequence_start: bool
    sequence_end: bool


def describe(tensor: Tensor) -> dict[str, Any]:
    """A tensor's entry in a model's metadata."""
    shape = [-1, *(size or -1 for size in tensor.shape)]
    return {"name": tensor.name, "datatype": DATATYPES[np.dtype(tensor.dtype)], "shape": shape}


def decode(body: bytes, header_length: bytes | None) -> Request:
    """Parse a request's body, or raise Refusal or RecordError."""
    split = len(body)
    if header_length is not None:
        split = int(header_length) if header_length.isdigit() and len(header_length) < 20 else 0
        if not 0 < split <= len(body):
            raise Refusal(f"Inference-Header-Content-Length must be the JSON's size, at most {len(body)}.")
    text, raw = body[:split], memoryview(body)[split:]
    try:
        message = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise Refusal(f"The request is not valid JSON, which has no NaN or Infinity: {error}.") from None

    tensors = {}
    for entry in _field(message, "inputs", list):
        name, size = _field(entry, "name", str), _field(_parameters(entry), "binary_data_size", int, -1)
        if name in tensors:
            raise Refusal(f"Input {name!r} is given twice.")
        if size < 0:
            tensors[name] = _from_json(name, entry, b"true" in text or b"false" in text)
        else:
            tensors[name], raw = _from_bytes(name, entry, size, raw), raw[size:]
    if len(raw):
        raise Refusal(f"The body has {len(raw)} bytes that belong to no input. Check each binary_data_size.")

    parameters = _parameters(message)
    binary = _field(parameters, "binary_data_output", bool, False)
    outputs = {}
    for entry in _field(message, "outputs", list, []):
        wishes = _parameters(entry)
        if wishes.get("classification") or wishes.get("shared_memory_region"):
            raise Refusal("The classification and shared memory extensions are not supported.")
        outputs[_field(entry, "name", str)] = _field(wishes, "binary_data", bool, binary)
    sequence_id = parameters.get("sequence_id")
    if sequence_id is not None and (type(sequence_id) not in (int, str) or len(str(sequence_id)) > MAX_ID):
        raise Refusal(f"sequence_id must be an integer, or a string of up to {MAX_ID} characters.")
    start, end = (_field(parameters, key, bool, False) for key in ("sequence_start", "sequence_end"))
    if (start or end) and not sequence_id:
        raise Refusal('sequence_start and sequence_end need a sequence_id other than 0 and "".')
    request_id = _field(message, "id", str, "") or None
    return Request(request_id, tensors, outputs, binary, sequence_id or None, start, end)


def encode(model: str, request: Request, results: Mapping[str, np.ndarray]) -> tuple[bytes, Headers]:
    """Return a response's body and headers."""
    entries, raw = [], []
    for name, binary in (request.outputs or dict.fromkeys(results, request.binary)).items():
        block = results[name]
        entry: dict[str, Any] = {"name": name, "datatype": DATATYPES[block.dtype], "shape": block.shape}
        if binary:
            raw.append(block.tobytes())
            entry["parameters"] = {"binary_data_size": block.nbytes}
        else:
            entry["data"] = jsonio.array(block.ravel())
        entries.append(entry)
    echo = {} if request.id is None else {"id": request.id}
    text = jsonio.dumps({"model_name": model, "model_version": "1", **echo, "outputs": entries})
    if not raw:
        return text, JSON
    return b"".join([text, *raw]), {
        b"content-type": b"application/octet-stream",
        HEADER_LENGTH: b"%d" % len(text),
    }


def _field(parent: Any, key: str, kind: type[T], default: T | None = None) -> T:
    if type(parent) is not dict:
        raise Refusal(f"Expected a JSON object with {key!r}, not {type(parent).__name__}.")
    value = parent.get(key)
    value = default if value is None else value
    if type(value) is not kind:
        raise Refusal(f"{key!r} must be {_KINDS[kind]}, and is {'missing' if value is None else 'not'}.")
    return value


def _parameters(parent: Any) -> dict[str, Any]:
    return _field(parent, "parameters", dict, {})


def _layout(name: str, entry: dict[str, Any]) -> tuple[np.dtype, list[int]]:
    datatype, shape = _field(entry, "datatype", str), _field(entry, "shape", list)
    if datatype not in DTYPES:
        raise Refusal(f"Input {name!r} has datatype {datatype!r:.20}. Use one of {', '.join(DTYPES)}.")
    if len(shape) > MAX_RANK or not all(type(size) is int and size > 0 for size in shape):
        raise Refusal(f"Input {name!r} is empty or has a bad shape, {shape!r:.80}. Every size is 1 or more.")
    return DTYPES[datatype], shape


def _from_bytes(name: str, entry: dict[str, Any], size: int, raw: memoryview) -> np.ndarray:
    dtype, shape = _layout(name, entry)
    if not math.prod(shape) * dtype.itemsize == size <= len(raw):
        raise Refusal(
            f"Input {name!r} of shape {shape} needs {math.prod(shape) * dtype.itemsize} bytes, but its "
            f"binary_data_size is {size} and the body has {len(raw)} left."
        )
    return np.frombuffer(raw[:size], dtype).reshape(shape)


def _from_json(name: str, entry: dict[str, Any], may_hold_booleans: bool) -> np.ndarray:
    (dtype, shape), data = _layout(name, entry), _field(entry, "data", list)
    if may_hold_booleans and dtype.kind != "b":
        jsonio.refuse_booleans(name, data)
    array = as_array(Tensor(name, dtype.name, tuple(shape)), data)
    if array.size != math.prod(shape) or (array.ndim > 1 and array.squeeze().shape != _squeezed(shape)):
        raise Refusal(f"Input {name!r} declares shape {shape}, but its data has shape {list(array.shape)}.")
    return array.reshape(shape)


def _squeezed(shape: list[int]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
