"""In a stream, the steps that wait for later ones: in a sliding window, or for a slower branch."""

import collections
import math
from collections.abc import Sequence
from copy import replace

import numpy as np
import tensorflow as tf

from keras_gated.analysis import steps
from keras_gated.analysis.annotations import Annotation, TimeAxis, UntrackedError
from keras_gated.analysis.carry import Carry
from keras_gated.common.tensors import dimensions

# Two branches' delays are compared over so many of a stream's first steps.
COMPARED_STEPS = 2**14


def with_past(carry: Carry, name: str, x: tf.Tensor, time_axis: TimeAxis, size: int) -> tf.Tensor:
    """A chunk, after the `size` steps before it and followed by zeros. A stream starts after zeros."""
    rows, _, *frame = dimensions(x)
    parts = [
        steps.fill_padding(x, Annotation.of_sequence(time_axis, x.shape.rank)),
        tf.zeros([rows, 1, *frame], x.dtype),
    ]
    if not size:
        return tf.concat(parts, 1)
    past = carry.open(f"{name}_past", tf.zeros([rows, size, *frame], x.dtype))
    joined = tf.concat([past.value, *parts], 1)
    newest = steps.take_steps(joined, steps.lengths_of(time_axis, x)[:, None] + tf.range(size))
    past.value = tf.ensure_shape(newest, past.value.shape)
    return joined


def aligned(
    carry: Carry, tensors: Sequence[tf.Tensor], annotations: Sequence[Annotation]
) -> list[tuple[tf.Tensor, Annotation]]:
    """Tensors that meet step by step, each delayed as much as the slowest."""
    pairs = list(zip(tensors, annotations, strict=True))
    by_axis = collections.defaultdict(set)  # counted from the last, as in broadcasting
    for annotation in annotations:
        for axis, time_axis in annotation.time_axes():
            if not time_axis.is_whole:
                by_axis[axis - len(annotation.axes)].add(time_axis)
    meeting = {time_axis for time_axes in by_axis.values() if len(time_axes) > 1 for time_axis in time_axes}
    if not meeting:
        return pairs
    counts = np.arange(COMPARED_STEPS)
    ready = {
        c: c.ready(counts) for annotation in annotations for _, c in annotation.time_axes() if c in meeting
    }
    slowest = min(ready, key=lambda time_axis: ready[time_axis].sum())
    like, axis = next(
        (x, axis)
        for x, annotation in pairs
        for axis, time_axis in annotation.time_axes()
        if time_axis is slowest
    )
    for index, (x, annotation) in enumerate(pairs):
        leads = [
            ready[time_axis] - ready[slowest] for _, time_axis in annotation.time_axes() if time_axis in ready
        ]
        if not np.any(leads):
            continue
        if annotation.time_axis is None or leads[0].min() < 0 or leads[0].max() > COMPARED_STEPS // 4:
            raise UntrackedError
        size, waiting = (
            int(leads[0].max()),
            carry.open("branch_waiting", tf.zeros(dimensions(x)[:1], tf.int32)),
        )
        joined = with_past(carry, "branch", x, annotation.time_axis, size)
        late = steps.take_steps(joined, (size - waiting.value)[:, None] + tf.range(dimensions(like)[axis]))
        waiting.value += steps.lengths_of(annotation.time_axis, x) - slowest.lengths
        pairs[index] = late, replace(annotation, axes=Annotation.of_sequence(slowest, x.shape.rank).axes)
    return pairs


def longest_delay(time_axis: TimeAxis) -> int:
    """The most steps that a stream's input can be ahead of the result on this time axis."""
    counts = np.arange(COMPARED_STEPS)
    rate = math.prod(resize.divisor / resize.scale for resize in time_axis.resizes)
    return math.ceil((counts - time_axis.ready(counts) * rate).max() - 1e-6)
