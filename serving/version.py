"""The installed release."""

from contextlib import suppress
from importlib import metadata


def version() -> str:
    """The version of the full package, or of the one without TensorFlow."""
    for distribution in ("keras-gated", "keras-gated-serving"):
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(distribution)
    return "unknown"
