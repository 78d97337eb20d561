"""Pooling over the steps of a sequence by attention."""

from typing import Any

import keras
from keras import ops

from keras_gated.common import arguments
from keras_gated.common.tensors import Tensor
from keras_gated.common.types import Nested, Shape
from keras_gated.layers.rnn import step_mask
from keras_gated.loop import masks


@keras.saving.register_keras_serializable("keras_gated")
class AttentionPooling(keras.Layer):
    """A learned, weighted mean over the steps (Yang et al. 2016):

        a = softmax over t of (tanh(x[t] W + b) . v)
        y = sum over t of a[t] x[t]

    Masked steps get no weight, and a row with no other gives zeros.

    Args:
        units: The width of the tanh layer. By default, that of the input.
        return_scores: Whether to return `a` as well, of shape (batch, steps).

    Shapes:
        input: (batch, steps, features), with an optional `mask` of (batch, steps).
        output: (batch, features).
        weights: `kernel` (features, units), `bias` (units,) and `context` (units, 1).

    Example:
        >>> tuple(kg.AttentionPooling()(keras.ops.ones((2, 7, 3))).shape)
        (2, 3)
    """

    def __init__(self, units: int | None = None, *, return_scores: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = None if units is None else arguments.count("units", units)
        self.return_scores = arguments.flag("return_scores", return_scores)

    def build(self, input_shape: Shape) -> None:
        if len(input_shape) != 3:
            raise ValueError(
                f"'{self.name}' takes (batch, steps, features). Received: {tuple(input_shape)}. "
                "Set return_sequences=True on the recurrent layer before it."
            )
        units = self.units or input_shape[-1]
        self.kernel = self.add_weight(
            name="kernel", shape=(input_shape[-1], units), initializer="glorot_uniform"
        )
        self.bias = self.add_weight(name="bias", shape=(units,), initializer="zeros")
        self.context = self.add_weight(name="context", shape=(units, 1), initializer="glorot_uniform")

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Any:
        mask = step_mask(mask)
        x = inputs if mask is None else masks.where(mask, inputs)
        scores = ops.sum(ops.tanh(ops.matmul(x, self.kernel) + self.bias) * self.context[:, 0], -1)
        weights = ops.softmax(scores if mask is None else ops.where(mask, scores, -6e4))  # which fits float16
        weights = weights if mask is None else masks.where(mask, weights)
        pooled = ops.matmul(ops.expand_dims(weights, 1), x)[:, 0]
        return (pooled, weights) if self.return_scores else pooled

    def compute_output_shape(self, input_shape: Shape) -> Any:
        pooled = (input_shape[0], input_shape[2])
        return (pooled, tuple(input_shape[:2])) if self.return_scores else pooled

    def compute_mask(self, inputs: Nested[Tensor], mask: Tensor | None) -> None:
        return None

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"units": self.units, "return_scores": self.return_scores}
