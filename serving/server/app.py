"""The routes."""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from serving.errors import ServingError
from serving.server import protocol
from serving.server.admission import Admission
from serving.server.batcher import Batcher
from serving.server.limits import Limits, Refusal
from serving.server.live import LiveStreams
from serving.server.metrics import Metrics
from serving.server.served import Served
from serving.version import version


def create_app(
    paths: Sequence[str | Path], limits: Limits | None = None, threads: int | None = None
) -> Starlette:
    """Load the models and return an ASGI application that serves each under its file's stem."""
    server = _Server([Served(Path(path), threads) for path in paths], limits or Limits())
    about = {"name": "gated-serving", "version": version(), "extensions": ["binary_tensor_data", "sequence"]}
    routes = [
        Route(f"/v2/models/{{name}}{versioned}{ending}", endpoint, methods=[method])
        for ending, endpoint, method in (
            ("/infer", server.infer, "POST"),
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
    handlers: dict[Any, Any] = dict.fromkeys([Refusal, HTTPException, Exception], _handle)
    return Starlette(routes=routes, exception_handlers=handlers)


class _Server:
    def __init__(self, models: Sequence[Served], limits: Limits) -> None:
        self.models = {model.name: model for model in models}
        if len(self.models) < len(models):
            raise ServingError("Two models have the same name, which is the file's stem. Rename one.")
        self.limits, self.metrics = limits, Metrics()
        self.admission = Admission(limits)
        self.streams = LiveStreams(limits, self.metrics.expired.inc)
        self.batcher = Batcher(
            models[0].engine.model.threads,
            lambda model, rows: self.metrics.batch_rows.labels(model.name).observe(rows),
        )

    async def infer(self, http: Request) -> Response:
        model, start = self._model(http), time.perf_counter()
        try:
            async with self.admission.body(http) as body:
                response = await self._answer(
                    model, protocol.decode(body, http.headers.get(protocol.HEADER_LENGTH))
                )
        except (Refusal, ServingError) as error:
            response = _failure(error)
        except Exception:
            self.metrics.requests.labels(model.name, 500).inc()
            raise
        self.metrics.requests.labels(model.name, response.status_code).inc()
        self.metrics.seconds.labels(model.name).observe(time.perf_counter() - start)
        return response

    async def model_ready(self, http: Request) -> Response:
        return JSONResponse({"name": self._model(http).name, "ready": True})

    async def model_metadata(self, http: Request) -> Response:
        return JSONResponse(self._model(http).metadata())

    async def report(self, http: Request) -> Response:
        self.metrics.queue.set(self.admission.requests)
        self.metrics.streams.set(len(self.streams))
        return Response(generate_latest(self.metrics.registry), headers={"content-type": CONTENT_TYPE_LATEST})

    async def _answer(self, model: Served, request: protocol.Request) -> Response:
        records = model.records(request, self.limits)
        if request.sequence_id is None:
            outcome = await self.batcher.run(model, records)
        else:
            model.engine.require_streaming()
            if len(records) != 1:
                raise Refusal(f"A request of a stream holds one row, not {len(records)}.")
            outcome = await self.streams.advance(model, request, partial(self.batcher.run, model, records))
        body, headers = protocol.encode(model.name, request, model.blocks(request, outcome.outputs))
        return Response(body, headers=headers)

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
    if isinstance(error, ServingError):
        return JSONResponse({"error": str(error)}, 400)
    return JSONResponse({"error": "The server failed on this request. Its log has the cause."}, 500)


async def _handle(http: Request, error: Exception) -> Response:
    return _failure(error)
