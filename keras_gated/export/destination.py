"""Lets an export replace an earlier export of its own kind, and nothing else."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from serving.atomic import replacing
from serving.signature import FLOW_METADATA_KEY, METADATA_KEY


@contextmanager
def publishing(path: str | os.PathLike[str], require: Callable[[Path], None]) -> Iterator[Path]:
    """Yield a draft that then replaces `path`. `require` is asked before and after the export."""
    require(Path(path))
    with replacing(path) as draft:
        yield draft
        require(Path(path))


def sequence_onnx(path: Path) -> None:
    """Refuse a path that holds anything but a sequence model that we exported as ONNX."""
    _require_onnx(path, METADATA_KEY, "a sequence model")


def flow_onnx(path: Path) -> None:
    """Refuse a path that holds anything but a RAFT that we exported as ONNX."""
    _require_onnx(path, FLOW_METADATA_KEY, "RAFT")


def saved_model(path: Path) -> None:
    """Refuse a path that holds anything but a SavedModel and the files that it lists."""
    if not path.exists():
        return
    found = [file.relative_to(path) for file in path.rglob("*") if file.is_symlink() or not file.is_dir()]
    own = _files_of(path) if found else set()
    others = [file for file in found if file not in own] if path.is_dir() else [path]
    if others:
        raise ValueError(
            f"{path} holds other files than a SavedModel's, such as {others[0]}, which the export would "
            "delete. Choose a new folder."
        )


def _files_of(folder: Path) -> set[Path]:
    try:
        graphs = SavedModel.FromString((folder / "saved_model.pb").read_bytes()).meta_graphs
    except (OSError, DecodeError):
        return set()
    variables = [*folder.glob("variables/variables.index"), *folder.glob("variables/variables.data-*-of-*")]
    names = [
        *("saved_model.pb", "fingerprint.pb", "keras_metadata.pb"),
        *(file.relative_to(folder) for file in variables),
        *(f"assets/{asset.filename}" for graph in graphs for asset in graph.asset_file_def),
    ]
    return {Path(str(name)) for name in names} if graphs else set()


def _require_onnx(path: Path, key: str, kind: str) -> None:
    if path.is_dir():
        raise ValueError(f"{path} is a folder. Give the name of a file, such as model.onnx.")
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    try:
        fits = path.is_file() and path.stat().st_size < 2**31
        entries = onnx.ModelProto.FromString(path.read_bytes()).metadata_props if fits else ()
    except DecodeError:
        entries = ()
    if key not in (entry.key for entry in entries):
        raise ValueError(
            f"{path} exists, and is not an earlier ONNX export of {kind} by keras-gated. Choose another "
            "name, or remove that file first."
        )
