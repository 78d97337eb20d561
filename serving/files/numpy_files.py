"""Reads .npy and .npz files a record at a time. Nothing is unpickled."""

import math
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from serving.errors import ServingError
from serving.files.filling import fill
from serving.names import find_column
from serving.runtime.records import Origin, Record, describe_shape
from serving.signature import Layout, Tensor
from serving.tables.columns import choose_features, find_id
from serving.tables.options import ReadOptions
from serving.tables.source import POSITIONS, Source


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


def read_npy(path: Path, inputs: Sequence[Tensor], options: ReadOptions, layout: Layout | None) -> Source:
    """Open a batch, whose first axis counts the records."""
    if len(inputs) > 1 or options.id_column or options.features:
        raise ServingError("A .npy file holds one input and no names. Use .npz, with an array for each.")
    array = _Stored(path.name, lambda: path.open("rb"))
    if not _is_batch(inputs[0], array):
        raise ServingError(
            f"It has shape {array.shape}, but the model takes records of {describe_shape(inputs[0])}, "
            "stacked on a first axis. Save one sequence as sequence[None]."
        )
    rows = enumerate(array.rows())
    records = (fill(Record(origin=Origin(i, f"{path.name}, index {i}")), inputs, [[row]]) for i, row in rows)
    return Source(records, lambda: array.shape[0], array.shape[0])


def read_npz(path: Path, inputs: Sequence[Tensor], options: ReadOptions, layout: Layout | None) -> Source:
    """Open an archive of one array for each sequence, named by its id, or of a batch for each input."""
    archive = zipfile.ZipFile(path)
    arrays = {
        name.removesuffix(".npy"): _Stored(name, partial(archive.open, name)) for name in archive.namelist()
    }
    if len(arrays) < len(archive.namelist()):
        raise ServingError("Two of its arrays have the same name. Save it again.")
    id_name, lengths_name = find_id(list(arrays), options), find_column(list(arrays), "lengths")
    batches = [n for n, a in arrays.items() if n not in (id_name, lengths_name) and _is_batch(inputs[0], a)]
    # Arrays of (steps, 1) are sequences, though each could pass for a batch without its last axis.
    if all(len(arrays[n].shape) == len(inputs[0].shape) and arrays[n].shape[-1:] == (1,) for n in batches):
        batches = []
    named = _has_an_array_a_feature(inputs[0], arrays, has_ids=bool(id_name or lengths_name))
    if len(inputs) == 1 and not (batches or named or options.features or options.id_column):
        each = (
            fill(Record(origin=Origin(key, f"{path.name}, array {key!r}")), inputs, [[array.whole()]])
            for key, array in arrays.items()
        )
        return Source(each, lambda: len(arrays), len(arrays), id_field=pa.field("id", pa.string()))

    candidates = {name: len(arrays[name].shape) - 1 for name in batches if len(batches) == 1}
    features = choose_features(inputs, list(arrays), candidates, options)
    used = [*filter(None, [id_name, lengths_name]), *(name for names in features for name in names)]
    counts = {name: arrays[name].shape[0] if arrays[name].shape else 0 for name in used}
    if len(set(counts.values())) > 1:
        raise ServingError(f"Its arrays hold different numbers of records: {counts}.")
    total = counts[used[0]]
    ids = arrays[id_name].whole().astype(str).tolist() if id_name else range(total)
    lengths = arrays[lengths_name].whole().tolist() if lengths_name else []

    def padded() -> Iterator[Record]:
        columns = [zip(*(arrays[name].rows() for name in names), strict=True) for names in features]
        for index, values in enumerate(zip(*columns, strict=True)):
            yield fill(Record(origin=Origin(ids[index], f"{path.name}, index {index}")), inputs, values)

    @cache
    def sides_shown() -> set[str]:
        found = (
            _padded_sides(inputs, record, length) for record, length in zip(padded(), lengths, strict=True)
        )
        return {sides[0] for sides in found if len(sides) == 1}

    def records() -> Iterator[Record]:
        for index, record in enumerate(padded()):
            if lengths_name and not record.fault:
                _unpad(inputs, record, lengths[index], sides_shown)
            yield record

    id_field = pa.field(id_name, pa.string()) if id_name else POSITIONS
    return Source(records(), lambda: total, total, features, id_field)


def _has_an_array_a_feature(tensor: Tensor, arrays: dict[str, _Stored], has_ids: bool) -> bool:
    """Whether arrays with the features' names are features, and not sequences with such ids."""
    shapes = [arrays[name].shape for f in tensor.features if (name := find_column(list(arrays), f))]
    exactly = len(shapes) == len(arrays) == len(tensor.features) and len(set(shapes)) == 1
    return bool(shapes) and (has_ids or exactly or all(s[-1:] != tensor.shape[-1:] for s in shapes))


def _is_batch(tensor: Tensor, array: _Stored) -> bool:
    rank = len(array.shape) + bool(array.dtype.names)
    return rank - len(tensor.shape) in ((0, 1) if tensor.shape[-1:] == (1,) else (1,))


def _padded_sides(inputs: Sequence[Tensor], record: Record, length: int) -> list[str]:
    """The ends at which a record has zeros up to its length. Sets its fault if that is neither."""
    timed = [
        array for tensor, array in zip(inputs, record.arrays, strict=False) if tensor.time_axis is not None
    ]
    if type(length) is not int or not all(array.ndim and 0 <= length <= len(array) for array in timed):
        record.fault = f"its length, {length}, is not a whole number of the steps it has."
        return []
    paddings = {"end": [x[length:] for x in timed], "front": [x[: len(x) - length] for x in timed]}
    if not (sides := [side for side, parts in paddings.items() if not any(part.any() for part in parts)]):
        record.fault = f"neither end is zero padding for a length of {length}. Pad with zeros."
    return sides


def _unpad(
    inputs: Sequence[Tensor], record: Record, length: int, sides_shown: Callable[[], set[str]]
) -> None:
    """Drop the zeros after a sequence or, as Keras's `pad_sequences` puts them, before it."""
    pairs = list(zip(inputs, record.arrays, strict=True))
    cuts = {
        side: [
            x if t.time_axis is None else x[:length] if side == "end" else x[len(x) - length :]
            for t, x in pairs
        ]
        for side in _padded_sides(inputs, record, length)
    }
    if len(cuts) == 2 and not all(
        np.array_equal(a, b, a.dtype.kind == "f") for a, b in zip(*cuts.values(), strict=True)
    ):
        cuts = {side: cuts[side] for side in sides_shown()} if len(sides_shown()) == 1 else {}
        if not cuts:
            record.fault = (
                "it has zeros at both ends, and the other records do not show which end is padding. Save an "
                "array for each sequence instead."
            )
    record.arrays = next(iter(cuts.values()), ())
