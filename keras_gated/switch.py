"""A setting that holds inside a `with` block, in one thread."""

import contextlib
import contextvars
from collections.abc import Iterator


class Switch:
    """True inside `with switch():`."""

    def __init__(self) -> None:
        self._on = contextvars.ContextVar("switch", default=False)

    def __bool__(self) -> bool:
        return self._on.get()

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        token = self._on.set(True)
        try:
            yield
        finally:
            self._on.reset(token)
