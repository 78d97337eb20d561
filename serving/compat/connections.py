"""Closes connections whose requests never finish arriving, which uvicorn would keep for ever."""

import asyncio
import logging
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from serving.server.limits import MAX_HEADERS, Limits
from serving.server.log import Log


def with_deadlines(limits: Limits, log: Log) -> type[HttpToolsProtocol]:
    """uvicorn's protocol, with limits on the time for headers and body, and on the size of headers."""
    # The application refuses a slow body itself. This catches one that goes on after a refusal.
    seconds = {"headers": limits.header_seconds, "body": limits.body_seconds + 5}

    class Protocol(HttpToolsProtocol):
        _awaited: str | None = "headers"
        _timer: asyncio.TimerHandle | None = None
        _header_bytes = 0

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._timer = self.loop.call_later(seconds["headers"], self._expire)

        def connection_lost(self, exc: Exception | None) -> None:
            self._await(None)
            super().connection_lost(exc)

        def data_received(self, data: bytes | memoryview) -> None:
            if self._awaited != "body":
                self._awaited, self._header_bytes = "headers", self._header_bytes + len(data)
            super().data_received(data)
            if self._header_bytes > MAX_HEADERS:
                self._close(f"The headers are over the limit of {MAX_HEADERS} bytes.")
            elif self._awaited and not self._timer:  # a request that arrives whole needs no timer
                self._timer = self.loop.call_later(seconds[self._awaited], self._expire)

        def on_message_begin(self) -> None:
            self._awaited = "headers"
            super().on_message_begin()

        def on_headers_complete(self) -> None:
            self._await("body")
            super().on_headers_complete()

        def on_message_complete(self) -> None:
            self._await(None)
            super().on_message_complete()

        def _await(self, part: str | None) -> None:
            self._awaited, self._header_bytes = part, 0
            if self._timer:
                self._timer.cancel()
                self._timer = None

        def _expire(self) -> None:
            limit = seconds[self._awaited or "headers"]
            if self.cycle and not self.cycle.response_complete and (self.pipeline or self._awaited != "body"):
                self._timer = self.loop.call_later(limit, self._expire)  # it is behind a request that runs
            elif not self.cycle and not self._header_bytes:  # such as a load balancer's probe
                self.transport.close()
            else:
                self._close(f"The {self._awaited} did not arrive within {limit:g} s.")

        def _close(self, cause: str) -> None:
            log(logging.WARNING, "connection_closed", client=self.client and self.client[0], error=cause)
            self.transport.close()

    return Protocol
