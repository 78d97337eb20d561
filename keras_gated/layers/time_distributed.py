"""`TimeDistributed` as it was before Keras 3.16."""

import inspect
from typing import Any

import keras

from keras_gated.common.tensors import Tensor, merge_steps, split_steps
from keras_gated.common.types import Nested
from keras_gated.layers.rnn import step_mask


def each_step(
    wrapper: Any, inputs: Tensor, training: Any = None, mask: Any = None, choose: Any = None
) -> Tensor:
    """Call a wrapper's layer once for all steps, or for those that `choose` takes and leaves along one axis.

    Where the number of steps is unknown, Keras 3.16's own call returns as many steps as there are rows.
    """
    chosen, takes = choose or merge_steps, inspect.signature(wrapper.layer.call).parameters
    options = {"training": training, "mask": None if mask is None else chosen(mask)}
    y = wrapper.layer.call(
        chosen(inputs), **{k: v for k, v in options.items() if k in takes and v is not None}
    )
    return y if choose else split_steps(y, inputs)


@keras.saving.register_keras_serializable("keras_gated")
class TimeDistributed(keras.layers.TimeDistributed):
    """Applies a layer to every step, in one call: y[:, t] = layer(x[:, t]).

    Unlike Keras 3.16's, it takes any number of steps in `fit`, and passes the mask on. `load_model` gives it
    to older models.

    Args:
        layer: The layer to apply. A recurrent one reads the next axis, such as the characters of each word.

    Shapes:
        input: (batch, steps, ...), with an optional `mask`.
        output: (batch, steps, ...), with the layer's output for each step.

    Example:
        >>> tuple(kg.TimeDistributed(kg.GRU(4))(keras.ops.ones((2, 7, 5, 3))).shape)
        (2, 7, 4)
    """

    def __init__(self, layer: keras.Layer, **kwargs: Any) -> None:
        super().__init__(layer, **kwargs)
        self.supports_masking = True

    def call(self, inputs: Tensor, training: bool | None = None, mask: Tensor | None = None) -> Tensor:
        return each_step(self, inputs, training, mask)

    def compute_mask(self, inputs: Nested[Tensor], previous_mask: Tensor | None) -> Any:
        return step_mask(previous_mask)


WRAPPERS = (keras.layers.TimeDistributed, TimeDistributed)
