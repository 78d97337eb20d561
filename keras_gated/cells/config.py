"""A cell's config, read off its constructors, so that no argument is spelled out twice."""

import functools
import inspect
from typing import Any

import keras

# Arguments that stock Keras lacks. A config leaves them out while they are off.
OPTIONS = ("layer_norm", "zoneout", "drop_connect", "learn_initial_state", "peepholes", "projection", "rank")
_SERIALIZERS = {"activation": keras.activations, "recurrent_activation": keras.activations} | {
    f"{weight}_{kind}": getattr(keras, f"{kind}s")
    for weight in ("kernel", "recurrent", "bias")
    for kind in ("initializer", "regularizer", "constraint")
}


@functools.cache
def argument_names(cell_class: type) -> list[str]:
    """The arguments of every constructor from a class down to, but without, Keras's `Layer`."""
    classes = cell_class.__mro__[: cell_class.__mro__.index(keras.Layer)]
    constructors = [vars(c)["__init__"] for c in classes if "__init__" in vars(c)]
    signatures = [inspect.signature(c).parameters.values() for c in constructors]
    named = (p for s in signatures for p in list(s)[1:] if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL))
    return list(dict.fromkeys(p.name for p in named))


def arguments_of(cell: keras.Layer) -> dict[str, Any]:
    """The constructor's arguments, serialized, from the attributes of the same names."""
    kind: type = type(cell)
    values = {name: getattr(cell, name) for name in argument_names(kind) if hasattr(cell, name)}
    return {
        name: _SERIALIZERS[name].serialize(value) if name in _SERIALIZERS else value
        for name, value in values.items()
        if value or name not in OPTIONS
    }


def restore(cls: type, config: dict[str, Any]) -> Any:
    """Make a cell or a layer from a saved config, which a later release may have given more arguments."""
    try:
        return cls(**config)
    except ValueError as error:
        if "Unrecognized keyword" not in str(error):
            raise
        raise ValueError(
            f"{error}. A newer release may have saved this file: upgrade keras-gated."
        ) from error
