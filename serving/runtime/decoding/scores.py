"""Reads a model's scores for classes or tokens, which may be logits or probabilities."""

import math
from typing import Any

import numpy as np

from serving.errors import RecordError

# Up to so many, the best scores are found faster one at a time than by a partition.
FEW = 16


def are_probabilities(scores: np.ndarray) -> bool:
    """Whether no score is negative, and each line's sum to 1."""
    return bool(scores.min(initial=0) >= 0 and np.allclose(scores.sum(-1), 1, atol=5e-3))


def likeliest(scores: np.ndarray) -> np.ndarray:
    """Each line's best class. Raises RecordError, with the line, if its score is not finite."""
    best = scores.argmax(axis=1)  # a NaN counts as the largest
    if len(best) == 1 and math.isfinite(scores[0, best[0]]):  # as for most requests to a server
        return best
    if not (finite := np.isfinite(scores[np.arange(len(best)), best])).all():
        raise RecordError("the model's scores are not finite.", int(finite.argmin()))
    return best


def log_probabilities(scores: np.ndarray, is_probability: bool, start: Any = 0) -> np.ndarray:
    """A new array, normalized along the last axis, plus `start` for each line."""
    scores = scores.astype(np.result_type(scores, np.float32), copy=False)
    if is_probability:
        with np.errstate(divide="ignore"):
            return np.log(scores) + start
    most = scores.max(-1, keepdims=True)
    result = scores - most
    total = np.exp(result, out=result).sum(-1, keepdims=True)
    return np.add(scores, start - most - np.log(total), out=result)


def take_best(scores: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The places and values of each line's `count` highest scores, highest first. `scores` is spoiled."""
    lines, count = np.arange(len(scores)), min(count, scores.shape[1])
    if count > FEW:
        places = np.argpartition(scores, -count, axis=1)[:, -count:]
        places = np.take_along_axis(places, np.argsort(-scores[lines[:, None], places], 1), 1)
        return places, scores[lines[:, None], places]
    places, values = np.empty((len(scores), count), np.intp), np.empty((len(scores), count), scores.dtype)
    for rank in range(count):
        places[:, rank] = best = scores.argmax(1)
        values[:, rank], scores[lines, best] = scores[lines, best], -np.inf
    return places, values
