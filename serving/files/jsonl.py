"""Reads JSON Lines: on each line a sequence, bare or in an object."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import orjson
import pyarrow as pa

from serving import jsonio
from serving.errors import RecordError, ServingError
from serving.files.source import POSITIONS, Item, ReadOptions, Source, choose_features, find_column, find_id
from serving.signature import Tensor

MAX_LINE = 2**28


def read(path: Path, inputs: Sequence[Tensor], options: ReadOptions) -> Source:
    """Open a file. Its first valid line decides which keys are the id and the features."""
    first: Any = next((row for _, _, row in _lines(path) if isinstance(row, dict | list)), [])
    id_name, features = None, []
    if isinstance(first, dict):
        id_name = find_id(list(first), options)
        lists = [key for key, value in first.items() if isinstance(value, list)]
        features = choose_features(inputs, list(first), lists, options)
    elif first and (len(inputs) > 1 or options.id_column or options.features):
        raise ServingError("Its lines are bare arrays, with no names. Write each line as an object.")

    def items() -> Iterator[Item]:
        for position, (number, line, row) in enumerate(_lines(path)):
            place = f"{path.name}, line {number}"
            key: str | int | None = None if id_name else position
            try:
                if isinstance(row, RecordError):
                    raise row
                if type(row) is not type(first):
                    raise RecordError(f"expected a JSON {'object' if features else 'array'} like the first.")
                if id_name:
                    key = _id(_field(row, id_name))
                elif features and find_id(list(row), options):
                    raise ServingError(
                        f"Line {number} has an id and the first has none. Give every line one."
                    )
                values = [[_field(row, name) for name in names] for names in features] or [[row]]
                if "false" in line or "true" in line:
                    for tensor, given in zip(inputs, values, strict=True):
                        if tensor.dtype != "bool":
                            jsonio.refuse_booleans(tensor.name, given)
                yield Item(key, place, values)
            except RecordError as error:
                yield Item(key, place, fault=error.cause)

    return Source(items(), None, features, pa.field(id_name, pa.string()) if id_name else POSITIONS)


def _lines(path: Path) -> Iterator[tuple[int, str, Any]]:
    """Yield each line that is not blank: its number, its text, and its value or a RecordError."""
    with io.TextIOWrapper(pa.input_stream(path), encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
            if len(line) > MAX_LINE:
                raise ServingError(f"Line {number} is longer than {MAX_LINE:,} characters. Use Parquet.")
            if not line.isspace():
                try:
                    row = orjson.loads(line)
                except orjson.JSONDecodeError as error:
                    row = RecordError(
                        f"not valid JSON at column {error.pos + 1}, {line[error.pos :][:12].strip()!a} "
                        f"({error.msg}). Each line must be one whole UTF-8 JSON value, with no NaN."
                    )
                yield number, line, row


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
