"""Gated recurrent layers for Keras 3 on TensorFlow."""

import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

# The command line must answer `--help`, and quieten TensorFlow, before TensorFlow is imported.
if TYPE_CHECKING or Path(next(iter(sys.argv), "")).stem != "keras-gated":
    from keras_gated.api import *  # noqa: F403
    from keras_gated.api import __all__ as __all__
else:

    def __getattr__(name: str) -> Any:
        if name.startswith("_") or importlib.util.find_spec(f"{__name__}.{name}"):
            raise AttributeError(name)
        return getattr(importlib.import_module("keras_gated.api"), name)
