"""The layers that make their own cell. Each takes its stock namesake's arguments and its cell's options."""

from typing import Any, ClassVar

import keras

from keras_gated import arguments, private
from keras_gated.arguments import positional_like
from keras_gated.cells.config import argument_names, restore
from keras_gated.cells.conv import ConvGRUCell, ConvLSTMCell, SepConvGRUCell
from keras_gated.cells.gru import GRUCell
from keras_gated.cells.lstm import LSTMCell
from keras_gated.cells.simple import SimpleRNNCell
from keras_gated.layers.rnn import RNN
from keras_gated.loop import choice, cudnn
from keras_gated.tensors import ON_TENSORFLOW

register = keras.saving.register_keras_serializable("keras_gated")


class Named(RNN):
    """An `RNN` that passes the arguments which belong to a cell on to one of `cell_class`."""

    cell_class: ClassVar[Any]
    cell_name: ClassVar[str]
    fixed: ClassVar[dict[str, Any]] = {}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        names = [*argument_names(self.cell_class), "implementation"]
        own = {name: kwargs.pop(name) for name in names if name in kwargs and name not in self.fixed}
        own |= {name: kwargs[name] for name in ("dtype", "trainable") if name in kwargs}
        super().__init__(self.cell_class(*args, **own, **self.fixed, name=self.cell_name), **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in argument_names(self.cell_class) and hasattr(self, "cell"):
            return getattr(self.cell, name)
        if inherited := getattr(super(), "__getattr__", None):  # PyTorch keeps sublayers elsewhere
            return inherited(name)
        raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in argument_names(self.cell_class) and hasattr(self, "cell"):
            setattr(self.cell, name, value)
        else:
            super().__setattr__(name, value)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config() | self.cell.arguments()
        return {name: value for name, value in config.items() if name != "cell" and name not in self.fixed}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "Named":
        return restore(cls, config)


class Accelerated(Named):
    """A layer that cuDNN may run."""

    def __init__(self, *args: Any, use_cudnn: bool | str = "auto", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.use_cudnn = arguments.choice("use_cudnn", use_cudnn, ("auto", True, False))
        usable = (choice.on_gpu() if ON_TENSORFLOW else private.has_cudnn()) and cudnn.supports(self.cell)
        if use_cudnn is True and not usable:
            raise ValueError(
                "use_cudnn=True needs a GPU, the default activations, a bias, and no recurrent dropout or "
                'cell options. Pass use_cudnn="auto" to use cuDNN only where it applies.'
            )
        if use_cudnn and usable and ON_TENSORFLOW:
            self.supports_jit = False

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | ({} if self.use_cudnn else {"use_cudnn": False})


@register
@positional_like(keras.layers.SimpleRNN)
class SimpleRNN(Named):
    """`keras.layers.SimpleRNN`, with the options of `Cell`."""

    cell_class, cell_name = SimpleRNNCell, "simple_rnn_cell"


@register
@positional_like(keras.layers.LSTM)
class LSTM(Accelerated):
    """`keras.layers.LSTM`, with the options of `LSTMCell`."""

    cell_class, cell_name = LSTMCell, "lstm_cell"


@register
@positional_like(keras.layers.GRU)
class GRU(Accelerated):
    """`keras.layers.GRU`, with the options of `Cell`."""

    cell_class, cell_name = GRUCell, "gru_cell"


@positional_like(keras.layers.ConvLSTM2D)
class ConvLSTM(Named):
    """Keras's ConvLSTM, for frames of any size, with the options of `LSTMCell`."""

    cell_class, cell_name = ConvLSTMCell, "conv_lstm_cell"


@positional_like(keras.layers.ConvLSTM2D, without=["unit_forget_bias"])
class ConvGRU(Named):
    """The ConvGRU, with ConvLSTM's arguments, `reset_after` (False) and the options of `Cell`."""

    cell_class, cell_name = ConvGRUCell, "conv_gru_cell"


@register
class ConvLSTM1D(ConvLSTM):
    """A `ConvLSTMCell` over (batch, steps, length, channels)."""

    fixed: ClassVar = {"rank": 1}


@register
class ConvLSTM2D(ConvLSTM):
    """A `ConvLSTMCell` over (batch, steps, height, width, channels)."""

    fixed: ClassVar = {"rank": 2}


@register
class ConvLSTM3D(ConvLSTM):
    """A `ConvLSTMCell` over (batch, steps, depth, height, width, channels)."""

    fixed: ClassVar = {"rank": 3}


@register
class ConvGRU1D(ConvGRU):
    """A `ConvGRUCell` over (batch, steps, length, channels)."""

    fixed: ClassVar = {"rank": 1}


@register
class ConvGRU2D(ConvGRU):
    """A `ConvGRUCell` over (batch, steps, height, width, channels)."""

    fixed: ClassVar = {"rank": 2}


@register
class ConvGRU3D(ConvGRU):
    """A `ConvGRUCell` over (batch, steps, depth, height, width, channels)."""

    fixed: ClassVar = {"rank": 3}


@register
class SepConvGRU2D(Named):
    """A `SepConvGRUCell` over (batch, steps, height, width, channels)."""

    cell_class, cell_name = SepConvGRUCell, "sep_conv_gru_cell"
    fixed: ClassVar = {"rank": 2}

    def __init__(self, filters: int, kernel_size: int | tuple[int, int] = 5, **kwargs: Any) -> None:
        super().__init__(filters=filters, kernel_size=kernel_size, **kwargs)
