"""Masks as the release that saved a file had them.

Releases differ in which layers read a mask, which pass it on, and how a merge joins several. `rule_of` has
every difference from today's Keras, and `OldMasks` holds a layer to its rule.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_gated.common.tensors import Tensor, merge_steps, split_steps
from keras_gated.compat import private
from keras_gated.layers.rnn import step_mask
from keras_gated.loading.releases import Release

MASKS_LOST = (3, 16)  # from this release on, stock recurrent layers and TimeDistributed drop the mask

_MERGES = ("Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum")
_RECURRENT = ("SimpleRNN", "LSTM", "GRU")


class Rule(NamedTuple):
    """What a layer does with masks.

    Attributes:
        reads: Whether it sees its inputs' masks.
        gives: Its output's mask: "none"; that of its "first" input; the steps that "all" its masked inputs
            have, also "concatenated" along its axis; or what it gives for "each step" as `TimeDistributed`.
        is_uniform: Whether a softmax whose every entry is masked is uniform. Today it is zero.
    """

    reads: bool
    gives: str
    is_uniform: bool = False


def rule_of(kind: str, config: dict[str, Any], release: Release) -> Rule | None:
    """The rule of one of Keras's layers, or None if it is still today's."""
    before, is_keras_2 = release.is_before, release.is_before(3, 0)
    if kind in (*_MERGES, "Concatenate") and before(3, 4):
        return Rule(reads=False, gives="concatenated" if kind == "Concatenate" else "all")
    if kind in ("Normalization", "Rescaling", "Identity") and is_keras_2:
        return Rule(reads=False, gives="none")
    if kind == "ReLU" and release.is_in_tensorflow and before(2, 5):
        return Rule(reads=False, gives="none")
    if kind == "GlobalAveragePooling1D" and before(2, 2, 3):
        return Rule(reads=False, gives="none")
    if kind == "Softmax" and before(3, 10):
        return Rule(not before(2, 5), "first", is_uniform=True)
    if kind in ("Attention", "AdditiveAttention") and before(3, 16):
        return Rule(reads=True, gives="first", is_uniform=True)
    if kind == "MultiHeadAttention" and before(2, 10):
        return Rule(reads=False, gives="none", is_uniform=True)
    if kind == "MultiHeadAttention" and before(3, 10):
        return Rule(reads=True, gives="first", is_uniform=True)
    if kind == "TimeDistributed" and before(2, 2, 1):
        return Rule(reads=False, gives="first")
    if kind == "TimeDistributed" and is_keras_2:
        inner = rule_of(config["layer"]["class_name"], config["layer"]["config"], release)
        return Rule(inner is None or inner.reads, "each step")
    if kind == "GroupNormalization" and is_keras_2 and not before(2, 14):
        raise ValueError(
            f"its layer {config['name']!r} ({kind}) left masked steps out of its statistics, which Keras 3's "
            "cannot do."
        )
    return None


def recurrent_options(kind: str, release: Release) -> dict[str, Any]:
    """The arguments with which one of our recurrent layers treats masked steps as the stock one did."""
    if not release.is_before(3, 0):
        return {"stock_masking": "with_state"}
    if kind == "Bidirectional" and (not release.is_in_tensorflow or release.is_before(2, 2, 4)):
        return {"repeat_at_mask": True}
    if kind in _RECURRENT and not release.is_in_tensorflow and release.is_before(2, 2, 5):
        return {"repeat_at_mask": True}
    return {}


def may_have_masks(config: Any) -> bool:
    """Whether a model has a layer that may make a mask, or passes one as an argument."""

    def dicts(part: Any) -> Iterator[dict[str, Any]]:
        if isinstance(part, dict):
            yield part
        for inner in part.values() if isinstance(part, dict) else part if isinstance(part, list) else ():
            yield from dicts(inner)

    def makes_one(part: dict[str, Any]) -> bool:
        name = part.get("registered_name") or part.get("class_name")
        is_custom = isinstance(name, str) and keras.saving.get_registered_object(name) is not None
        return name == "Masking" or is_custom or any(map(part.get, ("mask_zero", "mask", "attention_mask")))

    return any(map(makes_one, dicts(config)))


@keras.saving.register_keras_serializable("keras_gated")
class OldMasks(keras.Layer):
    """Stands in for `layer` in a model from `load_model`, and holds it to a `Rule` of masks."""

    def __init__(self, layer: keras.Layer, rule: Sequence[Any], **kwargs: Any) -> None:
        super().__init__(**{"name": layer.name, "trainable": layer.trainable} | kwargs, autocast=False)
        self.layer, self.supports_masking, self.built = layer, True, True
        self.reads, self.gives, self.is_uniform = rule
        if self.is_uniform:
            private.keep_masked_softmax_uniform(layer)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        inputs = keras.tree.flatten(args)
        masks = list(map(private.get_keras_mask, inputs))
        args, options = keras.tree.map_structure(self._as_seen, (args, kwargs))
        outputs = keras.tree.map_structure(ops.copy, self.layer(*args, **options))
        if (mask := self._output_mask(inputs, masks)) is not None:
            private.set_keras_mask(keras.tree.flatten(outputs)[0], mask)
        return outputs

    def _as_seen(self, x: Any) -> Any:
        """Always a copy, as `MultiHeadAttention` takes the masks off the tensors that it is given."""
        if not ops.is_tensor(x):
            return x
        mask, copy = private.get_keras_mask(x), ops.copy(x)
        if self.reads and mask is not None:
            private.set_keras_mask(copy, mask)
        return copy

    def _output_mask(self, inputs: list[Tensor], masks: list[Tensor | None]) -> Tensor | None:
        if self.gives == "each step":
            return _mask_of_each_step(self.layer.layer, inputs[0], masks[0], self.reads)
        if self.gives == "first":
            return masks[0]
        present = [mask for mask in masks if mask is not None]
        if self.gives == "none" or not present:
            return None
        if (
            self.gives == "concatenated"
            and (axis := self.layer.axis % (rank := ops.ndim(inputs[0]))) < rank - 1
        ):
            pairs = zip(inputs, masks, strict=True)
            return ops.concatenate(
                [ops.ones_like(x[..., 0], "bool") if m is None else m for x, m in pairs], axis
            )
        return functools.reduce(ops.logical_and, present)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        """`call` attaches the mask."""

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        def unconnected(x: Any) -> Any:
            return keras.KerasTensor(x.shape, x.dtype) if isinstance(x, keras.KerasTensor) else x

        args, kwargs = keras.tree.map_structure(unconnected, (args, kwargs))
        return keras.tree.map_structure(unconnected, self.layer(*args, **kwargs))

    def get_config(self) -> dict[str, Any]:
        rule = [self.reads, self.gives, self.is_uniform]
        return {"name": self.name, "layer": keras.saving.serialize_keras_object(self.layer), "rule": rule}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> OldMasks:
        return cls(**config | {"layer": keras.saving.deserialize_keras_object(config["layer"])})


def _mask_of_each_step(layer: keras.Layer, x: Tensor, mask: Tensor | None, reads: bool) -> Tensor | None:
    """The inner layer's mask or, if it gives none, the steps that have any valid part."""
    steps, given = merge_steps(x), merge_steps(mask) if reads and mask is not None else None
    if isinstance(layer, keras.Model):
        inner = private.get_keras_mask(layer(steps, mask=given, training=False))
    else:
        inner = layer.compute_mask(steps, given) if layer.supports_masking else None
    if inner is not None:
        return split_steps(inner, x)
    return step_mask(mask) if reads else mask
