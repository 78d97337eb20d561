"""Checks an export against Keras: on whole batches, in chunks, with missing values and with padding."""

import math
from collections.abc import Sequence
from copy import replace

import numpy as np

from keras_gated.analysis import probes
from keras_gated.analysis.probes import MismatchError, check_same
from keras_gated.export.reference import Reference
from keras_gated.export.runner import Batch, Runner
from serving.runtime.text import streams_in_pieces
from serving.signature import Signature


class BatchMismatchError(MismatchError):
    """A file differs from Keras on a whole batch. `runner` is the position of the runner that did."""

    def __init__(self, message: str, batch: Batch, runner: int) -> None:
        super().__init__(message)
        self.batch, self.runner = batch, runner


def check(reference: Reference, runners: Sequence[Runner]) -> tuple[float, Signature]:
    """Return the largest difference, and the file's signature with no more than the check has shown."""
    signature, errors = runners[0].signature, []
    for position, runner in enumerate(runners):
        errors.append(_check_batches(reference, runner, position))
        if signature.states:
            errors.append(_check_chunks(reference, runner))
    if reference.plan.options.allow_missing:
        error, signature = _check_missing(reference, runners)
        errors.append(error)
    if reference.plan.settings.target != "ONNX":  # no other format is batched by `serving`
        return max(errors), signature
    if not reference.rows_are_independent():
        return max(errors), signature.narrowed("single", "the model mixes the rows of a batch")
    if signature.batching == "padded" and any(feed.time_axis is not None for feed in signature.feeds):
        try:
            errors.append(_check_padding(reference, runners))
        except Exception as error:  # whatever went wrong, equal shapes are safe
            signature = signature.narrowed("equal", str(error).strip().splitlines()[0])
    return max(errors), signature


def difference(reference: Reference, runner: Runner) -> float:
    """The largest difference of a file that is not meant to be exact, in its outputs of floats."""
    errors = [
        check_same(got, want, math.inf, "The rounded weights fail", [scale])
        for batch, expected in reference.usual
        for got, want, scale in zip(runner.whole(batch), expected, reference.scales, strict=True)
        if want.dtype.kind == "f"
    ]
    return max(errors, default=0.0)


def agree(reference: Reference, runner: Runner, other: Runner) -> bool:
    """Whether two runners of a file give the same, with room to spare for inputs that were not tried."""
    for batch, _ in reference.usual:
        expected, actual = runner.whole(batch), other.whole(batch)
        try:
            check_same(actual, expected, reference.tolerance / 2, "", reference.scales)
        except MismatchError:
            return False
    return True


def varies(reference: Reference, runner: Runner) -> bool:
    """Whether a file gives other results when it is called again."""
    first = runner.whole(batch := reference.usual[-1].batch)
    again = (pair for _ in range(8) for pair in zip(first, runner.whole(batch), strict=True))
    return not all(np.array_equal(*pair) for pair in again)


def _check_batches(reference: Reference, runner: Runner, position: int) -> float:
    worst = 0.0
    for index, trial in enumerate((*reference.usual, *reference.long, *reference.extreme)):
        what = f"The export differs from Keras on inputs of shape {[x.shape for x in trial.batch]}"
        try:
            if index < len(reference.usual):
                worst = max(worst, reference.compare(runner.whole(trial.batch), trial.expected, what))
            else:
                reference.compare_unusual(runner.whole(trial.batch), trial, what)
        except MismatchError as error:
            raise BatchMismatchError(str(error), trial.batch, position) from None
    return worst


def _check_chunks(reference: Reference, runner: Runner) -> float:
    signature, (batch, expected) = runner.signature, reference.varied
    _check_text_chunks(signature, batch)
    what = "The model cannot stream, because its state is not all carried"
    try:
        if signature.reason and not reference.runs_on_shortest():  # such a chunk can abort onnxruntime
            raise MismatchError(f"{what}: a short chunk gives no steps.")
        streamed = [runner.streamed(trial.batch) for trial in (reference.varied, *reference.long)]
        for actual, trial in zip(streamed[1:], reference.long, strict=True):
            reference.compare_unusual(actual, trial, what)
        return reference.compare(streamed[0], expected, what)
    except MismatchError as error:
        if not signature.reason:
            raise
        # The analysis could not follow a layer, and this shows that the layer does combine steps.
        cause = signature.reason.replace("padding", "chunking").replace("may combine", "combines")
        raise ValueError(
            f"The model cannot stream, because {cause}. Export it with streaming=False."
        ) from error


def _check_text_chunks(signature: Signature, batch: Batch) -> None:
    """A text that comes in pieces must give the ids of the whole."""
    for tensor, texts in zip(signature.inputs, batch, strict=True):
        for feed in (feed for feed in tensor.ids if feed.is_streamed and not tensor.is_category):
            if not streams_in_pieces(feed, str(texts.flat[0])):
                raise ValueError(
                    f"The model cannot stream, because the text of input {tensor.name!r} gives other tokens "
                    "in pieces than whole, as it does with n-grams or added words. Export it with "
                    "streaming=False."
                )


def _check_missing(reference: Reference, runners: Sequence[Runner]) -> tuple[float, Signature]:
    """Mark the inputs in which NaN reaches no output, in any feature, at the first step or the last."""
    signature, random = runners[0].signature, np.random.default_rng(0)
    inputs, errors = [], [0.0]
    for index, tensor in enumerate(signature.inputs):
        batch, is_filled = list(reference.varied.batch), tensor.is_text
        if "float" in tensor.dtype:
            gaps = random.random(batch[index].shape) < 0.2
            gaps[(0, 0) if tensor.time_axis is not None else 0] = True
            gaps[(1, -1) if tensor.time_axis is not None else 0] = True
            batch[index] = np.where(gaps, np.nan, batch[index]).astype(tensor.dtype)
            if is_filled := all(map(probes.is_finite, expected := reference.expected(batch))):
                what = f"The export differs from Keras where {tensor.name!r} has NaN"
                errors += [reference.compare(runner.whole(batch), expected, what) for runner in runners]
        inputs.append(replace(tensor, allow_missing=is_filled))
    if not any(tensor.allow_missing for tensor in inputs):
        raise ValueError(
            "allow_missing=True needs a model that fills in missing values, but NaN in its inputs reaches "
            "its outputs. Begin it with a layer such as `ops.where(ops.isnan(x), 0, x)`."
        )
    return max(errors), replace(signature, inputs=tuple(inputs))


def _check_padding(reference: Reference, runners: Sequence[Runner]) -> float:
    """Compare the rows of a padded batch with Keras's results on each alone."""
    signature, batch = runners[0].signature, reference.varied.batch
    rows = [[x[row, ...] for x in batch] for row in range(len(batch[0]))]
    uses = zip(signature.feeds, reference.plan.analysis.inputs, strict=True)
    least = {feed.time_axis: use.min_steps for feed, use in uses}
    for index, tensor in enumerate(signature.inputs):
        if tensor.time_axis is not None and not reference.is_from_example:
            counts = np.linspace(least[tensor.time_axis], batch[index].shape[1], len(rows)).astype(int)
            for row, count in zip(rows, np.roll(counts, tensor.time_axis), strict=True):
                row[index] = row[index][:count]
    alone = [reference.expected([x[None] for x in row]) for row in rows]
    return max(
        reference.compare(actual, expected, "A padded row differs from the same row alone")
        for runner in runners
        for actual, expected in zip(runner.padded(rows), alone, strict=True)
    )
