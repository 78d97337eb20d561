"""Layers that slide a window along time: convolutions and local pooling."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from keras_gated.analysis import delays, steps
from keras_gated.analysis.annotations import Annotation, TimeAxis
from keras_gated.analysis.carry import Carry
from keras_gated.common.tensors import dimensions
from serving.signature import Resize

Apply = Callable[[tf.Tensor], tf.Tensor]


@dataclass(frozen=True)
class Window:
    """How a layer covers the time axis.

    Attributes:
        extent, stride: In steps.
        padding: "valid", "causal" or "same".
        pooling: "max" or "average" if the places outside the sequence do not count. Otherwise they are zeros.
    """

    extent: int
    stride: int
    padding: str
    pooling: str = ""

    @property
    def resize(self) -> Resize:
        return Resize(1, self.stride - (self.extent if self.padding == "valid" else 1), self.stride)

    def zeros_before(self, remainder: Any, maximum: Any = max) -> Any:
        """With "same", the zeros before a sequence whose last stride has `remainder` steps."""
        return maximum(self.extent - remainder, 0) // 2

    @property
    def lead(self) -> int | None:
        """The zeros before a sequence, or None if they depend on its length."""
        if self.padding != "same":
            return self.extent - 1 if self.padding == "causal" else 0
        return self.zeros_before(1) if self.zeros_before(1) == self.zeros_before(self.stride) else None

    @property
    def holds_back(self) -> bool:
        """Whether a chunk's results are not simply one for each of its steps."""
        return self.stride > 1 or self.lead != self.extent - 1

    def on_rows(self, apply: Apply, x: tf.Tensor, annotation: Annotation, axis: int) -> tf.Tensor:
        """Apply the layer to padded rows. Only with "same" does a row's last window reach past its end."""
        time_axis = dict(annotation.time_axes())[axis]
        if time_axis.lengths is None or self.padding != "same" or self.extent == 1:
            return apply(x)
        lengths, size = time_axis.lengths, dimensions(x)[axis]
        if self.lead is None:
            # At a whole number of strides the layer puts the fewest zeros first. Each row gets the rest here.
            size, remainder = (
                (size + self.stride - 1) // self.stride * self.stride,
                (lengths + self.stride - 1) % self.stride + 1,
            )
            shift = self.zeros_before(remainder, tf.maximum) - self.zeros_before(self.stride)
            x = steps.shifted(x, annotation, axis, -shift, size)
            places = steps.along(tf.range(size), axis, x.shape.rank) - steps.along(shift, 0, x.shape.rank)
            inside = (places >= 0) & (places < steps.along(lengths, 0, x.shape.rank))
        else:
            inside = steps.valid(x, annotation)
        return self._inside(apply, x, inside)

    def on_chunk(
        self,
        apply: Apply,
        x: tf.Tensor,
        time_axis: TimeAxis,
        carry: Carry,
        name: str,
        edges: tuple[int, int],
        resize: Resize,
    ) -> tuple[tf.Tensor, TimeAxis]:
        """Apply the layer to the windows that a chunk completes, and at a flush to the rest.

        `edges` are the zeros before and after the whole sequence, or if negative the steps that are dropped.
        `apply` adds none along time, unless the padding is "same".
        """
        lead, trail = edges
        size, stride, lengths = max(self.extent - 1, lead), self.stride, steps.lengths_of(time_axis, x)
        joined = delays.with_past(carry, name, x, time_axis, size)
        if not self.holds_back and (lead, trail) == (self.extent - 1, 0) and self.padding != "same":
            return apply(joined[:, :-1]), time_axis
        waiting = carry.open(f"{name}_waiting", tf.zeros(dimensions(x)[:1], tf.int32))
        ready = Resize(1, lead + stride - self.extent, stride)
        counts = ready.apply(waiting.value + lengths + trail * carry.flush(), tf.maximum)
        most = tf.maximum(tf.reduce_max(counts), 1)
        # With "same" the layer puts zeros first itself. Whole windows of others stand there, and are dropped.
        zeros = self.zeros_before(stride) if self.padding == "same" else 0
        dropped = -(-zeros // stride)
        span = (most + dropped - 1 + -(-self.extent // stride)) * stride
        places = (size - lead - waiting.value - (dropped * stride - zeros))[:, None] + tf.range(span)
        waiting.value += lengths - counts * stride
        x, inside = steps.take_steps(joined, places), None
        if self.pooling and self.padding == "same":
            ones = tf.ones(
                [*dimensions(joined)[:1], dimensions(joined)[1] - size - 1, *[1] * (x.shape.rank - 2)]
            )
            inside = (
                steps.take_steps(delays.with_past(carry, f"{name}_inside", ones, time_axis, size), places) > 0
            )
        y = apply(x) if inside is None else self._inside(apply, x, inside)
        return y[:, dropped : dropped + most], TimeAxis(
            counts,
            is_whole=False,
            parent=time_axis,
            resize=resize,
            ready=lambda n: ready.apply(time_axis.ready(n)),
        )

    def _inside(self, apply: Apply, x: tf.Tensor, inside: tf.Tensor) -> tf.Tensor:
        """Apply the layer as if the places that are not `inside` were beyond the edge."""
        zero = tf.zeros((), x.dtype)
        y = apply(tf.where(inside, x, tf.constant(x.dtype.min, x.dtype) if self.pooling == "max" else zero))
        if not self.pooling:
            return y
        share = apply(tf.cast(inside, x.dtype))
        return tf.where(share > 0, y if self.pooling == "max" else y / tf.maximum(share, 1e-4), zero)
