"""What an export of RAFT is checked against."""

import math

import numpy as np

from keras_gated.analysis.probes import check_same
from keras_gated.export.formats import Reloaded
from keras_gated.export.inference import inferring
from keras_gated.raft import RAFT, moving_textures
from serving.flow.sizes import CELL


class FlowReference:
    """The model's flow at two batch sizes, frame sizes and iteration counts."""

    def __init__(self, model: RAFT) -> None:
        self._cases = []
        for batch, size, iterations, warm in ((1, (96, 128), 2, False), (2, (75, 66), 3, True)):
            frames, truth = moving_textures(batch, size, seed=batch)
            options = {"initial_flow": truth[:, ::CELL, ::CELL] / CELL} if warm else {}
            feed = {"frame1": frames[0], "frame2": frames[1], "iterations": np.array(iterations, np.int64)}
            self._cases.append((feed | options, inferring(model)(frames, iterations=iterations, **options)))

    def difference(self, run: Reloaded, tolerance: float = math.inf) -> float:
        """A file's largest difference from it. Raises MismatchError if that is above the tolerance."""
        what = "The export differs from Keras"
        return max(check_same(run(dict(feed))["flow"], flow, tolerance, what) for feed, flow in self._cases)
