"""Lets a request in, and reads its body, within the limits."""

import asyncio
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import ClientDisconnect, Request

from serving.server.limits import Limits, Refusal


class Admission:
    """Counts the accepted requests, and the bytes that they hold, until they are answered."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.requests = 0
        self._held = 0

    @asynccontextmanager
    async def body(self, request: Request) -> AsyncIterator[bytes]:
        """Yield the decompressed body, and keep the request's place in the queue during the block."""
        limits = self._limits
        encoding = request.headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise Refusal(f"Content-Encoding {encoding!r:.40} is not supported. Use gzip or deflate.", 415)
        self._check_size(int(request.headers.get("content-length", 0)))
        if self.requests >= limits.max_queue:
            raise Refusal(f"The queue is full, at {limits.max_queue} requests. Try again shortly.", 429)
        inflater = None if encoding == "identity" else zlib.decompressobj(zlib.MAX_WBITS | 32)
        parts, sent, size = [], 0, 0
        self.requests += 1
        try:
            try:
                async with asyncio.timeout(limits.body_seconds):
                    async for chunk in request.stream():
                        sent += len(chunk)
                        parts.append(
                            inflater.decompress(chunk, limits.max_body - size + 1) if inflater else chunk
                        )
                        size += len(parts[-1])
                        self._held += len(parts[-1])
                        self._check_size(max(sent, size))
                        if self._held > limits.max_held:
                            raise Refusal(
                                f"The queue is full, at {limits.max_held} bytes. Try again shortly.", 429
                            )
                if inflater and (not inflater.eof or inflater.unused_data):
                    raise zlib.error("it is cut short, or has bytes after its end")
            except zlib.error as error:
                raise Refusal(f"The body is not valid {encoding} ({error}).") from None
            except TimeoutError:
                raise Refusal(f"The body did not arrive within {limits.body_seconds:g} s.", 408) from None
            except ClientDisconnect:
                raise Refusal("The client went away.", 499) from None
            parts = [b"".join(parts)]
            yield parts[0]
        finally:
            self.requests -= 1
            self._held -= size

    def _check_size(self, size: int) -> None:
        if size > self._limits.max_body:
            raise Refusal(
                f"The body is over the limit of {self._limits.max_body} bytes. Send less at once.", 413
            )
