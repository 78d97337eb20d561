"""The server's log: a JSON object on a line for each event."""

import json
import logging
import os
import queue
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

LOGGER = logging.getLogger("serving.server")
MAX_TEXT = 4000  # characters of a field
MAX_BACKLOG = 10_000  # lines


class Log:
    """Writes to `LOGGER`. Every text goes through `redact`, and JSON's escapes keep it on its line."""

    def __init__(self, redact: Callable[[str], str] = str) -> None:
        self._redact = redact

    def __call__(self, level: int, event: str, **fields: object) -> None:
        if LOGGER.isEnabledFor(level):
            given = {name: value for name, value in fields.items() if value is not None}
            texts = {name: self._redact(v)[:MAX_TEXT] for name, v in given.items() if isinstance(v, str)}
            LOGGER.log(level, "%s", _line(level, event, given | texts))


def _line(level: int, event: str, fields: dict[str, object]) -> str:
    now = datetime.now(UTC).isoformat(timespec="milliseconds")
    return json.dumps({"time": now, "level": logging.getLevelName(level).lower(), "event": event, **fields})


def trace(error: BaseException) -> str:
    """Where an error arose, innermost calls last."""
    return "".join(traceback.format_exception(error, limit=-8))


class ToStandardError(logging.Handler):
    """Writes from a thread of its own, so that a reader who stalls costs lines and never requests."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[str | None] = queue.Queue(MAX_BACKLOG)
        self._dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        line = record.getMessage()
        if record.name != LOGGER.name:  # uvicorn's and asyncio's
            error = record.exc_info and record.exc_info[1]
            line = _line(
                record.levelno, "http", {"message": line} | ({"trace": trace(error)} if error else {})
            )
        try:
            if self._dropped:
                self._lines.put_nowait(_line(logging.WARNING, "lines_dropped", {"count": self._dropped}))
                self._dropped = 0
            self._lines.put_nowait(line)
        except queue.Full:
            self._dropped += 1

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Write the lines so far, and those that come during a `with` block."""

        def write() -> None:
            while (line := self._lines.get()) is not None:
                with suppress(OSError):  # not through sys.stderr, whose lock would hold up the exit
                    os.write(2, line.encode() + b"\n")

        (writer := threading.Thread(target=write, daemon=True)).start()
        try:
            yield
        finally:
            with suppress(queue.Full):
                self._lines.put(None, timeout=1)
            writer.join(1)
