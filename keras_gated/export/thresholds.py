"""Tells from what an output is how its scores become labels."""

import math
from collections.abc import Mapping, Sequence
from copy import replace
from typing import Any, Literal

import keras
import tensorflow as tf

from keras_gated.export.graph_facts import depends_on_inputs, fixed_value
from keras_gated.loading import saved_losses
from serving.signature import Tensor

Threshold = float | Literal["argmax"]

# Their results lie around the same value as their first input.
_SAME_CENTRE = """Identity EnsureShape Reshape Cast Squeeze ExpandDims Transpose StridedSlice Slice GatherV2
    ReverseV2 Unpack SplitV Tile Mean Max Min MaxPool AvgPool""".split()  # noqa: SIM905
_VIEWS = _SAME_CENTRE[:7]
_LINEAR = ("MatMul", "BatchMatMulV2", "Einsum", "Conv2D", "Conv3D", "Conv2DBackpropInput")
_NOT_FOR_LOGITS = (
    "mse",
    "mae",
    "meansquared",
    "meanabsolute",
    "huber",
    "logcosh",
    "binarycrossentropy",
    "bce",
)


def with_threshold(tensor: Tensor, y: tf.Tensor, loss: Any, given: Threshold | None) -> Tensor:
    """Describe the labels of an output that names its classes, from its tensor in Keras and its loss."""
    is_single = tensor.shape[-1] == 1
    if given == "argmax" and is_single:
        raise ValueError(f"Output {tensor.name!r} has one score, so its `threshold` must be a number.")
    threshold = _single(tensor, y, loss) if given is None and is_single else given
    threshold = _several(y, loss) if threshold is None else threshold
    if threshold == "argmax":
        return tensor
    return replace(tensor, threshold=float(threshold), is_multilabel=not is_single)


def losses_of(model: keras.Model, names: Sequence[str]) -> list[Any]:
    """The loss that each output was compiled with, here or in the file that it came from, or None."""
    loss = getattr(model, "loss", None) or saved_losses.recall(model)
    if isinstance(loss, Mapping):
        return [loss.get(name) for name in names] if len(names) > 1 else keras.tree.flatten(loss)[:1]
    return list(loss) if isinstance(loss, list | tuple) and len(loss) == len(names) else [loss] * len(names)


def _name_of(loss: Any) -> str:
    name = loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
    return name.lower().replace("_", "")


def _single(tensor: Tensor, y: tf.Tensor, loss: Any) -> float:
    centre = _centre(y)
    if centre == 0 and _name_of(loss).startswith(_NOT_FOR_LOGITS) and not getattr(loss, "from_logits", False):
        centre = None
    if centre is None:
        raise ValueError(
            f"Output {tensor.name!r} has one score for two classes, and the model does not show whether it "
            f"is a probability or a logit. Pass `threshold=` (--threshold), the score above which the "
            f"second class is meant: 0.5 for a probability, or 0 for a logit."
        )
    return centre


def _several(y: tf.Tensor, loss: Any) -> Threshold:
    """Sigmoids, or a binary loss on logits, score each class by itself."""
    name, centre = _name_of(loss), _centre(y, softmax=None)
    if "categorical" in name or "ctc" in name:
        return "argmax"
    if name.startswith(("binary", "bce")) and _behind_views(y).op.type != "Softmax":
        return 0.0 if getattr(loss, "from_logits", False) and centre != 0.5 else 0.5
    return 0.5 if centre == 0.5 else "argmax"


def _centre(y: tf.Tensor, softmax: float | None = 0.5) -> float | None:
    """The value that means "undecided": 0 for a logit and 0.5 for a probability. None if it is not known."""
    op, inputs = y.op, list(y.op.inputs)
    if op.type in ("Sigmoid", "Softmax", "Tanh"):
        return {"Sigmoid": 0.5, "Softmax": softmax, "Tanh": 0.0}[op.type]
    if op.type in (*_SAME_CENTRE, "Split"):
        return _centre(inputs[op.type == "Split"], softmax)
    data = [x for x in inputs if x.dtype.is_floating and depends_on_inputs(x)]
    values = [x for x in data if not _is_weighting(x)]
    if op.type == "Sum":
        is_average = inputs[0].op.type == "Mul" and any(map(_is_weighting, inputs[0].op.inputs))
        centre = _centre(inputs[0], softmax)
        return centre if centre == 0 or is_average else None
    if op.type in _LINEAR and len(data) == 1:
        return 0.0
    if op.type in (*_LINEAR, "Mul") and len(data) == 2:
        return _centre(values[0], softmax) if len(values) == 1 else None
    if op.type == "RealDiv" and len(data) == 2:  # a mean under a mask
        is_mean = all(x.op.type == "Sum" for x in inputs) and _is_mask(inputs[1].op.inputs[0])
        return _centre(inputs[0].op.inputs[0], softmax) if is_mean else None
    centres = [_centre(x, softmax) for x in data]
    if not centres or None in centres:
        return None
    if op.type in ("Relu", "Relu6", "Maximum", "Minimum") and len(data) == 1:
        return centres[0] if _clips_beside(op, centres[0]) else None
    if op.type in ("SelectV2", "ConcatV2", "Pack", "Maximum", "Minimum"):
        return centres[0] if len(set(centres)) == 1 else None
    return _of_arithmetic(op, [x.ref() for x in data], centres)


def _clips_beside(op: tf.Operation, centre: Any) -> bool:
    """Whether a clip leaves values on both sides of a centre."""
    if op.type in ("Relu", "Relu6"):
        return 0 < centre < 6
    bound = next((value for x in op.inputs if (value := fixed_value(x)) is not None), None)
    return bound is not None and (bound < centre if op.type == "Maximum" else bound > centre)


def _of_arithmetic(op: tf.Operation, data: list[Any], centres: list[Any]) -> float | None:
    """Learned terms and factors leave a logit a logit. Fixed ones move the centre as they move the score."""
    if op.type not in ("AddV2", "AddN", "BiasAdd", "Sub", "Neg", "Mul", "RealDiv"):
        return None
    terms: list[Any] = [
        centres[data.index(x.ref())] if x.ref() in data else fixed_value(x) for x in op.inputs
    ]
    if op.type == "RealDiv" and op.inputs[1].ref() in data:
        return None
    if None in terms or op.type == "BiasAdd":
        return None if any(centres) else 0.0
    if op.type in ("Mul", "RealDiv"):
        return math.prod(terms) if op.type == "Mul" else terms[0] / terms[1]
    return {"Sub": terms[0] - terms[-1], "Neg": -terms[0]}.get(op.type, sum(terms))


def _behind_views(x: tf.Tensor) -> tf.Tensor:
    while x.op.type in _VIEWS and x.dtype != tf.bool:
        x = x.op.inputs[0]
    return x


def _is_weighting(x: tf.Tensor) -> bool:
    return _behind_views(x).op.type == "Softmax" or _is_mask(x)


def _is_mask(x: tf.Tensor) -> bool:
    return _behind_views(x).dtype == tf.bool
