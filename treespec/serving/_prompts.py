"""Turns a request's prompts into the model's inputs, through the chat template."""

import inspect
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase, ProcessorMixin
from transformers.utils import chat_template_utils

from treespec.serving._chats import Chat, Render, fitted
from treespec.serving._checks import RequestError, naming
from treespec.serving._codecs import VIDEO_FRAMES, Decoder
from treespec.serving._control_tokens import START, ControlTokens
from treespec.serving._formats import Format
from treespec.serving._media import decoded
from treespec.serving._requests import Query
from treespec.serving._schemas import Tool


@dataclass
class EncodedPrompt:
    ids: list[int]
    inputs: dict[str, Any] = field(default_factory=dict)  # the model's other inputs
    text: str = ""  # of a text completion


def tokenizer_of(processor: Any) -> Any:
    return getattr(processor, "tokenizer", processor)


def media_kinds(processor: Any) -> list[str]:
    parts = {
        "image": ["image_processor"],
        "video": ["video_processor"],
        "audio": ["feature_extractor", "audio_processor"],
    }
    return [kind for kind, names in parts.items() if any(hasattr(processor, n) for n in names)]


def chat_templates(processor: Any) -> list[str]:
    """A tokenizer picks one of its named templates by the request's tools. A processor does not."""
    found = getattr(processor, "chat_template", None)
    if not isinstance(found, dict):
        return [found or ""]
    return (
        [found.get("default", "")] if isinstance(processor, ProcessorMixin) else [*found.values()]
    )


def template_names(processor: Any) -> tuple[set[str], set[str]]:
    """Returns the chat template's variables, and the names that a client may not set.

    The latter are the keywords that `apply_chat_template` and the code under it would act on.
    """
    templates = chat_templates(processor)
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
    # `documents` is allowed, as it is only passed on to the template. The three added names are set
    # while the prompt is encoded.
    return variables, parameters - {"documents"} | {"messages", "num_frames", "fps"}


class Encoder:
    """Tokenizing is not thread-safe, so only one thread may use an encoder and its processor."""

    def __init__(self, processor: Any, form: Format) -> None:
        self.processor, self.tokenizer, self._format = processor, tokenizer_of(processor), form
        self._control = ControlTokens(self.tokenizer, chat_templates(processor), form)

    def encode(self, query: Query) -> list[EncodedPrompt]:
        if query.texts:
            return [*map(self._text, query.texts)]
        try:
            return [_prompt(self._chat(query))]
        except RequestError:
            raise
        except Exception as error:  # Templates and decoders raise errors of every kind.
            problem = f"could not be turned into a prompt: {error!r}"
            raise RequestError(query.prompt_field, problem) from error

    def _text(self, text: str | list[int]) -> EncodedPrompt:
        if isinstance(text, str):
            return _prompt(self.tokenizer(text, return_tensors="pt"), text)
        return EncodedPrompt(
            text, text=self.tokenizer.decode(text, clean_up_tokenization_spaces=False)
        )

    def _chat(self, query: Query) -> Any:
        control = self._control
        tools, variables = control.marked([query.tools, query.template_variables])
        render: Render = partial(self._apply, tokenize=False, **variables)
        chat = fitted([*map(control.marked_message, query.messages)], tools, self._format, render)
        rendered = render(chat, tools)
        prompt = control.restored(rendered)
        marks = {"sanitize_control_tokens": True} if START in prompt else {}
        if not isinstance(self.processor, ProcessorMixin):
            return self.tokenizer(prompt, add_special_tokens=False, return_tensors="pt", **marks)
        if prompt != rendered:  # A processor renders the chat again by itself.
            problem = "spells a control token in a place where this model cannot take it as text"
            raise RequestError(query.prompt_field, problem)
        with TemporaryDirectory() as folder:
            load = partial(self._loaded, Decoder(), Path(folder))
            chat = [each | {"content": [*map(load, each["content"])]} for each in chat]
            options: dict[str, Any] = dict(marks)
            if any(part["type"] == "video" for each in chat for part in each["content"]):
                options["num_frames"] = VIDEO_FRAMES
                variables["load_audio_from_video"] = "audio" in media_kinds(self.processor)
            return self._inputs(chat, tools, processor_kwargs=options, **variables)

    def _inputs(self, chat: Chat, tools: list[Tool], **options: Any) -> Any:
        return self._apply(
            chat, tools, tokenize=True, return_dict=True, return_tensors="pt", **options
        )

    def _apply(self, chat: Chat, tools: list[Tool], **options: Any) -> Any:
        messages = [*map(_without_field, chat)]
        for each in messages:
            if isinstance(self.processor, ProcessorMixin):
                each["content"] = [*map(_without_field, each["content"])]
            else:
                each["content"] = " ".join(part["text"] for part in each["content"])
        return self.processor.apply_chat_template(
            messages, add_generation_prompt=True, tools=tools or None, **options
        )

    def _loaded(self, decoder: Decoder, folder: Path, part: dict[str, Any]) -> dict[str, Any]:
        """Checks a part's decoded size, and returns the part as the processor takes it."""
        if part["type"] == "text":
            return part
        data, processor = decoded(part["url"]), self.processor
        extractor = getattr(
            processor, "feature_extractor", getattr(processor, "audio_processor", 0)
        )
        rate = getattr(extractor, "sampling_rate", 16_000)
        with naming(part["field"]):
            if part["type"] == "image":
                decoder.check_image(data, processor.image_processor)
                return part
            if part["type"] == "video":
                decoder.check_video(data)
            if "audio" in media_kinds(processor):
                sound = np.concatenate([np.zeros(0, np.float32), *decoder.sound(data, rate)])
                self._check_heard(sound, rate)
        if part["type"] == "audio":
            return {"type": "audio", "audio": sound}
        # transformers' video loader takes no `data:` URL, so each video is written to a file.
        path = folder / str(len([*folder.iterdir()]))
        path.write_bytes(data)
        return {"type": "video", "url": str(path)}

    def _check_heard(self, sound: np.ndarray, rate: int) -> None:
        """Many processors cut a long sound short. Its end then does not change the inputs."""
        other = sound.copy()
        other[-rate // 10 :] += 0.5
        first, second = (
            self._inputs([{"role": "user", "content": [{"type": "audio", "audio": each}]}], [])
            for each in (sound, other)
        )
        if all(torch.equal(v, second[k]) for k, v in first.items() if isinstance(v, torch.Tensor)):
            seconds = len(sound) / rate
            raise ValueError(f"has {seconds:.0f} seconds of sound, more than this model can hear")


def _prompt(inputs: Any, text: str = "") -> EncodedPrompt:
    others = dict(inputs)
    return EncodedPrompt(others.pop("input_ids")[0].tolist(), others, text)


def _without_field(given: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in given.items() if key != "field"}
