"""Gives any cell convolutions for its linear maps."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_gated.cells.base import Cell
from keras_gated.cells.linear import Geometry
from keras_gated.common import arguments
from keras_gated.common.types import Shape

PerAxis = int | Sequence[int]


class Convolutional(Cell):
    """Makes a cell convolutional: `class ConvMyCell(kg.Convolutional, MyCell)`. Its maps become:

        W x = convolve(x, kernel)
        U h = convolve(h, recurrent_kernel)

    Both kernels gain the leading axes `kernel_size`. As in Keras's ConvLSTM, `strides`, `padding` and
    `dilation_rate` apply to the input alone, and dropout draws a mask for each gate.

    Args:
        filters: The number of channels in each gate and state.
        kernel_size: The size of both kernels, for all spatial axes or for each.
        strides, padding, dilation_rate: Those of the input's convolution.
        data_format: "channels_last" or "channels_first".
        rank: The number of spatial axes. By default, that of the first input.

    Shapes:
        input: (batch, *frame, channels), or with `data_format="channels_first"`, (batch, channels, *frame).
        states: The same with `filters` channels, after any strides and padding.

    Example:
        >>> class ConvRNNCell(kg.Convolutional, kg.SimpleRNNCell): ...
        >>> tuple(kg.RNN(ConvRNNCell(8, 3))(keras.ops.ones((2, 7, 6, 5, 3))).shape)
        (2, 4, 3, 8)
    """

    def __init__(
        self,
        filters: int,
        kernel_size: PerAxis,
        strides: PerAxis = 1,
        padding: str = "valid",
        data_format: str | None = None,
        dilation_rate: PerAxis = 1,
        *,
        rank: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(arguments.count("filters", filters), **kwargs)
        self.filters = self.units
        self.padding = arguments.choice("padding", str(padding).lower(), ("valid", "same"))
        formats = ("channels_last", "channels_first")
        self.data_format = arguments.choice(
            "data_format", data_format or keras.config.image_data_format(), formats
        )
        self.kernel_size, self.strides, self.dilation_rate = kernel_size, strides, dilation_rate
        given = [len(v) for v in (kernel_size, strides, dilation_rate) if isinstance(v, Sequence)]
        self.rank = rank or (given[0] if given else None)
        self._lay_out(self.rank or 1)

    @property
    def channels_first(self) -> bool:  # type: ignore[override]
        return self.data_format == "channels_first"

    def _lay_out(self, rank: int) -> None:
        arguments.choice("rank", rank, (1, 2, 3))
        kernel_shape, strides, dilation = (
            arguments.counts(name, getattr(self, name), rank)
            for name in ("kernel_size", "strides", "dilation_rate")
        )
        if max(strides) > 1 and max(dilation) > 1:
            raise ValueError(
                f"Use strides or dilation, not both. Received: {strides=}, dilation_rate={dilation}"
            )
        self.kernel_shape, self.geometry = kernel_shape, Geometry(strides, dilation, self.padding)
        if self.rank:
            self.kernel_size, self.strides, self.dilation_rate = kernel_shape, strides, dilation

    def build(self, input_shape: Sequence[int | None]) -> None:
        self.rank = self.rank or len(input_shape) - 2
        self._lay_out(self.rank)
        super().build(input_shape)

    def state_shapes(self, input_shape: Shape) -> list[list[Any]]:
        shapes = super().state_shapes(input_shape)
        if any(isinstance(size, int) and size < 1 for size in shapes[0][1:-1]):
            raise ValueError(
                f"Frames of size {tuple(input_shape[1:-1])} are smaller than the kernel of '{self.name}'. "
                'Use larger frames or padding="same".'
            )
        return shapes

    def arguments(self) -> dict[str, Any]:
        return {name: value for name, value in super().arguments().items() if name != "units"}
