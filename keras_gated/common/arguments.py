"""Checks on arguments."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any


def count(name: str, value: Any) -> int:
    """Return `value` if it is a whole number above zero."""
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
        raise ValueError(f"`{name}` must be a whole number of 1 or more. Received: {name}={value!r}")
    return int(value)


def counts(name: str, value: Any, rank: int) -> tuple[int, ...]:
    """Return a count for each of `rank` axes, given one for all or one for each."""
    values = value if isinstance(value, Sequence) else [value] * rank
    if len(values) != rank:
        raise ValueError(f"`{name}` must be one number or {rank}. Received: {name}={value!r}")
    return tuple(count(name, v) for v in values)


def rate(name: str, value: Any) -> float:
    """Return `value` if it is a probability below one."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < 1:
        raise ValueError(f"`{name}` must be at least 0 and below 1. Received: {name}={value!r}")
    return float(value)


def choice(name: str, value: Any, allowed: Sequence[Any]) -> Any:
    """Return `value` if it is one of `allowed`."""
    if value not in allowed:
        raise ValueError(f"`{name}` must be one of {list(allowed)}. Received: {name}={value!r}")
    return value


def flag(name: str, value: Any) -> bool:
    """Return `value` if it is True or False."""
    return bool(choice(name, value, (True, False)))


def passed(variables: dict[str, Any]) -> dict[str, Any]:
    """A constructor's arguments, from its `locals()`, to hand on by name without spelling them again."""
    named = {name: value for name, value in variables.items() if name not in ("self", "__class__", "kwargs")}
    return named | variables["kwargs"]
