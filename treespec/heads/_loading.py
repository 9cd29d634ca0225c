"""Building the head that a checkpoint holds, and reading a lookup table that lies beside it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.hub import cached_file

from treespec.drafters._drafters import Merged
from treespec.drafters._storage import TABLE_FILE
from treespec.heads import _gemma4
from treespec.heads._checkpoint import Checkpoint
from treespec.heads._description import Description, check_config, describe
from treespec.heads._dflash import DFlash
from treespec.heads._dflash2 import DFlash2
from treespec.heads._domino import Domino
from treespec.heads._dspark import DSpark
from treespec.heads._eagle3 import Eagle3
from treespec.heads._head import Head, TargetParts
from treespec.heads._peagle import PEagle
from treespec.heads._settings import Settings
from treespec.heads._trained import MASK_TOKEN, TrainedHead
from treespec.heads._xpress import XPress
from treespec.targets._hooks import without_user_hooks
from treespec.targets._models import device_of
from treespec.targets._transformers import BeforeFinalNorm, hidden_state_options

FAMILIES: dict[str, type[TrainedHead]] = {
    "eagle3": Eagle3,
    "peagle": PEagle,
    "dflash": DFlash,
    "dflash2": DFlash2,
    "domino": Domino,
    "dspark": DSpark,
    "xpress": XPress,
}


@contextmanager
def errors_prefixed_with(name: str) -> Iterator[None]:
    """Puts the drafter's name before the message of any ValueError that is raised inside."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot draft with {name}: {error}") from error.__cause__


def has_head(checkpoint: Checkpoint) -> bool:
    """False for a folder with only a lookup table, as `treespec train --no-head` writes."""
    return bool(checkpoint.file("config.json") or not checkpoint.file(TABLE_FILE))


def load_head(checkpoint: Checkpoint, model: Any) -> Head:
    if checkpoint.config().get("model_type") in _gemma4.MODEL_TYPES:
        assistant: Any = AutoModelForCausalLM.from_pretrained(
            checkpoint.location,
            revision=checkpoint.revision,
            subfolder=checkpoint.subfolder,
            cache_dir=checkpoint.cache_dir,
            dtype=model.dtype,
            trust_remote_code=False,
        )
        return _gemma4.Gemma4Assistant(assistant.to(device_of(model)), model)
    head = build(read_head(checkpoint, TargetParts.of(model)))
    if any(isinstance(each, BeforeFinalNorm) for each in head.state_layers):
        _check_state_before_norm(model)
    return head


def is_head(assistant: Any) -> bool:
    """Whether one of transformers' `assistant_model`s reads the target's hidden states."""
    kind = getattr(getattr(assistant, "config", None), "model_type", None)
    return kind in (*_gemma4.MODEL_TYPES, "muse_glimmer_assistant")


def head_of(assistant: Any, model: Any) -> Head:
    if assistant.config.model_type in _gemma4.MODEL_TYPES:
        return _gemma4.Gemma4Assistant(assistant, model)
    settings = Settings(assistant.config.to_diff_dict())
    return build(describe(settings, assistant.state_dict(), TargetParts.of(model)))


def read_head(checkpoint: Checkpoint, target: TargetParts) -> Description:
    settings = Settings(checkpoint.config())
    check_config(settings, target)
    if checkpoint.file("adapter_config.json"):
        raise ValueError("it has an adapter_config.json: merge that adapter into the head first")
    mask = checkpoint.mask_embedding(settings.first(MASK_TOKEN, int, None))
    return describe(settings, checkpoint.tensors() | mask, target)


def build(description: Description) -> TrainedHead:
    try:
        head = FAMILIES[description.family](description)
    except (LookupError, ArithmeticError, TypeError, RuntimeError) as error:
        raise ValueError(f"no layer can be built from its config ({error!r})") from error
    target = description.target
    head.load_weights(description.tensors, torch.empty(0, dtype=target.dtype, device=target.device))
    return head


def _check_state_before_norm(model: Any) -> None:
    """Refuses a model that does not return its hidden state from before the final norm.

    Some models, and older versions of transformers, silently ignore the request for that state.
    """
    token = torch.ones(1, 1, dtype=torch.long, device=device_of(model))
    muted = without_user_hooks(model, gives_states=True)
    with torch.random.fork_rng([]):
        normed, wanted = (
            muted(token, use_cache=False, **hidden_state_options([last])).hidden_states[-1]
            for last in (-1, BeforeFinalNorm(-1))
        )
    if torch.equal(normed, wanted):
        raise ValueError(
            "it reads the last layer's output before the final norm, which this version of "
            f"transformers does not give for a {type(model).__name__}"
        )


def read_table(checkpoint: Checkpoint, model_name: str, vocabulary: int) -> Merged | None:
    if (path := checkpoint.file(TABLE_FILE)) is None:
        return None
    table = Merged.load(path, _tokenizer_of(model_name))
    if (last := table._max_token_id) >= vocabulary:
        raise ValueError(
            f"its table has the token {last}, so it is not for this tokenizer of {vocabulary} "
            "tokens"
        )
    return table


def _tokenizer_of(model_name: str) -> Any:
    """Returns the tokenizer that was saved with the model, or None if it is not on this machine."""
    with suppress(OSError, ValueError, ImportError):
        if cached_file(model_name, "tokenizer_config.json", local_files_only=True):
            options = {"local_files_only": True, "trust_remote_code": False}
            return AutoTokenizer.from_pretrained(model_name, **options)
    return None
