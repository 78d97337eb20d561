"""How far estimated flow is from the truth."""

from dataclasses import dataclass, field

import numpy as np

from serving.errors import ServingError

UNKNOWN = 1e9  # Middlebury's files mark unknown flow by values above this
OUTLIER_PIXELS, OUTLIER_SHARE = 3.0, 0.05  # KITTI: an outlier's error exceeds both, the share of its length


def is_known(flow: np.ndarray) -> np.ndarray:
    """Which pixels hold a flow, and not NaN or a mark for unknown."""
    return (np.abs(flow) <= UNKNOWN).all(-1)


@dataclass
class Scores:
    """The benchmarks' scores over the pairs added so far. Pixels whose truth is unknown do not count."""

    errors: list[float] = field(default_factory=list)
    outliers: int = 0
    pixels: int = 0

    def add(self, flow: np.ndarray, truth: np.ndarray) -> None:
        """Score one pair's flow, of shape (height, width, 2)."""
        if flow.shape != truth.shape:
            raise ServingError(f"The truth has the shape {truth.shape}, but the flow has {flow.shape}.")
        known = is_known(truth)
        if not known.any():
            raise ServingError("The truth has no valid pixel, so there is nothing to score.")
        error, length = (np.linalg.norm(x, axis=-1) for x in (flow[known] - truth[known], truth[known]))
        self.errors.append(float(error.mean()))
        self.outliers += int(((error > OUTLIER_PIXELS) & (error > OUTLIER_SHARE * length)).sum())
        self.pixels += len(error)

    @property
    def end_point_error(self) -> float:
        """The mean distance from the truth in pixels, averaged over each pair first."""
        return float(np.mean(self.errors))

    @property
    def outlier_rate(self) -> float:
        """KITTI's Fl: the share of all valid pixels that are outliers."""
        return self.outliers / self.pixels
