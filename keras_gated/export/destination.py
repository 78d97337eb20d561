"""Lets an export replace an earlier export of its own kind, and nothing else."""

from collections.abc import Callable
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from serving.signature import METADATA_KEY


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


def onnx_file(path: Path, key: str, kind: str) -> None:
    """Refuse a path that holds anything but an ONNX file with this key in its metadata."""

    def is_ours(content: bytes) -> bool:
        try:
            return key in (entry.key for entry in onnx.ModelProto.FromString(content).metadata_props)
        except DecodeError:
            return False

    _require_file(path, is_ours, f"ONNX export of {kind}")


def litert_file(path: Path) -> None:
    """Refuse a path that holds anything but a LiteRT file that we exported."""
    _require_file(
        path, lambda content: content[4:8] == b"TFL3" and METADATA_KEY.encode() in content, "LiteRT export"
    )


def _require_file(path: Path, is_ours: Callable[[bytes], bool], kind: str) -> None:
    if path.is_dir():
        raise ValueError(f"{path} is a folder. Give the name of a file.")
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    if not (path.is_file() and path.stat().st_size < 2**31 and is_ours(path.read_bytes())):
        raise ValueError(
            f"{path} exists, and is not an earlier {kind} by keras-gated. Choose another name, or remove "
            "that file first."
        )
