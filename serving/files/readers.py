"""Chooses a reader by the file's name."""

import importlib
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import replace
from csv import Error as CsvError
from pathlib import Path

import pyarrow as pa

from serving.errors import ServingError
from serving.files.opening import AUDIO, list_files
from serving.runtime.records import Record
from serving.tables.options import ReadOptions
from serving.tables.source import Needs, Source
from serving.tables.table import Table

_TEXT = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], ("jsonl", "read")),
    **dict.fromkeys([".csv", ".tsv", ".txt", ".dat"], ("csv_table", "read")),
}
# The module and function for each ending. Only the one in use is imported.
READERS = {
    **dict.fromkeys([".parquet", ".parq", ".pq", ".parquet.gzip", ".parquet.snappy"], ("parquet", "read")),
    ".npy": ("numpy_files", "read_npy"),
    ".npz": ("numpy_files", "read_npz"),
    **dict.fromkeys(AUDIO, ("audio", "read")),
    **_TEXT,
    **{f"{ending}.gz": reader for ending, reader in _TEXT.items()},
}


def open_source(path: Path, needs: Needs, options: ReadOptions, scratch: Path) -> Source:
    """Open any supported input, which may use a folder for its own files.

    Whatever is wrong with the input, now or later, is a ServingError.
    """
    (module, function), inputs = _reader_of(path), needs.inputs
    if (options.time_column or options.time_format) and module not in ("parquet", "csv_table"):
        raise ServingError(
            "--time-column and --time-format are for long tables, which must be CSV or Parquet."
        )
    if options.window:
        from serving.files import record_windows

        inputs = (
            inputs
            if needs.layout and needs.horizon
            else record_windows.with_free_length(inputs, options.window)
        )
    read = getattr(importlib.import_module(f"serving.files.{module}"), function)
    with explained(path):
        source = read(path, inputs, options, needs.sample_rate if module == "audio" else needs.layout)
        if isinstance(source, Table):
            from serving.tables import long_table

            source = long_table.read(source, replace(needs, inputs=inputs), options, scratch)
        elif options.window:
            source = record_windows.cut(source, inputs, options.window, options.stride or 1)
        elif options.stride:
            raise ServingError("--stride is the distance between windows. Give --window too.")

    def records(found: Iterable[Record]) -> Iterator[Record]:
        with explained(path):
            yield from found

    return replace(source, records=records(source.records))


def open_table(path: Path, options: ReadOptions, names: Sequence[str]) -> Table:
    """Open a long table that has the named columns. Read it inside `explained`."""
    from serving.files import csv_table, parquet

    module, _ = _reader_of(path)
    if module not in ("parquet", "csv_table"):
        raise ServingError("A long table must be CSV or Parquet.")
    return parquet.open_table(path) if module == "parquet" else csv_table.open_table(path, options, names)


def _reader_of(path: Path) -> tuple[str, str]:
    name = path.name.lower()
    if path.is_dir():
        endings = {file.suffix.lower() for file in list_files(path)}
        name = ".wav" if endings.intersection(AUDIO) and ".parquet" not in endings else ".parquet"
    reader = next((reader for ending, reader in READERS.items() if name.endswith(ending)), None)
    if reader is None:
        raise ServingError(
            f"Cannot read {path}: its name must end in .parquet, .jsonl, .npy, .npz, .csv, .wav or .flac."
        )
    return reader


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Make any fault of an input a ServingError that names it."""
    try:
        yield
    except MemoryError:  # Arrow's is an ArrowException too
        raise
    except ServingError as error:
        raise ServingError(f"Cannot read {path}. {error}") from None
    except UnicodeError as error:
        raise ServingError(
            f"Cannot read {path}: it is not {getattr(error, 'encoding', 'such').upper()} text. Name its "
            f"encoding, as in --encoding 'cp1252' or --encoding 'utf-16'."
        ) from None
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
