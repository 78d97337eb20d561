"""Activations that Keras 3 no longer has."""

import keras
from keras import ops

from keras_gated.common.tensors import Tensor


@keras.saving.register_keras_serializable("keras_gated")
def keras_2_hard_sigmoid(x: Tensor) -> Tensor:
    """Keras 2's `hard_sigmoid`. Keras 3 gives that name a slope of 1/6."""
    return ops.minimum(ops.maximum(0.2 * x + 0.5, 0.0), 1.0)
