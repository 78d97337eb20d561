"""Chooses each row's next token from a model's scores."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from serving.errors import ServingError
from serving.runtime.decoding.scores import are_probabilities

DRAWS = 64  # random numbers taken from each row's generator at a time
BLOCK = 128


def check_seed(seed: Any, count: int | None = None) -> None:
    """Raise ServingError unless it is None, one seed, or a seed for each of `count` prompts."""
    seeds = list(seed) if isinstance(seed, Sequence | np.ndarray) else [0 if seed is None else seed]
    is_short = isinstance(seed, Sequence | np.ndarray) and count not in (None, len(seeds))
    if is_short or not all(isinstance(one, int | np.integer) and one >= 0 for one in seeds):
        raise ServingError("seed must be a whole number of 0 or more, or one for each of the prompts.")


def record_seed(seed: int | Sequence[int] | None, position: int) -> np.random.SeedSequence:
    """Give each prompt randomness of its own, so that no other prompt affects its tokens."""
    if seed is None or isinstance(seed, int | np.integer):
        return np.random.SeedSequence(seed, spawn_key=(position,))
    if position >= len(seed):
        raise ServingError(f"There are more prompts than the {len(seed)} seeds. Give one, or one for each.")
    return np.random.SeedSequence(seed[position], spawn_key=(0,))


class Sampler:
    """Samples for one batch, step after step. The scores may be logits or probabilities."""

    def __init__(
        self, temperature: float, top_k: int | None, seeds: Sequence[np.random.SeedSequence]
    ) -> None:
        self._temperature, self._top_k = temperature, top_k
        self._generators = [np.random.default_rng(seed) for seed in seeds]
        self._draws = np.empty((len(seeds), 0))
        self._probabilities: bool | None = None

    def __call__(self, scores: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return a token for each line of `scores`, which belong to those `rows` of the batch."""
        scores = scores.astype(np.result_type(scores, np.float32), copy=False)
        if self._probabilities is None:
            self._probabilities = are_probabilities(scores)
        if not self._draws.size:
            self._draws = np.array([generator.random(DRAWS) for generator in self._generators])
        draws, self._draws = self._draws[rows, 0], self._draws[:, 1:]
        lines, allowed = np.arange(len(scores)), None
        if self._top_k is not None and self._top_k < scores.shape[1]:
            allowed = np.sort(np.argpartition(scores, -self._top_k, axis=1)[:, -self._top_k :], axis=1)
            scores = scores[lines[:, None], allowed]
        with np.errstate(divide="ignore", over="ignore"):
            logits = np.log(scores) if self._probabilities else scores
            weights = logits - logits.max(axis=1, keepdims=True)
            weights *= min(1 / self._temperature, 1e30)
            np.exp(weights, out=weights)
        chosen = _invert(weights, draws)
        return chosen if allowed is None else allowed[lines, chosen]


def _invert(weights: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Find where each draw, from 0 to 1, falls among its line's weights."""
    count, size = weights.shape
    if size <= 4 * BLOCK:
        return _search(weights, draws)[0]
    # A running sum over a whole vocabulary is slow: find the block, then the place in it.
    blocks = np.zeros((count, math.ceil(size / BLOCK), BLOCK), weights.dtype)
    blocks.reshape(count, -1)[:, :size] = weights
    block, within = _search(np.einsum("ijk->ij", blocks), draws)
    return block * BLOCK + _search(blocks[np.arange(count), block], within)[0]


def _search(weights: np.ndarray, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index that each draw falls on, and how far into that index's weight."""
    lines, ends = np.arange(len(weights)), weights.cumsum(axis=1, dtype=np.float64)
    targets = draws * ends[:, -1]
    index = (ends > targets[:, None]).argmax(axis=1)
    return index, np.clip(1 - (ends[lines, index] - targets) / weights[lines, index], 0, 1 - 1e-9)
