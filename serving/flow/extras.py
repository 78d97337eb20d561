"""The libraries of the `flow` extra, imported when they are first needed."""

import importlib
from typing import Any

from serving.errors import ServingError


def library(name: str) -> Any:
    """Import a module, or raise ServingError saying how to install it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ServingError(
            f'This needs {name}, from the flow extra: in a clone, pip install ".[flow]"'
        ) from error
