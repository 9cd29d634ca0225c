"""Choosing a model's attention, and checking it once by its logits: some ignore a mask silently."""

import copy
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from treespec.core._tree import Tree
from treespec.decode._chains import feed_chains
from treespec.decode._protocols import State
from treespec.hf._records import record_of
from treespec.hf._support import has_foreign_hooks, refuse
from treespec.hf._target import ModelTarget, position_limit
from treespec.modeling._attention import Attention, OwnAttention, TreeAttention
from treespec.modeling._cache import BorrowedCache, layer_windows
from treespec.ops._backends import is_fast_on

KNOWN = {"gemma2", "gemma3_text", "gpt2", "llama", "mistral", "qwen2", "qwen3"}
# Each model has an eager attention of its own. These do just what tree attention does.
PLAIN_EAGER = KNOWN | {"gpt_oss"}
LONGEST_WINDOW = 1024
# Far more rows than depth, so that the last path's slots and positions differ widely.
PARENTS = [0] * 12 + [11, 12]
PATH = [0, 11, 12, 13]


def target_attention(model: Any) -> type[Attention]:
    """Refuses a model that is exact with neither."""
    if takes_tree_attention(model):
        return TreeAttention
    if not _is_known(model) and OwnAttention not in record_of(model).probes:
        if fault := _fault(model, OwnAttention):
            refuse(type(model).__name__, fault)
        record_of(model).probes[OwnAttention] = True
    return OwnAttention


def takes_tree_attention(model: Any) -> bool:
    name = model.config.get_text_config(decoder=True)._attn_implementation
    stock = (
        ALL_ATTENTION_FUNCTIONS.get(name) is sdpa_attention_forward
        if name == "sdpa"
        else model.config.model_type in PLAIN_EAGER and name not in ALL_ATTENTION_FUNCTIONS
    )
    unusual = model.training or torch.is_autocast_enabled(model.device.type)
    if not stock or unusual or not is_fast_on(model.device) or has_foreign_hooks(model):
        return False
    if _is_known(model) and _has_stock_layers(model):
        return True
    if name not in (probes := record_of(model).probes):
        probes[name] = not _fault(model, TreeAttention)
    return probes[name]


def _is_known(model: Any) -> bool:
    return type(model).__module__.startswith("transformers.") and model.config.model_type in KNOWN


def _has_stock_layers(model: Any) -> bool:
    return not getattr(model.config, "reorder_and_upcast_attn", False) and all(
        getattr(module.forward, "__module__", "").startswith("transformers.")
        for module in model.modules()
        if hasattr(module, "layer_idx")
    )


def _fault(model: Any, attention: type[Attention]) -> str | None:
    try:
        error, rounding = _tree_against_chain(model, attention)
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # Models fail in many ways.
        return f"it fails on a tree's mask ({type(failure).__name__}: {failure})"
    if not error < max(1e-4, 4 * rounding):
        return f"its logits for a tree differ from those for a chain, by {error:.2%}"
    return None


def _tree_against_chain(model: Any, attention: type[Attention]) -> tuple[float, float]:
    """How far from one long pass a path's logits are: in a tree, and in plain decoding."""
    config = model.config.get_text_config()
    windows = [getattr(config, name, None) for name in ("sliding_window", "window_size")]
    length = max([8, *(each for each in windows if type(each) is int and each <= LONGEST_WINDOW)])
    length = max(1, min(length, position_limit(model) - len(PARENTS)))
    text = np.random.default_rng(0).integers(config.vocab_size, size=(1, length + len(PARENTS)))
    prompt, rows = torch.tensor(text, device=model.device).split([length, len(PARENTS)], 1)

    whole = model(torch.cat([prompt, rows[:, PATH]], 1), use_cache=False).logits[0, length:].float()
    cache = DynamicCache(config=model.config)
    model(prompt, cache=cache, use_cache=True)
    in_tree = _path_logits(model, attention, copy.deepcopy(cache), rows[0].tolist())
    plain = torch.cat(
        [model(rows[:, [row]], cache=cache, use_cache=True).logits[0] for row in PATH]
    )
    spread = (whole - whole.mean(-1, keepdim=True)).norm()
    error, rounding = (float((each - whole).norm() / spread) for each in (in_tree, plain))
    return error, max(rounding, torch.finfo(plain.dtype).eps)


def _path_logits(
    model: Any, attention: type[Attention], source: Any, tokens: list[int]
) -> torch.Tensor:
    """Where requests share a sequence, the tree comes after another request, one token longer."""
    batch = 1 + attention.packs
    source.batch_repeat_interleave(batch)
    cache = BorrowedCache(source, layer_windows(model), None)
    lengths, width = [cache.length] * batch, len(tokens)
    fields = [[each] * batch for each in (0, cache.length, cache.length, width, 0)]
    state = State(*torch.tensor(fields, device="cpu"))
    target, parents = ModelTarget(model, cache, state, attention), [PARENTS]
    if attention.packs:
        feed_chains(target, state, lengths, [tokens[1:2], []])
        state.remaining.fill_(width)
        parents.insert(0, [0, 0, *range(2, width)])
    target.reserve(lengths, list(range(batch)), width)
    tree = Tree(state.root.new_tensor([tokens] * batch), parents)
    return target.verify(tree, state, int(tree.sizes.sum())).logits[-1, PATH]
