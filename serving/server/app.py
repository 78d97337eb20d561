"""The ASGI application: access, the routes, and what is logged and counted of each call."""

import asyncio
import logging
import os
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Match, Route, Router
from starlette.types import Receive, Scope, Send

from serving.cores import usable_cores
from serving.errors import ServingError
from serving.runtime.model import LoadOptions
from serving.runtime.session import Providers
from serving.server import costs, protocol, shorthands
from serving.server.access import Keys
from serving.server.admission import Admission, Ticket
from serving.server.batcher import Batcher
from serving.server.call import HttpCall
from serving.server.inference import Inference, TokenEvents
from serving.server.limits import Limits, Refusal
from serving.server.live import LiveStream, LiveStreams
from serving.server.log import Log
from serving.server.metrics import Metrics
from serving.server.repository import Repository
from serving.server.served import Served
from serving.version import version

POLL_SECONDS = 0.5
EXTENSIONS = ["binary_tensor_data", "classification", "sequence", "parameters", "generate"]
_MODEL_PATHS = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
_OPEN = ("/v2/health/live", "/v2/health/ready")


def create_app(
    paths: Sequence[str | os.PathLike[str]],
    limits: Limits | None = None,
    threads: int | None = None,
    *,
    providers: Providers | None = None,
    kernel: bool = True,
    states: Mapping[str, str] | None = None,
    api_key_file: str | os.PathLike[str] | None = None,
    log_requests: bool = False,
) -> Server:
    """Load exports and model repositories, and return an ASGI application that serves them."""
    keys = Keys(api_key_file)
    log = Log(keys.redact)
    repository = Repository(paths, threads, LoadOptions(providers, kernel, states), log)
    return Server(repository, keys, log, limits or Limits(), threads or usable_cores(), log_requests)


class _AsgiEndpoint:
    """Starlette hands such an object the bare call, and spares it a `Request` and error handlers."""

    def __init__(self, answer: Callable[[Scope], Awaitable[None]]) -> None:
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._answer(scope)


class Server:
    """Made by `create_app`. From its first call until `close`, a thread follows the models' files."""

    def __init__(
        self, repository: Repository, keys: Keys, log: Log, limits: Limits, threads: int, log_requests: bool
    ) -> None:
        self.repository, self.log = repository, log
        self._keys, self._limits, self._log_requests = keys, limits, log_requests
        self._metrics, self._admission, self._batcher = Metrics(), Admission(limits), Batcher(threads)
        self._streams = LiveStreams(limits, self._metrics.expired.inc)
        self._inference = Inference(self._batcher, limits, self._streams, self._metrics.batched)
        self._router = self._routes()
        self._watcher: threading.Thread | None = None
        self._woken, self._is_closed = threading.Event(), False

    def reload(self) -> None:
        """Have the models' files and the keys read again at once."""
        self._woken.set()

    def close(self) -> None:
        """Stop following the files."""
        self._is_closed = True
        self._woken.set()
        if self._watcher:
            self._watcher.join()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._watcher is None:
            self._watcher = threading.Thread(target=self._watch, name="repository", daemon=True)
            self._watcher.start()
        if scope["type"] != "http":
            return await self._router(scope, receive, send)
        call, start = HttpCall(scope, receive, send, self._limits.body_seconds), time.perf_counter()
        try:
            if call.path not in _OPEN:
                self._keys.check(call.headers.get(b"authorization", b""))
            # With an "app", the router raises its 404 and 405, which then get the form of any other refusal.
            await self._router({**scope, "app": self, "call": call}, receive, call.send)
        except Exception as error:
            await call.fail(error)
        seconds = time.perf_counter() - start
        name = self._model_in(scope) if call.status == 401 else call.asked_model  # a 401 is never routed
        if name is not None:
            self._metrics.answered(name if name in self.repository.models else "", call.status, seconds)
        if call.error or self._log_requests:
            call.write(self.log, seconds)

    def _model_in(self, scope: Scope) -> str | None:
        """The name in the path, if this is an inference request."""
        for route in self._router.routes:
            match, found = route.matches(scope)
            if match is Match.FULL and isinstance(found["endpoint"], _AsgiEndpoint):
                return found["path_params"]["name"]
        return None

    async def _infer(self, action: str, scope: Scope) -> None:
        call, name, number = scope["call"], scope["path_params"]["name"], scope["path_params"].get("version")
        call.asked_model = name
        is_streamed, find = action == "generate_stream", partial(self.repository.find, name, number)
        with Ticket(self._admission) as ticket:
            if name not in self.repository.models and not self._streams.has_any(name):
                find()  # refuses before the body is read
            body, length = (
                await ticket.read(call.headers, call.receive),
                call.headers.get(protocol.HEADER_LENGTH),
            )
            # Raw numbers need no parsing, but raw strings do.
            is_raw = length is not None and len(length) < 5 and b"BYTES" not in body[:10_000]
            if action != "infer":
                decode = partial(shorthands.generation_request, body, length, find)
            elif length == b"0":
                decode = partial(shorthands.raw_request, body, find())
            else:
                decode = partial(protocol.decode, body, length)
            numbers = 0 if is_raw else len(body) / 10  # of some ten bytes each
            request = await self._batcher.call(numbers * costs.COMPUTED_VALUE, decode, self._limits)
            call.id = request.id
            if not request.parameters.sequence_id:
                return await self._answer(call, find(), request, None, is_streamed)
            async with self._streams.turn(name, request.parameters, find) as stream:
                if number not in (None, stream.model.version):
                    raise Refusal(f"This sequence began on version {stream.model.version}, and stays on it.")
                await self._answer(call, stream.model, request, stream, is_streamed)

    async def _answer(
        self,
        call: HttpCall,
        model: Served,
        request: protocol.Request,
        stream: LiveStream | None,
        is_streamed: bool,
    ) -> None:
        call.model = model
        events = TokenEvents(model, request) if is_streamed else None
        try:
            answer = await self._inference.answer(model, request, stream, partial(call.on_slice, events))
        finally:
            call.stop_listening()
        await (call.send_events(events.event(done=True), is_last=True) if events else call.respond(*answer))

    def _watch(self) -> None:
        while not self._is_closed:
            if at_once := self._woken.wait(POLL_SECONDS):
                self._woken.clear()
                if self._is_closed:
                    return
                self.log(logging.INFO, "reloading")
                try:
                    self._keys.read()
                except ServingError as error:
                    self.log(logging.ERROR, "keys_failed", error=str(error))
            self.repository.refresh(at_once)

    def _routes(self) -> Router:
        """A bare router, as an application's middleware would cost a small model more than its arithmetic."""

        def model(http: Request) -> Served:
            return self.repository.find(http.path_params["name"], http.path_params.get("version"))

        async def metadata(http: Request) -> Response:
            found = model(http)
            return JSONResponse(found.metadata(list(self.repository.models.get(found.name, ()))))

        async def model_ready(http: Request) -> Response:
            return JSONResponse({"name": model(http).name, "ready": True})

        async def ready(http: Request) -> Response:
            return JSONResponse(
                {"ready": bool(self.repository.models)}, 200 if self.repository.models else 503
            )

        async def index(http: Request) -> Response:
            with Ticket(self._admission) as ticket:
                body = await ticket.read(http.scope["call"].headers, http.receive)
            return JSONResponse(self.repository.index(only_ready=protocol.asks_for_ready(body)))

        async def report(http: Request) -> Response:
            self._metrics.queue.set(self._admission.requests)
            self._metrics.streams.set(len(self._streams))
            return Response(
                generate_latest(self._metrics.registry), headers={"content-type": CONTENT_TYPE_LATEST}
            )

        @asynccontextmanager
        async def lifespan(_: object) -> AsyncIterator[None]:
            yield
            await asyncio.to_thread(self.close)

        routes = [
            Route(f"{path}/{action}", _AsgiEndpoint(partial(self._infer, action)), methods=["POST"])
            for action in ("infer", "generate", "generate_stream")
            for path in _MODEL_PATHS
        ]
        routes += [Route(f"{path}/ready", model_ready) for path in _MODEL_PATHS]
        routes += [Route(path, metadata) for path in _MODEL_PATHS]
        about = {"name": "gated-serving", "version": version(), "extensions": EXTENSIONS}
        routes += [
            Route("/v2", JSONResponse(about), methods=["GET"]),
            Route("/v2/health/live", JSONResponse({"live": True}), methods=["GET"]),
            Route("/v2/health/ready", ready),
            Route("/v2/repository/index", index, methods=["POST"]),
            Route("/metrics", report),
        ]
        return Router(routes, lifespan=lifespan)
