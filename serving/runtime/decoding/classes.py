"""Names the likeliest classes."""

import numpy as np

from serving.errors import ModelError, RecordError
from serving.signature import TEXT, Signature, Tensor


def choose_output(signature: Signature, name: str | None) -> Tensor:
    """The output of this name, or else the only one, among those whose classes have names."""
    named = [tensor for tensor in signature.outputs if tensor.classes]
    fitting = [tensor for tensor in named if name in (None, tensor.name)]
    if not named:
        raise ModelError("The export does not name its classes. Export the model with `classes=`.")
    if len(fitting) != 1:
        raise ModelError(f"Say with `output=` which of {[tensor.name for tensor in named]} is meant.")
    return fitting[0]


def label_tensor(output: Tensor, name: str) -> Tensor:
    """The description of what `labels` returns."""
    return Tensor(name, TEXT, output.shape[:-1], output.clock, resizes=output.resizes)


def labels(output: Tensor, scores: np.ndarray) -> np.ndarray:
    """The name of the best class along the last axis. Raises RecordError if a score is NaN."""
    if np.isnan(scores).any():
        raise RecordError("the model's scores are NaN, so there is no likeliest class.")
    best = (scores[..., 0] > output.threshold).astype(int) if scores.shape[-1] == 1 else scores.argmax(-1)
    return np.array([output.classes[index] for index in best.flat], object).reshape(best.shape)
