"""The server's endpoints."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from itertools import product
from typing import Annotated, Any

from fastapi import FastAPI, HTTPException, Query, Request
from fastapi.responses import HTMLResponse, JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from potstill import __version__
from potstill.data.formats import MAX_DECODED_PIXELS, MAX_PIXELS
from potstill.errors import BadInput
from potstill.report.pages import upload_page
from potstill.runtime.predictor import Predictor, Row
from potstill.runtime.writing import as_numbers
from potstill.server.batching import Batcher
from potstill.server.metrics import Metrics
from potstill.server.uploads import MAX_IMAGES, MAX_REQUEST_BYTES, Intake, busy
from potstill.tours.grouping import MIN_CONFIDENCE, RoomGrouper, parse_counts, tour_embedding

_FILE = {"type": "string", "format": "binary"}
_FORM = {"type": "object", "properties": {"files": {"type": "array", "items": _FILE, "maxItems": MAX_IMAGES}}}
_UPLOAD: dict[str, Any] = {
    "openapi_extra": {
        "requestBody": {
            "required": True,
            "content": {"multipart/form-data": {"schema": _FORM}, "image/*": {"schema": _FILE}},
        }
    },
    "responses": {
        400: {"description": "No image, a damaged form or a bad option."},
        401: {"description": "The bearer token is missing or wrong."},
        413: {"description": "Too many bytes or images."},
        503: {"description": "The queue is full. See Retry-After."},
    },
}


@contextmanager
def _as_bad_request() -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise HTTPException(400, str(error)) from None


def make_app(predictor: Predictor, token: str | None, queue: int) -> FastAPI:
    """Build the web application for a loaded model. `token` and `queue` are as for `serve`."""
    metrics = Metrics(predictor.spec)
    intake = Intake()
    batcher = Batcher(predictor, queue, metrics.batches.observe)
    metrics.queued.set_function(lambda: batcher.pending)
    page = upload_page(tours=tour_embedding(predictor.spec) is not None, needs_token=bool(token))

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        batcher.start()
        yield
        await asyncio.to_thread(batcher.stop)

    # The interactive documentation would load its scripts from another host.
    app = FastAPI(title="potstill", version=__version__, lifespan=lifespan, docs_url=None, redoc_url=None)

    @app.exception_handler(Exception)
    async def failed(*_: object) -> Response:
        # Uvicorn logs the error and drops the connection, which would fail the next request that a client sends on it.
        return JSONResponse({"detail": "The server failed. Its log gives the cause."}, 500, {"Connection": "close"})

    def authorise(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if token and not (
            scheme.lower() == "bearer" and secrets.compare_digest(given.encode("latin-1"), token.encode())
        ):
            raise HTTPException(401, "Send the header `Authorization: Bearer TOKEN`.", {"WWW-Authenticate": "Bearer"})

    async def label(request: Request, endpoint: str) -> list[Row]:
        started = time.perf_counter()
        status = 500
        try:
            authorise(request)
            if not batcher.has_room(1):
                raise busy()
            with intake.holding(request):
                uploads = await intake.read(request)
                if not batcher.has_room(len(uploads)):
                    raise busy()
                rows = await batcher.label([upload.take() for upload in uploads])
            status = 200
        except HTTPException as error:
            status = error.status_code
            raise
        finally:
            metrics.requests.labels(endpoint, status).inc()
        metrics.seconds.observe(time.perf_counter() - started)
        for row, upload in zip(rows, uploads, strict=True):
            row["path"] = upload.name
            metrics.count(row)
        return rows

    @app.post("/predict", **_UPLOAD)
    async def predict(
        request: Request, embeddings: Annotated[bool, Query(description="Add each image's embedding.")] = False
    ) -> Response:
        """`predictions` has one row per image, in order: each head's answer, confidence and scores, or an `error`."""
        if embeddings:
            authorise(request)
            with _as_bad_request():
                predictor.require_embeddings()
        rows = await label(request, "predict")
        for row, name in product(rows, predictor.spec.embeddings):
            if not embeddings:
                del row[name]
            elif row[name] is not None:
                row[name] = as_numbers(row[name])
        return JSONResponse({"predictions": rows})

    @app.post("/tour", **_UPLOAD)
    async def tour(
        request: Request,
        count: Annotated[list[str] | None, Query(description="A known number of rooms, as bedroom=3.")] = None,
        other: Annotated[list[str] | None, Query(description="A class that is not a room.")] = None,
        head: str | None = None,
        min_confidence: float = MIN_CONFIDENCE,
    ) -> Response:
        """One listing's photos, grouped into `rooms`. `photos` has a row for each, in order."""
        authorise(request)
        with _as_bad_request():
            grouper = RoomGrouper.of(predictor.spec, head, other or (), parse_counts(count or ()), min_confidence)
        return JSONResponse(grouper.tour(await label(request, "tour")))

    @app.get("/model")
    async def model(request: Request) -> dict[str, Any]:
        """The model's id, its heads and their classes, how it runs, and the limits of a request."""
        authorise(request)
        limits = {"images": MAX_IMAGES, "bytes": MAX_REQUEST_BYTES, "queue": queue}
        limits |= {"jpeg_pixels": MAX_PIXELS, "other_pixels": MAX_DECODED_PIXELS}
        facts = {"id": predictor.model_id, "setup": vars(predictor.runner.setup), "limits": limits}
        return predictor.spec.model_dump() | facts

    @app.get("/metrics")
    async def prometheus(request: Request) -> Response:
        authorise(request)
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/", include_in_schema=False)
    async def drop_page() -> HTMLResponse:
        return HTMLResponse(page)

    return app
