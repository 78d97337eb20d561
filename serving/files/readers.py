"""Chooses a reader by the file's name."""

import dataclasses
import importlib
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from csv import Error as CsvError
from pathlib import Path

import pyarrow as pa

from serving.errors import ServingError
from serving.files.source import Item, ReadOptions, Source
from serving.signature import Tensor

_TEXT = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], ("jsonl", "read")),
    **dict.fromkeys([".csv", ".tsv", ".txt"], ("csv_table", "read")),
}
# The module and function for each ending. Only the one in use is imported.
READERS = {
    **dict.fromkeys([".parquet", ".parq", ".pq"], ("parquet", "read")),
    ".npy": ("numpy_files", "read_npy"),
    ".npz": ("numpy_files", "read_npz"),
    **_TEXT,
    **{f"{ending}.gz": reader for ending, reader in _TEXT.items()},
}


def open_source(path: Path, inputs: Sequence[Tensor], options: ReadOptions) -> Source:
    """Open any supported input. Whatever goes wrong in reading it, now or later, is a ServingError."""
    name = ".parquet" if path.is_dir() else path.name.lower()
    reader = next((reader for ending, reader in READERS.items() if name.endswith(ending)), None)
    if reader is None:
        raise ServingError(f"Cannot read {path}: its name must end in .parquet, .jsonl, .npy, .npz or .csv.")
    if options.time_column and reader[0] not in ("parquet", "csv_table"):
        raise ServingError("--time-column is for long tables, which must be CSV or Parquet.")
    with _explained(path):
        source = getattr(importlib.import_module(f"serving.files.{reader[0]}"), reader[1])(
            path, inputs, options
        )

    def items(items: Iterable[Item]) -> Iterator[Item]:
        with _explained(path):
            yield from items

    return dataclasses.replace(source, items=items(source.items))


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (ServingError, PermissionError) as error:
        raise ServingError(f"Cannot read {path}. {error}") from None
    except UnicodeDecodeError:
        raise ServingError(f"Cannot read {path}: it is not UTF-8 text. Save it as UTF-8.") from None
    except (
        ValueError,
        OSError,
        EOFError,
        CsvError,
        zlib.error,
        zipfile.BadZipFile,
        pa.ArrowException,
    ) as error:
        raise ServingError(
            f"Cannot read {path}: it is damaged, or not what its name says ({error})."
        ) from error
