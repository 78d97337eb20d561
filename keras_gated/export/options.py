"""What a user may ask of an export, and the names that it puts in a signature."""

import dataclasses
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from copy import replace
from typing import Any

import keras
import tensorflow as tf

from keras_gated.common import arguments
from keras_gated.export.layout import TableLayout
from keras_gated.export.thresholds import Threshold, losses_of, with_threshold
from serving.errors import check_ordered
from serving.runtime.records import describe_shape
from serving.signature import Signature, Tensor

Names = Iterable[str] | Mapping[str, Iterable[str]] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """See `export_onnx`."""

    streaming: bool | None = None
    example: Any = None
    features: Names = None
    classes: Names = None
    allow_missing: bool = False
    weights: str = "float32"
    lengths: bool = False
    any_length: bool = False
    threshold: Threshold | Mapping[str, Threshold] | None = None
    layout: TableLayout | None = None
    sample_rate: int | None = None

    def __post_init__(self) -> None:
        arguments.choice("weights", self.weights, ("float32", "float16", "int8"))
        arguments.flag("allow_missing", self.allow_missing)
        arguments.flag("any_length", self.any_length)
        if self.sample_rate is not None:
            arguments.count("sample_rate", self.sample_rate)
        for value in self.threshold.values() if isinstance(self.threshold, Mapping) else [self.threshold]:
            if value not in (None, "argmax") and not (
                isinstance(value, numbers.Real) and math.isfinite(value)
            ):
                raise ValueError(f'`threshold` must be a number or "argmax". Received: {value!r:.200}')


def with_names(signature: Signature, options: Options, known: Mapping[int, Sequence[str]]) -> Signature:
    """Name the classes, and the features as given or else as `known` from training, by input position."""
    features = _by_tensor("features", "input", options.features, signature.inputs)
    classes = _by_tensor("classes", "output", options.classes, signature.outputs)
    if options.layout:
        known = options.layout.features
        classes = {
            signature.outputs[index].name: names for index, names in options.layout.classes.items()
        } | classes
    inputs = [
        _with_features(t, features.get(t.name, known.get(i, ()))) for i, t in enumerate(signature.inputs)
    ]
    outputs = [_with_classes(t, classes[t.name]) if t.name in classes else t for t in signature.outputs]
    rate = int(options.sample_rate or 0)
    return replace(signature, inputs=tuple(inputs), outputs=tuple(outputs), sample_rate=rate)


def with_thresholds(
    signature: Signature, options: Options, model: keras.Model, results: Sequence[tf.Tensor]
) -> Signature:
    """Say how each output that names its classes gives labels. `results` are the outputs, traced in Keras."""
    named, given = [tensor.name for tensor in signature.outputs if tensor.classes], options.threshold
    chosen = given if isinstance(given, Mapping) else dict.fromkeys(named, given)
    if (given is not None and not named) or chosen.keys() - set(named):
        raise ValueError(f"`threshold` is for outputs that have `classes`, and those are {named}.")
    losses = losses_of(model, [tensor.name for tensor in signature.outputs])
    outputs = [
        with_threshold(tensor, y, loss, chosen.get(tensor.name)) if tensor.classes else tensor
        for tensor, y, loss in zip(signature.outputs, results, losses, strict=True)
    ]
    return replace(signature, outputs=tuple(outputs))


def _by_tensor(option: str, kind: str, given: Names, tensors: Sequence[Tensor]) -> dict[str, Sequence[str]]:
    known = [tensor.name for tensor in tensors]
    if given is not None and not isinstance(given, Mapping):
        if len(known) > 1:
            raise ValueError(f"The model has the {kind}s {known}, so `{option}` must be a dict by {kind}.")
        given = {known[0]: given}
    found: dict[str, Sequence[str]] = {}
    for key, listed in (given or {}).items():
        if key not in known:
            raise ValueError(f"`{option}` names the {kind} {key!r}, but the model's {kind}s are {known}.")
        check_ordered(option, listed)
        names = tuple(listed)
        is_blank = option == "features" and not all(str(name).strip() for name in names)
        if isinstance(listed, str) or is_blank or not all(isinstance(name, str) for name in names):
            raise ValueError(f"`{option}` must be a list of names. Received: {listed!r:.200}")
        if len(set(names)) < len(names):
            raise ValueError(f"`{option}` has a name twice. Received: {list(names)!r:.200}")
        found[key] = list(map(str, names))
    return found


def _with_features(tensor: Tensor, names: Sequence[str]) -> Tensor:
    is_one_a_step = len(names) == 1 and len(tensor.shape) <= 1
    if names and not is_one_a_step and tensor.shape[-1:] != (len(names),):
        raise ValueError(
            f"`features` has {len(names)} names, but input {tensor.name!r} takes {describe_shape(tensor)}. "
            "Give one for each value on its last axis."
        )
    return replace(tensor, features=tuple(names))


def _with_classes(tensor: Tensor, names: Sequence[str]) -> Tensor:
    size = tensor.shape[-1] if tensor.shape and "float" in tensor.dtype else None
    if size is None or len(names) != max(size, 2):
        raise ValueError(
            f"`classes` has {len(names)} names, but output {tensor.name!r} is {tensor.dtype} "
            f"{describe_shape(tensor)}. Give one for each score on its last axis, or two for a single "
            f"score, which must keep an axis of size 1."
        )
    return replace(tensor, classes=tuple(names))
