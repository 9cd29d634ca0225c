"""transformers' handlers behind our own routes and checks, with trees on in the model's process."""

import asyncio
import inspect
import socket
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from transformers import PreTrainedTokenizerBase, ProcessorMixin
from transformers.audio_utils import load_audio
from transformers.cli.serving import utils
from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.completion import CompletionHandler
from transformers.cli.serving.model_manager import ModelLoader, ModelManager
from transformers.cli.serving.response import ResponseHandler
from transformers.cli.serving.transcription import TranscriptionHandler
from transformers.utils import chat_template_utils, logging
from transformers.utils.import_utils import is_multipart_available

from treespec import drafters, hf
from treespec.cli._media import data_url, decoded
from treespec.cli._requests import RequestError, Served, checked

# Under the server's own logger, whose level it sets in each process.
logger = logging.get_logger("transformers.cli.treespec")
MOST_BODY_BYTES = 2**26
ASSUMED_CONTEXT = 2**20  # for a model whose config gives none


class TreeLoader(ModelLoader):
    def __init__(self, device: str, dtype: str, drafter: str | None, learns: bool) -> None:
        super().__init__(device=device, dtype=dtype)
        self.drafter, self.learns = drafter, learns

    def load_model_and_processor(self, *names: Any, **options: Any) -> Any:
        model: Any
        model, processor = super().load_model_and_processor(*names, **options)
        drafter: Any = drafters.Merged() if self.learns else None
        if self.drafter is not None:
            drafter = hf.load_drafter(self.drafter, model, lookup=drafter or True)
        model.generate = _logged(hf.enable(model, drafter=drafter).generate)
        return model, processor


def _logged(generate: Callable[..., Any]) -> Callable[..., Any]:
    def run(*inputs: Any, **options: Any) -> Any:
        stats, start = hf.Stats(), perf_counter()
        if "tokenizer" in options:  # The server passes a processor, which stop strings cannot use.
            options["tokenizer"] = getattr(options["tokenizer"], "tokenizer", options["tokenizer"])
        try:
            return generate(*inputs, **options, stats=stats)
        finally:
            if stats.passes:
                logger.info(f"treespec: {stats._summary(perf_counter() - start)}")
            elif stats.reason:
                logger.info(f"treespec: decoded plainly, as {stats.reason}")

    return run


def serve(
    model: str, loader: TreeLoader, listener: socket.socket, media_hosts: Collection[str]
) -> None:
    """Returns when the server is stopped."""
    utils.set_serve_log_level(logging.log_levels["info"])
    try:
        manager = ModelManager(loader, force_model=model)
    except RuntimeError as error:  # It is how the model's process reports any failure.
        raise ValueError(str(error)) from error

    async def stop_if_dead() -> None:
        server.should_exit |= manager.is_dead

    app = build_app(manager, model, media_hosts)
    server = uvicorn.Server(uvicorn.Config(app, callback_notify=stop_if_dead, timeout_notify=5))
    utils.freeze_garbage_collector()
    server.run(sockets=[listener])
    if manager.is_dead:
        raise ValueError("the model's process died; its error is above")


def build_app(manager: ModelManager, model: str, media_hosts: Collection[str]) -> FastAPI:
    engine: Any = manager.get_engine(model)
    state, config = manager.generation_state, engine.model_config
    context = max(state.context_length(config) or 0, 0) or ASSUMED_CONTEXT
    vocabulary = config.get_text_config(decoder=True).vocab_size
    served = Served(model, context, vocabulary, *template_names(engine.processor), media_hosts)
    engine.generate_streaming = _within(context, engine.generate_streaming)
    engine.generate_non_streaming = _within(context, engine.generate_non_streaming)
    handlers: dict[str, Any] = {
        "/v1/chat/completions": _Chat(manager, state),
        "/v1/completions": CompletionHandler(manager, state),
        "/v1/responses": _Responses(manager, state),
    }

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        manager.shutdown()

    async def generate(request: Request) -> Any:
        # A web page can post other types to a local server without the browser asking it first.
        if not request.headers.get("content-type", "").lower().startswith("application/json"):
            raise RequestError("Content-Type", "must be application/json")
        route = request.scope["route"].path
        body = await asyncio.to_thread(checked, route, await _body(request), served)
        return await handlers[route].handle_request(body, request.state.request_id)

    async def transcribe(request: Request) -> Any:
        body = await _body(request)

        async def receive() -> dict[str, Any]:
            return {"type": "http.request", "body": body}

        upload = Request(request.scope, receive)
        for field in {"file", "model"} - (await upload.form()).keys():
            await upload.close()
            raise RequestError(field, "is required")
        return await _Transcriptions(manager).handle_request(upload)

    async def models() -> Any:
        return {"object": "list", "data": manager.list_models()}

    async def health() -> Any:
        if manager.is_dead:
            raise utils.EngineDeadError("the model's process died")
        return {"status": "ok"}

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    for route in handlers:
        app.post(route)(generate)
    if hasattr(engine.processor, "feature_extractor") and is_multipart_available():
        app.post("/v1/audio/transcriptions")(transcribe)
    app.get("/v1/models")(models)
    app.get("/health")(health)
    for kind in ValueError, HTTPException, utils.EngineDeadError, Exception:
        app.add_exception_handler(kind, _error_response)
    app.add_middleware(utils.RequestIdMiddleware)
    app.add_middleware(utils.CancelOnDisconnect)
    return app


async def _body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MOST_BODY_BYTES:
            raise HTTPException(413, f"a request may have at most {MOST_BODY_BYTES} bytes")
    return bytes(body)


async def _error_response(_: Request, error: Exception) -> JSONResponse:
    """In OpenAI's format."""
    if isinstance(error, HTTPException):
        status, message = 400 if error.status_code == 422 else error.status_code, str(error.detail)
    elif isinstance(error, ValueError):
        status, message = 400, str(error)
    elif isinstance(error, utils.EngineDeadError):
        status, message = 503, str(error)
    else:
        status, message = 500, "the server failed; its log says why"
    found = {
        "message": _printable(message),
        "type": "invalid_request_error" if status < 500 else "server_error",
        "param": _printable(error.field) if isinstance(error, RequestError) else None,
        "code": None,
    }
    return JSONResponse({"error": found}, status)


def _printable(text: str) -> str:
    """It may quote a request, which may be long or not valid Unicode."""
    return text[:1000].encode(errors="replace").decode()


def _within(context: int, generate: Callable[..., Any]) -> Callable[..., Any]:
    """Ends an answer at the end of the context, which bounds its memory."""

    def run(inputs: Any, settings: dict[str, Any], **options: Any) -> Any:
        length = utils.prompt_length(inputs)
        if not 0 < length < context:
            raise ValueError(f"the prompt must have 1 to {context - 1} tokens, got {length}")
        # In place, as the handler reads its finish reason from there.
        settings["max_new_tokens"] = min(settings["max_new_tokens"], context - length)
        return generate(inputs, settings, **options)

    return run


def template_names(processor: Any) -> tuple[set[str], set[str]]:
    """The chat template's variables, and the keywords that the code around it takes for itself."""
    found = getattr(processor, "chat_template", None)
    templates = [found]
    if isinstance(found, dict):  # A tokenizer picks one by the request's tools.
        is_processor = isinstance(processor, ProcessorMixin)
        templates = [found.get("default")] if is_processor else [*found.values()]
    variables = {
        name for each in templates for name in chat_template_utils._get_template_variables(each)
    }
    functions = (
        type(processor).apply_chat_template,
        ProcessorMixin.apply_chat_template,
        PreTrainedTokenizerBase.apply_chat_template,
        chat_template_utils.render_jinja_template,
    )
    parameters = {name for each in functions for name in inspect.signature(each).parameters}
    # `documents` only passes through to the template, and the other three are set on the way.
    return variables, parameters - {"documents"} | {"messages", "num_frames", "fps"}


class _Rendering(utils.BaseHandler):
    def render_messages(self, engine: Any, messages: list[Any], body: dict[str, Any]) -> Any:
        lists = [each["content"] for each in messages if isinstance(each.get("content"), list)]
        videos = [part["video_url"] for parts in lists for part in parts if "video_url" in part]
        with TemporaryDirectory() as folder:
            for at, video in enumerate(videos):  # Their loader takes no `data:` URL.
                path = Path(folder, str(at))
                path.write_bytes(decoded(video["url"]))
                video["url"] = str(path)
            try:
                return super().render_messages(engine, messages, body)
            except Exception as error:  # Templates and decoders raise errors of every kind.
                raise ValueError(f"the messages cannot be made a prompt: {error!r}") from error


class _Chat(_Rendering, ChatCompletionHandler):
    pass


class _Responses(_Rendering, ResponseHandler):
    pass


class _Transcriptions(TranscriptionHandler):
    @staticmethod
    def _prepare_audio_inputs(file_bytes: bytes, audio_processor: Any) -> dict[str, Any]:
        """The original gives the loader bare base64, which it first tries as a path."""
        rate = audio_processor.feature_extractor.sampling_rate
        try:
            sound = load_audio(data_url(file_bytes, "audio"), sampling_rate=rate)
        except (ValueError, RuntimeError) as error:
            raise RequestError("file", f"cannot be read: {error}") from error
        return dict(audio_processor(sound, sampling_rate=rate, return_tensors="pt"))
