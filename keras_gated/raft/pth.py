"""Reads a PyTorch `state_dict` from a .pth file, without PyTorch and without running any code from the file.

The authors' checkpoints have the format from before PyTorch 1.6, which PyTorch now loads only by running the
file's pickle in full. Here a pickle may name nothing but dicts and the description of a tensor.
"""

import collections
import math
import os
import pickle
import zipfile
from typing import IO, Any, NamedTuple

import numpy as np

# NumPy knows bfloat16 once Keras is imported.
_TYPES = {"Float": "float32", "Half": "float16", "Double": "float64", "BFloat16": "bfloat16", "Long": "int64"}
_HEADERS = 3  # pickles at the start of the older format: a magic number, a version and the machine's sizes


class _Storage(NamedTuple):
    key: str
    dtype: str


class _View(NamedTuple):
    """A tensor. The offset and the strides count values."""

    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def read(self, content: bytes) -> np.ndarray:
        dtype = np.dtype(self.storage.dtype)
        if math.prod(self.shape) * dtype.itemsize > len(content):
            raise ValueError("a tensor is larger than its storage")
        strides = [stride * dtype.itemsize for stride in self.strides]
        # NumPy refuses a view that reaches outside its buffer.
        return np.ndarray(self.shape, dtype, content, self.offset * dtype.itemsize, strides)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.dtypes: dict[str, str] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, strides, *_: _View(storage, offset, shape, strides)
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda view, *_: view
        if module == "torch" and name.removesuffix("Storage") in _TYPES:
            return _TYPES[name.removesuffix("Storage")]
        raise pickle.UnpicklingError(f"{module}.{name} is no part of a tensor")

    def persistent_load(self, description: Any) -> _Storage:
        _, dtype, key, *_ = description
        if dtype not in _TYPES.values():
            raise pickle.UnpicklingError("a storage has no type")
        self.dtypes[key] = dtype
        return _Storage(key, dtype)


def read(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """The tensors by name. Any fault of the file raises an exception."""
    views, storages = _from_archive(path) if zipfile.is_zipfile(path) else _from_stream(path)
    return {name: view.read(storages[view.storage.key]) for name, view in views.items()}


def _from_archive(path: str | os.PathLike[str]) -> tuple[dict[str, _View], dict[str, bytes]]:
    with zipfile.ZipFile(path) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > 2 * os.path.getsize(path):
            raise ValueError("it is compressed, which no file of PyTorch's is")
        folder = archive.namelist()[0].partition("/")[0]
        with archive.open(f"{folder}/data.pkl") as file:
            views = (unpickler := _Unpickler(file)).load()
        return views, {key: archive.read(f"{folder}/data/{key}") for key in unpickler.dtypes}


def _from_stream(path: str | os.PathLike[str]) -> tuple[dict[str, _View], dict[str, bytes]]:
    """After the headers come the tensors, the storages' keys, and each storage's length and values."""
    with open(path, "rb") as file:
        for _ in range(_HEADERS):
            _Unpickler(file).load()
        views, storages = (unpickler := _Unpickler(file)).load(), {}
        for key in _Unpickler(file).load():
            size = int.from_bytes(file.read(8), "little") * np.dtype(unpickler.dtypes[key]).itemsize
            storages[key] = file.read(min(size, os.path.getsize(path)))
        return views, storages
