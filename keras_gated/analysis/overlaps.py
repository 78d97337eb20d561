"""Layers that spread each step over several: transposed convolutions and the inverse STFT."""

from dataclasses import dataclass

import tensorflow as tf

from keras_gated.analysis import delays, steps
from keras_gated.analysis.annotations import SAME, TimeAxis
from keras_gated.analysis.carry import Carry
from keras_gated.analysis.windows import Apply
from keras_gated.common.tensors import dimensions
from serving.signature import Resize


@dataclass(frozen=True)
class Overlap:
    """Step i adds to the `extent` outputs from `i * stride - lead` on. n steps give `n * stride + offset`."""

    extent: int
    stride: int
    lead: int
    offset: int

    @property
    def resize(self) -> Resize:
        return Resize(self.stride, self.offset, 1)

    def on_chunk(
        self,
        apply: Apply,
        x: tf.Tensor,
        time_axis: TimeAxis,
        carry: Carry,
        name: str,
        cut_to: tuple[TimeAxis, tf.Tensor] | None = None,
    ) -> tuple[tf.Tensor, TimeAxis]:
        """The outputs to which no later step adds, and at a flush the rest.

        `cut_to` is a time axis whose length the whole result is cut to, and its rows' steps in this chunk.
        """
        stride, held = self.stride, max(self.lead, -self.offset)
        past = max((held - self.lead + self.extent - 1) // stride, -(-held // stride))
        y, rows = apply(delays.with_past(carry, name, x, time_axis, past)), dimensions(x)[:1]
        made = steps.lengths_of(time_axis, x) * stride
        dropped = carry.open(f"{name}_dropped", tf.zeros(rows, tf.int32))
        skipped = held - dropped.value  # at a stream's start, the outputs that lie before its first
        dropped.value = tf.minimum(dropped.value + made, held)

        def ready(count: int) -> int:
            return Resize(stride, -held, 1).apply(time_axis.ready(count))

        if cut_to is None:
            counts = tf.maximum(made - skipped + carry.flush() * (self.offset + held), 0)
            result = TimeAxis(counts, is_whole=False, parent=time_axis, resize=self.resize, ready=ready)
        else:
            owed = carry.open(f"{name}_owed", tf.zeros(rows, tf.int32))
            due = owed.value + cut_to[1]
            counts = tf.where(carry.flush() > 0, due, tf.maximum(made - skipped, 0))
            owed.value, result = (
                due - counts,
                TimeAxis(counts, is_whole=False, parent=cut_to[0], resize=SAME, ready=ready),
            )
        places = (skipped + (past * stride - held))[:, None] + tf.range(tf.maximum(tf.reduce_max(counts), 1))
        return steps.take_steps(y, places), result
