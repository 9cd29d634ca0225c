"""Loads the model and the drafter that a command's flags name. torch is imported lazily."""

import os
import re
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

DTYPES = ["float32", "bfloat16", "float16"]
MODEL_HELP = "a hub name or a folder"
DRAFTER_HELP = (
    "a folder from `treespec train`, a head's hub name or folder, mtp for the model's MTP layer, "
    "self to always draft with its 4-bit copy, or lookup to never make that copy"
)
DRAFT_MODEL_HELP = "draft with this smaller model, which has the same tokenizer"
RAW_HELP = "continue the text, without the chat template"
ROUNDING_NOTE = "in half precision, rounding decides near-tied tokens. Compare with --dtype float32"
# A prefix for a chat template that reads only lists of content parts, and would drop a message's
# plain text. It wraps each message's text in such a list.
AS_PARTS = (
    "{% set all = namespace(messages=[]) %}{% for each in messages %}{% set all.messages = "
    "all.messages + [dict(each, content=[{'type': 'text', 'text': each.content}])] %}{% endfor %}"
    "{% set messages = all.messages %}"
)


def add_device_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", help="a torch device (default: cuda if there is one, else cpu)")
    add("--dtype", choices=DTYPES, help="(default: the checkpoint's)")


def share_cores() -> None:
    """Makes torch's idle threads sleep soon. It must be called before torch is imported.

    By default they spin for milliseconds. If other programs also want the cores, a spinning thread
    keeps the thread that it waits for from running, and every operation takes that long.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")


def device_and_dtype(options: Namespace) -> tuple[Any, str]:
    from treespec import hf  # noqa: F401, I001 - first: without torch, its error names the extra
    import torch

    name = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"cannot use --device {name}: {error}") from None
    return device, options.dtype or "auto"


def load_model(name: str, device: Any, dtype: str) -> Any:
    import transformers

    if re.match(r"\.{0,2}/|~", name) and not Path(name).is_dir():
        raise ValueError(f"there is no folder {name}")
    transformers.logging.disable_progress_bar()
    kind: Any = transformers.AutoModelForCausalLM
    with suppress(OSError, ValueError):  # An adapter has no config of its own.
        config = type(transformers.AutoConfig.from_pretrained(name, trust_remote_code=False))
        takes_images = config in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if takes_images and config not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            kind = transformers.AutoModelForImageTextToText
    try:
        return kind.from_pretrained(name, dtype=dtype).to(device)
    except OSError as error:
        raise OSError(f"cannot load the model {name}: {error}") from error


def load_tokenizer(name: str, model: Any) -> Any:
    """Loads the tokenizer. Its chat template, if it has one, accepts plain-text messages."""
    import transformers
    from transformers.models.auto.tokenization_auto import get_tokenizer_config

    adapters = getattr(model, "peft_config", {}).values()
    if adapters and not get_tokenizer_config(name):
        name = next(iter(adapters)).base_model_name_or_path
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    if hasattr(model.config, "vision_config"):
        read = transformers.ProcessorMixin.get_processor_dict
        with suppress(OSError):  # It was saved without a processor.
            tokenizer.chat_template = tokenizer.chat_template or read(name)[0].get("chat_template")
        if isinstance(tokenizer.chat_template, str) and not _keeps_text(tokenizer):
            tokenizer.chat_template = AS_PARTS + tokenizer.chat_template
    return tokenizer


def _keeps_text(tokenizer: Any) -> bool:
    from jinja2 import TemplateError

    with suppress(TemplateError):
        chat = [{"role": "user", "content": "some words"}]
        return "some words" in tokenizer.apply_chat_template(chat, tokenize=False)
    return False


def load(options: Namespace) -> tuple[Any, Any, dict[str, Any]]:
    """The model, its tokenizer, and the keywords that give `hf.generate` its drafter."""
    device, dtype = device_and_dtype(options)
    from treespec import hf

    model = load_model(options.model, device, dtype)
    tokenizer, drafting = load_tokenizer(options.model, model), {}
    if options.drafter is not None:
        drafting["drafter"] = hf.load_drafter(options.drafter, model)
    if options.draft_model:
        drafting["assistant_model"] = load_model(options.draft_model, device, dtype)
        draft_tokenizer = load_tokenizer(options.draft_model, drafting["assistant_model"])
        if not draft_tokenizer.get_vocab().items() <= tokenizer.get_vocab().items():
            raise ValueError(
                f"{options.draft_model} has a different tokenizer from {options.model}"
            )
    return model, tokenizer, drafting


def encode(tokenizer: Any, chats: list[list[dict[str, str]]], raw: bool = False) -> Any:
    """Tokenizes the chats. With `raw` or no chat template, messages are joined as paragraphs."""
    options = {"return_tensors": "pt", "padding": len(chats) > 1}
    if raw or not tokenizer.chat_template:
        texts = ["\n\n".join(message["content"] for message in chat) for chat in chats]
        return tokenizer(texts, return_token_type_ids=False, **options)
    return tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, return_dict=True, **options
    )


def check_length(model: Any, prompt_tokens: int, new_tokens: int, prompt: str) -> None:
    from treespec.targets._models import position_limit

    if prompt_tokens + new_tokens > position_limit(model) + 1:
        raise ValueError(
            f"{prompt}'s {prompt_tokens} tokens and --max-new-tokens {new_tokens} do not fit in "
            f"the model's {position_limit(model)} positions"
        )
