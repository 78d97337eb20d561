"""What every reader takes and gives, and how a file's columns become a model's inputs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from serving.errors import RecordError, ServingError
from serving.records import Record, as_array, check_record
from serving.signature import Tensor


@dataclass(frozen=True)
class ReadOptions:
    """How to read an input file.

    Attributes:
        id_column: The column that names each sequence. By default `id`, if there is one.
        time_column: The column that orders a long table's steps. By default `time`, in a long table.
        features: For each input, its columns as "a,b,c" or "INPUT=a,b,c". By default the column that has
            the input's name, or else all the columns that could be features.
        decimal: The decimal mark of numbers written as text. By default the numbers must show it.
        dates: How to read 01/02/2024. By default the dates must show it.
    """

    id_column: str | None = None
    time_column: str | None = None
    features: Sequence[str] = ()
    decimal: Literal["point", "comma"] | None = None
    dates: Literal["day-first", "month-first"] | None = None


class Item(NamedTuple):
    """One sequence as read.

    Attributes:
        id: Its id, or its position from 0 in a file without ids.
        place: Where a person finds it.
        values: For each input, the values of its columns.
        fault: Why it cannot be used, if the reader already knows.
    """

    id: Any
    place: str
    values: Sequence[Sequence[Any]] = ()
    fault: str | None = None


@dataclass(frozen=True)
class Source:
    """An opened input: its items in order, their number if known, and the columns chosen for each input."""

    items: Iterable[Item]
    total: int | None
    features: Sequence[Sequence[str]]
    id_field: pa.Field


POSITIONS = pa.field("id", pa.int64())


def list_files(path: Path) -> list[Path]:
    """The file itself, or a folder's Parquet files in order of name, without its hidden and marker files."""
    if not path.exists():
        raise ServingError(f"Cannot read {path}: there is no such file or folder.")
    if not path.is_dir():
        return [path]
    files = [
        file
        for file in sorted(path.rglob("*"))
        if file.is_file()
        and file.suffix.lower() in (".parquet", ".parq", ".pq", "")
        and not any(part.startswith(("_", ".")) for part in file.relative_to(path).parts)
    ]
    if not files:
        raise ServingError(f"The folder {path} holds no .parquet files.")
    return files


def fold(name: str) -> str:
    """Reduce a column's name to what stays the same however people type it."""
    return " ".join(name.replace("_", " ").casefold().split())


def find_column(names: Sequence[str], wanted: str) -> str | None:
    """Return the file's own spelling of a column, or None."""
    matches = [n for n in names if n == wanted] or [n for n in names if fold(n) == fold(wanted)]
    if len(matches) > 1:
        raise ServingError(f"There are {len(matches)} columns named {wanted!r}. Rename all but one.")
    return matches[0] if matches else None


def require_column(names: Sequence[str], wanted: str, option: str) -> str:
    """Return the file's own spelling of a column that must be there."""
    if (name := find_column(names, wanted)) is None:
        raise ServingError(f"There is no column {wanted!r} among {list(names)}. Choose one with {option}.")
    return name


def find_id(names: Sequence[str], options: ReadOptions) -> str | None:
    """Return the id column, which is optional unless the user named it."""
    if options.id_column is None:
        return find_column(names, "id")
    return require_column(names, options.id_column, "--id-column")


def width(tensor: Tensor) -> int:
    """How many columns of plain numbers an input takes."""
    return (tensor.shape[-1] or 1) if len(tensor.shape) > (tensor.clock is not None) else 1


def choose_features(
    inputs: Sequence[Tensor], names: Sequence[str], candidates: Sequence[str], options: ReadOptions
) -> list[list[str]]:
    """Return the columns for each input. `candidates` are those that a single input takes by default."""
    chosen: dict[str, list[str]] = {}
    known = [tensor.name for tensor in inputs]
    for choice in options.features:
        target, _, columns = choice.partition("=")
        if target not in known or not columns:
            if len(inputs) > 1:
                raise ServingError(f"Write --features INPUT=COLUMN,... where INPUT is one of {known}.")
            target, columns = known[0], choice
        chosen.setdefault(target, []).extend(
            require_column(names, column.strip(), "--features") for column in columns.split(",")
        )
    for tensor in inputs:
        if tensor.name not in chosen:
            own = find_column(names, tensor.name)
            if len(inputs) == 1 and candidates and len(candidates) in (1, width(tensor)):
                chosen[tensor.name] = list(candidates)
            elif own is not None:
                chosen[tensor.name] = [own]
            else:
                prefix = f"{tensor.name}=" if len(inputs) > 1 else ""
                raise ServingError(
                    f"Cannot tell which of the columns {list(names)} feed the input {tensor.name!r}, of "
                    f"width {width(tensor)}. Name them in its order with --features {prefix}COLUMN,..."
                )
    return [chosen[name] for name in known]


def assemble(inputs: Sequence[Tensor], values: Sequence[Sequence[Any]]) -> Record:
    """Return an item's values as a checked record, or raise RecordError."""
    arrays = [_join(tensor, given) for tensor, given in zip(inputs, values, strict=True)]
    return check_record(inputs, arrays if len(inputs) > 1 else arrays[0])


def _join(tensor: Tensor, values: Sequence[Any]) -> np.ndarray:
    """Put one value for each feature side by side; or pass on a value that holds all the features."""
    arrays = [value if type(value) is np.ndarray else as_array(tensor, value) for value in values]
    if len(arrays) == 1:
        lacks_unit_axis = tensor.shape[-1:] == (1,) and arrays[0].ndim == len(tensor.shape) - 1
        return arrays[0][..., None] if lacks_unit_axis else arrays[0]
    try:
        block = np.array(arrays)
    except ValueError:
        shapes = [array.shape for array in arrays]
        raise RecordError(f"the columns of input {tensor.name!r} differ in length: {shapes}.") from None
    return block.transpose(*range(1, block.ndim), 0)
