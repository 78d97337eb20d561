"""The batches on which an export is checked."""

from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from keras_gated import probes
from keras_gated.export.traced import Traced

SampleBatch = list[np.ndarray]

# Rows, steps, and the size of any other free axis.
SIZES = ((1, 9, 16), (3, 14, 24), (34, 6, 16))


def batches(traced: Traced, reference: Callable[[SampleBatch], SampleBatch]) -> list[SampleBatch]:
    """Several batches that `reference` can run. The second has a few rows that differ, if any batch has."""
    example = probes.example_arrays(traced.options.example, traced.inputs)
    return list(_from_example(traced, example, reference) if example else _made_up(traced, reference))


def _made_up(traced: Traced, reference: Callable[[SampleBatch], SampleBatch]) -> Iterator[SampleBatch]:
    random = np.random.default_rng(0)
    # A text that is cut into tokens needs as many as its graph inputs do.
    sources = [s for s, tensor in enumerate(traced.signature.inputs) for _ in tensor.ids or [tensor]]
    for rows, steps, size in SIZES:
        if any(spec.shape.rank > 3 for spec in traced.inputs):  # frames are large
            rows, steps = min(rows, 4), steps // 2 + 1
        for scale in (1, 4, 16):  # the model may need more steps or pixels than is known
            batch = []
            for index, (spec, tensor) in enumerate(zip(traced.inputs, traced.signature.inputs, strict=True)):
                needs = zip(sources, traced.min_steps, traced.strides, strict=True)
                length = max(steps * scale * stride + least - 1 for s, least, stride in needs if s == index)
                shape = [rows, *(n or size * scale for n in tensor.shape)]
                if tensor.clock is not None:
                    shape[1] = length
                batch.append(probes.make_input(random, traced.model, spec, shape, tensor.vocabulary, length))
            try:
                if all(y.size for y in reference(batch)):
                    break
            except tf.errors.OpError as error:
                if scale == 16:
                    raise ValueError(
                        f"Keras cannot run the check's inputs. Pass `example=`. {_cause(error)}"
                    ) from None
        yield batch


def _from_example(
    traced: Traced, example: SampleBatch, reference: Callable[[SampleBatch], SampleBatch]
) -> Iterator[SampleBatch]:
    """Whole rows of the example, as its inputs may have to fit one another. Only one input alone is cut."""
    count, (first, *others) = len(example[0]), traced.signature.inputs
    picks = [np.arange(rows) % count for rows, _, _ in SIZES[: 2 if example[0].ndim > 3 else 3]]
    chosen = [[x[rows] for x in example] for rows in picks]
    try:
        reference(chosen[0])
    except tf.errors.OpError as error:
        raise ValueError(f"Keras cannot run the `example`. {_cause(error)}") from None
    yield from chosen
    if not others and first.clock is not None and (steps := example[0].shape[1] * 2 // 3):
        try:
            shorter = [chosen[1][0][:, :steps]]
            if all(y.size and probes.is_finite(y) for y in reference(shorter)):
                yield shorter
        except tf.errors.OpError:
            return


def _cause(error: tf.errors.OpError) -> str:
    return error.message.strip().splitlines()[-2:][0].strip()
