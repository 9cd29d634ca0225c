"""Telling a checkpoint's family, and building its head."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from treespec.heads import _gemma4
from treespec.heads._checkpoint import Checkpoint, Settings
from treespec.heads._dflash import DFlash
from treespec.heads._dspark import DSpark
from treespec.heads._eagle3 import Eagle3
from treespec.heads._head import Head
from treespec.targets._models import device_of

FAMILIES: dict[str, Any] = {"eagle3": Eagle3, "dflash": DFlash, "dspark": DSpark}


@contextmanager
def naming(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot draft with {name}: {error}") from error.__cause__


def load_head(name: str, model: Any) -> Head:
    checkpoint = Checkpoint(name)
    settings = checkpoint.settings()
    if settings.get("model_type", str, None) in _gemma4.MODEL_TYPES:
        assistant: Any = AutoModelForCausalLM.from_pretrained(
            name, dtype=model.dtype, trust_remote_code=False
        )
        return _gemma4.Gemma4Assistant(assistant.to(device_of(model)), model)
    return _trained_head(settings, checkpoint.tensors, model)


def head_of(assistant: Any, model: Any) -> Head | None:
    """The head that one of transformers' `assistant_model`s is, if it is one."""
    kind = getattr(getattr(assistant, "config", None), "model_type", None)
    if kind in _gemma4.MODEL_TYPES:
        return _gemma4.Gemma4Assistant(assistant, model)
    if kind == "muse_glimmer_assistant":
        return _trained_head(Settings(assistant.config.to_diff_dict()), assistant.state_dict, model)
    return None


def _trained_head(settings: Settings, tensors: Callable[[], dict[str, Tensor]], model: Any) -> Head:
    """The tensors come last, so that a head for another target is not downloaded."""
    if settings.get("model_type", str, None) == "muse_glimmer_assistant":  # It leaves that out.
        settings.values.setdefault("vocab_size", model.config.get_text_config().vocab_size)
    try:
        head = family_of(settings)(settings, model)
    except (LookupError, ArithmeticError, TypeError, RuntimeError) as error:
        raise ValueError(f"no layer can be built from its config ({error!r})") from error
    dtype = model.get_input_embeddings().weight.dtype
    head.take(tensors(), torch.empty(0, dtype=dtype, device=device_of(model)))
    return head  # type: ignore[no-any-return]


def family_of(settings: Settings) -> Any:
    if (kind := settings.get("speculators_model_type", str, None)) is not None:
        if kind not in FAMILIES:
            raise ValueError(f"its type is {kind!r}, and treespec has {', '.join(FAMILIES)}")
        return FAMILIES[kind]
    if "dflash_config" in settings or "target_layer_ids" in settings:
        return DSpark if "markov_rank" in settings else DFlash
    if (
        "draft_vocab_size" in settings
        or "eagle3" in str(settings.values.get("architectures")).lower()
    ):
        return Eagle3
    raise ValueError(
        "its config is not that of an EAGLE-3, DFlash or DSpark head. To draft with a smaller "
        "model, load it and pass it as assistant_model="
    )
