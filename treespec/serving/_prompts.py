"""A request's prompt as the model's inputs, through its chat template."""

import inspect
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import PreTrainedTokenizerBase, ProcessorMixin
from transformers.utils import chat_template_utils

from treespec.serving._checks import RequestError
from treespec.serving._media import decoded
from treespec.serving._messages import Message
from treespec.serving._requests import Query

VIDEO_FRAMES = 32  # Some processors would load them all.


def tokenizer_of(processor: Any) -> Any:
    return getattr(processor, "tokenizer", processor)


def media_kinds(processor: Any) -> list[str]:
    parts = {
        "image": ["image_processor"],
        "video": ["video_processor"],
        "audio": ["feature_extractor", "audio_processor"],
    }
    return [kind for kind, names in parts.items() if any(hasattr(processor, n) for n in names)]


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


def encode(processor: Any, query: Query) -> dict[str, Any]:
    if isinstance(query.prompt, str):
        return dict(tokenizer_of(processor)(query.prompt, return_tensors="pt"))
    messages, options = [*map(_for_template, query.prompt)], dict(query.template_variables)
    videos = [part for each in messages for part in each["content"] if part["type"] == "video"]
    if videos:
        has_ears = "audio" in media_kinds(processor)
        options |= {"num_frames": VIDEO_FRAMES, "load_audio_from_video": has_ears}
    if not isinstance(processor, ProcessorMixin):
        for each in messages:
            each["content"] = " ".join(part["text"] for part in each["content"])
    with TemporaryDirectory() as folder:
        for at, video in enumerate(videos):  # Their loader takes no `data:` URL.
            path = Path(folder, str(at))
            path.write_bytes(decoded(video["url"]))
            video["url"] = str(path)
        try:
            inputs = processor.apply_chat_template(
                messages,
                add_generation_prompt=True,
                tools=query.tools or None,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
                **options,
            )
        except Exception as error:  # Templates and decoders raise errors of every kind.
            raise RequestError(query.prompt_field, f"cannot be made a prompt: {error!r}") from error
    return dict(inputs)


def _for_template(message: Message) -> Message:
    """A copy, whose parts may be changed."""
    return message | {"content": [dict(part) for part in message["content"]]}
