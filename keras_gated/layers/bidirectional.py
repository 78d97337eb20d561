"""`Bidirectional`: one layer forward in time and one backward."""

from typing import Any

import keras
import tensorflow as tf

from keras_gated import arguments
from keras_gated.layers.rnn import mask_of, own_config, step_mask


@keras.saving.register_keras_serializable("keras_gated")
class Bidirectional(keras.layers.Bidirectional):
    """`keras.layers.Bidirectional`, with a mask that reaches both directions and the next layer.

    Args:
        stock_masking, feature_names: See `RNN`.
    """

    def __init__(
        self, layer: Any, *args: Any, stock_masking: bool = False, feature_names: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(layer, *args, **kwargs)
        self.stock_masking = arguments.flag("stock_masking", stock_masking)
        self.__dict__["feature_names"] = feature_names  # not for Keras to track
        self.supports_masking = True

    def call(
        self, sequences: tf.Tensor, initial_state: Any = None, mask: Any = None, training: Any = None
    ) -> Any:
        mask = mask_of(self, sequences, initial_state, mask)
        # A copy has no mask attached, so the two layers see only the one that they are passed.
        return super().call(tf.identity(sequences), initial_state, mask, training)

    def compute_mask(self, inputs: Any, mask: Any) -> Any:
        if self.stock_masking or not self.return_sequences:
            return None
        outputs = 1 if self.merge_mode else 2
        states = [None] * (len(self.forward_layer.state_size) + len(self.backward_layer.state_size))
        masks = [step_mask(mask)] * outputs + states * self.return_state
        return masks if len(masks) > 1 else masks[0]

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | own_config(self)
