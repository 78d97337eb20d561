"""The streams that clients have open."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from serving.runtime.carry import Carry
from serving.runtime.records import Record
from serving.server.limits import Limits, Refusal
from serving.server.protocol import Request
from serving.server.served import Served

Key = tuple[str, int | str | None]


@dataclass
class _Entry:
    state: Carry | None = None  # None before the start succeeds and after the end
    last_used: float = 0.0
    requests: int = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


class LiveStreams:
    """Holds each stream's state and gives its requests their turns, in order of arrival."""

    def __init__(self, limits: Limits, on_expiry: Callable[[], None]) -> None:
        self._limits, self._on_expiry = limits, on_expiry
        self._entries: OrderedDict[Key, _Entry] = OrderedDict()  # the longest unused comes first
        self._expired: OrderedDict[Key, None] = OrderedDict()

    def __len__(self) -> int:
        self._expire()
        return len(self._entries)

    async def advance(
        self, model: Served, request: Request, chunk: Record, run: Callable[[], Awaitable[None]]
    ) -> None:
        """Give `chunk` the stream's state and call `run`; keep the next state only if it succeeds."""
        key = (model.name, request.sequence_id)
        self._expire()
        if key not in self._entries:
            if not request.sequence_start:
                raise self._not_open(key)
            if len(self._entries) >= self._limits.max_streams:
                raise Refusal(
                    f"The limit of {self._limits.max_streams} live streams is reached. "
                    "End some with sequence_end, or try again later.",
                    429,
                )
            self._entries[key] = _Entry()
        entry = self._entries[key]
        entry.requests += 1
        try:
            async with entry.turn:
                chunk.state = model.engine.initial if request.sequence_start else entry.state
                if chunk.state is None:
                    raise self._not_open(key)
                chunk.is_last = request.sequence_end
                await run()
                entry.state = None if request.sequence_end else chunk.state
                self._expired.pop(key, None)
        finally:
            entry.requests -= 1
            self._touch(key)
            if entry.state is None and not entry.requests:
                del self._entries[key]

    def _touch(self, key: Key) -> None:
        self._entries[key].last_used = time.monotonic()
        self._entries.move_to_end(key)

    def _expire(self) -> None:
        deadline = time.monotonic() - self._limits.stream_idle
        for _ in range(len(self._entries)):
            key, entry = next(iter(self._entries.items()))
            if entry.last_used > deadline:
                break
            if entry.requests:
                self._touch(key)
                continue
            del self._entries[key]
            self._on_expiry()
            self._expired[key] = None
            if len(self._expired) > 10 * self._limits.max_streams:
                self._expired.popitem(last=False)

    def _not_open(self, key: Key) -> Refusal:
        remedy = "Begin it with sequence_start."
        if key in self._expired:
            return Refusal(
                f"Sequence {key[1]!r} expired after {self._limits.stream_idle:g} s idle. {remedy}", 410
            )
        return Refusal(f"Sequence {key[1]!r} is not open: it was never started, or has ended. {remedy}")
