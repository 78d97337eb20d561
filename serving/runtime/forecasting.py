"""The task that continues a series with its next values."""

import math
from collections.abc import Iterator, Sequence
from copy import replace
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from serving.errors import ModelError, RecordError, ServingError, check_count
from serving.runtime import batching
from serving.runtime.decoding.rollout import Feedback, Rollout, Search
from serving.runtime.engine import Engine, Threads
from serving.runtime.generation import Continue, batches_of
from serving.runtime.records import Record, check_values
from serving.signature import NEW_TIME_AXIS, Tensor


class _Columns(NamedTuple):
    """Where a step has the predicted values and the known ones. Both are empty if all are predicted."""

    predicted: list[int]
    known: list[int]


@dataclass(frozen=True)
class Forecast(Continue):
    """Continue each series with the model's own predictions, as `Predictor.forecast` does.

    The output is `forecast`. If the model predicts only some of its features, a record has one more input,
    `future`, with the others. `known` names those, where the export has no layout that does.
    """

    steps: int
    _: KW_ONLY
    output: str | None = None
    known: tuple[str, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        check_count("steps", self.steps)

    @property
    def added_steps(self) -> int:
        return self.steps

    def horizon(self, engine: Engine) -> int:
        if (direct := _direct_horizon(engine)) not in (0, self.steps):
            raise ServingError(f"The model forecasts {direct} steps at once. Leave out the number of steps.")
        return self.steps

    def feedback(self, engine: Engine) -> Feedback:
        return Feedback.of(engine, self.output)

    def inputs(self, engine: Engine) -> Sequence[Tensor]:
        inputs = engine.signature.inputs
        if _direct_horizon(engine):
            return [
                replace(t, shape=(None, *t.shape[1:]), min_steps=t.window) if t.window else t for t in inputs
            ]
        source, known = self.feedback(engine).input, self._columns(engine).known
        if not known:
            return super().inputs(engine)
        is_named = self.known or self._targets(engine)
        features = tuple(source.features[index] for index in known) if is_named else ()
        time_axis = 1 + max(tensor.time_axis or 0 for tensor in inputs)
        future = Tensor(
            "future", source.dtype, (None, len(known)), time_axis, features=features, is_future=True
        )
        return [*super().inputs(engine), replace(future, allow_missing=source.allow_missing)]

    def total_steps(self, engine: Engine, steps: int) -> int:
        return steps + self.steps if _direct_horizon(engine) else super().total_steps(engine, steps)

    def outputs(self, engine: Engine) -> Sequence[Tensor]:
        if horizon := _direct_horizon(engine):
            if self.steps > horizon:
                raise ServingError(
                    f"The model forecasts {horizon} steps at once, and cannot go on to {self.steps}."
                )
            chosen = self._direct_output(engine)
            shape = chosen.shape[1:] if chosen.shape[:1] in ((horizon,), (None,)) and chosen.shape[1:] else ()
            shape = shape or (math.prod(size or horizon for size in chosen.shape) // horizon,)
            return [
                replace(
                    chosen,
                    name="forecast",
                    shape=(None, *shape),
                    time_axis=NEW_TIME_AXIS,
                    resizes=(),
                    counts=None,
                )
            ]
        feedback, predicted = self.feedback(engine), self._columns(engine).predicted
        source, shape = feedback.input, (len(predicted),) if predicted else feedback.input.step_shape
        features = next((t.features for t in engine.signature.inputs if t.name == source.name), ())
        names = tuple(features[index] for index in predicted) if predicted and features else features
        return [Tensor("forecast", feedback.output.dtype, (None, *shape), NEW_TIME_AXIS, targets=names)]

    def read(self, engine: Engine, records: Sequence[Record], threads: Threads) -> None:
        signature = engine.signature
        if not _direct_horizon(engine):
            for record in records:
                if len(record.arrays) > len(signature.feeds):
                    *record.arrays, record.future = record.arrays
            return super().read(engine, records, threads)
        windows = [tensor.window for tensor in signature.inputs for _ in tensor.ids or [tensor]]
        for record in records:
            record.arrays = [x[-size:] if size else x for x, size in zip(record.arrays, windows, strict=True)]
            if record.state:
                record.fault = "the model forecasts from its whole history. Give it all, and no state."
        engine.run([record for record in records if not record.fault], threads)

    def rollouts(self, engine: Engine, records: Sequence[Record]) -> Iterator[Rollout]:
        sound = [record for record in records if not record.fault]
        if _direct_horizon(engine):
            index = engine.signature.outputs.index(self._direct_output(engine))
            shape = [-1, *(size or 0 for size in self.outputs(engine)[0].step_shape)]
            for record in sound:
                record.outputs = [record.outputs[index].reshape(shape)[: self.steps]]
            return iter(())
        feedback, columns = self.feedback(engine), self._columns(engine)
        if columns.known:
            self._check_futures(self.inputs(engine)[-1], sound)
        begin = partial(
            Rollout, feedback, search=partial(self._search, columns), outputs=lambda values: [values]
        )
        return map(begin, batches_of(feedback, records, batching.MAX_ROWS))

    def _check_futures(self, tensor: Tensor, records: Sequence[Record]) -> None:
        """The last step's known values are no step's input, so they may be left out."""
        for record in records:
            try:
                if len(record.future) < self.steps - 1:
                    raise RecordError(f"its future has {len(record.future)} steps. Give {self.steps}.")
                record.future = check_values(tensor, record.future[: self.steps - 1])
            except RecordError as error:
                record.outputs, record.fault = (), error.cause

    def _search(self, columns: _Columns, rollout: Rollout, latest: np.ndarray) -> Search:
        step = rollout.feeds[rollout.feedback.input.name].shape[2:]
        if not columns.predicted:
            _require_same(step, latest.shape[1:])
        shape = (-1, len(columns.predicted)) if columns.predicted else (-1, *step)
        future = np.array([record.future for record in rollout.records]) if columns.known else None
        values = [latest.reshape(shape)]
        for index in range(self.steps - 1):
            following = values[-1]
            if columns.predicted:
                following = np.empty((len(following), *step), following.dtype)
                following[:, columns.predicted] = values[-1]
            if future is not None:
                following[:, columns.known] = future[:, index]
            latest = yield following[:, None], None
            values.append(latest.reshape(shape).copy())  # not a view of a batch that other rollouts share
        return list(np.stack(values, 1))

    def _targets(self, engine: Engine) -> Sequence[str]:
        layout = engine.signature.layout
        return self.feedback(engine).output.targets if layout and layout.horizon else ()

    def _columns(self, engine: Engine) -> _Columns:
        feedback = self.feedback(engine)
        source, step, output = feedback.input, feedback.input.step_shape, feedback.output.step_shape
        width, count = (step[0] or 0) if len(step) == 1 else 0, math.prod(size or 0 for size in output)
        if (targets := self._targets(engine)) and width:
            predicted = [source.features.index(name) for name in targets]
        elif targets or not 0 < count < width or source.vocabulary or len(output) > 1:
            _require_same(step, output[-1:] if targets else output)
            return _Columns([], [])
        elif self.known:
            predicted = [index for index, name in enumerate(source.features) if name not in self.known]
        else:
            predicted = list(range(count))
        if len(predicted) != count:
            raise ServingError(
                f"The model predicts {count} of its features {list(source.features)}, so `future` must have "
                f"values for the other {width - count}. It has {list(self.known)}."
            )
        return _Columns(predicted, [index for index in range(width) if index not in predicted])

    def _direct_output(self, engine: Engine) -> Tensor:
        named = [tensor for tensor in engine.signature.outputs if tensor.targets]
        fitting = [tensor for tensor in named if self.output in (None, tensor.name)]
        if len(fitting) != 1:
            raise ServingError(f"Say with `output=` which of {[tensor.name for tensor in named]} is meant.")
        return fitting[0]


def _direct_horizon(engine: Engine) -> int:
    """The horizon of a model that forecasts in one run, or 0 for one that can be fed its own predictions."""
    signature = engine.signature
    if not (signature.layout and signature.layout.horizon):
        return 0
    output, *others = signature.outputs
    stepped = [tensor for tensor in signature.inputs if tensor.window or tensor.time_axis is not None]
    is_next_step = (
        len(stepped) == 1 and set(output.targets) <= set(stepped[0].features) and not output.classes
    )
    can_feed_back = (
        is_next_step and not others and math.prod(n or 0 for n in output.shape) == len(output.targets)
    )
    return 0 if signature.layout.horizon == 1 and can_feed_back else signature.layout.horizon


def _require_same(step: Sequence[int | None], output: Sequence[int | None]) -> None:
    if set(step) <= {1} and set(output) <= {1}:  # one number, with or without an axis
        return
    if len(step) != len(output) or any(a and b and a != b for a, b in zip(step, output, strict=True)):
        raise ModelError(
            f"To forecast, the model's output must be its next input, or part of it, but it maps a step of "
            f"shape {step} to {output}. For tokens, use `generate`."
        )
