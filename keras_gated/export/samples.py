"""The batches on which an export is checked."""

from collections.abc import Callable, Iterator

import keras
import numpy as np
import tensorflow as tf

from keras_gated.analysis import probes
from keras_gated.compat import private
from keras_gated.export.plan import Plan
from keras_gated.export.runner import Batch

# Rows, steps, and the size of any other free axis.
SIZES = ((1, 9, 16), (3, 14, 24), (34, 6, 16))
LONG_STEPS, LONG_SAMPLES, MAX_STEPS = 70, 5_000, 20_000
LARGE = 50  # times the usual values


def batches(plan: Plan, reference: Callable[[Batch], Batch]) -> list[Batch]:
    """Several batches that `reference` can run. The second has a few rows that differ, if any batch has."""
    example = probes.example_arrays(plan.options.example, plan.inputs)
    return list(_from_example(plan, example, reference) if example else _made_up(plan, reference))


def _made_up(plan: Plan, reference: Callable[[Batch], Batch]) -> Iterator[Batch]:
    random = np.random.default_rng(0)
    # A text that is cut into tokens needs as many as its graph inputs do.
    sources = [s for s, tensor in enumerate(plan.signature.inputs) for _ in tensor.ids or [tensor]]
    scales = (1, 4, 16, 64, 256, 1024) if _takes_waveforms(plan) else (1, 4, 16)
    for rows, steps, size in SIZES:
        if any(spec.shape.rank > 3 for spec in plan.inputs):  # frames are large
            rows, steps = min(rows, 4), steps // 2 + 1
        for scale in scales:  # the model may need more steps or pixels than is known
            batch = []
            for index, (spec, tensor) in enumerate(zip(plan.inputs, plan.signature.inputs, strict=True)):
                uses = [use for s, use in zip(sources, plan.analysis.inputs, strict=True) if s == index]
                length = max(steps * scale * use.stride + use.min_steps - 1 for use in uses)
                shape = [rows, *(n or size * scale for n in tensor.shape)]
                if tensor.time_axis is not None:
                    shape[1] = length
                batch.append(probes.make_input(random, plan.model, spec, shape, tensor.vocabulary, length))
            try:
                if all(y.size for y in reference(batch)):
                    break
            except tf.errors.OpError as error:
                if scale == scales[-1]:
                    raise ValueError(
                        f"Keras cannot run the check's inputs. Pass `example=` (--example). {_cause(error)}"
                    ) from None
        yield batch


def _takes_waveforms(plan: Plan) -> bool:
    """A step of audio is one sample, so a window may span thousands of steps."""
    pairs = zip(plan.inputs, plan.signature.inputs, strict=True)
    timed = [(spec, tensor) for spec, tensor in pairs if None in tensor.shape]
    return bool(timed) and all(
        spec.dtype.is_floating and not tensor.vocabulary and tensor.shape[1:] in ((), (1,), (2,))
        for spec, tensor in timed
    )


def shortest(plan: Plan, batch: Batch) -> Batch | None:
    """A batch cut to the fewest steps that the analysis expects a result from, if it has one plain input."""
    (tensor, *others), (use, *_) = plan.signature.inputs, plan.analysis.inputs
    if others or tensor.is_text or tensor.time_axis is None:
        return None
    return [batch[0][:, : use.min_steps + use.stride - 1]]


def _from_example(plan: Plan, example: Batch, reference: Callable[[Batch], Batch]) -> Iterator[Batch]:
    """Whole rows of the example, as its inputs may have to fit one another. Only one input alone is cut."""
    count, (first, *others) = len(example[0]), plan.signature.inputs
    picks = [np.arange(rows) % count for rows, _, _ in SIZES[: 2 if example[0].ndim > 3 else 3]]
    chosen = [[x[rows] for x in example] for rows in picks]
    try:
        reference(chosen[0])
    except tf.errors.OpError as error:
        raise ValueError(f"Keras cannot run the `example`. {_cause(error)}") from None
    yield from chosen
    if not others and first.time_axis is not None and (steps := example[0].shape[1] * 2 // 3):
        try:
            shorter = [chosen[1][0][:, :steps]]
            if all(y.size and probes.is_finite(y) for y in reference(shorter)):
                yield shorter
        except tf.errors.OpError:
            return


def longer(plan: Plan, batch: Batch, reach: int) -> Iterator[Batch]:
    """Two rows of a batch, repeated along time until they are longer than a model's slices reach."""
    uses = plan.analysis.inputs
    steps = min(reach * max(use.stride for use in uses) + max(use.min_steps for use in uses) + 5, MAX_STEPS)
    inputs = plan.signature.inputs
    if any(spec.shape.rank <= 3 for spec in plan.inputs):  # frames are large
        steps = max(steps, LONG_STEPS)
    if plan.signature.states and plan.signature.reason and _takes_waveforms(plan):
        steps = max(steps, LONG_SAMPLES)  # a layer that was not followed may cut frames
    timed = [x.shape[1] for x, tensor in zip(batch, inputs, strict=True) if tensor.time_axis is not None]
    is_text = [
        x.dtype.kind == "O" and not tensor.is_category for x, tensor in zip(batch, inputs, strict=True)
    ]
    if (any(timed) and steps <= min(timed)) or not (timed or any(is_text)):
        return
    if len(inputs) > 1 and probes.example_arrays(plan.options.example, plan.inputs):
        return  # its inputs may have to fit one another
    rows, repeats = [], -(-steps // min(timed or [LONG_STEPS // 2]))
    for x, tensor, is_words in zip(batch, inputs, is_text, strict=True):
        if is_words:  # Keras would pad the shorter of two texts
            rows.append(np.full_like(x[:2], " ".join([str(x.flat[0])] * repeats)))
        else:
            rows.append(x[:2] if tensor.time_axis is None else np.concatenate([x[:2]] * repeats, 1))
    yield rows


def extremes(plan: Plan, batch: Batch) -> Iterator[Batch]:
    """A batch whose rows are zeros, large values, and steps that are masked at the start and at the end."""
    masking = (k for k in private.all_layers(plan.model) if isinstance(k, keras.layers.Masking))
    fill, rows = next((layer.mask_value for layer in masking), 0), []
    for x, tensor in zip(batch, plan.signature.inputs, strict=True):
        x = x[[0] * 4 if tensor.is_text and not tensor.is_category else np.arange(4) % len(x)]
        if not tensor.is_text:
            x[0] = 0
        if x.dtype.kind == "f" and not tensor.vocabulary:
            x[1] *= LARGE
        if x.ndim > 1 and (tensor.is_category or not tensor.is_text) and (third := x.shape[1] // 3):
            x[2, :third] = x[3, -third:] = probes.padding_value(x, fill)
        rows.append(x)
    yield rows


def _cause(error: tf.errors.OpError) -> str:
    return error.message.strip().splitlines()[-2:][0].strip()
