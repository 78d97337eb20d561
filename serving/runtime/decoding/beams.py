"""Beam search over a streaming model's tokens. Each beam carries its state, so no prefix runs twice."""

from collections.abc import Generator

import numpy as np

from serving.runtime.decoding.scores import are_probabilities, likeliest, log_probabilities, take_best


def search(
    scores: np.ndarray, width: int, max_tokens: int, stop: int | None, penalty: float
) -> Generator[tuple[np.ndarray, np.ndarray], np.ndarray, list[np.ndarray]]:
    """For each line of first scores, the best continuation that the search finds.

    It yields tokens and the rows that they continue, and is sent their next scores. A continuation is worth
    its log-probability over its length to the power of `penalty`, the stop token counted. A finished one
    takes no beam. A prompt leaves the batch once no beam can overtake its best.
    """
    count, size, is_probability = *scores.shape, are_probabilities(scores)
    prompts, totals, best = np.arange(count), np.zeros((count, 1), np.float32), np.full(count, -np.inf)
    history: list[tuple[np.ndarray, np.ndarray]] = []  # each row's token, and its row a step earlier
    lengths, ends = np.zeros(count, int), np.zeros(count, int)  # of each prompt's best; its last row

    def finish(totals: np.ndarray, length: int) -> None:
        worth = totals.max(1) / length**penalty
        lines = np.flatnonzero(worth > best[prompts])
        ended, rows = prompts[lines], lines * totals.shape[1] + totals[lines].argmax(1)
        best[ended], lengths[ended], ends[ended] = worth[lines], len(history), rows

    for length in range(1, max_tokens + 1):
        likeliest(scores)
        grown = log_probabilities(scores, is_probability, totals.reshape(-1, 1)).reshape(*totals.shape, size)
        if stop is not None:
            finish(grown[:, :, stop], length)
            grown[:, :, stop] = -np.inf
        places, totals = take_best(grown.reshape(len(prompts), -1), width)
        source, token = np.divmod(places, size)
        source += np.arange(len(prompts))[:, None] * grown.shape[1]
        going = totals[:, 0] / max_tokens**penalty > best[prompts]
        if not going.any():
            break
        prompts, totals = prompts[going], totals[going]
        history.append((token[going].ravel(), source[going].ravel()))
        if length == max_tokens:
            finish(totals, length)
        else:
            scores = yield history[-1]
    paths = np.zeros((count, lengths.max()), np.int64)
    for step in reversed(range(lengths.max())):
        (tokens, sources), is_running = history[step], lengths > step
        paths[is_running, step], ends[is_running] = tokens[ends[is_running]], sources[ends[is_running]]
    return [path[:length] for path, length in zip(paths, lengths, strict=True)]
