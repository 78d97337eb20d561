"""Reads .npy and .npz files a record at a time. Nothing is unpickled."""

import math
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from serving.errors import ServingError
from serving.files.source import POSITIONS, Item, ReadOptions, Source, choose_features, find_column, find_id
from serving.records import describe_shape
from serving.signature import Tensor


@dataclass
class _Stored:
    """An array in a file or an archive, of which only the header has been read."""

    name: str
    open: Callable[[], IO[bytes]]

    def __post_init__(self) -> None:
        with self.open() as file:
            header = (
                npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            )
            self.shape, self.fortran, self.dtype = header(file)
            self.start = file.tell()
        if self.dtype.hasobject:
            raise ServingError(
                f"{self.name} holds pickled objects, which could run code. Save sequences of different "
                "lengths with numpy.savez(path, *sequences), or as Parquet."
            )

    def whole(self) -> np.ndarray:
        with self.open() as file:
            return npy.read_array(file, allow_pickle=False)

    def rows(self) -> Iterator[np.ndarray]:
        if self.fortran:
            yield from map(np.asarray, self.whole())
            return
        size = self.dtype.itemsize * math.prod(self.shape[1:])
        with self.open() as file:
            file.seek(self.start)
            for index in range(self.shape[0]):
                if len(data := file.read(size)) < size:
                    raise ServingError(f"{self.name} is cut short at index {index}. Copy or save it again.")
                yield np.frombuffer(data, self.dtype).reshape(self.shape[1:])


def read_npy(path: Path, inputs: Sequence[Tensor], options: ReadOptions) -> Source:
    """Open a batch, whose first axis counts the records."""
    if len(inputs) > 1 or options.id_column or options.features:
        raise ServingError("A .npy file holds one input and no names. Use .npz, with an array for each.")
    array = _Stored(path.name, lambda: path.open("rb"))
    if not _is_batch(inputs[0], array):
        raise ServingError(
            f"It has shape {array.shape}, but the model takes records of {describe_shape(inputs[0])}, "
            "stacked on a first axis. Save one sequence as sequence[None]."
        )
    items = (Item(i, f"{path.name}, index {i}", [[row]]) for i, row in enumerate(array.rows()))
    return Source(items, array.shape[0], [], POSITIONS)


def read_npz(path: Path, inputs: Sequence[Tensor], options: ReadOptions) -> Source:
    """Open an archive of one array for each sequence, named by its id, or of a batch for each input."""
    archive = zipfile.ZipFile(path)
    arrays = {
        name.removesuffix(".npy"): _Stored(name, partial(archive.open, name)) for name in archive.namelist()
    }
    id_name, lengths_name = find_id(list(arrays), options), find_column(list(arrays), "lengths")
    batches = [n for n, a in arrays.items() if n not in (id_name, lengths_name) and _is_batch(inputs[0], a)]
    # Arrays of (steps, 1) are sequences, though each could pass for a batch without its last axis.
    if all(len(arrays[n].shape) == len(inputs[0].shape) and arrays[n].shape[-1] == 1 for n in batches):
        batches = []
    if len(inputs) == 1 and not (batches or options.features or options.id_column):
        each = (Item(key, f"{path.name}, array {key!r}", [[array.whole()]]) for key, array in arrays.items())
        return Source(each, len(arrays), [], pa.field("id", pa.string()))

    features = choose_features(inputs, list(arrays), batches if len(batches) == 1 else [], options)
    used = [*filter(None, [id_name, lengths_name]), *(name for names in features for name in names)]
    counts = {name: arrays[name].shape[0] if arrays[name].shape else 0 for name in used}
    if len(set(counts.values())) > 1:
        raise ServingError(f"Its arrays hold different numbers of records: {counts}.")
    total = counts[used[0]]
    ids = arrays[id_name].whole().astype(str).tolist() if id_name else range(total)
    lengths = arrays[lengths_name].whole().tolist() if lengths_name else None

    def items() -> Iterator[Item]:
        columns = [zip(*(arrays[name].rows() for name in names), strict=True) for names in features]
        for index, values in enumerate(zip(*columns, strict=True)):
            item = Item(ids[index], f"{path.name}, index {index}", values)
            yield item if lengths is None else _unpadded(inputs, item, lengths[index])

    return Source(items(), total, features, pa.field(id_name, pa.string()) if id_name else POSITIONS)


def _is_batch(tensor: Tensor, array: _Stored) -> bool:
    return len(array.shape) - len(tensor.shape) in ((0, 1) if tensor.shape[-1:] == (1,) else (1,))


def _unpadded(inputs: Sequence[Tensor], item: Item, length: int) -> Item:
    """Drop the zeros after a sequence or, as Keras's `pad_sequences` puts them, before it."""
    timed = [v for t, values in zip(inputs, item.values, strict=True) if t.clock is not None for v in values]
    if type(length) is not int or not all(value.ndim and 0 <= length <= len(value) for value in timed):
        return item._replace(fault=f"its length, {length}, is not a whole number of the steps it has.")
    if not any(value[length:].any() for value in timed):
        kept = slice(length)
    elif length and not any(value[:-length].any() for value in timed):
        kept = slice(-length, None)
    else:
        return item._replace(fault=f"neither end is zero padding for a length of {length}. Pad with zeros.")
    pairs = zip(inputs, item.values, strict=True)
    return item._replace(values=[[v if t.clock is None else v[kept] for v in values] for t, values in pairs])
