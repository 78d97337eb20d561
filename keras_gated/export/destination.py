"""Lets an export replace an earlier export of its own kind, and nothing else."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from serving.runtime import session
from serving.signature import METADATA_KEY, Signature, is_signed


def saved_model(path: Path) -> None:
    """Refuse a path that holds anything but a SavedModel and the files that it lists."""
    if not path.exists():
        return
    found = [file.relative_to(path) for file in path.rglob("*") if file.is_symlink() or not file.is_dir()]
    listed = _files_of(path) if found else set()
    others = [file for file in found if file not in listed] if path.is_dir() else [path]
    if others:
        raise ValueError(
            f"{path} holds other files than a SavedModel's, such as {others[0]}, which the export would "
            "delete. Choose a new folder."
        )


def _files_of(folder: Path) -> set[Path]:
    try:
        graphs = SavedModel.FromString((folder / "saved_model.pb").read_bytes()).meta_graphs
    except OSError, DecodeError:
        return set()
    variables = [*folder.glob("variables/variables.index"), *folder.glob("variables/variables.data-*-of-*")]
    names = [
        *("saved_model.pb", "fingerprint.pb", "keras_metadata.pb"),
        *(file.relative_to(folder) for file in variables),
        *(f"assets/{asset.filename}" for graph in graphs for asset in graph.asset_file_def),
    ]
    return {Path(str(name)) for name in names} if graphs else set()


def onnx_file(path: Path, is_raft: bool) -> None:
    """Refuse a path that holds anything but an ONNX export of a RAFT, or of any other model."""

    def is_ours(content: bytes) -> bool:
        try:
            metadata = session.metadata(session.parse(content))
        except ValueError:
            return False
        with contextlib.suppress(ValueError):  # a damaged or newer export is still an export
            return is_signed(metadata) and bool(Signature.from_metadata(metadata).raft) == is_raft
        return True

    _require_file(path, is_ours, f"ONNX export of {'RAFT' if is_raft else 'a sequence model'}")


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
