"""The errors that a user's model, data or options can cause."""

import numbers


class ServingError(ValueError):
    """A mistake in what was given. The message names the cause and the remedy."""


class ModelError(ServingError):
    """The model file cannot be loaded, or cannot do what was asked of it."""


class SessionError(ModelError):
    """onnxruntime fails whatever it is given, so no record is to blame."""


class RecordError(ServingError):
    """One record cannot be run.

    Attributes:
        cause: What is wrong with it.
        index: Its position among the records given, from 0; None where only one was given.
    """

    def __init__(self, cause: str, index: int | None = None) -> None:
        super().__init__(cause, index)
        self.cause = cause
        self.index = index

    def __str__(self) -> str:
        return self.cause if self.index is None else f"Record {self.index}: {self.cause}"


def check_count(name: str, value: object) -> None:
    """Raise ServingError unless an argument is a whole number of 1 or more."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
        raise ServingError(f"{name} must be a whole number of 1 or more, not {value!r}.")


def check_ordered(name: str, value: object) -> None:
    """Raise ServingError if an argument whose order matters is a set."""
    if isinstance(value, set | frozenset):
        raise ServingError(f"`{name}` is a set, which has no order. Give a list.")


def newer_format(what: object, version: int, known: int) -> ServingError:
    """The error for a file that a later release wrote."""
    return ServingError(
        f"{what} has format {version}, and this release reads up to {known}. Upgrade keras-gated."
    )
