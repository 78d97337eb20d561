"""Beam search over a streaming model's tokens. Each beam carries its state, so no prefix runs twice."""

from collections.abc import Callable

import numpy as np

from serving.runtime.decoding.scores import are_probabilities, log_probabilities, take_best

Advance = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Continues some rows of the last step, each by a token, and returns their next scores."""


def search(
    scores: np.ndarray, advance: Advance, width: int, max_tokens: int, stop: int | None, penalty: float
) -> list[np.ndarray]:
    """For each line of first scores, the best continuation that the search finds.

    One is worth its log-probability over its length to the power of `penalty`, the stop token counted. A
    finished one takes no beam. A prompt leaves the batch once no beam can overtake its best.
    """
    count, size, is_probability = *scores.shape, are_probabilities(scores)
    prompts, totals = np.arange(count), np.zeros((count, 1), np.float32)
    tokens = np.zeros((count, 1, 0), np.int64)
    best, results = np.full(count, -np.inf), [tokens[0, 0]] * count

    def finish(totals: np.ndarray, length: int) -> None:
        beams, worth = totals.argmax(1), totals.max(1) / length**penalty
        for line in np.flatnonzero(worth > best[prompts]):
            best[prompts[line]], results[prompts[line]] = worth[line], tokens[line, beams[line]].copy()

    for length in range(1, max_tokens + 1):
        grown = log_probabilities(scores, is_probability, totals.reshape(-1, 1)).reshape(*totals.shape, size)
        if stop is not None:
            finish(grown[:, :, stop], length)
            grown[:, :, stop] = -np.inf
        places, totals = take_best(grown.reshape(len(prompts), -1), width)
        (source, token), lines = np.divmod(places, size), np.arange(len(prompts))[:, None]
        tokens = np.concatenate([tokens[lines, source], token[:, :, None]], 2)
        if length == max_tokens:
            finish(totals, length)
        going = totals[:, 0] / max_tokens**penalty > best[prompts]
        if length == max_tokens or not going.any():
            break
        prompts, totals, tokens = prompts[going], totals[going], tokens[going]
        scores = advance((lines * grown.shape[1] + source)[going].ravel(), token[going].ravel())
    return results
