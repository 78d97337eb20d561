"""Reads what a traced function does to strings, as the steps of `serving.signature.Text`."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_gated.compat import private_tf
from keras_gated.export.substitutes import new_axes

Cleaning = tuple[tuple[Any, ...], ...]

_LOWER, _PUNCTUATION = ("lower", ""), ("replace", "[[:punct:]]", "", -1)
_NAMED: dict[str | None, Cleaning] = {
    None: (),
    "lower": (_LOWER,),
    "strip_punctuation": (_PUNCTUATION,),
    "lower_and_strip_punctuation": (_LOWER, _PUNCTUATION),
}
RESHAPES = ("Identity", "EnsureShape", "Reshape", "Squeeze", "ExpandDims")


def unsupported(op: tf.Operation) -> ValueError:
    return ValueError(
        f"The model applies {op.type} to text, which an ONNX export cannot hold. It can change case, strip, "
        "replace by a regular expression, add fixed words, look up, and split with `TextVectorization`, "
        "which also cuts each word of a list into characters. Use those, or export a SavedModel."
    )


def leading_to(x: tf.Tensor) -> tuple[tf.Tensor, Cleaning]:
    """The function's input that strings come from, and what was done to them on the way."""
    if isinstance(x, tf.RaggedTensor):
        raise unsupported(x.flat_values.op)
    op = x.op
    if op.type == "Placeholder":
        return x, ()
    source, steps = 0, list[tuple[Any, ...]]()
    if op.type in ("StringLower", "StringUpper"):
        steps = [(op.type.removeprefix("String").lower(), op.get_attr("encoding").decode())]
    elif op.type == "StringStrip":
        steps = [("strip",)]
    elif op.type == "StaticRegexReplace":
        pattern, rewrite = (op.get_attr(name).decode() for name in ("pattern", "rewrite"))
        steps = [("replace", pattern, rewrite, -1 if op.get_attr("replace_global") else 1)]
    elif op.type in ("StringJoin", "Add", "AddV2"):
        parts = [_constant(part) for part in op.inputs]
        if parts.count(None) != 1:
            raise unsupported(op)
        source, between = parts.index(None), op.get_attr("separator").decode() if "Join" in op.type else ""
        words = [part or "" for part in parts]
        steps = [("wrap", between.join(words[: source + 1]), between.join(words[source:]))]
    elif op.type not in RESHAPES and not (
        op.type == "StridedSlice" and new_axes(op.inputs[0], op.inputs[3], op.node_def.attr)
    ):
        raise unsupported(op)
    origin, earlier = leading_to(op.inputs[source])
    return origin, (*earlier, *steps)


def of_standardize(standardize: Any) -> Cleaning:
    """The steps of `TextVectorization`'s argument."""
    return leading_to(_traced(standardize)[0])[1] if callable(standardize) else _NAMED[standardize]


def of_split(split: Any) -> tuple[Cleaning, dict[str, str]]:
    """The steps that its other argument takes first, and the fields of `Text` that say how it then cuts."""
    if not callable(split):
        return (), {"split": {None: "never", "character": "characters"}.get(split, split)}
    values = _traced(split)[0]
    op = values.op
    while op.type in RESHAPES:
        op = op.inputs[0].op
    if op.type == "StringSplitV2" and op.get_attr("maxsplit") < 0 and _constant(op.inputs[1]) is not None:
        separator = _constant(op.inputs[1]) or ""
        how = {"split": "separator" if separator else "whitespace", "separator": separator}
        return leading_to(op.inputs[0])[1], how
    decoders = [op for op in values.graph.get_operations() if op.type == "UnicodeDecode"]
    if op.type == "UnicodeEncode" and len(decoders) == 1:
        return leading_to(decoders[0].inputs[0])[1], {"split": "characters"}
    raise unsupported(op)


def _traced(function: Callable[[tf.Tensor], Any]) -> list[tf.Tensor]:
    spec = tf.TensorSpec([None], tf.string)
    return tf.function(lambda x: function(x), autograph=False).get_concrete_function(spec).outputs


def _constant(x: tf.Tensor) -> str | None:
    value = private_tf.constant_value(x) if x.op.type == "Const" and x.shape == () else None
    return None if value is None else tf.constant(value).numpy().decode()
