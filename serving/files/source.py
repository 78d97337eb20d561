"""What every reader takes and gives."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import pyarrow as pa

from serving.errors import ServingError, check_count
from serving.runtime.records import Record


@dataclass(frozen=True)
class ReadOptions:
    """How to read an input file.

    Attributes:
        id_column: The column that names each sequence. By default `id`, if there is one. "" means none.
        time_column: The column that orders a long table's steps. By default `time`, in a long table.
        features: For each input, its columns as "a,b,c" or "INPUT=a,b,c". By default the columns that the
            export names, or else the one column that could hold the input.
        decimal: The decimal mark of numbers written as text. By default the numbers must show it.
        dates: How to read 01/02/2024. By default the dates must show it.
        time_format: The `strptime` format of times written as text, or "number". By default the one
            that fits the whole column.
        window: Score every run of this many steps, instead of whole sequences.
        stride: The steps from one window to the next. By default 1.
    """

    id_column: str | None = None
    time_column: str | None = None
    features: Sequence[str] = ()
    decimal: Literal["point", "comma"] | None = None
    dates: Literal["day-first", "month-first"] | None = None
    time_format: str | None = None
    window: int | None = None
    stride: int | None = None

    def __post_init__(self) -> None:
        for name, value in (("window", self.window), ("stride", self.stride)):
            check_count(name, 1 if value is None else value)
        if self.stride and not self.window:
            raise ServingError("--stride is the distance between windows. Give --window too.")


POSITIONS = pa.field("id", pa.int64())


@dataclass(frozen=True)
class Source:
    """An opened input.

    Attributes:
        records: In order, with arrays that are not yet checked.
        rows: Once the records are read, how many rows of data the file has, counted apart from them.
        total: The number of records, if it is known beforehand.
        features: The columns chosen for each input.
        id_field: The name and type of the ids.
        end_field: The name and type of the windows' end times, if the records are windows.
        notes: What was made of the file, for the user to check.
    """

    records: Iterable[Record]
    rows: Callable[[], int]
    total: int | None = None
    features: Sequence[Sequence[str]] = ()
    id_field: pa.Field = POSITIONS
    end_field: pa.Field | None = None
    notes: list[str] = field(default_factory=list)


def open_bytes(path: Path) -> pa.NativeFile:
    """Open a file, and unpack it if its name ends in .gz."""
    return pa.input_stream(path, compression="gzip" if path.suffix.lower() == ".gz" else None)


def list_files(path: Path) -> list[Path]:
    """The file itself, or a folder's Parquet files in order of name, without its hidden and marker files."""
    if not path.exists():
        raise ServingError(f"Cannot read {path}: there is no such file or folder.")
    files = list(_walk(path, [path.resolve()])) if path.is_dir() else [path]
    if not files:
        raise ServingError(f"The folder {path} holds no .parquet files.")
    return files


def _walk(folder: Path, above: Sequence[Path]) -> Iterator[Path]:
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith(("_", ".")):
            continue
        if not entry.exists():
            raise ServingError(f"{entry} is a link that leads nowhere. Mend or remove it.")
        if entry.is_dir():
            # A link such as `latest` is another name for rows that are read anyway; a partition's is not.
            real = entry.resolve()
            is_alias = entry.is_symlink() and "=" not in entry.name and real.is_relative_to(above[0])
            if not is_alias and not any(parent.is_relative_to(real) for parent in above):
                yield from _walk(entry, [*above, real])
        elif entry.suffix.lower() in (".parquet", ".parq", ".pq", ""):
            yield entry
