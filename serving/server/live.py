"""The streams that clients have open."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from serving.flow.pairs import LastFrame
from serving.runtime.packing import PackedState
from serving.runtime.records import Record
from serving.runtime.tasks import CtcProgress
from serving.server.limits import CLIENT_LEFT, Limits, Refusal
from serving.server.protocol import Parameters
from serving.server.served import Served, ServedSequences

StreamKey = tuple[str, int | str | None]


@dataclass
class LiveStream:
    """A stream during one request, on the version that it began with.

    Attributes:
        ctc: How far its decoding is.
        last_frame: For RAFT.
    """

    model: Served
    state: PackedState | None
    ctc: CtcProgress = field(default_factory=CtcProgress)
    last_frame: LastFrame | None = None
    is_ending: bool = False

    def lend(self, chunk: Record) -> None:
        """Have a record go on from here."""
        chunk.state, chunk.is_last = self.state, self.is_ending

    def keep(self, chunk: Record, ctc: CtcProgress) -> None:
        """Go on from the end of a record, once nothing can fail its request."""
        self.state, self.ctc = chunk.state or self.state, ctc


@dataclass
class _Entry:
    stream: LiveStream | None = None  # None before the start succeeds and after the end
    last_used: float = 0.0
    requests: int = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


class LiveStreams:
    """Holds each stream's state and gives its requests their turns, in order of arrival."""

    def __init__(self, limits: Limits, on_expiry: Callable[[], None]) -> None:
        self._limits, self._on_expiry = limits, on_expiry
        self._entries: OrderedDict[StreamKey, _Entry] = OrderedDict()  # the longest unused comes first
        self._expired: OrderedDict[StreamKey, None] = OrderedDict()

    def __len__(self) -> int:
        self._expire()
        return len(self._entries)

    def has_any(self, name: str) -> bool:
        """Whether a model has open streams, which go on even if it is unloaded."""
        return any(key[0] == name for key in self._entries)

    @asynccontextmanager
    async def turn(
        self, name: str, parameters: Parameters, find: Callable[[], Served]
    ) -> AsyncIterator[LiveStream]:
        """Wait for a request's turn. `find` gives the model for a start.

        A failure changes nothing, but a request whose client has left counts.
        """
        key = (name, parameters.sequence_id)
        self._expire()
        if key not in self._entries:
            find()
            if not parameters.sequence_start:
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
                stream = entry.stream
                if parameters.sequence_start:
                    model = find()
                    stream = LiveStream(
                        model, model.engine.initial if isinstance(model, ServedSequences) else None
                    )
                if stream is None:
                    raise self._not_open(key)
                stream.is_ending = parameters.sequence_end
                left = None
                try:
                    yield stream
                except Refusal as error:
                    if error.status != CLIENT_LEFT:
                        raise
                    left = error
                entry.stream = None if parameters.sequence_end else stream
                self._expired.pop(key, None)
                if left:
                    raise left
        finally:
            entry.requests -= 1
            self._touch(key)
            if entry.stream is None and not entry.requests:
                del self._entries[key]

    def require_room(self, stream: LiveStream, frame: LastFrame) -> None:
        """Refuse a video whose frame the server cannot keep beside those of the others."""
        others = (entry.stream for entry in self._entries.values() if entry.stream is not stream)
        held = sum(other.last_frame.nbytes for other in others if other and other.last_frame)
        if held + frame.nbytes > self._limits.max_held and not stream.is_ending:
            raise Refusal(
                f"The live videos would hold more than the limit of {self._limits.max_held} bytes. End some "
                "with sequence_end, or try again later.",
                429,
            )

    def _touch(self, key: StreamKey) -> None:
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

    def _not_open(self, key: StreamKey) -> Refusal:
        remedy = "Begin it with sequence_start."
        if key in self._expired:
            return Refusal(
                f"Sequence {key[1]!r} expired after {self._limits.stream_idle:g} s idle. {remedy}", 410
            )
        return Refusal(f"Sequence {key[1]!r} is not open: it was never started, or has ended. {remedy}")
