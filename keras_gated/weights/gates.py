"""Gate orders. Ours are Keras's: i, f, g, o for the LSTM and z, r, n for the GRU."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

ONNX_ORDERS = {"ifgo": "iofg", "zrn": "zrn", "h": "h"}
TORCH_ORDERS = {"ifgo": "ifgo", "zrn": "rzn", "h": "h"}


def reorder(
    array: NDArray[np.floating], source: Sequence[str], target: Sequence[str]
) -> NDArray[np.floating]:
    """Rearrange the gate blocks along the last axis from one order to another."""
    blocks = dict(zip(source, np.split(array, len(source), axis=-1), strict=True))
    return np.concatenate([blocks[gate] for gate in target], axis=-1)
