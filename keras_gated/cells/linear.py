"""The linear maps that a cell is given: dense or convolutional, with channels last."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from keras import ops

from keras_gated.common.tensors import Tensor


@dataclass(frozen=True)
class Geometry:
    """How a kernel is laid over the spatial axes. A dense map has none."""

    strides: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    padding: str = "same"

    @classmethod
    def same(cls, rank: int) -> Geometry:
        """The geometry that keeps every axis at its size, as a map from state to state must."""
        return cls((1,) * rank, (1,) * rank)

    def output_size(self, axis: int, size: Any, kernel_size: int) -> Any:
        """The length of a spatial axis after the map. Like `size`, it is an int, a tensor or None."""
        if size is None:
            return None
        lost = 0 if self.padding == "same" else (kernel_size - 1) * self.dilation[axis]
        return (size - lost + self.strides[axis] - 1) // self.strides[axis]


class Linear(NamedTuple):
    """A kernel, an optional bias, and the geometry to apply them with."""

    geometry: Geometry
    kernel: Tensor
    bias: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        """Map `x`, of shape (rows, *space, channels)."""
        shape = self.geometry
        if shape.strides:
            y = ops.conv(x, self.kernel, shape.strides, shape.padding, "channels_last", shape.dilation)
        else:
            y = x @ self.kernel
        return y if self.bias is None else y + self.bias

    def columns(self, start: int, stop: int) -> Linear:
        """The map to some of the output channels."""
        if (start, stop) == (0, self.kernel.shape[-1]):
            return self
        bias = None if self.bias is None else self.bias[start:stop]
        return Linear(self.geometry, self.kernel[..., start:stop], bias)
