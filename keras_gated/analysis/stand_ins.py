"""Runs a model with changes to its layers, for one call or trace, and leaves the model itself alone.

A stand-in is a shallow copy of a layer: it has the same weights, and attributes of its own.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_gated.compat import private
from keras_gated.compat.layer_calls import replacing_layers
from keras_gated.loop import plain

Changes = Callable[[Any], dict[str, Any]]
"""From a stand-in, to the attributes to give it."""


@contextlib.contextmanager
def standing_in(model: keras.Layer, *changes: Changes) -> Iterator[Any]:
    """Yield the model's stand-in, whose layers all have the changes, made in order."""
    inside, made = {id(layer) for layer in private.all_layers(model)}, dict[int, Any]()

    def stand_in(layer: Any) -> Any:
        if id(layer) not in inside or not layer.built:  # building must reach the layer itself
            return layer
        if id(layer) not in made:
            copy = made[id(layer)] = object.__new__(type(layer))
            vars(copy).update(
                {name: stand_in(value) for name, value in vars(layer).items()}, _stands_for=layer
            )
            for change in changes:
                vars(copy).update(change(copy))
        return made[id(layer)]

    with replacing_layers(stand_in):
        yield stand_in(model)


def original(layer: Any) -> Any:
    """The layer that this one stands in for, or else itself."""
    return vars(layer).get("_stands_for", layer)


def routed(handler: Callable[..., Any]) -> Changes:
    """Send each layer's `call` through `handler(layer, call, *args, **kwargs)`."""
    return lambda layer: {
        "call": functools.update_wrapper(functools.partial(handler, layer, layer.call), layer.call)
    }


def stateless(layer: Any) -> dict[str, Any]:
    """Have recurrent layers start afresh at each call."""
    return {"stateful": False} if hasattr(layer, "stateful") else {}


def on_plain_loop(layer: Any) -> dict[str, Any]:
    """Have recurrent layers, ours and stock, use ordinary operations only."""
    if not isinstance(layer, keras.layers.RNN):
        return {}
    return {"loop": plain.loop, "use_cudnn": False}
