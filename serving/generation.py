"""Feeds a streaming model its own outputs: tokens, or the next values of a series."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from serving import batching
from serving.engine import Engine
from serving.errors import ModelError, RecordError, ServingError
from serving.records import Record, as_records, describe_shape, raise_first_fault
from serving.sampling import Sampler, row_seeds
from serving.signature import Tensor
from serving.streams import carry_from

Choose = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From the latest outputs of some rows of a batch, and those rows' numbers, to the values to keep."""


class Rollout:
    """Prompts that have been read, ready to be continued a step at a time.

    The model has one input with a time axis, which is fed back. Its other inputs, such as an encoder's
    state or a label, stay as each prompt gives them.
    """

    def __init__(
        self, engine: Engine, prompts: Any, states: Sequence[Any] | None, output: str | None
    ) -> None:
        engine.require_streaming()
        self._engine, signature = engine, engine.signature
        timed = [tensor for tensor in signature.inputs if tensor.clock is not None]
        if len(timed) != 1:
            raise ModelError(
                f"Only a model with one input that has steps can be fed its outputs, and this one has "
                f"{[tensor.name for tensor in timed]}. Drive it with `stream().push`."
            )
        self.input, self.output = timed[0], _choose_output(signature.outputs, output)
        self._fed = signature.inputs.index(self.input)
        self._records = records = as_records(signature.inputs, prompts)
        self.count = len(records)
        if states is not None and len(states) != self.count:
            raise ServingError(f"Got {len(states)} states for {self.count} prompts. Give one for each.")
        for index, record in enumerate(records):
            record.id, record.state = (
                index,
                engine.initial if states is None else carry_from(engine, states[index]),
            )
        raise_first_fault(engine.run(records, last_step=True))
        self.latest = [record.outputs[signature.outputs.index(self.output)] for record in records]
        for record in records:  # from here on, a step at a time
            record.arrays = [a[:1] if i == self._fed else a for i, a in enumerate(record.arrays)]

    def run(
        self,
        steps: int,
        chooser: Callable[[list[int]], Choose],
        encode: Callable[[np.ndarray], np.ndarray],
        stop: int | None = None,
    ) -> list[np.ndarray]:
        """Return up to `steps` values for each prompt, up to but without `stop`.

        `chooser` makes a Choose from a batch's positions, and `encode` turns values into the next input.
        """
        signature, model = self._engine.signature, self._engine.model
        batches = batching.plan(signature, self._records)
        session = model.wide if len(batches) == 1 else model.narrow
        names = [self.output.name, *(state.output for state in signature.states)]
        state_names = [state.name for state in signature.states]
        results: list[Any] = [None] * self.count

        def roll(records: list[Record]) -> None:
            feeds, batch = self._engine.pad(records)[0], [record.id for record in records]
            choose, rows = chooser(batch), np.arange(len(batch))
            latest = np.array([self.latest[index] for index in batch])
            kept_rows, kept_values = [], []
            for step in range(1, steps + 1):
                values = choose(latest, rows)
                if stop is not None and not (going := values != stop).all():
                    rows, values = rows[going], values[going]
                    feeds = {name: block[going] for name, block in feeds.items()}
                kept_rows.append(rows)
                kept_values.append(values)
                if step == steps or not len(rows):
                    break
                feeds[self.input.name] = encode(values).astype(self.input.dtype, copy=False)
                latest, *next_states = session.run(names, feeds)
                latest = latest if self.output.clock is None else latest[:, -1]
                feeds.update(zip(state_names, next_states, strict=True))
            owners = np.concatenate(kept_rows)
            by_row = np.concatenate(kept_values)[owners.argsort(kind="stable")]
            ends = np.bincount(owners, minlength=len(batch)).cumsum()
            for index, part in zip(batch, np.split(by_row, ends[:-1]), strict=True):
                results[index] = part

        model.spread(roll, batches)
        return results

    def step_shape(self, index: int) -> tuple[int, ...]:
        """The shape of one step of a prompt."""
        return self._records[index].arrays[self._fed].shape[1:]


def generate(
    rollout: Rollout,
    max_tokens: int,
    temperature: float,
    top_k: int | None,
    stop_token: int | None,
    seed: int | Sequence[int] | None,
) -> list[np.ndarray]:
    """Continue each prompt with tokens. See `Predictor.generate`."""
    _check_count("max_tokens", max_tokens)
    _check_count("top_k", 1 if top_k is None else top_k)
    if not 0 <= temperature < math.inf:
        raise ServingError(f"temperature must be 0 (greedy) or more, not {temperature}.")
    if not rollout.count:
        return []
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
    seeds = row_seeds(seed, rollout.count) if temperature else []

    def chooser(batch: list[int]) -> Choose:
        sample = Sampler(temperature, top_k, [seeds[index] for index in batch]) if temperature else None

        def choose(scores: np.ndarray, rows: np.ndarray) -> np.ndarray:
            best = scores.argmax(axis=1)  # a NaN counts as the largest
            if not (finite := np.isfinite(scores[np.arange(len(best)), best])).all():
                raise RecordError("the model's scores are not finite.", batch[rows[finite.argmin()]])
            return sample(scores, rows) if sample else best

        return choose

    def encode(tokens: np.ndarray) -> np.ndarray:
        return tokens[:, None, None] == np.arange(size) if one_hot else tokens.reshape(-1, 1, *step)

    return rollout.run(max_tokens, chooser, encode, stop_token)


def forecast(rollout: Rollout, steps: int) -> list[np.ndarray]:
    """Continue each series with the model's own predictions. See `Predictor.forecast`."""
    _check_count("steps", steps)
    for index, latest in enumerate(rollout.latest):
        if latest.shape != rollout.step_shape(index):
            raise ModelError(
                f"To forecast, the model's output must be its next input, but it maps a step of shape "
                f"{rollout.step_shape(index)} to {latest.shape}. For tokens, use `generate`."
            )
    if not rollout.count:
        return []
    return rollout.run(steps, lambda batch: lambda latest, rows: latest, lambda values: values[:, None])


def _choose_output(outputs: Sequence[Tensor], name: str | None) -> Tensor:
    if name is None:
        fitting = [tensor for tensor in outputs if tensor.clock is not None] or list(outputs)
    else:
        fitting = [tensor for tensor in outputs if tensor.name == name]
    if len(fitting) != 1:
        raise ServingError(f"Say with `output=` which of {[tensor.name for tensor in outputs]} to feed back.")
    return fitting[0]


def _check_count(name: str, value: object) -> None:
    if not isinstance(value, int | np.integer) or value < 1:
        raise ServingError(f"{name} must be a whole number of 1 or more, not {value!r}.")
