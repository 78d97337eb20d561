"""Reads JSON Lines: on each line a sequence, bare or in an object."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import orjson
import pyarrow as pa

from serving import jsonio
from serving.errors import RecordError, ServingError
from serving.files.filling import fill
from serving.files.opening import open_text
from serving.names import canonical, find_column
from serving.runtime.records import Origin, Record
from serving.signature import Layout, Tensor
from serving.tables.columns import choose_features, find_id
from serving.tables.options import ReadOptions
from serving.tables.source import POSITIONS, Source

MAX_LINE = 2**28
# JSON has no NaN, but Python's own writer puts it for a missing number.
_NAN_OR_STRING = re.compile(r'NaN|("[^"\\]*+(?:\\.[^"\\]*+)*+"?)')
_KINDS = {dict: "object", str: "string"}
# The keys are learned from the first lines, up to this many lines or characters, so that one bad line
# cannot hide a key.
FIRST_LINES, FIRST_CHARACTERS = 100, 2**20


def read(path: Path, inputs: Sequence[Tensor], options: ReadOptions, layout: Layout | None) -> Source:
    """Open a file. Its first lines decide which keys are the id and the features."""
    kind, keys, lists = _first_keys(path, options, inputs[0])
    id_name, features, rows = None, [], 0
    if kind is dict:
        id_name = find_id(keys, options)
        features = choose_features(inputs, keys, {k: d for k, d in lists.items() if k != id_name}, options)
    elif kind and (len(inputs) > 1 or options.id_column or options.features):
        raise ServingError("Its lines are bare arrays, with no names. Write each line as an object.")

    def records() -> Iterator[Record]:
        nonlocal rows
        for rows, (number, line, row) in enumerate(_lines(path, options), 1):
            record = Record(origin=Origin(None if id_name else rows - 1, f"{path.name}, line {number}"))
            try:
                if isinstance(row, RecordError):
                    raise row
                if type(row) is not kind:
                    raise RecordError(f"expected a JSON {_KINDS.get(kind, 'array')} like the others.")
                if id_name:
                    record.origin = Origin(_id(_field(row, id_name)), record.origin.place)
                elif features and find_id(list(row), options):
                    raise ServingError(
                        f"Line {number} has an id and the first has none. Give every line one."
                    )
                values = [[_field(row, name) for name in names] for names in features] or [[row]]
                if "false" in line or "true" in line:
                    for tensor, given in zip(inputs, values, strict=True):
                        if tensor.dtype != "bool":
                            jsonio.refuse_booleans(tensor.name, given)
                fill(record, inputs, values)
            except RecordError as error:
                record.fault = error.cause
            yield record

    id_field = pa.field(id_name, pa.string()) if id_name else POSITIONS
    return Source(records(), lambda: rows, None, features, id_field)


def _first_keys(path: Path, options: ReadOptions, first: Tensor) -> tuple[Any, list[str], dict[str, int]]:
    """The type of the lines, their keys, and the depth of the keys that could hold the first input."""
    allowed, rank = (dict, list, str) if first.is_text else (dict, list), len(first.shape)
    valid = ((line, row) for _, line, row in _lines(path, options) if isinstance(row, allowed))
    kinds: list[type] = []
    depths: dict[str, list[int]] = {}
    size, texts = 0, set[str]()
    for line, row in islice(valid, FIRST_LINES):
        kinds.append(type(row))
        spelled = {canonical(key): key for key in depths}
        for key in row if isinstance(row, dict) else ():
            name = key if key in depths else spelled.get(canonical(key)) or key
            depths.setdefault(name, []).append(-1 if row[key] == [] else _depth(row[key]))
            if isinstance(row[key], str):
                texts.update([name])
        if (size := size + len(line)) > FIRST_CHARACTERS:
            break
    counts = {key: sum(map(bool, found)) for key, found in depths.items()}
    if first.is_text and not any(counts.values()):
        counts, rank = {key: int(key in texts) for key in depths}, 0
    lists = {
        key: max(depths[key]) if max(depths[key]) > 0 else rank
        for key, count in counts.items()
        if 2 * count > max(counts.values())
    }
    return max(dict.fromkeys(kinds), key=kinds.count, default=None), list(depths), lists


def _depth(value: Any) -> int:
    depth = 0
    while isinstance(value, list):
        depth, value = depth + 1, value[0] if value else None
    return depth


def _lines(path: Path, options: ReadOptions) -> Iterator[tuple[int, str, Any]]:
    """Yield each line that is not blank: its number, its text, and its value or a RecordError."""
    with open_text(path, options, "surrogateescape") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
            if len(line) > MAX_LINE:
                raise ServingError(f"Line {number} is longer than {MAX_LINE:,} characters. Use Parquet.")
            if not line.isspace():
                try:
                    row = orjson.loads(_nan_as_null(line) if "NaN" in line else line)
                except orjson.JSONDecodeError as error:
                    if "memory" in error.msg:  # which is not the line's fault
                        raise MemoryError(error.msg) from error
                    row = RecordError(
                        f"not valid JSON at column {error.pos + 1}, {line[error.pos :][:12].strip()!a} "
                        f"({error.msg}). Each line must be one whole JSON value, in UTF-8 or the --encoding."
                    )
                yield number, line, row


def _nan_as_null(line: str) -> str:
    return _NAN_OR_STRING.sub(lambda found: found[1] or "null", line)


def _field(row: Any, name: str) -> Any:
    if name in row:
        return row[name]
    if (spelled := find_column(list(row), name)) is None:
        raise RecordError(f"the key {name!r} is missing; the line has {list(row)}.")
    return row[spelled]


def _id(value: Any) -> str:
    if type(value) not in (str, int):
        raise RecordError(f"its id is {value!r:.40}. Write an id as text or as a whole number.")
    return str(value)
