"""The HTTP layer: routes, API keys and limits."""

import asyncio
import gc
import hmac
import signal
import socket
import time
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from threading import Thread
from typing import Annotated, Any

import uvicorn
from fastapi import Depends, FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from transformers.cli.serving.utils import CancelOnDisconnect, EventStream, RequestIdMiddleware

from treespec.serving import _completions, _responses
from treespec.serving._answers import Service
from treespec.serving._checks import RequestError
from treespec.serving._errors import describe
from treespec.serving._media import MAX_MEDIA_BYTES
from treespec.serving._parsing import AnswerError
from treespec.serving._requests import CHAT, COMPLETIONS, RESPONSES, read_query
from treespec.serving._transcriptions import transcribe

# The time that a client has to send its request, or to read one chunk of a streamed answer.
BODY_SECONDS = 120
# Bodies that are still arriving hold no place in the queue. Past their first bytes, they share a
# limit on memory.
FREE_BYTES, UPLOAD_BYTES = 2**20, 2**29
FORMATS: dict[str, Any] = {
    CHAT: _completions.ChatCompletion,
    COMPLETIONS: _completions.Completion,
    RESPONSES: _responses.Response,
}


def serve(app: FastAPI, service: Service, listener: socket.socket) -> None:
    """Serves until SIGINT or SIGTERM, and returns once the requests in flight are answered.

    The HTTP server gets a new thread. The model stays on the calling thread, which loaded it and so
    already has torch's worker threads.
    """
    server = uvicorn.Server(uvicorn.Config(app))

    def run_server() -> None:
        try:
            server.run([listener])
        finally:
            service.model_thread.stop()

    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, server.handle_exit)
    # Without this, each full garbage collection would walk the model's objects and pause every
    # stream.
    gc.freeze()
    Thread(target=run_server, daemon=True).start()
    service.model_thread.run()


def build_app(service: Service, keys: Sequence[str], max_queue: int) -> FastAPI:
    served, started, in_flight = service.model.served, int(time.time()), set[Request]()
    # A JSON escape takes up to three times a character's UTF-8 bytes, and base64 makes media a
    # third larger.
    most_bytes = 3 * served.most_text + (MAX_MEDIA_BYTES * 4 // 3 if served.media_kinds else 0)
    places, uploads = service.model.max_batch + max_queue, _Uploads(most_bytes)
    readers = ThreadPoolExecutor(places)  # Fetching media may block a thread for each request.

    async def key_index(request: Request) -> int:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        matches = [hmac.compare_digest(given.encode("latin-1"), each.encode()) for each in keys]
        if keys and not (scheme.lower() == "bearer" and any(matches)):
            raise HTTPException(
                401, "the API key is missing or wrong", {"WWW-Authenticate": "Bearer"}
            )
        return matches.index(True) if keys else 0

    async def read_body(request: Request, _: Annotated[int, Depends(key_index)]) -> bytes:
        return await uploads.read(request)

    async def admitted(
        request: Request, _: Annotated[bytes, Depends(read_body)]
    ) -> AsyncIterator[AsyncExitStack]:
        """Holds a place in the queue for the request, or raises a 429 if the queue is full.

        The place, and any context entered on the yielded stack, last until the response is sent.
        """
        if len(in_flight) >= places:
            problem = f"the queue is full, with {max_queue} requests"
            raise HTTPException(429, problem, {"Retry-After": "1"})
        in_flight.add(request)
        async with AsyncExitStack() as stack:
            stack.callback(in_flight.remove, request)
            yield stack

    async def generate(
        request: Request,
        key: Annotated[int, Depends(key_index)],
        body: Annotated[bytes, Depends(read_body)],
        stack: Annotated[AsyncExitStack, Depends(admitted)],
    ) -> Response:
        # Browsers let any web page post other content types to a local server, with no CORS
        # preflight. Requiring JSON blocks such requests.
        if not request.headers.get("content-type", "").lower().startswith("application/json"):
            raise RequestError("Content-Type", "must be application/json")
        route, arrival = request.scope["route"].path, time.monotonic()
        loop = asyncio.get_running_loop()
        query = await loop.run_in_executor(readers, read_query, route, body, served)
        reply = FORMATS[route](await stack.enter_async_context(service.answer(query, key, arrival)))
        if query.given.get("stream"):
            return _TimedStream(reply.events(), media_type="text/event-stream")
        return JSONResponse(await reply.whole())

    async def transcriptions(
        request: Request, body: Annotated[bytes, Depends(read_body)]
    ) -> Response:
        async def receive() -> dict[str, Any]:
            return {"type": "http.request", "body": body}

        async with Request(request.scope, receive).form() as form:
            return await transcribe(service, dict(form))

    async def model(name: str) -> Any:
        if name != served.name:
            raise HTTPException(404, f"the only model here is {served.name}")
        return {"id": name, "object": "model", "created": started, "owned_by": "treespec"}

    async def models() -> Any:
        return {"object": "list", "data": [await model(served.name)]}

    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def health() -> Any:
        return {"status": "ok"}

    async def error_response(_: Request, error: Exception) -> Response:
        status, found = describe(error)
        service.metrics.errors.labels(status).inc()
        return JSONResponse({"error": found}, status, getattr(error, "headers", None))

    app, keyed = FastAPI(openapi_url=None), [Depends(key_index)]
    for route in FORMATS:
        app.post(route)(generate)
    if hasattr(service.model.processor, "feature_extractor"):
        app.post("/v1/audio/transcriptions", dependencies=[Depends(admitted)])(transcriptions)
    app.get("/v1/models", dependencies=keyed)(models)
    app.get("/v1/models/{name:path}", dependencies=keyed)(model)
    app.get("/metrics", dependencies=keyed)(metrics)
    app.get("/health")(health)
    for kind in ValueError, HTTPException, AnswerError, Exception:
        app.add_exception_handler(kind, error_response)
    app.add_middleware(RequestIdMiddleware)
    app.add_middleware(CancelOnDisconnect)
    return app


class _TimedStream(EventStream):
    """An event stream that ends if a send times out.

    Otherwise a client that stops reading would hold its place in the queue for ever.
    """

    async def stream_response(self, send: Any) -> None:
        async def send_in_time(message: Any) -> None:
            async with asyncio.timeout(BODY_SECONDS):
                await send(message)

        with suppress(TimeoutError):
            await super().stream_response(send_in_time)


class _Uploads:
    """Reads requests' bodies, within the limits on each and on all that are arriving at once."""

    def __init__(self, most: int) -> None:
        self._most, self._counted = most, 0

    async def read(self, request: Request) -> bytes:
        body, too_large = bytearray(), f"a request may have at most {self._most} bytes"
        if int(request.headers.get("content-length", 0)) > self._most:
            raise HTTPException(413, too_large)
        counted = 0
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    more = max(0, len(body) - FREE_BYTES) - counted
                    counted, self._counted = counted + more, self._counted + more
                    if len(body) > self._most:
                        raise HTTPException(413, too_large)
                    if more and self._counted > UPLOAD_BYTES:
                        problem = "too many large requests are arriving at once"
                        raise HTTPException(429, problem, {"Retry-After": "1"})
        except TimeoutError:
            problem = f"a request must arrive within {BODY_SECONDS} seconds"
            raise HTTPException(408, problem) from None
        finally:
            self._counted -= counted
        return bytes(body)
