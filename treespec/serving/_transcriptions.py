"""Speech to text, by the model's own `generate`, which runs between two of the engine's steps.

A sound is decoded and transcribed one window at a time, so other requests take turns with it.
"""

import asyncio
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
from starlette.datastructures import UploadFile
from starlette.responses import JSONResponse, PlainTextResponse, Response

from treespec.serving._answers import Service
from treespec.serving._checks import Check, RequestError, fields, naming, one_of, string
from treespec.serving._codecs import Decoder
from treespec.serving._completions import event
from treespec.serving._media import format_name
from treespec.serving._prompts import Encoder

MAX_SECONDS = 5 * 3600
WINDOW_SECONDS = 30  # for a model that has no window of its own


async def transcribe(service: Service, form: dict[str, Any]) -> Response:
    model, extractor = service.model.model, service.model.processor.feature_extractor
    if not isinstance(file := form.pop("file", None), UploadFile):
        raise RequestError("file", "must be an uploaded audio file")
    checks: dict[str, Check] = {
        "model": one_of(service.model.served.name),
        "response_format": one_of("json", "text"),
        "temperature": one_of("0", "0.0"),
        "stream": one_of("true", "false"),
    }
    if hasattr(model.generation_config, "lang_to_id"):
        checks["language"] = string
    given, data, rate = fields(checks, form), await file.read(), extractor.sampling_rate
    options = {"language": given["language"]} if "language" in given else {}
    size = getattr(extractor, "n_samples", None) or WINDOW_SECONDS * rate
    sounds = windows(Decoder(MAX_SECONDS).sound(data, rate), size, rate)

    def next_inputs(encoder: Encoder) -> Any:
        with naming("file"):
            format_name(data, "audio")
            if (sound := next(sounds, None)) is None:
                return None
        return encoder.processor(sound, sampling_rate=rate, return_tensors="pt")

    def generate(inputs: Any) -> Any:
        return model.generate(**inputs.to(model.device, model.dtype), **options)

    text = ""
    while (inputs := await service.large_lane.run(size, next_inputs)) is not None:
        tokens = await asyncio.wrap_future(service.model_thread.call(partial(generate, inputs)))
        new = service.model.tokenizer.decode(tokens[0], skip_special_tokens=True)
        # Whisper writes a space before its first word, if its language has spaces. Others do not.
        is_joined = text and new[:1].isascii() and new[:1].strip()
        text += f" {new}" if is_joined else new
    if given.get("stream") == "true":
        events = (
            {"type": "transcript.text.delta", "delta": text},
            {"type": "transcript.text.done", "text": text},
        )
        return Response("".join(map(event, events)), media_type="text/event-stream")
    return (
        PlainTextResponse(text)
        if given.get("response_format") == "text"
        else JSONResponse({"text": text})
    )


def windows(pieces: Iterable[np.ndarray], size: int, rate: int) -> Iterator[np.ndarray]:
    """Regroups a sound into windows of at most `size` samples.

    So as not to cut a word, each ends in the quietest tenth of a second of its last quarter.
    """
    held, count, step = list[np.ndarray](), 0, rate // 10
    for piece in pieces:
        held.append(piece)
        count += len(piece)
        while count > size:
            sound, start = np.concatenate(held), size - max(1, size // 4 // step) * step
            loudness = np.square(sound[start:size]).reshape(-1, step).sum(1)
            end = size - int(loudness[::-1].argmin()) * step - step // 2
            yield sound[:end]
            held, count = [sound[end:]], count - end
    if count:
        yield np.concatenate(held)
