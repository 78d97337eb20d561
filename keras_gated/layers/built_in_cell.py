"""The base of the layers that make their own cell."""

from typing import Any, ClassVar

from keras_gated.cells.config import argument_names, restore
from keras_gated.common import arguments
from keras_gated.common.tensors import ON_TENSORFLOW
from keras_gated.compat import private
from keras_gated.layers.rnn import RNN
from keras_gated.loop import choice, cudnn


class WithBuiltInCell(RNN):
    """An `RNN` that passes the arguments which belong to a cell on to one of `cell_class`."""

    cell_class: ClassVar[Any]
    cell_name: ClassVar[str]
    fixed: ClassVar[dict[str, Any]] = {}

    def __init__(self, **kwargs: Any) -> None:
        names = [*argument_names(self.cell_class), "implementation"]
        cell_options = {name: kwargs.pop(name) for name in names if name in kwargs and name not in self.fixed}
        cell_options |= {name: kwargs[name] for name in ("dtype", "trainable") if name in kwargs}
        super().__init__(self.cell_class(**cell_options, **self.fixed, name=self.cell_name), **kwargs)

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
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> WithBuiltInCell:
        return restore(cls, config)


class WithCudnn(WithBuiltInCell):
    """A layer that cuDNN may run."""

    def __init__(self, use_cudnn: bool | str = "auto", **kwargs: Any) -> None:
        super().__init__(**kwargs)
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
