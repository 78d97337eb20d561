"""In a stream, the steps that wait for later ones: in a sliding window, or for a slower branch."""

import collections
import math
from collections.abc import Sequence
from copy import replace

import numpy as np
import tensorflow as tf

from keras_gated.analysis import steps
from keras_gated.analysis.carry import Carry
from keras_gated.analysis.labels import Clock, Label, UnfollowedError
from keras_gated.common.tensors import dimensions

# Two branches' delays are compared over so many of a stream's first steps.
COMPARED_STEPS = 2**14


def with_past(carry: Carry, name: str, x: tf.Tensor, clock: Clock, size: int) -> tf.Tensor:
    """A chunk, after the `size` steps before it and followed by zeros. A stream starts after zeros."""
    rows, _, *frame = dimensions(x)
    parts = [steps.blanked(x, Label.of_sequence(clock, x.shape.rank)), tf.zeros([rows, 1, *frame], x.dtype)]
    if not size:
        return tf.concat(parts, 1)
    past = carry.open(f"{name}_past", tf.zeros([rows, size, *frame], x.dtype))
    joined = tf.concat([past.value, *parts], 1)
    newest = steps.take_steps(joined, steps.lengths_of(clock, x)[:, None] + tf.range(size))
    past.value = tf.ensure_shape(newest, past.value.shape)
    return joined


def aligned(
    carry: Carry, tensors: Sequence[tf.Tensor], labels: Sequence[Label]
) -> list[tuple[tf.Tensor, Label]]:
    """Tensors that meet step by step, each delayed as much as the slowest."""
    pairs = list(zip(tensors, labels, strict=True))
    by_axis = collections.defaultdict(set)  # counted from the last, as in broadcasting
    for label in labels:
        for axis, clock in label.clocks():
            if not clock.is_whole:
                by_axis[axis - len(label.axes)].add(clock)
    meeting = {clock for clocks in by_axis.values() if len(clocks) > 1 for clock in clocks}
    if not meeting:
        return pairs
    counts = np.arange(COMPARED_STEPS)
    ready = {c: c.ready(counts) for label in labels for _, c in label.clocks() if c in meeting}
    slowest = min(ready, key=lambda clock: ready[clock].sum())
    like, axis = next((x, axis) for x, label in pairs for axis, clock in label.clocks() if clock is slowest)
    for index, (x, label) in enumerate(pairs):
        leads = [ready[clock] - ready[slowest] for _, clock in label.clocks() if clock in ready]
        if not np.any(leads):
            continue
        if label.clock is None or leads[0].min() < 0 or leads[0].max() > COMPARED_STEPS // 4:
            raise UnfollowedError
        size, waiting = (
            int(leads[0].max()),
            carry.open("branch_waiting", tf.zeros(dimensions(x)[:1], tf.int32)),
        )
        joined = with_past(carry, "branch", x, label.clock, size)
        late = steps.take_steps(joined, (size - waiting.value)[:, None] + tf.range(dimensions(like)[axis]))
        waiting.value += steps.lengths_of(label.clock, x) - slowest.lengths
        pairs[index] = late, replace(label, axes=Label.of_sequence(slowest, x.shape.rank).axes)
    return pairs


def longest_delay(clock: Clock) -> int:
    """The most steps that a stream's input can be ahead of the result on this time axis."""
    counts = np.arange(COMPARED_STEPS)
    rate = math.prod(resize.divisor / resize.scale for resize in clock.resizes)
    return math.ceil((counts - clock.ready(counts) * rate).max() - 1e-6)
