"""Checks an export of RAFT against Keras."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from keras_gated.export.inference import inferring
from keras_gated.probes import TOLERANCE, check_same
from keras_gated.raft.synthetic import moving_textures
from serving.flow.signature import CELL

Feed = dict[str, np.ndarray]


@dataclass(frozen=True)
class FlowReport:
    """The result of an export.

    Attributes:
        path: The file or folder written.
        size: "small" or "large".
        max_error: The largest difference from Keras in the check, relative to the flow's scale.
    """

    path: Path
    size: str
    max_error: float

    def __str__(self) -> str:
        return (
            f"Exported RAFT-{self.size} to {self.path}; largest difference from Keras {self.max_error:.1e}\n"
            "  inputs frame1, frame2: float32 (batch, height, width, 3), RGB from 0 to 255\n"
            "  optional inputs iterations, initial_flow\n"
            "  output flow: float32 (batch, height, width, 2), in pixels"
        )


def check(model: Any, run: Callable[[Feed], np.ndarray], what: str) -> float:
    """Compare `run` with the model at two batch sizes, frame sizes and iteration counts."""
    worst = 0.0
    for batch, size, iterations, warm in ((1, (96, 128), 2, False), (2, (75, 66), 3, True)):
        frames, truth = moving_textures(batch, size, seed=batch)
        options = {"initial_flow": truth[:, ::CELL, ::CELL] / CELL} if warm else {}
        expected = inferring(model)(frames, iterations=iterations, **options)
        feed = {"frame1": frames[0], "frame2": frames[1], "iterations": np.array(iterations, np.int64)}
        worst = max(worst, check_same(run(feed | options), expected, TOLERANCE["float32"], what))
    return worst
