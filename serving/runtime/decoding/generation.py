"""Feeds a streaming model its own outputs: tokens, or the next values of a series."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from serving.errors import ModelError, RecordError, ServingError, check_count
from serving.runtime.decoding import beams
from serving.runtime.decoding.rollout import Rollout, Rows
from serving.runtime.decoding.sampling import Sampler, row_seeds
from serving.runtime.records import describe_shape

# A batch has enough beams to pay for reading the weights, and enough scores to pay for Python's part.
GOOD_BEAMS, GOOD_SCORES = 80, 2**15


def generate(
    rollout: Rollout,
    max_tokens: int,
    temperature: float,
    top_k: int | None,
    stop_token: int | None,
    seed: int | Sequence[int] | None,
) -> list[np.ndarray]:
    """Continue each prompt with its likeliest or sampled tokens. See `Predictor.generate`."""
    check_count("top_k", 1 if top_k is None else top_k)
    if not 0 <= temperature < math.inf:
        raise ServingError(f"temperature must be 0 (greedy) or more, not {temperature}.")
    encode = _encoder(rollout, max_tokens, stop_token)
    seeds = row_seeds(seed, rollout.count) if temperature else []

    def roll(rows: Rows) -> list[np.ndarray]:
        sample = Sampler(temperature, top_k, [seeds[i] for i in rows.prompts]) if temperature else None
        count, places, owners, kept = len(rows.prompts), np.arange(len(rows.prompts)), [], []
        for step in range(1, max_tokens + 1):
            best = _likeliest(rows)
            tokens, going = sample(rows.latest, places) if sample else best, None
            if stop_token is not None and stop_token in tokens:
                going = np.flatnonzero(tokens != stop_token)
                places, tokens = places[going], tokens[going]
            owners.append(places)
            kept.append(tokens)
            if step == max_tokens or not len(places):
                break
            rows.advance(encode(tokens), going)
        by_row = np.concatenate(kept)[np.concatenate(owners).argsort(kind="stable")]
        return np.split(by_row, np.bincount(np.concatenate(owners), minlength=count).cumsum()[:-1])

    return rollout.run(roll)


def search(
    rollout: Rollout, max_tokens: int, beam_size: int, stop_token: int | None, length_penalty: float
) -> list[np.ndarray]:
    """Continue each prompt by beam search. See `Predictor.generate`."""
    encode = _encoder(rollout, max_tokens, stop_token)

    def roll(rows: Rows) -> list[np.ndarray]:
        def advance(sources: np.ndarray, tokens: np.ndarray) -> np.ndarray:
            rows.advance(encode(tokens), sources)
            _likeliest(rows)
            return rows.latest

        _likeliest(rows)
        return beams.search(rows.latest, advance, beam_size, max_tokens, stop_token, length_penalty)

    rows = max(GOOD_BEAMS, GOOD_SCORES // rollout.latest[0].size) if rollout.count else 1
    return rollout.run(roll, max(rows // beam_size, 1))


def forecast(rollout: Rollout, steps: int) -> list[np.ndarray]:
    """Continue each series with the model's own predictions. See `Predictor.forecast`."""
    check_count("steps", steps)
    for index, latest in enumerate(rollout.latest):
        if latest.shape != rollout.step_shape(index):
            raise ModelError(
                f"To forecast, the model's output must be its next input, but it maps a step of shape "
                f"{rollout.step_shape(index)} to {latest.shape}. For tokens, use `generate`."
            )

    def roll(rows: Rows) -> list[np.ndarray]:
        values = [rows.latest]
        for _ in range(steps - 1):
            rows.advance(rows.latest[:, None])
            values.append(rows.latest)
        return list(np.stack(values, 1))

    return rollout.run(roll)


def _likeliest(rows: Rows) -> np.ndarray:
    """Each row's best token. Raises RecordError if its score is not finite."""
    best = rows.latest.argmax(axis=1)  # a NaN counts as the largest
    if not (finite := np.isfinite(rows.latest[np.arange(len(best)), best])).all():
        raise RecordError("the model's scores are not finite.", int(rows.prompts[finite.argmin()]))
    return best


def _encoder(rollout: Rollout, max_tokens: int, stop_token: int | None) -> Callable[[np.ndarray], np.ndarray]:
    """Check that the model can generate, and return the function from tokens to its next input."""
    check_count("max_tokens", max_tokens)
    if not rollout.count:
        return np.asarray
    size, step, source = rollout.latest[0].size, rollout.step_shape(0), rollout.input
    one_hot = source.vocabulary is None and step == (size,)
    if rollout.latest[0].ndim != 1 or not (one_hot or math.prod(step) == 1) or size < 2:
        raise ModelError(
            f"To generate, the input holds tokens or one-hot rows and the output a score for each token. "
            f"This model maps {describe_shape(source)} to {describe_shape(rollout.output)}. Try `forecast`."
        )
    if size > (source.vocabulary or size):
        raise ModelError(
            f"The model scores {size} tokens but reads only {source.vocabulary}, so cannot go on."
        )
    if stop_token is not None and stop_token not in range(size):
        raise ServingError(f"stop_token must be a token from 0 to {size - 1}, not {stop_token!r}.")
    return lambda tokens: (
        tokens[:, None, None] == np.arange(size) if one_hot else tokens.reshape(-1, 1, *step)
    )
