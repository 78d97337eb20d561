"""The routes."""

import logging
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from serving.errors import ServingError, SessionError
from serving.server import protocol
from serving.server.admission import Admission, Place
from serving.server.batcher import Batcher
from serving.server.limits import Limits, Refusal
from serving.server.live import LiveStreams
from serving.server.metrics import Metrics
from serving.server.served import Served
from serving.version import version


def create_app(
    paths: Sequence[str | Path], limits: Limits | None = None, threads: int | None = None
) -> ASGIApp:
    """Load the models and return an ASGI application that serves each under its file's stem."""
    server = _Server([Served(Path(path), threads) for path in paths], limits or Limits())
    about = {"name": "gated-serving", "version": version(), "extensions": ["binary_tensor_data", "sequence"]}
    routes = [
        Route(f"/v2/models/{{name}}{versioned}{ending}", endpoint, methods=[method])
        for ending, endpoint, method in (
            ("/infer", server.model_ready, "POST"),  # reached only by an unknown model or version
            ("/ready", server.model_ready, "GET"),
            ("", server.model_metadata, "GET"),
        )
        for versioned in ("", "/versions/{version}")
    ]
    routes += [
        Route("/v2", JSONResponse(about), methods=["GET"]),
        Route("/v2/health/live", JSONResponse({"live": True}), methods=["GET"]),
        Route("/v2/health/ready", JSONResponse({"ready": True}), methods=["GET"]),
        Route("/metrics", server.report),
    ]
    others = Starlette(routes=routes, exception_handlers={Refusal: _handle, HTTPException: _handle})
    inference = {
        f"/v2/models/{name}{versioned}/infer": model
        for name, model in server.models.items()
        for versioned in ("", "/versions/1")
    }

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        # Inference goes around Starlette's layers, which would cost a small model more than its arithmetic.
        if scope.get("method") == "POST" and (model := inference.get(scope["path"])):
            await server.infer(model, dict(scope["headers"]), receive, send)
        else:
            await others(scope, receive, send)

    return app


class _Server:
    def __init__(self, models: Sequence[Served], limits: Limits) -> None:
        self.models = {model.name: model for model in models}
        if len(self.models) < len(models):
            raise ServingError("Two models have the same name, which is the file's stem. Rename one.")
        self.limits, self.metrics = limits, Metrics()
        self.admission = Admission(limits)
        self.streams = LiveStreams(limits, self.metrics.expired.inc)
        self.batcher = Batcher(models[0].engine.model.threads, self.metrics.batched)

    async def infer(self, model: Served, asked: protocol.Headers, receive: Receive, send: Send) -> None:
        start, status = time.perf_counter(), 200
        try:
            with Place(self.admission) as place:
                request = protocol.decode(await place.read(asked, receive), asked.get(protocol.HEADER_LENGTH))
                body, headers = await self._answer(model, request)
        except Exception as error:
            failure = _failure(error)
            status, body, headers = failure.status_code, bytes(failure.body), dict(failure.raw_headers)
        self.metrics.answered(model.name, status, time.perf_counter() - start)
        headers = {**headers, b"content-length": b"%d" % len(body)}
        await send({"type": "http.response.start", "status": status, "headers": headers.items()})
        await send({"type": "http.response.body", "body": body})

    async def model_ready(self, http: Request) -> Response:
        return JSONResponse({"name": self._model(http).name, "ready": True})

    async def model_metadata(self, http: Request) -> Response:
        return JSONResponse(self._model(http).metadata())

    async def report(self, http: Request) -> Response:
        self.metrics.queue.set(self.admission.requests)
        self.metrics.streams.set(len(self.streams))
        return Response(generate_latest(self.metrics.registry), headers={"content-type": CONTENT_TYPE_LATEST})

    async def _answer(self, model: Served, request: protocol.Request) -> tuple[bytes, protocol.Headers]:
        records, values = model.records(request, self.limits)
        if request.sequence_id is None:
            await self.batcher.run(model, records, values)
        else:
            model.engine.require_streaming()
            if len(records) != 1:
                raise Refusal(f"A request of a stream holds one row, not {len(records)}.")
            await self.streams.advance(
                model, request, records[0], partial(self.batcher.run, model, records, values)
            )
        return protocol.encode(model.name, request, model.blocks(request, records))

    def _model(self, http: Request) -> Served:
        name = http.path_params["name"]
        if name not in self.models:
            raise Refusal(f"There is no model {name!r:.80}. This server has {list(self.models)}.", 404)
        if http.path_params.get("version", "1") != "1":
            raise Refusal(f"Model {name!r} has version 1 only.", 404)
        return self.models[name]


def _failure(error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    if isinstance(error, Refusal):
        return JSONResponse(
            {"error": str(error)}, error.status, {"retry-after": "1"} if error.status == 429 else None
        )
    if isinstance(error, ServingError) and not isinstance(error, SessionError):
        return JSONResponse({"error": str(error)}, 400)
    logging.getLogger(__name__).error("A request failed.", exc_info=error)
    return JSONResponse({"error": "The server failed on this request. Its log has the cause."}, 500)


async def _handle(http: Request, error: Exception) -> Response:
    return _failure(error)
