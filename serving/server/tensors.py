"""A tensor's values on the wire, as JSON or as raw bytes.

Long tensors are converted a piece at a time, so that memory stays near their size and other threads get
their turns.
"""

import math
import re
import struct
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import orjson
import simdjson

from serving import jsonio
from serving.runtime.records import check_values
from serving.server.limits import Limits, Refusal, require_within
from serving.signature import Tensor

DTYPES = {
    "BOOL": np.dtype(bool),
    **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
    "BYTES": np.dtype(object),
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
DTYPES["BF16"] = np.dtype("<u2")  # the upper half of a float32
MAX_RANK, MAX_TENSORS = 16, 1024
PIECE = 2**17  # bytes
_DATA = re.compile(rb'"data"\s*+:\s*+\[')
_ELEMENT = re.compile(rb'"(?:[^"\\]++|\\.)*+"|[^\s\[\],]++')
_THREAD = threading.local()
_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b"[],"))


def from_bytes(name: str, datatype: str, shape: Sequence[int], raw: memoryview, limits: Limits) -> np.ndarray:
    """Read a binary tensor, without a copy where its type allows."""
    count, dtype = math.prod(shape), DTYPES[datatype]
    if datatype == "BYTES":
        require_within(count, limits.max_strings, "strings")
        strings, start = np.empty(count, object), 0
        for index in range(count):
            stop = start + 4 + int.from_bytes(raw[start : start + 4], "little")
            strings[index], start = bytes(raw[start + 4 : stop]), stop
            if stop > len(raw):
                break
        if start != len(raw):
            raise Refusal(f"Input {name!r} does not hold {count} strings, each after its length in 4 bytes.")
        return strings.reshape(shape)
    if count * dtype.itemsize != len(raw):
        raise Refusal(
            f"Input {name!r} of shape {list(shape)} needs {count * dtype.itemsize} bytes, but its "
            f"binary_data_size is {len(raw)}."
        )
    values = np.frombuffer(raw, dtype).reshape(shape)
    return (values.astype(np.uint32) << 16).view(np.float32) if datatype == "BF16" else values


class JsonArray(NamedTuple):
    """Where the text of an array lies in a body. It may not be valid JSON."""

    body: bytes
    start: int
    stop: int

    def pieces(self) -> Iterator[bytes]:
        """The text, cut at some of its commas, which are left out."""
        start = self.start
        while (stop := self.body.find(b",", start + PIECE, self.stop)) > 0:
            yield self.body[start:stop]
            start = stop + 1
            time.sleep(0)  # hands the interpreter to the event loop, if that is waiting
        yield self.body[start : self.stop]

    def items(self) -> int:
        """How many values it has, if they are numbers."""
        return sum(piece.count(b",") + 1 for piece in self.pieces())


def set_numbers_aside(body: bytes, size: int) -> tuple[bytes, dict[bytes, JsonArray]]:
    """The first `size` bytes, with a mark in place of each `data` that holds no strings, and those arrays.

    A JSON parser would go through all their numbers, with no pause for other threads.
    """
    kept, arrays, end, position = list[bytes](), dict[bytes, JsonArray](), 0, 0
    while len(arrays) < MAX_TENSORS and (found := _DATA.search(body, position, size)):
        start, position = found.end() - 1, size
        for byte in b'}"{':
            position = index if (index := body.find(byte, start, position)) > 0 else position
        stop = body.rfind(b"]", start, position) + 1
        if stop and body[found.start() - 1] != ord("\\") and body[stop:position].strip() in (b"", b","):
            kept += body[end:start], (mark := b'{"array":%d}' % len(arrays))
            arrays[mark], end = JsonArray(body, start, stop), stop
    return b"".join([*kept, body[end:size]]), arrays


def from_json(name: str, datatype: str, shape: Sequence[int], data: JsonArray, limits: Limits) -> np.ndarray:
    """Read an array, flat or nested. Null and NaN are missing values."""
    body, start, stop = data
    if not body.startswith(b"[", start):
        raise Refusal(f"Input {name!r} needs 'data', an array, or else a binary_data_size.")
    if datatype == "BYTES":
        return _strings(name, shape, body[start:stop], limits)
    if body.find(b'"', start, stop) > 0 or body.find(b"{", start, stop) > 0:
        raise Refusal(f"Input {name!r} has datatype {datatype}, but holds text or objects. Give numbers.")
    dtype = np.dtype(np.float32) if datatype == "BF16" else DTYPES[datatype]
    is_nested = body.find(b"[", start + 1, stop) > 0 or body.find(b"]", start, stop - 1) > 0
    if stop - start <= PIECE and not is_nested:
        values = _numbers(name, dtype, body[start:stop])
    else:
        _check_shape(name, shape, [data.items()])
        if is_nested:
            _check_nesting(
                name, shape, b",".join(piece.translate(None, _ALL_BUT_STRUCTURE) for piece in data.pieces())
            )
        flat = (b"[%b]" % piece.replace(b"[", b" ").replace(b"]", b" ") for piece in data.pieces())
        values = np.concatenate([_numbers(name, dtype, piece) for piece in flat])
    _check_shape(name, shape, [len(values)])
    return values.reshape(shape)


def _numbers(name: str, dtype: np.dtype, flat: bytes) -> np.ndarray:
    if not hasattr(_THREAD, "parser"):
        _THREAD.parser = simdjson.Parser()
    try:
        kind, parsed_as = ("d", np.float64) if dtype.kind == "f" else ("i", np.int64)
        parser: Any = (
            _THREAD.parser if len(flat) < 2 * PIECE else simdjson.Parser()
        )  # a parser keeps its memory
        values: np.ndarray = np.frombuffer(parser.parse(flat).as_buffer(of_type=kind), parsed_as)
    except TypeError, ValueError, RuntimeError, OverflowError:  # null, true, or 2.0 among integers
        try:  # JSON has no NaN, but Python and tritonclient write it
            listed = orjson.loads(flat.replace(b"NaN", b"null"))
        except orjson.JSONDecodeError as error:
            raise Refusal(f"Input {name!r} is not valid JSON, which has no Infinity: {error.msg}.") from None
        if dtype.kind != "b":
            jsonio.refuse_booleans(name, listed)
        values = np.array(listed, float if None in listed else None)
    if dtype == np.float32 and values.dtype == np.float64:
        with suppress(FloatingPointError), np.errstate(over="raise"):
            return values.astype(dtype)
    return check_values(Tensor(name, dtype.name, (None,), allow_missing=dtype.kind == "f"), values)


def _strings(name: str, shape: Sequence[int], data: bytes, limits: Limits) -> np.ndarray:
    require_within(count := math.prod(shape), limits.max_strings, "strings")
    strings, structure, end = [], bytearray(), 0
    for found in islice(_ELEMENT.finditer(data), count + 1):
        if not found[0].startswith((b'"', b"null")):
            raise Refusal(f"Input {name!r} has datatype BYTES, but holds {found[0]!r:.40}. Give strings.")
        try:
            strings.append(orjson.loads(found[0]))
        except orjson.JSONDecodeError:
            raise Refusal(f"Input {name!r} holds {found[0]!r:.40}, which is not valid Unicode.") from None
        structure += data[end : found.start()]
        end = found.end()
    if len(strings) != count:
        raise Refusal(f"Input {name!r} declares shape {list(shape)}, but does not hold {count} strings.")
    _check_nesting(name, shape, bytes(structure + data[end:]).translate(None, _ALL_BUT_STRUCTURE))
    return np.array(strings, object).reshape(shape)


def _check_nesting(name: str, shape: Sequence[int], structure: bytes) -> None:
    """Check an array by its brackets and commas alone, before any value is made."""
    rank = len(head := structure[: MAX_RANK + 1]) - len(head.lstrip(b"["))
    found: list[int] = []
    for depth in range(1, rank + 1):
        inner = structure.count(b",", 0, structure.find(b"]" * depth)) + 1
        found.insert(0, inner // math.prod(found) or 1)
    _check_shape(name, shape, found)
    regular = b""
    for size in reversed(found):
        if size * (len(regular) + 1) > len(structure):
            break
        regular = b"[%b%b]" % ((regular + b",") * (size - 1), regular)
    if regular != structure:
        raise Refusal(f"Input {name!r} is not a regular array: its rows differ in length or depth.")


def _check_shape(name: str, shape: Sequence[int], found: Sequence[int]) -> None:
    is_flat = len(found) == 1 and found[0] == math.prod(shape)
    if not is_flat and [n for n in found if n != 1] != [n for n in shape if n != 1]:
        raise Refusal(f"Input {name!r} declares shape {list(shape)}, but its data has shape {list(found)}.")


def to_bytes(block: np.ndarray) -> list[bytes]:
    """A binary tensor, in pieces."""
    if block.dtype.kind == "O":
        return [
            b"".join([struct.pack("<I", len(encoded)) + encoded for encoded in map(str.encode, piece)])
            for piece in _pieces(block)
        ]
    return [block.tobytes()] if block.nbytes <= PIECE else [piece.tobytes() for piece in _pieces(block)]


def to_json(block: np.ndarray) -> list[bytes]:
    """The items of a flat JSON array, in pieces."""
    return [
        (b"," if index else b"") + jsonio.dumps(jsonio.array(piece))[1:-1]
        for index, piece in enumerate(_pieces(block))
    ]


def _pieces(block: np.ndarray) -> list[np.ndarray]:
    flat, size = block.ravel(), PIECE // 8
    return [flat[start : start + size] for start in range(0, len(flat), size)]
