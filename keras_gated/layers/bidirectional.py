"""`Bidirectional`: one layer forward in time and one backward."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops
from numpy.typing import ArrayLike

from keras_gated.common import arguments
from keras_gated.common.tensors import Tensor, reverse_steps
from keras_gated.common.types import Nested
from keras_gated.compat import private
from keras_gated.layers.rnn import RNN, STOCK_MASKING, added_config, mask_of, step_mask

_MERGES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "concat": lambda a, b: ops.concatenate([a, b], -1),
    "sum": operator.add,
    "mul": operator.mul,
    "ave": lambda a, b: (a + b) / 2,
}


def halves(layer: Any, initial_state: Any = None) -> list[tuple[Any, Any]]:
    """A `Bidirectional`'s two layers, or any other layer alone, each with its part of an initial state."""
    if not isinstance(layer, keras.layers.Bidirectional):
        return [(layer, initial_state)]
    middle = 0 if initial_state is None else len(initial_state) // 2
    states = (None, None) if initial_state is None else (initial_state[:middle], initial_state[middle:])
    return list(zip((layer.forward_layer, layer.backward_layer), states, strict=True))


def is_ours(layer: Any) -> bool:
    """Whether our own code runs a layer, or both layers of a `Bidirectional`."""
    return all(isinstance(half, RNN) and type(half).call is RNN.call for half, _ in halves(layer))


def merge(layer: Any, results: Sequence[Any]) -> Any:
    """What a `Bidirectional` returns, from its layers' results in the order of the inputs."""
    (ahead, *early), (behind, *late) = map(keras.tree.flatten, results)
    outputs = [ops.cast(y, layer.compute_dtype) for y in (ahead, behind)]
    if layer.return_sequences and layer.forward_layer.go_backwards:  # Keras keeps the first layer's order
        outputs = list(map(reverse_steps, outputs))
    merged = [_MERGES[layer.merge_mode](*outputs)] if layer.merge_mode else outputs
    return merged[0] if len(merged) == 1 and not early else (*merged, *early, *late)


@keras.saving.register_keras_serializable("keras_gated")
class Bidirectional(keras.layers.Bidirectional):
    """`keras.layers.Bidirectional`, with a mask that reaches both directions and the next layer:

        y[t] = merge(forward(x)[t], backward(x)[t]), where `backward` reads from the last valid step

    Args:
        layer: A recurrent layer, which is copied for each direction.
        merge_mode: "concat", "sum", "mul" or "ave", or None for both outputs.
        weights: For old configurations; leave it out.
        backward_layer: A layer with `go_backwards=True`, to use in place of the second copy.
        stock_masking, feature_names, repeat_at_mask: See `RNN`.

    Shapes:
        input: That of `layer`.
        output: That of `layer`, with twice the last axis under "concat".
        states: The forward layer's, and then the backward layer's.

    Example:
        >>> tuple(kg.Bidirectional(kg.GRU(8))(keras.ops.ones((2, 7, 3))).shape)
        (2, 16)
    """

    def __init__(
        self,
        layer: keras.Layer,
        merge_mode: str | None = "concat",
        weights: Sequence[ArrayLike] | None = None,
        backward_layer: keras.Layer | None = None,
        *,
        stock_masking: bool | str = False,
        feature_names: dict[str, list[str]] | None = None,
        repeat_at_mask: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(layer, merge_mode, weights, backward_layer, **kwargs)
        self.stock_masking = arguments.choice("stock_masking", stock_masking, STOCK_MASKING)
        self.repeat_at_mask = arguments.flag("repeat_at_mask", repeat_at_mask)
        if repeat_at_mask:
            self.forward_layer.zero_output_for_mask = self.backward_layer.zero_output_for_mask = False
        self.__dict__["feature_names"] = feature_names  # not for Keras to track
        self.supports_masking = True

    def call(
        self,
        sequences: Tensor,
        initial_state: Nested[Tensor] | None = None,
        mask: Tensor | None = None,
        training: bool | None = None,
    ) -> Any:
        mask = mask_of(self, sequences, initial_state, mask)
        if mask is None and private.get_keras_mask(sequences) is not None:
            sequences = ops.copy(sequences)  # a copy has no mask attached for the two layers to find
        if not is_ours(self):
            return super().call(sequences, initial_state, mask, training)
        options = {"mask": mask, "training": training, "in_order": True}
        return merge(
            self,
            [
                layer(sequences, initial_state=state, **options)
                for layer, state in halves(self, initial_state)
            ],
        )

    def compute_mask(self, inputs: Nested[Tensor], mask: Tensor | None) -> Any:
        if self.stock_masking is True or not self.return_sequences:
            return None
        outputs = 1 if self.merge_mode else 2
        states = [None] * (len(self.forward_layer.state_size) + len(self.backward_layer.state_size))
        masks = [step_mask(mask)] * outputs + states * self.return_state
        return masks if len(masks) > 1 else masks[0]

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | added_config(self)
