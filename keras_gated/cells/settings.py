"""Which of a cell's arguments may be set again, and which its weights have fixed."""

from collections.abc import Callable
from typing import Any

import keras

from keras_gated.cells.noise import zoneout_rates
from keras_gated.common import arguments

# Each takes the cell, the name and the value, and returns the value to keep. The next call applies it.
CHANGEABLE: dict[str, Callable[[Any, str, Any], Any]] = {
    **dict.fromkeys(
        ("activation", "recurrent_activation"), lambda cell, name, value: keras.activations.get(value)
    ),
    **dict.fromkeys(
        ("dropout", "recurrent_dropout", "drop_connect"), lambda cell, *given: arguments.rate(*given)
    ),
    "zoneout": lambda cell, name, value: zoneout_rates(value, cell.states),
}
FIXED = {
    *(
        "units",
        "filters",
        "use_bias",
        "layer_norm",
        "learn_initial_state",
        "reset_after",
        "peepholes",
        "projection",
    ),
    *("kernel_size", "strides", "padding", "dilation_rate", "data_format", "rank"),
}


def checked(cell: Any, name: str, value: Any) -> Any:
    """The value to store for an attribute that is being set."""
    if name in CHANGEABLE:
        return CHANGEABLE[name](cell, name, value)
    if name in FIXED and getattr(cell, "built", False) and value != getattr(cell, name, value):
        raise ValueError(
            f"`{name}` of '{cell.name}' cannot be changed, as its weights were built for "
            f"{getattr(cell, name)!r}. Make a new layer."
        )
    return value
