"""Convolutional cells: the same equations, given convolutions for their linear maps."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_gated import arguments
from keras_gated.cells import settings
from keras_gated.cells.base import Cell
from keras_gated.cells.gru import GRUEquations
from keras_gated.cells.linear import Geometry
from keras_gated.cells.lstm import LSTMEquations
from keras_gated.cells.recurrence import Recurrence
from keras_gated.tensors import Tensor, Tensors

Sizes = int | Sequence[int]


class Convolutional(Cell):
    """Makes a cell convolutional: `class ConvMyCell(kg.Convolutional, MyCell)`.

    Both kernels gain the leading axes `kernel_size`. As in Keras's ConvLSTM, `strides`, `padding` and
    `dilation_rate` apply to the input alone, and dropout draws a mask for each gate.

    Args:
        filters: The number of channels in each gate and state.
        rank: The number of spatial axes. By default, that of the first input.
    """

    def __init__(
        self,
        filters: int,
        kernel_size: Sizes,
        strides: Sizes = 1,
        padding: str = "valid",
        data_format: str | None = None,
        dilation_rate: Sizes = 1,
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
        window, strides, dilation = (
            arguments.counts(name, getattr(self, name), rank)
            for name in ("kernel_size", "strides", "dilation_rate")
        )
        if max(strides) > 1 and max(dilation) > 1:
            raise ValueError(
                f"Use strides or dilation, not both. Received: {strides=}, dilation_rate={dilation}"
            )
        self.window, self.geometry = window, Geometry(strides, dilation, self.padding)
        if self.rank:
            self.kernel_size, self.strides, self.dilation_rate = window, strides, dilation

    def build(self, input_shape: Sequence[int | None]) -> None:
        self.rank = self.rank or len(input_shape) - 2
        self._lay_out(self.rank)
        super().build(input_shape)

    def state_shapes(self, input_shape: Sequence[Any]) -> list[list[Any]]:
        shapes = super().state_shapes(input_shape)
        if any(isinstance(size, int) and size < 1 for size in shapes[0][1:-1]):
            raise ValueError(
                f"Frames of size {tuple(input_shape[1:-1])} are smaller than the kernel of '{self.name}'. "
                'Use larger frames or padding="same".'
            )
        return shapes

    def arguments(self) -> dict[str, Any]:
        return {name: value for name, value in super().arguments().items() if name != "units"}


@keras.saving.register_keras_serializable("keras_gated")
class ConvLSTMCell(Convolutional, LSTMEquations):
    """One step of the ConvLSTM of Shi et al. (2015), without peepholes unless asked, as in Keras.

    Takes the arguments of `Convolutional` and of `LSTMCell`.
    """


@keras.saving.register_keras_serializable("keras_gated")
class ConvGRUCell(Convolutional, GRUEquations):
    """One step of the ConvGRU of Ballas et al. (2016). `reset_after` defaults to False.

    Takes the arguments of `Convolutional` and of `GRUCell`.
    """

    def __init__(self, *args: Any, reset_after: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, reset_after=reset_after, **kwargs)


@keras.saving.register_keras_serializable("keras_gated")
class SepConvGRUCell(ConvGRUCell):
    """A whole ConvGRU step with a 1 x k kernel, then one with k x 1, on the same input, as in RAFT
    (Teed and Deng 2020). The weights are those of `horizontal`, then those of `vertical`.

    Takes the arguments of `ConvGRUCell`. Frames keep their size, so there are no strides.
    """

    def __init__(self, filters: int, kernel_size: Sizes = 5, *, padding: str = "same", **kwargs: Any) -> None:
        arguments.choice("padding", padding, ("same",))
        kwargs.setdefault("rank", 2)
        super().__init__(filters, kernel_size, padding=padding, **kwargs)
        arguments.choice("strides", self.geometry.strides, [(1, 1)])
        shared = self.arguments()
        shared.update(learn_initial_state=False, dtype=self.dtype_policy, trainable=self.trainable)
        height, width = self.window
        shared.update(kernel_size=(1, width), name="horizontal")
        self.horizontal = ConvGRUCell(**shared)
        shared.update(
            kernel_size=(height, 1), name="vertical", seed=None if self.seed is None else self.seed + 1
        )
        self.vertical = ConvGRUCell(**shared)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in settings.CHANGEABLE and hasattr(self, "vertical"):
            for half in (self.horizontal, self.vertical):
                setattr(half, name, value)

    def add_weights(self, channels: int) -> None:
        for half in (self.horizontal, self.vertical):
            half.build(self.outward(self.input_shape_built))

    def draw_noise(self, input_shape: Sequence[Any], state_shape: Sequence[Any], dtype: Any) -> Any:
        return [half.draw_noise(input_shape, state_shape, dtype) for half in (self.horizontal, self.vertical)]

    def recurrence(self, inputs: Tensor, state: Tensors, noise: Any, start: int = 0) -> Recurrence:
        first, second = noise or (None, None)
        across = self.horizontal.recurrence(inputs, state, first, start)
        return across.then(self.vertical.recurrence(inputs, state, second, start))
