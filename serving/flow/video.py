"""Writes flow as a video of colour-wheel pictures."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from serving.atomic import replacing
from serving.errors import ServingError
from serving.flow.extras import library
from serving.flow.formats import to_colours

CODECS = {".mp4": "mp4v", ".mov": "mp4v", ".avi": "MJPG", ".mkv": "FFV1"}


@contextmanager
def writing(path: Path, rate: float, max_flow: float | None) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that adds a flow. The file appears whole or not at all.

    Without `max_flow`, full colour is the longest vector so far, as a scale for each picture would flicker.
    """
    cv2, scale, count = library("cv2"), max_flow or 1.0, 0
    writer: Any = None

    def add(flow: np.ndarray) -> None:
        nonlocal writer, scale, count
        scale = max_flow or max(scale, float(np.linalg.norm(flow, axis=-1).max()))
        # The codecs take even sides only.
        picture = np.pad(to_colours(flow, scale), [*((0, n % 2) for n in flow.shape[:2]), (0, 0)], "edge")
        codec = cv2.VideoWriter.fourcc(*CODECS[path.suffix.lower()])
        writer = writer or cv2.VideoWriter(str(draft), cv2.CAP_FFMPEG, codec, rate, picture.shape[1::-1])
        writer.write(cv2.cvtColor(picture, cv2.COLOR_RGB2BGR))
        count += 1

    with replacing(path) as draft:
        try:
            yield add
        finally:
            if writer:
                writer.release()
        # OpenCV reports no failure to write, so the frames are counted again.
        written = cv2.VideoCapture(str(draft), cv2.CAP_FFMPEG)
        if sum(iter(written.grab, False)) != count:  # noqa: FBT003
            raise ServingError(f"OpenCV could not write all of {path}. Check the disk, or write a folder.")
