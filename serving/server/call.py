"""One HTTP call: sends its answer, its events or its failure, and writes its line of the log."""

import asyncio
import logging
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from serving import jsonio
from serving.errors import ServingError, SessionError
from serving.runtime.decoding.rollout import Rollout
from serving.server.inference import TokenEvents
from serving.server.limits import CLIENT_LEFT, Refusal
from serving.server.log import Log, trace
from serving.server.protocol import Headers
from serving.server.served import Served
from serving.server.tensors import PIECE

_EVENTS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_ADVICE = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class HttpCall:
    """`patience` is how long the client may take over each piece of a long answer.

    Attributes:
        path: Without the prefix that the application is mounted under.
        status: As it was sent, or 0 before that.
        model, id, error: For the log, once they are known.
        asked_model: The name in an inference request's path, for the metrics.
    """

    model: Served | None = None
    asked_model: str | None = None
    id: str | None = None
    error: str | None = None  # not the exception, whose frames would keep the body until a collection
    _trace: str | None = None
    status = 0
    _has_events = False
    _gone: asyncio.Future[Any] | None = None

    def __init__(self, scope: Scope, receive: Receive, send: Send, patience: float) -> None:
        self._scope, self.receive, self._send, self._patience = scope, receive, send, patience
        self.headers: Headers = dict(scope["headers"])
        self.path: str = scope["path"].removeprefix(scope.get("root_path", "").rstrip("/"))

    async def send(self, message: Message) -> None:
        self.status = message.get("status", self.status)
        await self._send(message)

    async def respond(self, pieces: list[bytes], headers: Headers) -> None:
        size, self.status = sum(map(len, pieces)), 200
        lines = [*headers.items(), (b"content-length", b"%d" % size)]
        await self._send({"type": "http.response.start", "status": 200, "headers": lines})
        if size <= PIECE:
            return await self._send({"type": "http.response.body", "body": b"".join(pieces)})
        pieces.reverse()
        while pieces:
            await self._send_piece(pieces.pop(), is_last=not pieces)
            await asyncio.sleep(0)

    async def on_slice(self, events: TokenEvents | None, rollout: Rollout) -> None:
        """Pass on a generation's new tokens, and end it if its client has gone."""
        self._gone = self._gone or asyncio.ensure_future(self.receive())
        if self._gone.done():
            raise Refusal("The client went away.", CLIENT_LEFT)
        if events and (new := events.new(rollout)):
            await self.send_events(new)

    def stop_listening(self) -> None:
        if self._gone:
            self._gone.cancel()

    async def send_events(self, events: bytes, is_last: bool = False) -> None:
        if not self._has_events:
            self._has_events = True
            await self.send({"type": "http.response.start", "status": 200, "headers": _EVENTS})
        await self._send_piece(events, is_last)

    def _refusal(self, error: Exception) -> Response:
        """The answer for an error. One that is not the client's keeps its cause for the log."""
        self.error, headers = str(error) or repr(error), None
        if isinstance(error, HTTPException):
            status, text, headers = error.status_code, error.detail, error.headers
        elif isinstance(error, Refusal):
            status, text, headers = error.status, str(error), _ADVICE.get(error.status)
        elif isinstance(error, ServingError) and not isinstance(error, SessionError):
            status, text = 400, str(error)
        elif isinstance(error, MemoryError):
            status, text = 503, "The server has not enough memory for this request. Send less at once."
        else:
            status, text = 500, "The server failed on this request. Its log has the cause."
        self._trace = trace(error) if status >= 500 else None
        error.__traceback__ = None
        body = jsonio.dumps({"error": text.encode(errors="backslashreplace").decode()})
        return Response(body, status, headers, "application/json")

    async def fail(self, error: Exception) -> None:
        """Tell the client, as far as what has been sent allows."""
        response, has_begun = self._refusal(error), self.status != 0
        if not has_begun:
            await response(self._scope, self.receive, self._send)
        elif self._has_events and response.status_code != CLIENT_LEFT:
            await self._send({"type": "http.response.body", "body": b"data: %b\n\n" % bytes(response.body)})
        self.status = response.status_code

    def write(self, log: Log, seconds: float) -> None:
        """Headers and the query are left out, as they may hold secrets."""
        log(
            logging.ERROR if self._trace else logging.WARNING if self.error else logging.INFO,
            "request_failed" if self.error else "request",
            status=self.status,
            method=self._scope["method"],
            path=self.path,
            client=(self._scope.get("client") or [None])[0],
            model=self.model and self.model.name,
            version=self.model and self.model.version,
            id=self.id,
            seconds=round(seconds, 6),
            error=self.error,
            trace=self._trace,
        )

    async def _send_piece(self, body: bytes, is_last: bool) -> None:
        try:
            async with asyncio.timeout(self._patience):
                await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})
        except TimeoutError:
            raise Refusal(
                f"The client did not read the answer for {self._patience:g} s.", CLIENT_LEFT
            ) from None
