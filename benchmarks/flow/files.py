"""The weights, exports and frames that the benchmarks share, made once under build/."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.flow.peer import torchvision
from benchmarks.measure import ROOT
from serving.atomic import replacing

FOLDER = ROOT / "build" / "flow"
SINTEL = (436, 1024)


def _cached(name: str, make: Callable[[Path], object]) -> Path:
    path = FOLDER / name
    if not path.exists():
        with replacing(path) as draft:
            make(draft)
    return path


def pair(size: tuple[int, int], batch: int = 1) -> Path:
    """An .npz of `frame1`, `frame2` and `truth`."""

    def make(path: Path) -> None:
        from keras_gated.raft import moving_textures

        (first, second), truth = moving_textures(batch, size, speed=min(size) / 25, discs=4)
        np.savez(path, frame1=first, frame2=second, truth=truth)

    return _cached(f"pair-{batch}x{size[0]}x{size[1]}.npz", make)


def weights(size: str) -> Path:
    """In torchvision's layout: the authors' RAFT-small if KERAS_GATED_DATA is set, and otherwise random."""

    def make(path: Path) -> None:
        if size == "small" and "KERAS_GATED_DATA" in os.environ:
            from keras_gated.raft import RAFT, checkpoints

            tensors = checkpoints.read(Path(os.environ["KERAS_GATED_DATA"], "raft", "raft-small.npz"))
            names = [pair for own in checkpoints.assignments(RAFT(size)) for pair in own.names]
            np.savez(path, **{vision: tensors[authors] for authors, vision in names})
            return
        with torchvision() as call:
            call("make", size)
            call("save", path)

    return _cached(f"{size}.npz", make)


def our_export(size: str) -> Path:
    def make(path: Path) -> None:
        import keras_gated as kg

        kg.export_onnx(kg.RAFT.from_checkpoint(weights(size)), path)

    return _cached(f"{size}.onnx", make)


def peer_export(size: str, frame: tuple[int, int]) -> Path:
    """torchvision's export, which holds one frame size and 12 iterations."""

    def make(path: Path) -> None:
        with torchvision() as call:
            call("make", size, weights(size))
            call("read", pair(frame))
            call("export", path)

    return _cached(f"torchvision-{size}-{frame[0]}x{frame[1]}.onnx", make)
