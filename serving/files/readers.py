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
from serving.files import windows
from serving.files.source import ReadOptions, Source
from serving.runtime.records import Record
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


def open_source(path: Path, inputs: Sequence[Tensor], options: ReadOptions, scratch: Path) -> Source:
    """Open any supported input, which may use a folder for its own files.

    Whatever is wrong with the input, now or later, is a ServingError.
    """
    name = ".parquet" if path.is_dir() else path.name.lower()
    reader = next((reader for ending, reader in READERS.items() if name.endswith(ending)), None)
    if reader is None:
        raise ServingError(f"Cannot read {path}: its name must end in .parquet, .jsonl, .npy, .npz or .csv.")
    if (options.time_column or options.time_format) and reader[0] not in ("parquet", "csv_table"):
        raise ServingError(
            "--time-column and --time-format are for long tables, which must be CSV or Parquet."
        )
    if options.window:
        inputs = windows.with_free_length(inputs, options.window)
    read = getattr(importlib.import_module(f"serving.files.{reader[0]}"), reader[1])
    with _explained(path):
        source = read(path, inputs, options, scratch)
    if options.window and source.end_field is None:
        source = windows.of_records(source, inputs, options)

    def explained(records: Iterable[Record]) -> Iterator[Record]:
        with _explained(path):
            yield from records

    return dataclasses.replace(source, records=explained(source.records))


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:  # Arrow's is an ArrowException too
        raise
    except ServingError as error:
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
        # An error with a number, or one about threads, is the system's and not the file's.
        is_systems = getattr(error, "errno", None) or "thread" in str(error)
        cause = f"{error}" if is_systems else f"it is damaged, or not what its name says ({error})"
        raise ServingError(f"Cannot read {path}: {cause}.") from error
